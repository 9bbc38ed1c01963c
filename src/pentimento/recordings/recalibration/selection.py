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
    if not (find_varying_columns(problem.reference) & find_varying_columns(problem.later)).any():
        return Decoder.linear(old)
    if method == "adjust":
        return Decoder.linear(adjust_decoder(problem, old, trainer))
    if method == "follow":
        return fit_on_log_scale(fit_drift_model, problem)
    return fit_on_log_scale(partial(fit_by_self_training, seed=trainer.seed), problem)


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

    candidates = ["follow"]
    n_channels = find_varying_columns(reference.responses).sum()
    if _MIN_CHANNELS_PER_STIMULUS * len(trials_per_stimulus) <= n_channels < len(reference.targets):
        candidates.append("ignore")
    accuracy = _validate_methods(candidates, reference, min(exemplars, 1), trainer)

    if accuracy.get("ignore", 0) >= max(_REDUNDANT_ACCURACY, accuracy["follow"] - _TIE):
        return "ignore"
    margin = -_MARGIN if accuracy["follow"] >= _SEPARABLE_ACCURACY else _MARGIN
    return "follow" if accuracy["follow"] >= accuracy["old"] + margin else "adjust"


def _validate_methods(methods: list[str], day: Trials, exemplars: int, trainer: DecoderTrainer) -> dict[str, float]:
    """Compute each method's accuracy, and the old decoder's, with each half of a day in turn as the later day."""
    is_correct: dict[str, list[bool]] = {method: [] for method in ("old", *methods)}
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
        old = trainer.fit(problem.reference, problem.reference_targets)
        for method in is_correct:
            decoder = Decoder.linear(old) if method == "old" else recalibrate(method, problem, old, trainer)
            is_correct[method].extend(decoder.predict(responses[~labelled]) == targets[~labelled])
    return {method: float(np.mean(outcomes)) for method, outcomes in is_correct.items()}
