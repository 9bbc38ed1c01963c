"""Continual learning (Anthes et al. 2023): record a run, decompose its forgetting, and realign its heads."""
