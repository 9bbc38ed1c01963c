"""Teacher-student theory and data mixing (Lee et al. 2022)."""
