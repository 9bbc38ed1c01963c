"""Reports on Hugging Face checkpoints."""
