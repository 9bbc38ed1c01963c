"""The public calls that chain folders together."""
