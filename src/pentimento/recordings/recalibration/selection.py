"""Which method recalibrates. The reference day decides, by a validation in which half of it plays a later day."""

from functools import partial

import numpy as np

from pentimento.common.linear import Probe, find_varying_columns
from pentimento.recordings.pairs import Trials, assign_blocks, rank_within_strata
from pentimento.recordings.recalibration.adjust import adjust_decoder
from pentimento.recordings.recalibration.drift_model import fit_drift_model
from pentimento.recordings.recalibration.problem import Decoder, Problem, fit_on_log_scale
from pentimento.recordings.recalibration.self_training import fit_by_self_training
from pentimento.recordings.training import DecoderTrainer

# A code is redundant enough to ignore drift if self-training reaches this validation accuracy,
_REDUNDANT_ACCURACY = 0.95
# and comes within this of the drift model.
_TIE = 0.01
# Below this accuracy the stimuli overlap much, and guessed labels cannot be relied on.
_SEPARABLE_ACCURACY = 0.75
# The drift model may trail the old decoder by this much if the stimuli are separable. If not, it must lead by this.
_MARGIN = 0.04
# With fewer channels for each stimulus, no direction can be spared.
_MIN_CHANNELS_PER_STIMULUS = 4
# Validation needs this many trials of each stimulus in half a day.
_MIN_TRIALS_PER_HALF = 2


def recalibrate(method: str, problem: Problem, old: Probe, trainer: DecoderTrainer) -> Decoder:
    """Fit the later day's decoder by one of the methods. `old` is the reference day's."""
    if not _shares_varying_channels(problem):
        return Decoder.linear(old)
    if method == "adjust":
        return Decoder.linear(adjust_decoder(problem, old, trainer))
    return _fit_new_decoder(method, problem, trainer.seed)


def _shares_varying_channels(problem: Problem) -> bool:
    return bool((find_varying_columns(problem.reference) & find_varying_columns(problem.later)).any())


def _fit_new_decoder(method: str, problem: Problem, seed: int) -> Decoder:
    """Fit a decoder by "follow" or "ignore", the two methods that do not start from the old one."""
    if method == "follow":
        return fit_on_log_scale(fit_drift_model, problem)
    return fit_on_log_scale(partial(fit_by_self_training, seed=seed), problem)


def confirm_method(method: str, problem: Problem, old: Probe, trainer: DecoderTrainer) -> str:
    """Follow the drift after all if a decoder that ignores it gets this day's labelled trials wrong."""
    if method != "ignore" or not len(problem.later_targets):
        return method
    decoder = recalibrate(method, problem, old, trainer)
    accuracy = np.mean(decoder.predict(problem.labelled) == problem.later_targets)
    return method if accuracy >= _SEPARABLE_ACCURACY else "follow"


def select_method(reference: Trials, exemplars: int, trainer: DecoderTrainer) -> str:
    """Ignore the drift if the code is so redundant that this costs nothing. Else follow it, unless that does harm.

    It does harm where the trials cluster by something other than their stimulus, such as the direction of running.
    So if the stimuli overlap much, following must clearly beat the old decoder.
    """
    if not trainer.objective.exclusive:
        return "adjust"
    trials_per_stimulus = np.bincount(reference.strata)
    if np.median(trials_per_stimulus) < 2 * _MIN_TRIALS_PER_HALF:
        return "follow"

    problems = _split_in_halves(reference, min(exemplars, 1))
    follow_accuracy = _validate("follow", problems, trainer)
    n_channels = find_varying_columns(reference.responses).sum()
    if _MIN_CHANNELS_PER_STIMULUS * len(trials_per_stimulus) <= n_channels < len(reference.targets):
        needed = max(_REDUNDANT_ACCURACY, follow_accuracy - _TIE)
        if _validate("ignore", problems, trainer, needed) >= needed:
            return "ignore"

    margin = -_MARGIN if follow_accuracy >= _SEPARABLE_ACCURACY else _MARGIN
    if follow_accuracy >= 1 + margin:  # Not even a perfect old decoder would win, so it need not be fitted.
        return "follow"
    return "follow" if follow_accuracy >= _validate("old", problems, trainer) + margin else "adjust"


def _split_in_halves(day: Trials, exemplars: int) -> list[tuple[Problem, np.ndarray]]:
    """Make each half of a day in turn the later day, and pair that problem with its unlabelled trials' targets."""
    problems = []
    halves = assign_blocks(day.strata, 2)
    for half in (0, 1):
        train = halves == half
        responses = day.responses[~train]
        targets = day.targets[~train]
        labelled = rank_within_strata(day.strata[~train]) < exemplars
        problem = Problem(
            reference=day.responses[train],
            reference_targets=day.targets[train],
            later=np.vstack([responses[labelled], responses[~labelled]]),
            later_targets=targets[labelled],
        )
        problems.append((problem, targets[~labelled]))
    return problems


def _validate(
    method: str, problems: list[tuple[Problem, np.ndarray]], trainer: DecoderTrainer, needed: float = 0
) -> float:
    """Compute the accuracy of a method, or of the "old" decoder. Stop with an upper bound once it is below `needed`."""
    n_trials = sum(len(targets) for _, targets in problems)
    n_wrong = 0
    for problem, targets in problems:
        if method == "old" or not _shares_varying_channels(problem):
            decoder = Decoder.linear(trainer.fit(problem.reference, problem.reference_targets))
        else:
            decoder = _fit_new_decoder(method, problem, trainer.seed)
        unlabelled = problem.later[len(problem.later_targets) :]
        n_wrong += int(np.sum(decoder.predict(unlabelled) != targets))
        if (n_trials - n_wrong) / n_trials < needed:
            break
    return (n_trials - n_wrong) / n_trials
