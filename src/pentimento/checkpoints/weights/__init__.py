"""Versions of a model's weights, and the one model in memory that takes any blend of them."""
