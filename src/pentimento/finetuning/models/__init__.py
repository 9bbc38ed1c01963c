"""Finding, loading and running Hugging Face models, and blending the versions of their weights."""
