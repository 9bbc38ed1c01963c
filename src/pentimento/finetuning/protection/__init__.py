"""Replay of the old model's own samples while it is fine-tuned."""
