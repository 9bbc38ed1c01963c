"""What happened between the reference day and one other.

Every score has a `baseline`: what the same steps give with the reference day in the other's place. A curve's loss is
the difference, so the cost of fitting a map, or of having fewer trials, is not taken for drift.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xarray as xr

from pentimento.common.linear import ranks_in_groups
from pentimento.recordings.decode import Decoding
from pentimento.recordings.maps import Side, channels_matched, layout_p, sides, turned_back
from pentimento.recordings.pairs import Trials

CURVES = ("continual", "offset_gain", "procrustes", "diagnostic")
MIN_RECOVERY = 0.8
MAX_P = 0.01
_NEGLIGIBLE, _SMALL_SHARE = 0.02, 0.1


class Curve(NamedTuple):
    """Scores by block: on the other day, and with no drift."""

    score: np.ndarray
    baseline: np.ndarray

    @property
    def loss(self) -> np.ndarray:
        """By block."""
        return self.baseline - self.score


def measure_drift(reference: Trials, other: Trials, decoding: Decoding) -> xr.Dataset:
    """`CURVES` by block, their `baseline`, and the two checks on a rotation.

    `procrustes` is NaN if a rotation cannot be trusted and a mere shift does not account for the misalignment.
    """
    decoders = decoding.decoders(reference)
    baseline = decoding.scores(decoders, reference, like=other)
    home, away = sides(reference, other, decoding.seed)

    def through(responses: np.ndarray) -> Curve:
        return Curve(decoding.scores(decoders, other, other, responses), baseline)

    continual = through(other.responses)
    shifted, matched = (through(channels_matched(away, home, gain=gain)) for gain in (False, True))
    fitting = _equal_training(reference, other, decoding.seed)
    diagnostic = _own_decoder(reference, other, fitting, decoding)

    turned, recovery, p = _rotation(reference, other, (home, away), fitting, baseline, decoding)
    if recovery >= MIN_RECOVERY and p <= MAX_P:
        rigid = _best(continual, shifted, turned)
    else:
        rigid = _best(continual, shifted)
        left, misalignment = ((curve.loss - diagnostic.loss).mean() for curve in (rigid, continual))
        if left > max(_NEGLIGIBLE, _SMALL_SHARE * min(misalignment, 1)):
            rigid = Curve(baseline * np.nan, baseline * np.nan)

    curves = dict(zip(CURVES, (continual, _best(continual, shifted, matched), rigid, diagnostic), strict=True))
    scores = {name: ("block", curve.score) for name, curve in curves.items()}
    baselines = ("curve", "block"), [curve.baseline for curve in curves.values()]
    labels = {"curve": list(CURVES), "block": np.arange(len(baseline))}
    return xr.Dataset(scores | {"baseline": baselines, "day_recovery": recovery, "geometry_p": p}, labels)


def _best(*curves: Curve) -> Curve:
    """For each block, the map that loses least on the other blocks. Leaving a day alone is a map too."""
    losses = np.array([curve.loss for curve in curves])
    chosen = (losses.sum(1, keepdims=True) - losses).round(12).argmin(0)
    return Curve(*np.array(curves)[chosen, :, np.arange(len(chosen))].T)


def _equal_training(reference: Trials, other: Trials, seed: int) -> list[list[np.ndarray]]:
    """For each day and block, a mask of trials outside it: as many of each stimulus on one day as on the other."""
    masks: list[list[np.ndarray]] = [[], []]
    for block in range(reference.count):
        outside = [day.blocks != block for day in (reference, other)]
        counts = np.minimum(np.bincount(reference.strata, outside[0]), np.bincount(other.strata, outside[1]))
        for day, rows, own in zip((reference, other), outside, masks, strict=True):
            kept = rows.copy()
            kept[rows] = ranks_in_groups(day.strata[rows], np.random.default_rng(seed)) < counts[day.strata[rows]]
            own.append(kept)
    return masks


def _own_decoder(reference: Trials, other: Trials, fitting: list[list[np.ndarray]], decoding: Decoding) -> Curve:
    """The score is from all of the day's trials. The loss is from equal numbers on both days."""
    equal = []
    for day, masks in zip((reference, other), fitting, strict=True):
        if all((mask == (day.blocks != block)).all() for block, mask in enumerate(masks)):
            decoders = decoding.decoders(day)
        else:
            decoders = [decoding.fit(day.responses[mask], day.targets[mask]) for mask in masks]
        equal.append(decoding.scores(decoders, day, like=other))
    score = decoding.scores(decoding.decoders(other), other, like=other)
    return Curve(score, score + (equal[0] - equal[1]))


def _rotation(
    reference: Trials,
    other: Trials,
    both: tuple[Side, Side],
    fitting: list[list[np.ndarray]],
    plain: np.ndarray,
    decoding: Decoding,
) -> tuple[Curve, float, float]:
    """The Procrustes curve, its control and its null. `plain` is the decoder's own score with no drift.

    The control turns the reference day by a known orthogonal map. `recovery` is the share of the score above chance
    that aligning then brings back, of what it gives on the day as it is. It is 0 if aligning itself costs half.
    """
    decoders, units = decoding.decoders(reference), decoding.units(reference.responses)
    home, away = (replace(side, responses=side.responses / units) for side in both)
    rng = np.random.default_rng(decoding.seed)
    known = home.responses[:, rng.permutation(len(units))] * rng.choice([-1, 1], len(units))

    def aligned(side: Side, trials: Trials, rows: list[np.ndarray]) -> np.ndarray:
        return decoding.scores(decoders, trials, other, turned_back(side, home, rows, decoding.seed) * units)

    curve = Curve(aligned(away, other, fitting[1]), aligned(home, reference, fitting[0]))
    control = aligned(replace(home, responses=known), reference, fitting[0])
    p = layout_p(home, away, decoding.seed)
    whole, kept, recovered = (each.mean() - decoding.chance(other) for each in (plain, curve.baseline, control))
    if not kept > whole / 2 > 0:
        return curve, 0.0, p
    # Aligning costs something even with no drift, which leaves less to lose. Its loss is scaled up to match.
    in_proportion = Curve(curve.score, curve.score + curve.loss * max(whole / kept, 1))
    return in_proportion, recovered / kept, p
