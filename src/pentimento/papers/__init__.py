"""The papers' figures and claims, the strategy comparison and the demo."""
