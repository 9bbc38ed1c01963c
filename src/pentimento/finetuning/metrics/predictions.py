"""One model's hidden states and scores on a corpus, cached on disk batch by batch."""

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
from pentimento.finetuning.models.onednn import onednn_linear_layers
from pentimento.finetuning.models.predictor import Predictor


@dataclass(frozen=True)
class Predictions:
    """One model's hidden states and scores on a corpus. `run` computes them, and the other methods read them from disk.

    Attributes:
        corpus: The examples that the model is run on.
        cache: Where each batch's results are stored, under the batch's number.
        metric: The metric that scores the model's predictions.
        label_rows: The head's row for each of the corpus's labels, if the model numbers them differently.
        head: A head to use instead of the model's own, if that does not have the corpus's labels.
    """

    corpus: Corpus
    cache: DiskCache
    metric: Metric
    label_rows: Tensor | None = None
    head: LinearHead | None = None

    def run(
        self, load_predictor: Callable[[], Predictor], step: Callable[[], None], *, states: bool = True
    ) -> "Predictions":
        """Run the model on each batch that is not cached yet, and return `self`.

        Args:
            load_predictor: Returns the model. It is not called if every batch is cached.
            step: Called after each batch, to report progress.
            states: Whether to store the hidden states as well as the scores.
        """
        for batch_number, example_indices in enumerate(self.corpus.plan_batches()):
            if not self.cache.has(str(batch_number)):
                outputs = self._predict_batch(load_predictor(), self.corpus.make_batch(example_indices), states)
                self.cache.put(str(batch_number), outputs)
            step()
        return self

    def batches(self, device: str | torch.device = "cpu") -> Iterator[Tensors]:
        """Yield each batch's tensors, which all have one row for each target.

        They are "examples" (the index of the target's example), "targets", "scores" and, if they were stored, "states".
        """
        n_batches = len(self.corpus.plan_batches())
        for batch_number in range(n_batches):
            outputs = self.cache.get(str(batch_number))
            yield {key: tensor.to(device) for key, tensor in outputs.items()}

    def concatenate(self, key: str) -> np.ndarray:
        """Concatenate one of the tensors of `batches` over all batches, in their order."""
        arrays = []
        for outputs in self.batches():
            tensor = outputs[key]
            if tensor.is_floating_point():
                tensor = tensor.float()  # NumPy has no bfloat16.
            arrays.append(tensor.numpy().copy())  # A view would keep the batch's whole file in memory.
        return np.concatenate(arrays)

    def sum_by_example(self, values: np.ndarray) -> np.ndarray:
        """Add up values of shape (n_targets,), in the order of the batches, to shape (n_examples,)."""
        return np.bincount(self._example_indices, weights=values, minlength=len(self.corpus))

    def compute_example_sums(self, scores: np.ndarray | None = None) -> np.ndarray:
        """Compute the metric's sum for each example, from `scores` or by default from the model's own."""
        if scores is None:
            scores = self.concatenate("scores")
        return self.metric.sum_by_example(self.corpus, self._example_indices, scores)

    @cached_property
    def _example_indices(self) -> np.ndarray:
        return self.concatenate("examples")

    @torch.no_grad()
    def _predict_batch(self, predictor: Predictor, batch: Batch, keep_hidden_states: bool) -> Tensors:
        with onednn_linear_layers(predictor.model):
            hidden_states = predictor.hidden_states(batch)  # (n_targets, hidden_size)
        if not hidden_states.isfinite().all():
            raise InputError(f"A model gives NaN or infinite hidden states on {self.corpus.name}.")
        head = self._select_head(predictor)
        outputs = {
            "examples": torch.from_numpy(batch.example_indices),
            "targets": batch.targets,
            "scores": self.metric.score(head, hidden_states, batch.targets.to(hidden_states.device)),
        }
        if keep_hidden_states:
            outputs["states"] = hidden_states
        return outputs

    def _select_head(self, predictor: Predictor) -> LinearHead:
        """Return a head whose rows are numbered as the corpus's labels are."""
        if self.head is not None:
            return self.head
        if self.label_rows is not None:
            return predictor.head.move_rows_first(self.label_rows)
        return predictor.head
