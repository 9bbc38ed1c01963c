"""From a name or a folder to a model, its processor, its head and its blocks."""
