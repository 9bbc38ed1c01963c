"""Diagnose and repair a decoder of hand motions, on an armband that was worn on 30 days.

    git clone https://github.com/Suguru55/Wearable_Sensor_Long-term_sEMG_Dataset armband
    python examples/recordings.py armband

The data accompanies the paper "Are armband sEMG devices dense enough for long-term use?" (2020), under the Apache
licence 2.0. Each trial is reduced here to four standard EMG features for each of the eight electrodes.
"""

import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import pentimento


def features(signal):
    """Compute each electrode's mean absolute value, waveform length, zero crossings and slope sign changes."""
    slope = np.diff(signal, axis=0)
    kinds = {
        "mav": np.abs(signal).mean(0),
        "wl": np.abs(slope).sum(0),
        "zc": (signal[1:] * signal[:-1] < 0).sum(0),
        "ssc": (slope[1:] * slope[:-1] < 0).sum(0),
    }
    return {f"{kind}{number}": value for kind, values in kinds.items() for number, value in enumerate(values, 1)}


rows = []
for path in Path(sys.argv[1]).glob("data/*/day*/D*M*T*.csv"):
    day, motion, trial = map(int, re.findall(r"\d+", path.stem))
    keys = {"subject": path.parts[-3], "day": day, "trial": trial, "motion": motion}
    rows.append(keys | features(np.loadtxt(path, delimiter=",")))
table = pd.DataFrame(rows).sort_values(["subject", "day", "trial", "motion"]).drop(columns="trial")
table.to_parquet("armband.parquet", index=False)

columns = {"phase_column": "day", "label_column": "motion", "group_column": "subject", "blocks": 4}
result = pentimento.diagnose_trials(table, **columns)
print(result.final_split.to_series().round(3))
pentimento.write_report(result, "recordings.html")

repaired = pentimento.repair_trials(table, **columns, exemplars=1)
print(repaired[["continual", "repaired", "diagnostic"]].mean("session").to_dataframe().round(3))
pentimento.write_report(repaired, "recordings-repair.html")
