"""Arrays in, a readout out."""
