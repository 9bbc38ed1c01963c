"""Distillation from cached teachers, and the selection of a repair.

- `reference.py` caches a teacher's predictions, and `loss.py` compares a student with them. `protect` uses both too.
- `replay.py` gives a repair its data. `regmean.py` and `train.py` make candidates from the train split.
- `search.py` decides which candidates to make, and `select.py` selects one by its scores on the validation split.
- `replay_file.py` and `momentum.py` serve `protect`: they store its samples, and hand its gradient to Adam.
"""
