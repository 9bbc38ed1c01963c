"""The split of what a fine-tuned checkpoint lost."""
