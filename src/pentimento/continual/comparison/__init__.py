"""Compare methods, fine-tunes or recordings side by side."""
