"""How a task's scores would vary with other examples: other test examples, and other training examples."""

from collections.abc import Iterator, Mapping

import numpy as np

from pentimento.common import Notice, notice
from pentimento.common.intervals import student_factor
from pentimento.common.linear import ranks_in_groups
from pentimento.common.objectives.base import Objective
from pentimento.continual.decompose.fitted import Examples
from pentimento.continual.decompose.measure import Cell, Measured
from pentimento.continual.decompose.settings import Settings
from pentimento.continual.notices import Code
from pentimento.continual.runs.run import Learned, Run

FEW_TRAINING = 1000
"""Up to this many training examples, probes and maps are fitted again on halves of them."""

_HALVINGS = 4
_BLOCK = 2**20  # How many weights are held at a time.

Tallies = Mapping[Cell, np.ndarray]
Draws = dict[Cell, np.ndarray]


def plausible_scores(
    run: Run, task: Learned, tallies: Tallies, found: Measured, settings: Settings, shared: bool
) -> Draws:
    """`settings.resamples` values of each cell's score, whose spread is its uncertainty."""
    rng = np.random.default_rng([settings.seed, run.tasks.index(task)])
    count, targets = settings.resamples, task.targets["test"]
    draws = resampled_scores(task.objective, tallies, task.objective.strata(targets), count, rng)
    _add_unseen_examples(draws, tallies, task, rng)
    if len(task.targets["train"]) <= FEW_TRAINING and task.phases[-1] > task.onset:
        spread = _from_halves(run, task, found, settings, shared, rng)
        # The spread is itself estimated from a few halvings, which makes this Student's distribution.
        weights = rng.normal(size=(count, _HALVINGS)) / np.sqrt(rng.chisquare(_HALVINGS, (count, 1)))
        for (curve, phase), values in draws.items():
            if phase >= task.onset and (differences := spread.get((curve, phase > task.onset))) is not None:
                values += weights @ differences
    return draws


def floor_notices(task: Learned, tallies: Tallies) -> Iterator[Notice]:
    """Say if the head at onset, or else the last probe, is not clearly better than a constant answer."""
    objective, floor = task.objective, ("floor", task.onset)
    cells = {Code.HEAD_AT_FLOOR: ("continual", task.onset), Code.PROBE_AT_FLOOR: ("diagnostic", task.phases[-1])}
    few = {cell: tallies[cell] for cell in (floor, *cells.values())}
    draws = resampled_scores(objective, few, objective.strata(task.targets["test"]), 100, np.random.default_rng(0))
    for code, cell in cells.items():
        above = objective.terms.sign * (objective.score_of(few[cell]) - objective.score_of(few[floor]))
        if above <= 2 * np.std(draws[cell] - draws[floor]):
            yield notice(code, [task.name])


def resampled_scores(
    objective: Objective, tallies: Tallies, strata: np.ndarray, count: int, rng: np.random.Generator
) -> Draws:
    """Each cell's score on `count` resamples. All cells share each resample, so their differences are paired."""
    step, blocks = max(_BLOCK // len(strata), 16), []
    for start in range(0, count, step):
        weights = _weights(min(step, count - start), strata, rng)
        sums = (np.tensordot(weights, each.astype(np.float32, copy=False), 1) for each in tallies.values())
        blocks.append([objective.summarise(each.astype(float) / len(strata)) for each in sums])
    scores = np.concatenate(blocks, axis=1)  # (cells, resamples)
    # A resample whose targets are all alike has no score, so the others stand in for it.
    defined = np.flatnonzero(~np.isnan(scores).any(0))
    return dict(zip(tallies, scores[:, np.resize(defined, count)], strict=True))


def _weights(count: int, strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """How often each example is drawn: (count, examples). Each is replaced by one of its own stratum."""
    order, sizes = np.argsort(strata, kind="stable"), np.bincount(strata)
    first = (np.cumsum(sizes) - sizes)[strata]
    drawn = order[first + (rng.random((count, len(strata))) * sizes[strata]).astype(int)]
    drawn += len(strata) * np.arange(count)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.float32)


def _add_unseen_examples(draws: Draws, tallies: Tallies, task: Learned, rng: np.random.Generator) -> None:
    """Resamples of a small test set vary too little, and not at all where two readouts happen to agree on it.

    So they are spread as Student's distribution is, and each readout gets the doubt of half an example more.
    """
    targets = task.targets["test"]
    sizes = np.bincount(task.objective.strata(targets))
    stretch = student_factor(max(len(targets) - 1, 1)) / student_factor(np.inf) * np.sqrt(1 + 1 / sizes.min())
    doubt, doubts = np.sqrt(np.mean(0.5 / sizes**2)) / len(sizes), {}
    for (curve, phase), values in draws.items():
        same_head = curve.startswith("live") or (curve, phase) == ("procrustes", task.onset)
        if same_head and np.array_equal(tallies[curve, phase], tallies["continual", phase]):
            readout = "continual", phase
        else:
            readout = curve, phase
        if readout not in doubts:
            doubts[readout] = doubt * rng.normal(size=len(values))
        values += (stretch - 1) * (values - values.mean()) + doubts[readout]


def _from_halves(
    run: Run, task: Learned, found: Measured, settings: Settings, shared: bool, rng: np.random.Generator
) -> dict[tuple[str, bool], np.ndarray]:
    """For each fitted curve, at onset (False) and later (True): half the difference between two halves' scores.

    Its variance is about that of a fit to all training examples. The last phase stands for all the later ones.
    """
    objective, targets, head = task.objective, task.targets["train"], run.head(task, task.onset)
    groups = objective.groups(targets).numbers
    first, last = (run.both_splits(task, phase) for phase in (task.onset, task.phases[-1]))
    penalties = [found.values["probe_strength", phase] for phase in (task.onset, task.phases[-1])]
    # A mean over half as many examples needs twice the penalty. With about as many examples as units, the choice of
    # the penalty is itself unsteady, so each half makes its own.
    unsteady = 0.5 < len(targets) / first.train.shape[1] < 2
    early, late = (None if np.isnan(each) or unsteady else 2 * each for each in penalties)

    def scores(rows: np.ndarray) -> dict[tuple[str, bool], float]:
        then, now = (Examples(objective, each.train[rows], targets[rows], groups[rows]) for each in (first, last))
        probe = then.probe(settings.seed, early)
        old = (head or probe).only(task.labels) if shared else head or probe
        readouts = {
            ("diagnostic", False): probe,
            ("diagnostic", True): now.probe(settings.seed, late),
            ("procrustes", False): old,
            ("procrustes", True): now.realigned(then, old, settings.scaling).readout,
            **{(curve, later): old for curve in ("continual", "live") for later in (False, True)},
        }
        tests = first.test, last.test
        return {key: objective.score(each, tests[key[1]], task.targets["test"]) for key, each in readouts.items()}

    pairs = [[scores(rows) for rows in _halves(groups, rng)] for _ in range(_HALVINGS)]
    return {key: np.array([(one[key] - other[key]) / 2 for one, other in pairs]) for key in pairs[0][0]}


def _halves(groups: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Two masks, each with half of every group, rounded down. A group's only example is in both."""
    rank, size = ranks_in_groups(groups, rng), np.bincount(groups)[groups]
    return (rank < size // 2) | (size == 1), (rank >= size - size // 2) | (size == 1)
