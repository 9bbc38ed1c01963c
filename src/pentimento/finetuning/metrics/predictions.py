"""What one model made of a corpus, batch by batch, on disk: its states, and its own scores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pentimento.common import InputError
from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.data.corpus import Batch, Corpus
from pentimento.finetuning.metrics.base import Metric
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.predictor import Predictor


@dataclass(frozen=True)
class Predictions:
    """If the model numbers the targets in its own way, `rows` has its head's row for each.

    `head` stands in for one that has not got them.
    """

    corpus: Corpus
    cache: DiskCache
    measure: Metric
    rows: Tensor | None = None
    head: LinearHead | None = None

    def run(
        self, predictor: Callable[[], Predictor], step: Callable[[], None], *, states: bool = True
    ) -> "Predictions":
        """Run the model on each batch that is not there yet. `states=False` keeps the scores alone."""
        for at, places in enumerate(self.corpus.plan_batches()):
            if not self.cache.has(str(at)):
                self.cache.put(str(at), self._observed(predictor(), self.corpus.batch(places), states))
            step()
        return self

    def batches(self, device: str | torch.device = "cpu") -> Iterator[Tensors]:
        """Each has `examples`, `targets`, `scores`, and `states` if they were kept."""
        for at in range(len(self.corpus.plan_batches())):
            yield {key: each.to(device) for key, each in self._upgraded(self.cache.get(str(at))).items()}

    def all(self, key: str) -> np.ndarray:
        """One value for each target, in the order of the batches."""
        parts = (each[key] for each in self.batches())
        return np.concatenate([(each.float() if each.is_floating_point() else each).numpy().copy() for each in parts])

    def by_example(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._examples, values, len(self.corpus))

    def totals(self, scores: np.ndarray | None = None) -> np.ndarray:
        """The measure's sum for each example, from the model's own scores or from others."""
        return self.measure.sums(self.corpus, self._examples, self.all("scores") if scores is None else scores)

    @cached_property
    def _examples(self) -> np.ndarray:
        return self.all("examples")

    @torch.no_grad()
    def _observed(self, predictor: Predictor, batch: Batch, keep_states: bool) -> Tensors:
        states = predictor.hidden_states(batch)
        if not states.isfinite().all():
            raise InputError(f"A model gives NaN or infinite states on {self.corpus.name}.")
        head = self.head or (predictor.head if self.rows is None else predictor.head.led_by(self.rows))
        scores = self.measure.score(head, states, batch.targets.to(states.device))
        found = {"examples": torch.from_numpy(batch.examples), "targets": batch.targets, "scores": scores}
        return found | ({"states": states} if keep_states else {})

    def _upgraded(self, batch: Tensors) -> Tensors:
        """Version 1 of the work has a classifier's answers, or else losses."""
        if "answers" in batch:
            wanted = batch["targets"] if self.rows is None else self.rows[batch["targets"]]
            return batch | {"scores": (batch["answers"] == wanted).float()}
        return batch | {"scores": batch["losses"]} if "losses" in batch else batch
