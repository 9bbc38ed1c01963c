"""Hugging Face checkpoints: reading them and their data, diagnosing a fine-tune, and repairing its weights."""
