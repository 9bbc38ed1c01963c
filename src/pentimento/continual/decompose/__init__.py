"""Arrays in, labelled results out."""
