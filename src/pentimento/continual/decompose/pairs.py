"""Measure how similar two tasks are, and which units the later one uses (Lee et al. 2022).

Each measure `x` comes with what shuffling gives: its mean `x_null`, and its central 95% from `x_null_low` to
`x_null_high`. `benchmarks/reuse.py` checks them on tasks whose similarity is known.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from pentimento.common.linear import Readout
from pentimento.common.linear.readout import resize_columns
from pentimento.continual.runs.run import LearnedTask, Run

# A task's own units are the fewest that make this share of the contributions to its outputs.
USED_SHARE = 0.9
# Units count as specialised if the weaker half makes at most this share. Under a random head it makes about 7%.
MAX_WEAKER_HALF = 0.02

_N_SHUFFLES = 199
# Outputs are compared on this many test examples, and in this many of their principal components.
_MAX_EXAMPLES = 500
_MAX_COMPONENTS = 16
_SUFFIXES = ("", "_null", "_null_low", "_null_high")


class Onset(NamedTuple):
    """A task's head when it has just been learned, and each unit's share of the contributions to its outputs."""

    head: Readout
    contributions: np.ndarray


def compute_contributions(head: Readout, features: np.ndarray, *, exclusive: bool) -> np.ndarray:
    """Compute the variance that each unit's term has in the outputs, as shares that sum to 1: (units,).

    A unit that is constant contributes nothing, since a bias could stand in for it.
    """
    # What all classes have in common changes no prediction.
    weight = head.weight - head.weight.mean(0) if exclusive else head.weight
    variances = features.var(0, dtype=float) * np.square(weight).sum(0)
    total = variances.sum()
    return variances / total if total > 0 else np.full(len(variances), np.nan)


def measure_pairs(run: Run, onsets: Sequence[Onset], seed: int) -> xr.Dataset:
    """Measure `similarity`, `reused` and `activated` for the learned tasks, which are in the order of `onsets`."""
    rng = np.random.default_rng(seed)
    n_tasks = len(run.tasks)
    similarity = np.full((n_tasks, n_tasks, len(_SUFFIXES)), np.nan)
    reused = similarity.copy()
    activated = np.full((n_tasks, len(_SUFFIXES)), np.nan)
    weaker_half = np.full(n_tasks, np.nan)

    n_units = max(len(onset.contributions) for onset in onsets)
    contributions = np.concatenate([resize_columns(onset.contributions[None], n_units) for onset in onsets])
    # A probe that stands in for a head does not show which units the network uses.
    contributions[[task in run.headless for task in run.learned]] = np.nan
    is_used = np.array([_find_used_units(shares) for shares in contributions])  # (tasks, units)
    is_known = ~np.isnan(contributions).any(1)
    onset_phases = np.array([task.onset for task in run.learned])

    for index, task in enumerate(run.learned):
        later = np.flatnonzero((onset_phases > task.onset) & np.isin(onset_phases, task.phases))
        if len(later):
            later_tasks = [(run.learned[other], onsets[other].head) for other in later.tolist()]
            similarity[index, later] = _measure_similarities(run, task, onsets[index].head, later_tasks, rng)
        if not is_known[index]:
            continue

        width = len(onsets[index].contributions)
        shares = contributions[index, :width]
        weaker_half[index] = np.sort(shares)[: width // 2].sum() if width > 1 else np.nan
        shuffled = rng.permuted(np.tile(shares, (_N_SHUFFLES, 1)), axis=1)  # (shuffles, units)
        earlier = np.flatnonzero(onset_phases < task.onset)
        for other in earlier[is_known[earlier]]:
            reused[other, index] = _measure_share(shares, shuffled, is_used[other, :width])
        if len(earlier) and is_known[earlier].all():
            activated[index] = _measure_share(shares, shuffled, is_used[earlier, :width].sum(0) == 0)

    result = xr.Dataset({"weaker_half": ("task", weaker_half)})
    for position, suffix in enumerate(_SUFFIXES):
        result[f"similarity{suffix}"] = (("task", "later_task"), similarity[..., position])
        result[f"reused{suffix}"] = (("task", "later_task"), reused[..., position])
        result[f"activated{suffix}"] = ("later_task", activated[..., position])
    return result


def _find_used_units(shares: np.ndarray) -> np.ndarray:
    """Mark the fewest units that make `USED_SHARE` of the contributions, and any that tie with the last of them."""
    falling = np.sort(shares)[::-1]
    last = min(int(np.searchsorted(falling.cumsum(), USED_SHARE)), len(shares) - 1)
    return shares >= falling[last]


def _measure_share(shares: np.ndarray, shuffled: np.ndarray, units: np.ndarray) -> list[float]:
    """Return the share of a task's contributions that some units make, with its null."""
    return [shares @ units, units.mean(), *_find_central_range(shuffled @ units)]


def _find_central_range(draws: np.ndarray) -> tuple[float, float]:
    """Return the limits that one more draw passes with a probability of at most 2.5% each."""
    rank = (len(draws) + 1) // 40
    in_order = np.sort(draws)
    return in_order[rank - 1], in_order[-rank]


def _measure_similarities(
    run: Run,
    task: LearnedTask,
    head: Readout,
    later_tasks: Sequence[tuple[LearnedTask, Readout]],
    rng: np.random.Generator,
) -> list[list[float]]:
    """Compare what the network computed for `task` with what it computed for each later one, both at their onsets.

    Both are read on the test inputs of `task`, since a later task's inputs need not have been recorded earlier. The
    measure is the square root of linear CKA, which for one output each is the size of their correlation.
    """
    rows = np.sort(rng.permutation(len(task.targets["test"]))[:_MAX_EXAMPLES])

    def read_outputs(learned: LearnedTask, learned_head: Readout) -> np.ndarray:
        features = run.features(task, learned.onset, "test", rows)
        outputs = learned_head.logits(features)
        if learned.objective.exclusive:
            outputs = outputs - outputs.mean(1, keepdims=True)
        return _normalise_outputs(outputs)

    outputs = read_outputs(task, head)  # (examples, components)
    orders = [np.arange(len(rows)), *(rng.permutation(len(rows)) for _ in range(_N_SHUFFLES))]
    stacked = np.concatenate([outputs[order].T for order in orders])  # (orders × components, examples)
    results = []
    for later_task, later_head in later_tasks:
        products = stacked @ read_outputs(later_task, later_head)
        observed, *shuffled = np.linalg.norm(products.reshape(len(orders), -1), axis=1)
        results.append([observed, np.mean(shuffled), *_find_central_range(np.array(shuffled))])
    return results


def _normalise_outputs(outputs: np.ndarray) -> np.ndarray:
    """Centre (examples, outputs), and scale them so that their similarity to themselves is 1. A constant gives NaN."""
    if not np.ptp(outputs, axis=0).any():
        return np.full((len(outputs), 1), np.nan)
    centred = outputs - outputs.mean(0)
    if centred.shape[1] > _MAX_COMPONENTS:
        left, singular_values, _ = np.linalg.svd(centred, full_matrices=False)
        centred = (left * singular_values)[:, :_MAX_COMPONENTS]
    centred = centred / np.abs(centred).max()
    return centred / np.sqrt(np.linalg.norm(centred.T @ centred))
