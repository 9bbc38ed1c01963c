"""Recording from inside other training libraries."""
