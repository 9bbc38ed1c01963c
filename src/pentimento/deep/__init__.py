"""Everything that touches PyTorch."""
