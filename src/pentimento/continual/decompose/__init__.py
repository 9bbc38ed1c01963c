"""Decompose a run's forgetting into rigid misalignment, deformation and true forgetting, as a labelled result."""
