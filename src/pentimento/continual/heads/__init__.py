"""Arrays in, readouts out."""
