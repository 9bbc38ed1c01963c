"""Errors, versioned saving and the sweep runner. Nothing here knows about forgetting."""
