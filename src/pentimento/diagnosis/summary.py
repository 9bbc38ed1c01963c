"""From scores to the split, the curves aligned to onset, and the usual metrics.

Each array is (..., tasks, phases), with NaN where it is undefined; a leading axis carries bootstrap resamples.
`onsets` gives the index of each task's onset along the phases.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from pentimento.core.intervals import mean_of
from pentimento.diagnosis.split import PARTS, SPLIT_CURVES, split_loss

SHARED_PARTS = ("lost", "within", "confusion", "head_change")
METRICS = ("average_accuracy", "backward_transfer", "forgetting_from_onset", "forgetting_from_best")


@dataclass(frozen=True)
class Curves:
    """The learned tasks' `scores` by curve. `sign` is −1 if lower is better; a loss is positive either way."""

    scores: Mapping[str, np.ndarray]
    onsets: np.ndarray
    sign: int = 1

    def loss(self, curve: str) -> np.ndarray:
        """How much worse each task's score is than at its onset."""
        values = self.sign * self.scores[curve]
        return _at(values, self.onsets)[..., None] - values

    def split(self) -> np.ndarray:
        """`PARTS` along a new first axis."""
        parts = split_loss(*map(self.loss, SPLIT_CURVES))
        return np.where(np.isnan(parts["lost"]), np.nan, np.stack(list(parts.values())))

    def shared_split(self) -> np.ndarray:
        """`SHARED_PARTS`: the loss over all classes seen is the loss `within` the task plus new `confusion`.

        `head_change` is how much of `within` comes from the head having moved; the rest of it is `split`'s `lost`.
        """
        seen, within, continual = map(self.loss, ("live_seen", "live_within", "continual"))
        return np.stack([seen, within, seen - within, within - continual])

    def edge(self) -> np.ndarray:
        """How much better than the network's own head the probe already is at onset."""
        return self.sign * mean_of(_at(self.scores["diagnostic"] - self.scores["continual"], self.onsets))

    def metrics(self) -> np.ndarray:
        """`METRICS` along a new first axis.

        Forgetting from onset is Avalanche's definition, and minus the backward transfer of Lopez-Paz and Ranzato.
        Forgetting from best is that of Chaudhry et al.: the best score before the last phase, against the last.
        """
        live = self.sign * self.scores["live"]
        last = _last_phase(live)
        earlier = np.where(np.arange(live.shape[-1]) < last[:, None], live, np.nan)
        from_onset = at_end(self.loss("live"), self.onsets)
        from_best = at_end(np.fmax.reduce(earlier, axis=-1)[..., None] - live, self.onsets)
        return np.stack([mean_of(_at(self.scores["live"], last)), -from_onset, from_onset, from_best])


def summarise(curves: Curves) -> xr.Dataset:
    """Every summary over tasks. Resamples come out along the axis `draw`."""
    onsets, live = curves.onsets, curves.scores["live"]
    draw = ("draw",) * (live.ndim - 2)
    parts, scores = curves.split(), np.stack(list(curves.scores.values()))
    result = xr.Dataset(
        {
            "final_split": (("part", *draw), at_end(parts, onsets)),
            "mean_split": (("part", *draw), after_onset(parts, onsets)),
            "aligned_split": (("part", *draw, "t"), aligned(parts, onsets)),
            "aligned": (("curve", *draw, "t"), aligned(scores, onsets)),
            "final_accuracy": (("curve", *draw), at_end(np.where(np.isnan(live), np.nan, scores), onsets)),
            "edge": (draw, curves.edge()),
            "metrics": (("metric", *draw), curves.metrics()),
        },
        {"part": list(PARTS), "curve": list(curves.scores), "metric": list(METRICS)},
    )
    if "joint" in curves.scores:
        result["shared_split"] = ("shared_part", *draw), at_end(curves.shared_split(), onsets)
        result = result.assign_coords(shared_part=list(SHARED_PARTS))
    return result.assign_coords(t=np.arange(result.sizes["t"]) - onsets.max())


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


def _at(values: np.ndarray, phases: np.ndarray) -> np.ndarray:
    return values[..., np.arange(len(phases)), phases]


def _last_phase(values: np.ndarray) -> np.ndarray:
    defined = ~np.isnan(values.reshape(-1, *values.shape[-2:])[0])
    return defined.shape[1] - 1 - defined[:, ::-1].argmax(1)
