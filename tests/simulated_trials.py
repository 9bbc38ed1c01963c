"""Tables of trials with a planted code for each day."""

import numpy as np
import pandas as pd
from scipy.stats import ortho_group

from pentimento.recordings.layout import Layout
from pentimento.recordings.recording import read_recordings

KEYS = {"phase_column": "day", "label_column": "stimulus"}


def ring(stimuli=12, neurons=40, radius=6.0, seed=0):
    """Mean responses (stimuli, neurons) on a circle, as for direction tuning."""
    angle = np.arange(stimuli) * 2 * np.pi / stimuli
    return radius * np.column_stack([np.cos(angle), np.sin(angle)]) @ rotation(neurons, seed)[:2]


def cloud(stimuli=8, neurons=200, radius=3.0, seed=0):
    """Mean responses with no structure."""
    return np.random.default_rng([seed, 7]).normal(size=(stimuli, neurons)) * radius / np.sqrt(neurons)


def rotation(neurons, seed):
    return ortho_group.rvs(neurons, random_state=seed)


def trials(codes, repeats=25, days=None, seed=0):
    rng, tables = np.random.default_rng(seed), []
    for day, code in zip(days or range(1, len(codes) + 1), codes, strict=True):
        stimulus = rng.permutation(np.repeat(np.arange(len(code)), repeats))
        responses = pd.DataFrame(code[stimulus] + rng.normal(size=(len(stimulus), code.shape[1])))
        tables.append(pd.DataFrame({"day": day, "stimulus": stimulus}).join(responses.round(4).add_prefix("n")))
    return pd.concat(tables, ignore_index=True)


def movement(codes, samples=300, seed=0):
    """A velocity (vx, vy) that each day's (2, neurons) code encodes."""
    rng, tables = np.random.default_rng(seed), []
    for day, code in enumerate(codes, 1):
        velocity = rng.normal(size=(samples, 2))
        responses = pd.DataFrame(velocity @ code + rng.normal(size=(samples, code.shape[1]))).add_prefix("n")
        tables.append(responses.assign(day=day, vx=velocity[:, 0], vy=100 * velocity[:, 1]))
    return pd.concat(tables, ignore_index=True)


def read(table, **options):
    """The one recording of a table, and its warnings as one text."""
    runs, notices = read_recordings(table, Layout.from_options(**{"objective": "classification"} | KEYS | options))
    (recording,) = runs.values()
    return recording, " ".join(map(str, notices + recording.notices))


def assert_same(actual, expected, names=True):
    for one, other in zip(actual.days, expected.days, strict=True):
        np.testing.assert_array_equal(one.responses, other.responses)
        np.testing.assert_array_equal(one.targets, other.targets)
        assert one.name == other.name or not names
