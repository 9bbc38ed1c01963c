"""Diagnose a model with a linear head. Only one of the two models is in memory at a time."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import xarray as xr

from pentimento.common import InputError, Notice, notice, stepper
from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.decompose import blocks
from pentimento.finetuning.decompose.curves import (
    Curves,
    check_sample_sizes,
    compute_curves_with_map,
    compute_curves_with_probe,
    uses_linear_probe,
)
from pentimento.finetuning.decompose.summary import summarise_new_data, summarise_old_data
from pentimento.finetuning.metrics import get_metrics
from pentimento.finetuning.metrics.predictions import Predictions
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.loading import count_added_tokens, release_model
from pentimento.finetuning.models.weights import MismatchError, WeightVersions, store_base_weights
from pentimento.finetuning.notices import Code
from pentimento.finetuning.pair import Job
from pentimento.finetuning.tasks.base import PredictorKind


def diagnose_predictors(
    job: Job, kind: PredictorKind, by_block: bool, finetuned_cache: DiskCache
) -> tuple[xr.Dataset, list[Notice]]:
    """Decompose what fine-tuning lost on the old data, and measure what it gained on the new data.

    Args:
        job: The two checkpoints and their data. Its cache holds what depends only on the base model.
        kind: The kind of model.
        by_block: Whether to attribute the damage to the model's blocks.
        finetuned_cache: Holds what depends on the fine-tuned model, so that the checkpoints of a run can share the
            rest.

    Returns:
        The variables of the result, and what to warn of.
    """
    diagnosis = _PredictorDiagnosis(job, by_block, finetuned_cache)

    base_head = diagnosis.run_base_model()
    diagnosis.release_model()

    diagnosis.run_finetuned_model(base_head)
    same_head = diagnosis.has_same_head(base_head)
    attribution = diagnosis.run_with_base_weights(base_head)
    diagnosis.release_model()

    curves = diagnosis.compute_curves(base_head, same_head=same_head)
    result = diagnosis.summarise(kind, curves, attribution)
    return result, diagnosis.notices + check_sample_sizes(job.old_data, base_head)


class _PredictorDiagnosis:
    """The steps of `diagnose_predictors`, and what they share.

    Predictions are kept on disk. A model is loaded only when a step finds something missing there, so a run that is
    resumed does not load a model that it has finished with.
    """

    def __init__(self, job: Job, by_block: bool, finetuned_cache: DiskCache) -> None:
        pair = job.pair
        probe_batch = job.old_data[0].make_trial_batch()
        self.job = job
        self.by_block = by_block
        self.finetuned_cache = finetuned_cache
        self.metric = get_metrics(job.old_data[0])[0]
        self.probe_batch = probe_batch
        self.weight_store = pair.make_store(job.cache)
        self.notices: list[Notice] = []

        self.is_relabelled = pair.labels_changed
        self.old_label_rows = pair.base_label_rows if self.is_relabelled else None
        # The base model cannot read new tokens or predict new classes. On the new data, the fine-tuned model with the
        # base weights then stands in for it.
        self.needs_stand_in = bool(job.new_data) and (self.is_relabelled or count_added_tokens(*pair.configs) > 0)
        self.needs_base_weights = by_block or self.needs_stand_in

        self.base_on_old, self.base_on_new = self._prepare_predictions("before", job.cache)
        self.finetuned_on_old, self.finetuned_on_new = self._prepare_predictions("after", finetuned_cache)

        self.load_model = functools.cache(lambda side: pair.load_predictor(side, probe_batch))
        self.n_block_passes = blocks.PASSES_PER_CORPUS * len(job.old_data) if by_block else 0
        self.advance = stepper(job.progress, self._count_progress_steps())

    def run_base_model(self) -> LinearHead:
        """Cache all that is needed of the base model, and return its head."""
        self._predict(self.base_on_old, "before", keep_hidden_states=True)
        if not self.needs_stand_in:
            self._predict(self.base_on_new, "before", keep_hidden_states=False)
        for predictions in self.base_on_old:
            _check_label_scale(predictions)

        base_head = LinearHead.from_cache(self.job.cache, lambda: self.load_model("before").head, self.job.pair.device)
        if self.needs_base_weights:
            store_base_weights(partial(self.load_model, "before"), self.probe_batch, self.weight_store)
        return base_head

    def run_finetuned_model(self, base_head: LinearHead) -> None:
        """Cache the fine-tuned model's predictions."""
        if self.is_relabelled:
            # If the fine-tuned head lacks some of the old classes, the base model's head is used on the old data.
            head = base_head if self.old_label_rows is None else None
            self.finetuned_on_old = [
                replace(predictions, label_rows=self.old_label_rows, head=head) for predictions in self.finetuned_on_old
            ]
        self._predict(self.finetuned_on_old, "after", keep_hidden_states=True)
        self._predict(self.finetuned_on_new, "after", keep_hidden_states=False)

    def has_same_head(self, base_head: LinearHead) -> bool:
        """Tell whether fine-tuning left the head as it was."""

        def compare_heads() -> Tensors:
            return {"is": torch.tensor(base_head.equals(self.load_model("after").head))}

        return bool(self.finetuned_cache.get_or_compute("same head", compare_heads)["is"])

    def run_with_base_weights(self, base_head: LinearHead) -> xr.Dataset | None:
        """Give the fine-tuned model the base weights, to stand in for the base model and to attribute the damage.

        This overwrites the fine-tuned weights in memory, so it comes after all that needs them.

        Returns:
            The damage by block, or None if it was not asked for or cannot be given.
        """
        weights = self._load_base_weights() if self.needs_base_weights else None
        if self.needs_stand_in:
            self._predict(self.base_on_new, "after", keep_hidden_states=False)

        if not self.by_block or weights is None or not weights.changed:
            for _ in range(self.n_block_passes):  # The progress bar has counted on these.
                self.advance()
            return None

        head = base_head if self.is_relabelled else None
        attribution = blocks.attribute_to_blocks(weights, self.job.old_data, head, self.advance)
        if not blocks.shares_add_up(attribution):
            self.notices.append(notice(Code.NO_BLOCKS, reason=blocks.DOES_NOT_ADD_UP))
            return None
        return attribution

    def release_model(self) -> None:
        """Free the model that is in memory."""
        release_model(self.load_model)

    def compute_curves(self, base_head: LinearHead, *, same_head: bool) -> list[Curves]:
        """Compute the curves of each old data set from the cached hidden states."""
        curves = []
        for base, finetuned in zip(self.base_on_old, self.finetuned_on_old, strict=True):
            if uses_linear_probe(self.job.old_data[0]):
                curves.append(compute_curves_with_probe(base, finetuned, base_head, self.job.data_config.seed))
            else:
                curves.append(compute_curves_with_map(base, finetuned, base_head, self.advance, same_head=same_head))
        return curves

    def summarise(self, kind: PredictorKind, curves: Sequence[Curves], attribution: xr.Dataset | None) -> xr.Dataset:
        """Gather the variables of the result."""
        seed = self.job.data_config.seed
        summaries = [summarise_old_data(curves, self.job.old_data, self.metric, seed)]
        if attribution is not None:
            summaries.append(attribution)

        details = [
            kind.compute_details(base, finetuned, self.job.pair.preprocessing["before"])
            for base, finetuned in zip(self.base_on_old, self.finetuned_on_old, strict=True)
        ]
        summaries.append(xr.concat(details, "data"))

        for base, finetuned in zip(self.base_on_new, self.finetuned_on_new, strict=True):
            summaries.append(
                summarise_new_data(
                    base.compute_example_sums(),
                    finetuned.compute_example_sums(),
                    finetuned.corpus,
                    finetuned.metric,
                    seed,
                )
            )
        return xr.merge(summaries, compat="no_conflicts", join="exact")

    def _prepare_predictions(self, side: str, cache: DiskCache) -> tuple[list[Predictions], list[Predictions]]:
        """Set up where one model's predictions on the old data and on the new data are kept. Nothing is run yet."""
        on_old = [
            Predictions(corpus, cache / f"{side} on old {index}", self.metric)
            for index, corpus in enumerate(self.job.old_data)
        ]
        on_new = [Predictions(corpus, cache / f"{side} on new", get_metrics(corpus)[0]) for corpus in self.job.new_data]
        return on_old, on_new

    def _count_progress_steps(self) -> int:
        n_old_batches = sum(len(corpus.plan_batches()) for corpus in self.job.old_data)
        n_new_batches = sum(len(corpus.plan_batches()) for corpus in self.job.new_data)
        n_mapped_batches = 0 if uses_linear_probe(self.job.old_data[0]) else n_old_batches
        return 2 * (n_old_batches + n_new_batches) + n_mapped_batches + self.n_block_passes

    def _predict(self, all_predictions: Sequence[Predictions], side: str, *, keep_hidden_states: bool) -> None:
        for predictions in all_predictions:
            predictions.run(partial(self.load_model, side), self.advance, states=keep_hidden_states)

    def _load_base_weights(self) -> WeightVersions | None:
        """Load the base weights into the fine-tuned model. Return None if they do not fit and can be done without."""
        try:
            finetuned = self.load_model("after")
            return WeightVersions.from_finetuned(
                finetuned, self.probe_batch, self.weight_store, new_head=self.is_relabelled
            )
        except MismatchError as error:
            if self.needs_stand_in:
                raise
            self.notices.append(notice(Code.NO_BLOCKS, reason=str(error)))
            return None


def _check_label_scale(base: Predictions) -> None:
    """Refuse labels on which the base model does worse than a constant, since its scores are then on another scale."""
    mean_score = base.compute_example_sums().sum() / base.corpus.n_targets.sum()
    if base.metric.terms.is_below_constant(mean_score):
        raise InputError(
            f"On {base.corpus.name} the base model does worse than a constant prediction, so it is not on the "
            "labels' scale. For a reranker, give relevance as 0 or 1. Or leave the labels out, to compare with the "
            "base model's own scores."
        )
