"""Which method recalibrates. The reference day decides, by a rehearsal in which one half of it plays a later day."""

import numpy as np

from pentimento.common.linear import Probe, varying
from pentimento.recordings.decode import Decoding
from pentimento.recordings.pairs import Trials, cut, turns
from pentimento.recordings.recalibration.adjust import adjust
from pentimento.recordings.recalibration.follow import follow
from pentimento.recordings.recalibration.ignore import ignore
from pentimento.recordings.recalibration.problem import Decoder, Problem, on_a_log_scale

_REDUNDANT, _DISTINCT = 0.95, 0.75  # Accuracies in the rehearsal.
_TIE, _MARGIN = 0.01, 0.04
_ROOM = 4  # Channels for each stimulus, without which no direction can be spared.
_FEWEST = 2  # Trials of each stimulus in half a day.


def recalibrated(method: str, problem: Problem, old: Probe, decoding: Decoding) -> Decoder:
    """The later day's decoder. `old` is the reference day's."""
    if not (varying(problem.reference) & varying(problem.later)).any():
        return Decoder.linear(old)
    if method == "adjust":
        return Decoder.linear(adjust(problem, old, decoding))
    return on_a_log_scale(follow if method == "follow" else lambda each: ignore(each, decoding.seed), problem)


def method_for_day(method: str, problem: Problem, old: Probe, decoding: Decoding) -> str:
    """Drift that cannot be ignored shows in the labelled trials, which the decoder then gets wrong."""
    if method != "ignore" or not len(problem.given):
        return method
    decoder = recalibrated(method, problem, old, decoding)
    return method if np.mean(decoder.predict(problem.labelled) == problem.given) >= _DISTINCT else "follow"


def choose_method(reference: Trials, exemplars: int, decoding: Decoding) -> str:
    """Ignore the drift if the code is so redundant that this costs nothing. Else follow it, unless that does harm.

    It does harm where the trials cluster by something other than their stimulus, such as the direction of running.
    So if the stimuli overlap much, following must clearly beat the old decoder.
    """
    if not decoding.objective.exclusive:
        return "adjust"
    if np.median(np.bincount(reference.strata)) < 2 * _FEWEST:
        return "follow"
    roomy = len(reference.targets) > varying(reference.responses).sum() >= _ROOM * (reference.strata.max() + 1)
    scores = _rehearsed(["follow", *["ignore"] * int(roomy)], reference, min(exemplars, 1), decoding)
    if scores.get("ignore", 0) >= max(_REDUNDANT, scores["follow"] - _TIE):
        return "ignore"
    margin = -_MARGIN if scores["follow"] >= _DISTINCT else _MARGIN
    return "follow" if scores["follow"] >= scores["old"] + margin else "adjust"


def _rehearsed(methods: list[str], day: Trials, exemplars: int, decoding: Decoding) -> dict[str, float]:
    """Each method's accuracy, and the old decoder's, on the half that it was not given the labels of."""
    merits: dict[str, list[float]] = {method: [] for method in ("old", *methods)}
    halves = cut(day.strata, 2)
    for first in (halves == 0, halves == 1):
        strata, later, targets = day.strata[~first], day.responses[~first], day.targets[~first]
        given = turns(strata) < exemplars
        labelled_first = np.vstack([later[given], later[~given]])
        problem = Problem(day.responses[first], day.targets[first], labelled_first, targets[given])
        old = decoding.fit(problem.reference, problem.targets)
        for method, own in merits.items():
            decoder = Decoder.linear(old) if method == "old" else recalibrated(method, problem, old, decoding)
            own.extend(decoder.predict(later[~given]) == targets[~given])
    return {method: float(np.mean(own)) for method, own in merits.items()}
