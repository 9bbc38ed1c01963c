"""Reports on simulations and data mixing."""
