"""Summarise the tasks' scores: the decomposition, the curves aligned to onset, and the usual metrics.

Every summary is a mean over tasks, so tasks are added one at a time, and only sums are kept. A task's scores are
(..., phases), with NaN where they are undefined; a leading axis carries bootstrap resamples.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from pentimento.common.decomposition import DECOMPOSITION_CURVES, PARTS, decompose_loss
from pentimento.common.intervals import nanmean

SHARED_PARTS = ("lost", "within", "confusion", "head_change")
METRICS = ("average_accuracy", "backward_transfer", "forgetting_from_onset", "forgetting_from_best")
_AXES = {
    "final_split": ("part",),
    "mean_split": ("part",),
    "aligned_split": ("part", "t"),
    "aligned": ("curve", "t"),
    "final_accuracy": ("curve",),
    "metrics": ("metric",),
    "shared_split": ("shared_part",),
    "aligned_shared_split": ("shared_part", "t"),
}


def compute_metrics(scores: np.ndarray, onset: int, last: int, sign: int) -> np.ndarray:
    """Compute one task's `METRICS` along a new first axis, from its scores by phase and two indices into those.

    Forgetting from onset is Avalanche's definition, and minus the backward transfer of Lopez-Paz and Ranzato.
    Forgetting from best is that of Chaudhry et al.: the best score before the last phase, against the last.
    """
    final = scores[..., last]
    if last <= onset:
        return np.stack([final, *np.full((3, *final.shape), np.nan)])
    best = np.fmax.reduce(sign * scores[..., :last], axis=-1)
    from_onset = sign * scores[..., onset] - sign * final
    return np.stack([final, -from_onset, from_onset, best - sign * final])


@dataclass(frozen=True)
class TaskCurves:
    """One learned task's `scores` by curve, its `floor`, and the index of its `onset` along the phases.

    `sign` is −1 if lower is better; a loss is positive either way.
    """

    scores: Mapping[str, np.ndarray]
    floor: np.ndarray
    onset: int
    sign: int = 1

    @property
    def recorded(self) -> np.ndarray:
        """The indices of the phases that have the task's features."""
        probe = self.scores["diagnostic"]
        return np.flatnonzero(~np.isnan(probe.reshape(-1, probe.shape[-1])[0]))

    def loss(self, curve: str) -> np.ndarray:
        """Compute how much worse a curve's score is than at onset, (..., phases)."""
        values = self.sign * self.scores[curve]
        return values[..., self.onset, None] - values

    def split(self) -> np.ndarray:
        """Decompose the loss into `PARTS`, along a new first axis."""
        parts = decompose_loss(*map(self.loss, DECOMPOSITION_CURVES))
        return np.where(np.isnan(parts["lost"]), np.nan, np.stack(list(parts.values())))

    def summarize(self, times: np.ndarray) -> dict[str, np.ndarray]:
        """Compute this task's share in every summary. `times` are the phases since onset that any task reaches."""
        parts = self.split()
        scores = np.stack(list(self.scores.values()))
        within_task_curve = "live_within" if "joint" in self.scores else "live"
        summaries = {
            "final_split": self._get_final(parts),
            "mean_split": nanmean(parts[..., self.onset + 1 :]),
            "aligned_split": self._align_to_onset(parts, times),
            "aligned": self._align_to_onset(scores, times),
            "final_accuracy": self._get_final(scores),
            "edge": self.sign * (self.scores["diagnostic"] - self.scores["continual"])[..., self.onset],
            "head_change": self._get_final(self.loss(within_task_curve) - self.loss("continual")),
            "metrics": compute_metrics(self.scores["live"], self.onset, self.recorded[-1], self.sign),
        }
        if "joint" in self.scores:
            # The loss over all classes seen is the loss within the task, plus new confusion.
            seen = self.loss("live_seen")
            within = self.loss("live_within")
            continual = self.loss("continual")
            shared = np.stack([seen, within, seen - within, within - continual])
            summaries |= {
                "shared_split": self._get_final(shared),
                "aligned_shared_split": self._align_to_onset(shared, times),
            }
        return summaries | self._compare_with_baseline()

    def _compare_with_baseline(self) -> dict[str, np.ndarray]:
        """Compare the probe with its score just before onset where that was recorded, and otherwise with the floor."""
        probe = self.scores["diagnostic"]
        floor = np.broadcast_to(self.floor[..., None], probe.shape)
        phases_before_onset = self.recorded[self.recorded < self.onset]
        if phases_before_onset.size:
            probe_before = np.broadcast_to(probe[..., phases_before_onset[-1:]], probe.shape)
            baseline = probe_before
        else:
            probe_before = np.broadcast_to(np.nan, probe.shape)
            baseline = floor
        gain = self.sign * (probe - baseline)
        return {
            "floor": self._get_final(floor),
            "probe_before": self._get_final(probe_before),
            "learning_added": self._get_final(np.broadcast_to(gain[..., self.onset, None], probe.shape)),
            "learning_kept": self._get_final(gain),
        }

    def _get_final(self, values: np.ndarray) -> np.ndarray:
        """Return the last value, or NaN for a task with no phase after its onset."""
        last = self.recorded[-1]
        return values[..., last] if last > self.onset else np.full(values.shape[:-1], np.nan)

    def _align_to_onset(self, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        shifted = np.full((*values.shape[:-1], len(times)), np.nan)
        start = -self.onset - times[0]
        shifted[..., start : start + values.shape[-1]] = values
        return shifted


class RunningSummary:
    """Running means over tasks, of the curves `names`. `onsets` are all tasks' indices along the `phases`."""

    def __init__(self, names: Sequence[str], onsets: np.ndarray, phases: int) -> None:
        self._names = list(names)
        self._times = np.arange(-onsets.max(), phases - onsets.min())
        self._sums: dict[str, np.ndarray] = {}
        self._counts: dict[str, np.ndarray] = {}

    def add(self, curves: TaskCurves) -> None:
        """Count one more task."""
        for name, values in curves.summarize(self._times).items():
            defined = ~np.isnan(values)
            self._sums[name] = self._sums.get(name, 0.0) + np.where(defined, values, 0)
            self._counts[name] = self._counts.get(name, 0) + defined.astype(np.int32)

    def means(self, *draw: str) -> xr.Dataset:
        """Return every summary. If the scores were resamples, `draw` names their axis."""
        variables = {}
        for name, sums in self._sums.items():
            axes = _AXES.get(name, ())
            dims = (*axes[:1], *draw, *axes[1:])
            counts = self._counts[name]
            variables[name] = (dims, sums / np.where(counts, counts, np.nan))
        coords = {"part": list(PARTS), "curve": self._names, "metric": list(METRICS), "t": self._times}
        if "joint" in self._names:
            coords["shared_part"] = list(SHARED_PARTS)
        return xr.Dataset(variables, coords)
