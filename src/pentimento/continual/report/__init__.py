"""Report on the diagnosis and the repair of recorded runs."""
