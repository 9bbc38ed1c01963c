"""Three ways to train a student through one phase. Each has `train(lessons) -> traces`; see `lesson`."""
