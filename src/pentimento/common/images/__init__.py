"""Image sets and task splits."""
