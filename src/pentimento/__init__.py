"""Explain, diagnose and repair forgetting."""
