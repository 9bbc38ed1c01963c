"""Diagnose drift in a simulated recording: 60 neurons, tuned to 12 directions, on four days.

The code turns a little further each day, which is rigid change. On the last day it also fades.
"""

import numpy as np
import pandas as pd
from scipy.linalg import expm

import pentimento

rng = np.random.default_rng(0)
preferred = rng.uniform(0, 2 * np.pi, 60)
spin = rng.normal(size=(60, 60)) / 11

days = []
for day, turn, gain in [(1, 0.0, 2.0), (2, 0.5, 2.0), (5, 1.2, 2.0), (10, 2.0, 1.2)]:
    direction = rng.permutation(np.repeat(np.arange(0, 360, 30), 30))
    tuning = gain * np.cos(np.radians(direction)[:, None] - preferred)
    responses = tuning @ expm(turn * (spin - spin.T)) + rng.normal(size=tuning.shape)
    trials = pd.DataFrame(responses).add_prefix("neuron_")
    days.append(trials.assign(day=day, stimulus=direction, speed=rng.gamma(2, 5, len(trials))))
pd.concat(days).to_csv("trials.csv", index=False)

result = pentimento.diagnose_trials("trials.csv", phase_column="day", label_column="stimulus", ignore_columns=["speed"])
print(result.final_split.to_series().round(2))
pentimento.write_report(result, "recordings.html")
