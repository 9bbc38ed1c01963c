"""Reports on neural recordings."""
