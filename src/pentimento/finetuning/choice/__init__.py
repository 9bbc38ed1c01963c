"""Scoring candidates on held-out data, choosing one, and reporting on it."""
