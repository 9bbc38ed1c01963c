"""Writing repaired heads into a model, and putting the trained ones back."""
