"""Calling a user's model without changing it: its examples, features and heads."""
