"""Arrays in, labelled results out; and the feature store."""
