"""From scores to the split, the curves aligned to onset, and the usual metrics.

Every summary is a mean over tasks, so tasks are added one at a time, and only sums are kept. A task's scores are
(..., phases), with NaN where they are undefined; a leading axis carries bootstrap resamples.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from pentimento.common.decomposition import PARTS, SPLIT_CURVES, split_loss
from pentimento.common.intervals import mean_of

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


@dataclass(frozen=True)
class Curves:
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
        """How much worse the score is than at onset."""
        values = self.sign * self.scores[curve]
        return values[..., self.onset, None] - values

    def split(self) -> np.ndarray:
        """`PARTS` along a new first axis."""
        parts = split_loss(*map(self.loss, SPLIT_CURVES))
        return np.where(np.isnan(parts["lost"]), np.nan, np.stack(list(parts.values())))

    def summaries(self, times: np.ndarray) -> dict[str, np.ndarray]:
        """This task's share in every summary. `times` are the phases since onset that any task reaches."""
        parts, scores = self.split(), np.stack(list(self.scores.values()))
        own_classes = "live_within" if "joint" in self.scores else "live"
        found = {
            "final_split": self._at_end(parts),
            "mean_split": mean_of(parts[..., self.onset + 1 :]),
            "aligned_split": self._aligned(parts, times),
            "aligned": self._aligned(scores, times),
            "final_accuracy": self._at_end(scores),
            "edge": self.sign * (self.scores["diagnostic"] - self.scores["continual"])[..., self.onset],
            "head_change": self._at_end(self.loss(own_classes) - self.loss("continual")),
            "metrics": self._metrics(),
        }
        if "joint" in self.scores:
            # The loss over all classes seen is the loss within the task, plus new confusion.
            seen, within, continual = map(self.loss, ("live_seen", "live_within", "continual"))
            shared = np.stack([seen, within, seen - within, within - continual])
            found |= {"shared_split": self._at_end(shared), "aligned_shared_split": self._aligned(shared, times)}
        return found | self._against_baseline()

    def _against_baseline(self) -> dict[str, np.ndarray]:
        """The baseline is the probe just before onset where that was recorded, and otherwise the floor."""
        probe, earlier = self.scores["diagnostic"], self.recorded[self.recorded < self.onset]
        floor = np.broadcast_to(self.floor[..., None], probe.shape)
        before = np.broadcast_to(probe[..., earlier[-1:]] if earlier.size else np.nan, probe.shape)
        gain = self.sign * (probe - (before if earlier.size else floor))
        return {
            "floor": self._at_end(floor),
            "probe_before": self._at_end(before),
            "learning_added": self._at_end(np.broadcast_to(gain[..., self.onset, None], probe.shape)),
            "learning_kept": self._at_end(gain),
        }

    def _metrics(self) -> np.ndarray:
        """`METRICS` along a new first axis.

        Forgetting from onset is Avalanche's definition, and minus the backward transfer of Lopez-Paz and Ranzato.
        Forgetting from best is that of Chaudhry et al.: the best score before the last phase, against the last.
        """
        live, last = self.sign * self.scores["live"], self.recorded[-1]
        best = np.fmax.reduce(live[..., :last], axis=-1, initial=-np.inf)
        from_onset, from_best = self._at_end(self.loss("live")), self._at_end(best[..., None] - live)
        return np.stack([self.scores["live"][..., last], -from_onset, from_onset, from_best])

    def _at_end(self, values: np.ndarray) -> np.ndarray:
        """The last value, or NaN for a task with no phase after its onset."""
        last = self.recorded[-1]
        return values[..., last] if last > self.onset else np.full(values.shape[:-1], np.nan)

    def _aligned(self, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        shifted, start = np.full((*values.shape[:-1], len(times)), np.nan), -self.onset - times[0]
        shifted[..., start : start + values.shape[-1]] = values
        return shifted


class Summary:
    """Running means over tasks, of the curves `names`. `onsets` are all tasks' indices along the `phases`."""

    def __init__(self, names: Sequence[str], onsets: np.ndarray, phases: int) -> None:
        self._names, self._times = list(names), np.arange(-onsets.max(), phases - onsets.min())
        self._sums: dict[str, np.ndarray] = {}
        self._counts: dict[str, np.ndarray] = {}

    def add(self, curves: Curves) -> None:
        """Count one more task."""
        for name, values in curves.summaries(self._times).items():
            defined = ~np.isnan(values)
            self._sums[name] = self._sums.get(name, 0.0) + np.where(defined, values, 0)
            self._counts[name] = self._counts.get(name, 0) + defined.astype(np.int32)

    def means(self, *draw: str) -> xr.Dataset:
        """Every summary. If the scores were resamples, `draw` names their axis."""
        variables = {}
        for name, sums in self._sums.items():
            axes, counts = _AXES.get(name, ()), self._counts[name]
            variables[name] = (*axes[:1], *draw, *axes[1:]), sums / np.where(counts, counts, np.nan)
        labels = {"part": list(PARTS), "curve": self._names, "metric": list(METRICS), "t": self._times}
        return xr.Dataset(variables, labels | ({"shared_part": list(SHARED_PARTS)} if "joint" in self._names else {}))
