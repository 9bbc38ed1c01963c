"""What a language model says: requests to put to it, its answers, and how those of two models differ."""
