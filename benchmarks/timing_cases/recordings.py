"""Neural recordings: diagnosis, recalibration and decoding."""

from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import pentimento
from timing_cases import SEED, Workload, case

COLUMNS = {"phase_column": "day", "label_column": "stimulus"}
FLAGS = ["--phase-column", "day", "--label-column", "stimulus"]
CROSS_VALIDATION = "five-fold `LogisticRegression` on each day, with no tuning"


@cache
def make_trials(large: bool) -> tuple[Any, str]:
    from limits import trials_of

    stimuli, channels = (100, 400) if large else (8, 60)
    table = trials_of(stimuli, channels, SEED).reset_index(drop=True)
    return table, f"2 days, {stimuli} stimuli, {channels} channels"


def save_trials(table: Any, folder: Path) -> Path:
    path = folder / "trials.parquet"
    table.to_parquet(path)
    return path


def split_days(table: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each day's responses and labels."""
    return [(day.filter(regex=r"^n\d").to_numpy(), day["stimulus"].to_numpy()) for _, day in table.groupby("day")]


def cross_validate(table: Any) -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score

    for responses, labels in split_days(table):
        cross_val_score(LogisticRegression(), responses, labels, cv=5)


@case
def diagnose_trials(large: bool, folder: Path) -> Workload:
    table, description = make_trials(large)
    call = partial(pentimento.diagnose_trials, table, **COLUMNS)
    command = ["diagnose", save_trials(table, folder), *FLAGS, "--out", folder / "out"]
    return Workload(description, CROSS_VALIDATION, partial(cross_validate, table), call, command)


@case
def repair_trials(large: bool, folder: Path) -> Workload:
    table, description = make_trials(large)
    call = partial(pentimento.repair_trials, table, exemplars=1, **COLUMNS)
    command = ["repair", save_trials(table, folder), *FLAGS, "--exemplars", 1, "--out", folder / "out"]
    return Workload(description, CROSS_VALIDATION, partial(cross_validate, table), call, command)


@case
def decode_trials(large: bool, folder: Path) -> Workload:
    import pandas as pd
    from sklearn.linear_model import LogisticRegression

    table, _ = make_trials(False)
    decoders = folder / "result.nc"
    pentimento.save_result(pentimento.repair_trials(table, exemplars=1, **COLUMNS), decoders)
    peer = LogisticRegression().fit(*split_days(table)[1])

    n_trials = 100_000 if large else 200
    channels = table.filter(regex=r"^n\d").columns
    responses = np.random.default_rng(SEED).normal(size=(n_trials, len(channels)))
    path = save_trials(pd.DataFrame(responses, columns=channels).assign(day=1), folder)
    return Workload(
        f"{n_trials:,} trials, {len(channels)} channels",
        "`read_parquet` and scikit-learn's `predict_proba`",
        lambda: peer.predict_proba(pd.read_parquet(path)[channels].to_numpy()),
        partial(pentimento.decode_trials, decoders, path),
        ["decode", decoders, path, "--out", folder / "out"],
    )


@case
def trial_table(large: bool, folder: Path) -> Workload:
    import pandas as pd

    n_days, n_trials, n_cells = (10, 2000, 1000) if large else (2, 100, 50)
    responses = list(np.random.default_rng(SEED).normal(size=(n_days, n_trials, n_cells)))
    labels = [np.arange(n_trials) % 8] * n_days
    return Workload(
        f"{n_days} days, {n_trials:,} trials each, {n_cells:,} cells",
        "`pandas.concat`",
        lambda: pd.concat(pd.DataFrame(responses[day]).assign(day=day, label=labels[day]) for day in range(n_days)),
        partial(pentimento.trial_table, responses, labels),
    )
