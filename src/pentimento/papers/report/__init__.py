"""The reports of the reproductions and of the demo."""
