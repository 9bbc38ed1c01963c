"""A language model's prompts and responses: write prompts, generate responses, and judge them."""
