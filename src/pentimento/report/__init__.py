"""Results in, figures and HTML out."""
