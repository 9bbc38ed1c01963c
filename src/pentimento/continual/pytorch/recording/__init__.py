"""Record a model's features and heads as a run."""
