"""What happened between the reference day and one other.

Every score has a `baseline`: what the same steps give with the reference day in the other's place. A curve's loss is
the difference, so the cost of fitting a map, or of having fewer trials, is not taken for drift.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xarray as xr

from pentimento.common.linear import draw_ranks_in_groups
from pentimento.recordings.alignment import (
    ConditionedTrials,
    align_rigidly,
    assign_conditions,
    compute_geometry_p,
    match_channel_statistics,
)
from pentimento.recordings.pairs import Trials
from pentimento.recordings.training import DecoderTrainer

CURVES = ("continual", "offset_gain", "procrustes", "diagnostic")
# A rotation is trusted only if alignment recovers this fraction of the score after a known rotation,
_MIN_RECOVERY = 0.8
# and the two days' geometry agrees at this level of significance.
_MAX_P = 0.01
# Without a rotation, a shift explains the misalignment if it leaves no more than this loss, or this fraction of it.
_NEGLIGIBLE_LOSS = 0.02
_NEGLIGIBLE_FRACTION = 0.1


class Curve(NamedTuple):
    """A score for each block of time: on the other day, and with no drift."""

    score: np.ndarray
    baseline: np.ndarray

    @property
    def loss(self) -> np.ndarray:
        """The loss in each block."""
        return self.baseline - self.score


class _TrainMasks(NamedTuple):
    """For each block, each day's training trials. Both days have the same number of each stimulus."""

    reference: list[np.ndarray]
    other: list[np.ndarray]


def measure_drift(reference: Trials, other: Trials, trainer: DecoderTrainer) -> xr.Dataset:
    """Compute `CURVES` by block, their `baseline`, and the two checks on a rotation.

    `procrustes` is NaN if a rotation cannot be trusted and a mere shift does not account for the misalignment.
    """
    decoders = trainer.fit_per_block(reference)
    baseline = trainer.score_blocks(decoders, reference, weighted_as=other)
    target, source = assign_conditions(reference, other, trainer.seed)

    def score_responses(responses: np.ndarray) -> Curve:
        return Curve(trainer.score_blocks(decoders, other, weighted_as=other, responses=responses), baseline)

    continual = score_responses(other.responses)
    shifted = score_responses(match_channel_statistics(source, target, gain=False))
    rescaled = score_responses(match_channel_statistics(source, target, gain=True))
    train_masks = _draw_equal_training_sets(reference, other, trainer.seed)
    diagnostic = _score_own_decoder(reference, other, train_masks, trainer)

    rotated, recovery = _score_rotation(reference, other, source, target, train_masks, baseline, trainer)
    geometry_p = compute_geometry_p(*_scale_channels(target, source, reference, trainer), trainer.seed)
    if recovery >= _MIN_RECOVERY and geometry_p <= _MAX_P:
        procrustes = _select_best(continual, shifted, rotated)
    else:
        procrustes = _select_best(continual, shifted)
        misalignment = (continual.loss - diagnostic.loss).mean()
        unexplained = (procrustes.loss - diagnostic.loss).mean()
        if unexplained > max(_NEGLIGIBLE_LOSS, _NEGLIGIBLE_FRACTION * min(misalignment, 1)):
            unknown = np.full_like(baseline, np.nan)
            procrustes = Curve(unknown, unknown)

    curves = {
        "continual": continual,
        "offset_gain": _select_best(continual, shifted, rescaled),
        "procrustes": procrustes,
        "diagnostic": diagnostic,
    }
    scores = {name: ("block", curves[name].score) for name in CURVES}
    baselines = (("curve", "block"), [curves[name].baseline for name in CURVES])
    variables = scores | {"baseline": baselines, "day_recovery": recovery, "geometry_p": geometry_p}
    return xr.Dataset(variables, coords={"curve": list(CURVES), "block": np.arange(len(baseline))})


def _select_best(*curves: Curve) -> Curve:
    """Select for each block the map that loses least on the other blocks. Leaving a day alone is a map too."""
    losses = np.array([curve.loss for curve in curves])  # (n_curves, n_blocks)
    losses_elsewhere = losses.sum(1, keepdims=True) - losses
    best = losses_elsewhere.round(12).argmin(0)  # Rounded, so that the earlier and simpler map wins a tie.
    score = np.choose(best, [curve.score for curve in curves])
    baseline = np.choose(best, [curve.baseline for curve in curves])
    return Curve(score, baseline)


def _draw_equal_training_sets(reference: Trials, other: Trials, seed: int) -> _TrainMasks:
    """Subsample the trials outside each block, to as many of each stimulus on one day as on the other."""

    def subsample(trials: Trials, block: int, counts: np.ndarray) -> np.ndarray:
        outside = trials.blocks != block
        strata = trials.strata[outside]
        mask = outside.copy()
        mask[outside] = draw_ranks_in_groups(strata, np.random.default_rng(seed)) < counts[strata]
        return mask

    masks = _TrainMasks([], [])
    for block in range(reference.n_blocks):
        reference_counts = np.bincount(reference.strata, reference.blocks != block)
        other_counts = np.bincount(other.strata, other.blocks != block)
        counts = np.minimum(reference_counts, other_counts)
        masks.reference.append(subsample(reference, block, counts))
        masks.other.append(subsample(other, block, counts))
    return masks


def _score_own_decoder(reference: Trials, other: Trials, train_masks: _TrainMasks, trainer: DecoderTrainer) -> Curve:
    """Score the other day's own decoder. The score uses all its trials, and the loss equal numbers on both days."""

    def score_subsampled(trials: Trials, masks: list[np.ndarray]) -> np.ndarray:
        keeps_all = all(np.array_equal(mask, trials.blocks != block) for block, mask in enumerate(masks))
        if keeps_all:
            decoders = trainer.fit_per_block(trials)
        else:
            decoders = [trainer.fit(trials.responses[mask], trials.targets[mask]) for mask in masks]
        return trainer.score_blocks(decoders, trials, weighted_as=other)

    loss = score_subsampled(reference, train_masks.reference) - score_subsampled(other, train_masks.other)
    score = trainer.score_blocks(trainer.fit_per_block(other), other, weighted_as=other)
    return Curve(score, score + loss)


def _scale_channels(
    first: ConditionedTrials, second: ConditionedTrials, reference: Trials, trainer: DecoderTrainer
) -> tuple[ConditionedTrials, ConditionedTrials]:
    """Scale both days' channels as the reference decoder does, so that a rotation is one of the space that it sees."""
    scales = trainer.compute_scales(reference.responses)
    return replace(first, responses=first.responses / scales), replace(second, responses=second.responses / scales)


def _score_rotation(
    reference: Trials,
    other: Trials,
    source: ConditionedTrials,
    target: ConditionedTrials,
    train_masks: _TrainMasks,
    unaligned_baseline: np.ndarray,
    trainer: DecoderTrainer,
) -> tuple[Curve, float]:
    """Score the reference decoder after Procrustes alignment, and run the control on that.

    The control rotates the reference day by a known orthogonal map.

    Args:
        source, target: The other day and the reference day, with their conditions.
        unaligned_baseline: The decoder's own score, with no drift and no alignment.

    Returns:
        The curve; and the fraction of the score above chance that alignment recovers in the control, of what it
        gives on the reference day as it is. That is 0 if alignment itself costs half of the score above chance.
    """
    decoders = trainer.fit_per_block(reference)
    scales = trainer.compute_scales(reference.responses)
    source, target = _scale_channels(source, target, reference, trainer)

    def score_aligned(day: ConditionedTrials, trials: Trials, masks: list[np.ndarray]) -> np.ndarray:
        responses = align_rigidly(day, target, masks, trainer.seed) * scales
        return trainer.score_blocks(decoders, trials, weighted_as=other, responses=responses)

    curve = Curve(
        score=score_aligned(source, other, train_masks.other),
        baseline=score_aligned(target, reference, train_masks.reference),
    )

    rng = np.random.default_rng(trainer.seed)
    permutation = rng.permutation(len(scales))
    signs = rng.choice([-1, 1], len(scales))
    rotated_reference = replace(target, responses=target.responses[:, permutation] * signs)
    control = score_aligned(rotated_reference, reference, train_masks.reference)

    chance = trainer.score_chance(other)
    unaligned_margin = unaligned_baseline.mean() - chance
    aligned_margin = curve.baseline.mean() - chance
    control_margin = control.mean() - chance
    if not aligned_margin > unaligned_margin / 2 > 0:
        return curve, 0.0
    # Aligning costs something even with no drift, which leaves less to lose. Its loss is scaled up to match.
    scaled_loss = curve.loss * max(unaligned_margin / aligned_margin, 1)
    return Curve(curve.score, curve.score + scaled_loss), control_margin / aligned_margin
