"""From accuracies to the split, the curves aligned to onset, and the usual metrics.

`accuracy` maps each curve to an array (..., tasks, phases), with NaN where it is undefined; leading axes
carry bootstrap resamples. `onsets` gives the index of each task's onset along the phases.
"""

from collections.abc import Mapping

import numpy as np

PARTS = ("lost", "rigid", "deformation", "forgotten")
SHARED_PARTS = ("lost", "within", "confusion", "head_change")
METRICS = ("average_accuracy", "backward_transfer", "forgetting_from_onset", "forgetting_from_best")

Accuracy = Mapping[str, np.ndarray]


def split(accuracy: Accuracy, onsets: np.ndarray) -> np.ndarray:
    """`PARTS` along a new first axis. The last three add up to the first, and none is clipped."""
    continual, procrustes, diagnostic = (
        _loss(accuracy[name], onsets) for name in ("continual", "procrustes", "diagnostic")
    )
    parts = np.stack([continual, continual - procrustes, procrustes - diagnostic, diagnostic])
    return np.where(np.isnan(continual), np.nan, parts)


def shared_split(accuracy: Accuracy, onsets: np.ndarray) -> np.ndarray:
    """`SHARED_PARTS`: the loss over all classes seen is the loss `within` the task plus new `confusion` between tasks.

    `head_change` is how much of `within` comes from the head having moved; the rest of it is `split`'s `lost`.
    """
    seen, within, continual = (_loss(accuracy[name], onsets) for name in ("live_seen", "live_within", "continual"))
    return np.stack([seen, within, seen - within, within - continual])


def at_end(values: np.ndarray, onsets: np.ndarray) -> np.ndarray:
    """The mean over tasks of each one's last value, leaving out those with no phase after their onset."""
    last = _last_phase(values)
    return mean_of(np.where(last > onsets, _at(values, last), np.nan))


def after_onset(values: np.ndarray, onsets: np.ndarray) -> np.ndarray:
    """The mean over the phases after onset within each task, then over tasks."""
    return mean_of(mean_of(np.where(np.arange(values.shape[-1]) > onsets[:, None], values, np.nan)))


def aligned(values: np.ndarray, onsets: np.ndarray) -> np.ndarray:
    """The mean over tasks at each t from −max(onsets) to phases − 1 − min(onsets): (..., t)."""
    phases, latest = values.shape[-1], onsets.max()
    shifted = np.full((*values.shape[:-2], phases + latest - onsets.min(), len(onsets)), np.nan)
    for task, onset in enumerate(onsets):
        shifted[..., latest - onset : latest - onset + phases, task] = values[..., task, :]
    return mean_of(shifted)


def edge(accuracy: Accuracy, onsets: np.ndarray) -> np.ndarray:
    """How much better than the network's own head the probe already is at onset."""
    return mean_of(_at(accuracy["diagnostic"] - accuracy["continual"], onsets))


def metrics(live: np.ndarray, onsets: np.ndarray) -> np.ndarray:
    """`METRICS` along a new first axis.

    Forgetting from onset is Avalanche's definition, and minus the backward transfer of Lopez-Paz and Ranzato.
    Forgetting from best is that of Chaudhry et al.: the best accuracy before the last phase, minus the last.
    """
    last = _last_phase(live)
    earlier = np.where(np.arange(live.shape[-1]) < last[:, None], live, np.nan)
    from_onset = at_end(_loss(live, onsets), onsets)
    from_best = at_end(np.fmax.reduce(earlier, axis=-1)[..., None] - live, onsets)
    return np.stack([mean_of(_at(live, last)), -from_onset, from_onset, from_best])


def mean_of(values: np.ndarray) -> np.ndarray:
    """The mean of the defined values along the last axis; NaN if there are none."""
    count = (~np.isnan(values)).sum(-1)
    return np.nansum(values, -1) / np.where(count, count, np.nan)


def _at(values: np.ndarray, phases: np.ndarray) -> np.ndarray:
    return values[..., np.arange(len(phases)), phases]


def _loss(values: np.ndarray, onsets: np.ndarray) -> np.ndarray:
    return _at(values, onsets)[..., None] - values


def _last_phase(values: np.ndarray) -> np.ndarray:
    defined = ~np.isnan(values.reshape(-1, *values.shape[-2:])[0])
    return defined.shape[1] - 1 - defined[:, ::-1].argmax(1)
