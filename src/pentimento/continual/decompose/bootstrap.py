"""Estimate how a task's scores would vary with other test examples, and with other training examples."""

from collections.abc import Iterator, Mapping

import numpy as np

from pentimento.common import Notice, notice
from pentimento.common.intervals import t_critical_value
from pentimento.common.linear import draw_ranks_in_groups
from pentimento.common.objectives.base import Objective
from pentimento.continual.decompose.measure import Cell, TaskMeasurements
from pentimento.continual.decompose.settings import DiagnosisConfig
from pentimento.continual.decompose.training_set import TrainingSet
from pentimento.continual.notices import Code
from pentimento.continual.runs.run import LearnedTask, Run

MAX_EXAMPLES_TO_REFIT = 1000
"""Up to this many training examples, probes and maps are fitted again on halves of them."""

_N_HALVINGS = 4  # Each costs four probes and two Procrustes maps.
_MAX_WEIGHTS_IN_MEMORY = 2**20  # Resamples are drawn in blocks, to bound the memory.

Tallies = Mapping[Cell, np.ndarray]
Draws = dict[Cell, np.ndarray]


def bootstrap_task_scores(
    run: Run, task: LearnedTask, tallies: Tallies, measurements: TaskMeasurements, config: DiagnosisConfig, shared: bool
) -> Draws:
    """Draw `config.resamples` values of each cell's score, whose spread is its uncertainty."""
    rng = np.random.default_rng([config.seed, run.tasks.index(task)])
    strata = task.objective.strata(task.targets["test"])
    draws = resample_scores(task.objective, tallies, strata, config.resamples, rng)
    _widen_for_small_test_set(draws, tallies, task, rng)
    if len(task.targets["train"]) > MAX_EXAMPLES_TO_REFIT or task.phases[-1] <= task.onset:
        return draws

    training_noise = _estimate_training_noise(run, task, measurements, config, shared, rng)
    # The noise is itself estimated from a few halvings, so the weights follow Student's distribution.
    weights = rng.normal(size=(config.resamples, _N_HALVINGS))
    weights = weights / np.sqrt(rng.chisquare(_N_HALVINGS, (config.resamples, 1)))
    for (curve, phase), values in draws.items():
        key = (curve, phase > task.onset)
        if phase >= task.onset and key in training_noise:
            values += weights @ training_noise[key]
    return draws


def iter_floor_notices(task: LearnedTask, tallies: Tallies) -> Iterator[Notice]:
    """Warn if the head at onset, or the last probe, is not clearly better than a constant prediction."""
    objective = task.objective
    floor = ("floor", task.onset)
    cells = {Code.HEAD_AT_FLOOR: ("continual", task.onset), Code.PROBE_AT_FLOOR: ("diagnostic", task.phases[-1])}
    compared = {cell: tallies[cell] for cell in (floor, *cells.values())}
    strata = objective.strata(task.targets["test"])
    draws = resample_scores(objective, compared, strata, 100, np.random.default_rng(0))
    for code, cell in cells.items():
        margin = objective.terms.sign * (
            objective.score_statistics(tallies[cell]) - objective.score_statistics(tallies[floor])
        )
        if margin <= 2 * np.std(draws[cell] - draws[floor]):
            yield notice(code, [task.name])


def resample_scores(
    objective: Objective, tallies: Tallies, strata: np.ndarray, n_resamples: int, rng: np.random.Generator
) -> Draws:
    """Score each cell on bootstrap resamples. All cells share each resample, so their differences are paired."""
    n_examples = len(strata)
    block_size = max(_MAX_WEIGHTS_IN_MEMORY // n_examples, 16)
    blocks = []
    for start in range(0, n_resamples, block_size):
        weights = _draw_resample_weights(min(block_size, n_resamples - start), strata, rng)
        block = []
        for cell_tallies in tallies.values():
            sums = np.tensordot(weights, cell_tallies.astype(np.float32, copy=False), 1)
            block.append(objective.summarise(sums.astype(float) / n_examples))
        blocks.append(block)
    scores = np.concatenate(blocks, axis=1)  # (cells, resamples)
    # A resample whose targets are all alike has no score, so the others stand in for it.
    defined = np.flatnonzero(~np.isnan(scores).any(0))
    return dict(zip(tallies, scores[:, np.resize(defined, n_resamples)], strict=True))


def _draw_resample_weights(n_resamples: int, strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Count how often each example is drawn, (resamples, examples). Each is replaced by one of its own stratum."""
    order = np.argsort(strata, kind="stable")
    sizes = np.bincount(strata)
    stratum_starts = (np.cumsum(sizes) - sizes)[strata]
    drawn = order[stratum_starts + (rng.random((n_resamples, len(strata))) * sizes[strata]).astype(int)]
    drawn += len(strata) * np.arange(n_resamples)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.float32)


def _widen_for_small_test_set(draws: Draws, tallies: Tallies, task: LearnedTask, rng: np.random.Generator) -> None:
    """Widen the `draws` in place.

    Resamples of a small test set vary too little, and not at all where two readouts happen to agree on it. So they are
    spread as Student's distribution is, and each readout gets the variance of half an example more.
    """
    targets = task.targets["test"]
    stratum_sizes = np.bincount(task.objective.strata(targets))
    student_ratio = t_critical_value(max(len(targets) - 1, 1)) / t_critical_value(np.inf)
    stretch = student_ratio * np.sqrt(1 + 1 / stratum_sizes.min())
    noise_std = np.sqrt(np.mean(0.5 / stratum_sizes**2)) / len(stratum_sizes)

    noise_by_readout = {}
    for (curve, phase), values in draws.items():
        # Curves that are one and the same readout get the same noise, so that their difference stays zero.
        may_be_old_head = curve.startswith("live") or (curve, phase) == ("procrustes", task.onset)
        is_old_head = may_be_old_head and np.array_equal(tallies[curve, phase], tallies["continual", phase])
        readout = ("continual" if is_old_head else curve, phase)
        if readout not in noise_by_readout:
            noise_by_readout[readout] = noise_std * rng.normal(size=len(values))
        values += (stretch - 1) * (values - values.mean()) + noise_by_readout[readout]


def _estimate_training_noise(
    run: Run,
    task: LearnedTask,
    measurements: TaskMeasurements,
    config: DiagnosisConfig,
    shared: bool,
    rng: np.random.Generator,
) -> dict[tuple[str, bool], np.ndarray]:
    """Fit every readout on two halves of the training examples, several times, and halve the scores' difference.

    Its variance is about that of a fit to all training examples. The last phase stands for all that follow the onset.

    Returns:
        An array (halvings,) for each curve, at onset (False) and later (True).
    """
    objective = task.objective
    targets = task.targets["train"]
    groups = objective.groups(targets).numbers
    onset_head = run.head(task, task.onset)
    onset_features = run.load_splits(task, task.onset)
    final_features = run.load_splits(task, task.phases[-1])

    def choose_penalty(phase: int) -> float | None:
        penalty = measurements.values["probe_strength", phase]
        # With about as many examples as units, the choice of the penalty is unsteady, so each half makes its own.
        if np.isnan(penalty) or 0.5 < len(targets) / onset_features.train.shape[1] < 2:
            return None
        return 2 * penalty  # A mean over half as many examples needs twice the penalty.

    def fit_and_score(rows: np.ndarray) -> dict[tuple[str, bool], float]:
        onset_set = TrainingSet(objective, onset_features.train[rows], targets[rows], groups[rows])
        final_set = TrainingSet(objective, final_features.train[rows], targets[rows], groups[rows])
        onset_probe = onset_set.fit_probe(config.seed, choose_penalty(task.onset))
        old_head = onset_head or onset_probe
        if shared:
            old_head = old_head.keep_classes(task.labels)
        readouts = {
            ("diagnostic", False): onset_probe,
            ("diagnostic", True): final_set.fit_probe(config.seed, choose_penalty(task.phases[-1])),
            ("procrustes", False): old_head,
            ("procrustes", True): final_set.realign_head(onset_set, old_head, config.scaling).readout,
            ("continual", False): old_head,
            ("continual", True): old_head,
            ("live", False): old_head,
            ("live", True): old_head,
        }
        scores = {}
        for (curve, is_later), readout in readouts.items():
            test_features = final_features.test if is_later else onset_features.test
            scores[curve, is_later] = objective.score(readout, test_features, task.targets["test"])
        return scores

    differences: dict[tuple[str, bool], list[float]] = {}
    for _ in range(_N_HALVINGS):
        first_half, second_half = _split_in_halves(groups, rng)
        first_scores = fit_and_score(first_half)
        second_scores = fit_and_score(second_half)
        for key, score in first_scores.items():
            differences.setdefault(key, []).append((score - second_scores[key]) / 2)
    return {key: np.array(values) for key, values in differences.items()}


def _split_in_halves(groups: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw two masks, each with half of every group, rounded down. A group's only example is in both."""
    rank = draw_ranks_in_groups(groups, rng)
    size = np.bincount(groups)[groups]
    return (rank < size // 2) | (size == 1), (rank >= size - size // 2) | (size == 1)
