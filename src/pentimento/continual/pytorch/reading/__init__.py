"""Run a user's model without changing it, to read its examples, features and heads."""
