"""Whether to divide each channel by its standard deviation. Without that, loud channels outweigh quiet ones."""

from dataclasses import replace

import numpy as np

from pentimento.common import Notice, notice
from pentimento.common.linear import varying
from pentimento.recordings.decode import Decoding
from pentimento.recordings.layout import Layout
from pentimento.recordings.notices import Code
from pentimento.recordings.pairs import Trials, UnpairedError, pair
from pentimento.recordings.trials import Day

_UNEQUAL_SPREADS = 10
_CLEAR_GAIN = 0.05
_WORTH_SAYING = 0.02


def with_best_scaling(decoding: Decoding, reference: Day, layout: Layout, blocks: int) -> Decoding:
    """Turn scaling on if it clearly raises the reference day's own cross-validated score. No other day has a say."""
    try:
        trials, _ = pair(reference, reference, layout, blocks)
    except UnpairedError:
        return decoding
    if _spread_ratio(trials) < _UNEQUAL_SPREADS:
        return decoding
    scaling = replace(decoding, scale_channels=True)
    gain = _score(scaling, trials, trials, trials) - _score(decoding, trials, trials, trials)
    return scaling if gain > _CLEAR_GAIN else decoding


def scaling_notices(reference: Trials, other: Trials, decoding: Decoding) -> list[Notice]:
    """Try scaling channels whose spreads are unequal, and say so if the scores move."""
    ratio = _spread_ratio(reference)
    if decoding.scale_channels or ratio < _UNEQUAL_SPREADS:
        return []
    scaling = replace(decoding, scale_channels=True)
    plain = [_score(decoding, reference, day, other) for day in (reference, other)]
    scaled = [_score(scaling, reference, day, other) for day in (reference, other)]
    if np.abs(np.subtract(plain, scaled)).max() < _WORTH_SAYING:
        return []
    level = decoding.objective.terms.level
    figures = {"plain": list(map(level, plain)), "scaled": list(map(level, scaled))}
    return [notice(Code.SCALING_MATTERS, [], ratio=ratio, day=other.day.name, **figures)]


def _spread_ratio(trials: Trials) -> float:
    spreads = trials.responses.std(0)[varying(trials.responses)]
    if not spreads.size:
        return 1.0
    quiet, loud = np.quantile(spreads, [0.1, 0.9], method="nearest")
    return float(loud / quiet)


def _score(decoding: Decoding, trained_on: Trials, tested_on: Trials, like: Trials) -> float:
    return float(decoding.scores(decoding.decoders(trained_on), tested_on, like=like).mean())
