"""Build new heads for old tasks from arrays of features, and check them before they replace the model's own."""
