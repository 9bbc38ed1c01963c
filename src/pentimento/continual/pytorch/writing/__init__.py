"""Write repaired heads into a model, and put the trained ones back."""
