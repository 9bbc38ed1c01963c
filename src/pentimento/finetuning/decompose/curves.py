"""Score each example under the five readouts from which the decomposition follows.

Anthes et al. plot each readout over the course of training, so results call them curves.

| curve | hidden states | read by |
|---|---|---|
| `before` | the base model's | its own head |
| `live` | the fine-tuned model's | its own head |
| `continual` | the fine-tuned model's | the base model's head |
| `procrustes` | the fine-tuned model's | a rigid map, and then the base model's head |
| `diagnostic` | the fine-tuned model's | an affine map, and then the base model's head; or a new linear probe |

Every example is scored by maps and probes that were fitted on other documents.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from pentimento.common import Notice, notice
from pentimento.finetuning.cache import Tensors
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.decompose.maps import N_FOLDS, CrossFittedMaps, Moments
from pentimento.finetuning.metrics.predictions import Predictions
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.notices import Code

Curves: TypeAlias = dict[str, np.ndarray]
"""For each curve, an array of shape (n_examples,) with the sum of the scores of each example's targets."""

_MIN_TOKENS_PER_DIMENSION = 8
"""With fewer scored tokens for each hidden dimension, a map finds clearly less of the misalignment."""

_MIN_EXAMPLES_PER_CLASS = 15
"""With fewer examples for each class, a linear probe is too weak to tell what is still in the hidden states."""


def uses_linear_probe(corpus: Corpus) -> bool:
    """Tell whether the head chooses among classes, and so can be fitted anew. Otherwise an affine map is used."""
    return corpus.task in ("classes", "tags", "entities")


@torch.no_grad()
def compute_curves_with_map(
    base: Predictions, finetuned: Predictions, base_head: LinearHead, advance: Callable[[], None], *, same_head: bool
) -> Curves:
    """Compute the curves, with an affine map for `diagnostic`. One batch of hidden states is in memory at a time.

    Args:
        base: The base model's predictions on a corpus, with its hidden states.
        finetuned: The fine-tuned model's, on the same corpus.
        base_head: The base model's head.
        advance: Called after each batch.
        same_head: Whether fine-tuning left the head as it was. `continual` then equals `live`, and is not recomputed.
    """
    example_folds = _assign_folds(base.corpus, base_head)
    maps = _fit_maps(base, finetuned, base_head, example_folds)
    score = partial(base.metric.score, base_head)

    def score_batch(batch: Tensors) -> Tensors:
        hidden_states = batch["states"]
        targets = batch["targets"]
        fold_ids = example_folds[batch["examples"]]
        return {
            "continual": batch["scores"] if same_head else score(hidden_states, targets),
            "procrustes": score(maps.apply_rigid(hidden_states, fold_ids), targets),
            "diagnostic": score(maps.apply_affine(hidden_states, fold_ids), targets),
        }

    scores_by_batch: dict[str, list[Tensor]] = {"continual": [], "procrustes": [], "diagnostic": []}
    for index, batch in enumerate(finetuned.batches(example_folds.device)):
        batch_scores = finetuned.cache.get_or_compute(f"{index} mapped", partial(score_batch, batch))
        for curve, scores in batch_scores.items():
            scores_by_batch[curve].append(scores.clone())  # A copy does not keep the cache's file mapped.
        advance()
    return _collect_curves(base, finetuned, {curve: torch.cat(batches) for curve, batches in scores_by_batch.items()})


@torch.no_grad()
def compute_curves_with_probe(base: Predictions, finetuned: Predictions, base_head: LinearHead, seed: int) -> Curves:
    """Compute the curves, with a new linear probe for `diagnostic`.

    A probe may do better or worse than the head even if nothing was forgotten. So there is a sixth curve to compare it
    with, `probe_before`, which is a new probe on the base model's hidden states.
    """
    example_folds = _assign_folds(base.corpus, base_head)
    maps = _fit_maps(base, finetuned, base_head, example_folds)
    score = base.metric.score

    def load_all(predictions: Predictions, key: str) -> Tensor:
        return torch.tensor(predictions.concatenate(key)).to(example_folds.device)

    fold_ids = example_folds[load_all(base, "examples")]
    targets = load_all(base, "targets")
    base_states = load_all(base, "states")
    finetuned_states = load_all(finetuned, "states")

    def cross_validate_probe(hidden_states: Tensor) -> Tensor:
        scores = torch.empty_like(targets, dtype=torch.float32)
        for fold in range(N_FOLDS):
            is_test = fold_ids == fold
            probe = base_head.fit_probe(hidden_states[~is_test], targets[~is_test], seed)
            scores[is_test] = score(probe, hidden_states[is_test], targets[is_test])
        return scores

    target_scores = {
        "continual": score(base_head, finetuned_states, targets),
        "procrustes": score(base_head, maps.apply_rigid(finetuned_states, fold_ids), targets),
        "diagnostic": cross_validate_probe(finetuned_states),
        "probe_before": cross_validate_probe(base_states),
    }
    return _collect_curves(base, finetuned, target_scores)


def check_sample_sizes(corpora: Sequence[Corpus], head: LinearHead) -> list[Notice]:
    """Return a notice that names the corpora that are small for fitting a probe or a map, if there are any."""
    n_classes, hidden_size = head.weight.shape
    if uses_linear_probe(corpora[0]):
        code = Code.FEW_PER_CLASS
        min_targets = _MIN_EXAMPLES_PER_CLASS * n_classes
    else:
        code = Code.FEW_TOKENS
        min_targets = _MIN_TOKENS_PER_DIMENSION * hidden_size
    too_small = [corpus.name for corpus in corpora if corpus.n_targets.sum() < min_targets]
    return [notice(code, too_small, enough=min_targets)] if too_small else []


def _collect_curves(base: Predictions, finetuned: Predictions, target_scores: Tensors) -> Curves:
    """Sum each readout's scores by example, and put the two models' own curves first."""
    curves = {"before": base.compute_example_sums(), "live": finetuned.compute_example_sums()}
    for curve, scores in target_scores.items():
        curves[curve] = base.compute_example_sums(scores.cpu().numpy())
    return curves


def _assign_folds(corpus: Corpus, head: LinearHead) -> Tensor:
    """Give each example a fold, on the head's device. The examples of one document share theirs."""
    return torch.from_numpy(corpus.assign_splits([1] * N_FOLDS)).to(head.weight.device)


def _fit_maps(
    base: Predictions, finetuned: Predictions, base_head: LinearHead, example_folds: Tensor
) -> CrossFittedMaps:
    """Accumulate the moments of each fold over the batches, and fit the maps to them."""
    device = example_folds.device
    totals: dict[int, Moments] = {}
    for base_batch, finetuned_batch in zip(base.batches(device), finetuned.batches(device), strict=True):
        fold_ids = example_folds[base_batch["examples"]]
        for fold in range(N_FOLDS):
            in_fold = fold_ids == fold
            head_rows = _select_head_rows(base_head, base_batch["targets"][in_fold])
            moments = Moments.from_hidden_states(
                finetuned_batch["states"][in_fold], base_batch["states"][in_fold], head_rows
            )
            totals[fold] = totals[fold] + moments if fold in totals else moments
    return CrossFittedMaps(list(totals.values()))


def _select_head_rows(head: LinearHead, targets: Tensor) -> Tensor:
    """Select a row of the head for each target, such that the rows vary along the directions that the head reads."""
    weight = head.weight.detach()
    if not targets.is_floating_point():
        return weight[targets]

    # A regression head reads all its rows for every target. Cycle through them with both signs, since a single row
    # would have no variance.
    signed_rows = torch.stack([weight, -weight], 1).flatten(0, 1)  # (2 * n_outputs, hidden_size)
    return signed_rows[torch.arange(len(targets)) % len(signed_rows)]
