"""Decoding across days, cross-validated in blocks of time.

Trials are not paired across days, so an alignment can only match stimulus means. Fitted on all stimuli,
that is a new decoder in disguise: with more neurons than stimuli it rescues any code, related or not.
Here each stimulus is therefore decoded through a map fitted on the other stimuli, and even that figure
is kept only if it passes a positive control and a null.
"""

from collections.abc import Callable

import numpy as np
import xarray as xr
from scipy.spatial.distance import pdist, squareform

from pentimento.diagnosis.procrustes import align
from pentimento.linear.gaussian import class_means
from pentimento.linear.readout import Readout
from pentimento.objectives import CLASSIFICATION
from pentimento.recordings.trials import Recording

MIN_RECOVERY = 0.8
MAX_P = 0.01
_PERMUTATIONS = 1999
_STIMULUS_FOLDS = 10


def decode(recording: Recording, seed: int, advance: Callable[[], None]) -> xr.Dataset:
    """Accuracies by (session, block), and the two checks. `advance` is called after each block.

    `recovery` is the control: the share of the first day's accuracy above chance that the alignment
    brings back after a known orthogonal map. `geometry_p` is the null, for each later day.
    `procrustes` is NaN on the days that fail either.
    """
    responses, labels = recording.responses, recording.labels
    days, _, neurons = responses.shape
    blocks, rng = recording.blocks.max() + 1, np.random.default_rng(seed)
    folds = rng.permutation(len(recording.stimuli)) % _STIMULUS_FOLDS
    turned = responses[0][:, rng.permutation(neurons)] * rng.choice([-1, 1], neurons)
    continual, procrustes, diagnostic = np.empty((3, days, blocks))
    control = np.empty(blocks)

    for block in range(blocks):
        test = recording.blocks == block
        probes = [CLASSIFICATION.fit_probe(day[~test], labels[~test], seed=seed) for day in responses]
        for at, day in enumerate(responses):
            continual[at, block] = CLASSIFICATION.score(probes[0], day[test], labels[test])
            diagnostic[at, block] = CLASSIFICATION.score(probes[at], day[test], labels[test])
        # The map aims at trials that the decoder has not seen. It would recognise the noise of its own, and
        # so favour the stimuli that the map was fitted on over the one held out.
        target = class_means(responses[0][test], labels[test])
        control[block], *procrustes[1:, block] = (
            _aligned(probes[0], class_means(day[~test], labels[~test]), target, day[test], labels[test], folds)
            for day in (turned, *responses[1:])
        )
        advance()
    procrustes[0] = continual[0]

    chance = np.bincount(labels).max() / len(labels)
    margin = continual[0].mean() - chance
    recovery = (control.mean() - chance) / margin if margin > 0 else np.nan
    means = [class_means(day, labels) for day in responses]
    p = np.array([np.nan, *(geometry_p(means[0], later, rng) for later in means[1:])])
    procrustes[1:][~((recovery >= MIN_RECOVERY) & (p[1:] <= MAX_P))] = np.nan
    curves = {"continual": continual, "procrustes": procrustes, "diagnostic": diagnostic}
    return xr.Dataset(
        {name: (("session", "block"), values) for name, values in curves.items()}
        | {"chance": chance, "recovery": recovery, "geometry_p": ("session", p)},
        {"session": np.arange(days), "block": np.arange(blocks)},
    )


def _aligned(
    decoder: Readout,
    source: np.ndarray,
    target: np.ndarray,
    trials: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
) -> float:
    """Accuracy when each trial is mapped from `source` to `target` by the means of other stimuli."""
    mapped = np.empty_like(trials)
    for fold in np.unique(folds):
        rows = folds[labels] == fold
        mapped[rows] = align(source[folds != fold], target[folds != fold])(trials[rows])
    return CLASSIFICATION.score(decoder, mapped, labels)


def geometry_p(first: np.ndarray, later: np.ndarray, rng: np.random.Generator) -> float:
    """How often shuffling which stimulus matches which makes two days' distances between means agree as well.

    This is Mantel's test. A rigid map keeps those distances, up to one scale.
    """
    one, other = squareform(pdist(first)), squareform(pdist(later))
    orders = (rng.permutation(len(one)) for _ in range(_PERMUTATIONS))
    null = np.array([np.vdot(one, other[order][:, order]) for order in orders])
    return float(1 + np.sum(null >= np.vdot(one, other) * (1 - 1e-12))) / (1 + _PERMUTATIONS)
