"""Distillation from cached teachers, and the selection of a repair.

- `reference.py` caches a teacher's predictions, and `loss.py` compares a student with them. `protect` uses both too.
- `replay.py` gives a repair its data. `train.py` makes candidates from the train split, with `regression.py`,
  `regmean.py` and `layers.py`. `preferences.py` adapts the splits to pairs. A classifier also gets a head of its
  own from `new_head.py`.
- `search.py` decides which candidates to make, and `select.py` selects one by its scores on the validation split.
- `scoring.py` scores a model on a split, `texts.py` scores an encoder-decoder's texts, and `summary.py` reports.
- `replay_file.py` and `momentum.py` serve `protect`: they store its samples, and hand its gradient to Adam.
"""
