"""The repair of a decoder for later days."""

import json
from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np
import xarray as xr

from pentimento.common import InputError, Notice, Progress, notice, stepper, titled
from pentimento.common.checks import check_seed, whole_number
from pentimento.common.linear import Probe
from pentimento.common.results import stamp
from pentimento.recordings.decode import Decoding
from pentimento.recordings.layout import FileOptions, Layout
from pentimento.recordings.notices import Code
from pentimento.recordings.pairs import Trials, UnpairedError
from pentimento.recordings.reading.found import stored
from pentimento.recordings.reading.places import Table
from pentimento.recordings.recalibration.check import check_decoder
from pentimento.recordings.recalibration.choice import choose_method, method_for_day, recalibrated
from pentimento.recordings.recalibration.folds import Folds, folds_of
from pentimento.recordings.recalibration.problem import Decoder, Problem
from pentimento.recordings.results import by_run, by_session, not_compared, placed, rare_stimuli, references
from pentimento.recordings.scaling import with_best_scaling
from pentimento.recordings.trials import Recording, read_recordings

MAX_CHANNELS, MAX_STIMULI = 8192, 1000


def repair_trials(
    table: Table | Sequence[Table],
    /,
    *,
    phase_column: str | None = None,
    label_column: str | Sequence[str],
    exemplars: int = 0,
    allow_unchecked: bool = False,
    group_column: str | None = None,
    ignore_columns: Sequence[str] = (),
    objective: str = "classification",
    reference: object = None,
    undetected: str = "missing",
    scale_channels: bool | None = None,
    blocks: int = 5,
    seed: int = 0,
    progress: Progress | None = None,
    **reading: Unpack[FileOptions],
) -> xr.Dataset:
    """Recalibrate the reference day's decoder for each later day. `decode_trials` applies the result to new trials.

    A day's first `exemplars` trials of each stimulus, or of each quintile of a regression's target, give their labels
    and are never scored. Its other trials, and rows without a label, give only their responses. Other arguments are
    those of `diagnose_trials`.

    A day keeps the old decoder unless its labelled trials show that the new one is better by more than chance. With
    `allow_unchecked`, the new one is saved unless the old one scores as well, and so also on a day without labels.

    Returns:
        A dataset in which a `run` is one animal of one table, and `session` counts its days from 0.
        `continual`, `repaired`, `diagnostic` (run, session): the scores of the old decoder, the recalibrated one and
        the day's own, on the same trials. Each block of them was hidden from the last two.
        `saved` (run, session): that of the decoder which is kept. It is recalibrated on all of the day's responses,
        or is the old one; `way` names its method. `checked_trials` counts the trials on which the two were compared.
        `weight` (run, session, output, channel), `bias`, `knee`: that decoder. Its outputs are
        `weight @ asinh(x / knee) + bias`, with x itself where the knee is 0. Unused entries are NaN. The reference
        day has its own decoder there, and no scores.
    """
    blocks, seed = whole_number("blocks", blocks, 2, 100), check_seed(seed)
    exemplars = whole_number("exemplars", exemplars)
    names = {"phase_column": phase_column, "group_column": group_column, "undetected": undetected}
    layout = Layout.of(label_column, objective, ignore_columns, reference=reference, **names, **reading)
    runs, notices = read_recordings(table, layout, unlabelled=True)
    starts = references(runs, reference)

    parts = {}
    advance = stepper(progress, sum(len(run.days) - 1 - starts[name] for name, run in runs.items()))
    for name, recording in runs.items():
        decoding = Decoding(layout.objective, bool(scale_channels), seed, quick=True)
        if scale_channels is None:
            decoding = with_best_scaling(decoding, recording.days[starts[name]], layout, blocks)
        with titled(name):
            parts[name], own_notices = _one_animal(
                recording, starts[name], layout, exemplars, blocks, bool(allow_unchecked), decoding, advance
            )
        parts[name]["scaled"] = int(decoding.scale_channels)
        notices += placed(recording.notices + own_notices, name, runs)

    settings = layout.settings() | {
        "reference": layout.reference,
        "scale_channels": None if scale_channels is None else bool(scale_channels),
        "exemplars": exemplars,
        "allow_unchecked": bool(allow_unchecked),
        "blocks": blocks,
        "seed": seed,
    }
    result = by_run(parts, runs)
    result["way"] = result.way.fillna("").astype(object)
    return stamp(result, "recordings_repair", settings, notices).assign_attrs(
        layout.objective.terms.attributes(),
        layout=json.dumps(layout.settings()),
        reading=stored({name: recording.found for name, recording in runs.items()}),
    )


def _one_animal(
    recording: Recording,
    start: int,
    layout: Layout,
    exemplars: int,
    blocks: int,
    allow_unchecked: bool,
    decoding: Decoding,
    advance: Callable[[], None],
) -> tuple[xr.Dataset, list[Notice]]:
    home = recording.days[start]
    later = list(enumerate(recording.days))[start + 1 :]
    if not later:
        raise InputError(f"The reference, day {home.name!r}, is the last one, so there is no later day to repair.")
    days = {}
    reasons = {}
    notices = []
    prepared = {}  # The method and the old decoder, for each set of channels that days share with the reference.
    for session, day in later:
        try:
            folds = folds_of(home, day, layout, exemplars, blocks)
        except UnpairedError as reason:
            reasons[day.name] = str(reason)
        else:
            first = folds.reference
            _check_size(len(first.channels), first.strata.max() + 1)
            key = first.channels.tobytes()
            if key not in prepared:
                prepared[key] = choose_method(first, exemplars, decoding), decoding.fit(first.responses, first.targets)
            scores, decoder, too_few = _one_day(folds, *prepared[key], allow_unchecked, decoding)
            days[session] = scores.merge(_stored(decoder, first, folds.problem().later, recording, layout))
            notices += rare_stimuli(home, day, first.targets)
            if too_few:
                notices.append(notice(Code.TOO_FEW_TO_CHECK, [day.name]))
        advance()
    notices += not_compared(reasons, len(later), home.name)
    first = folds_of(home, home, layout, 0, blocks).reference
    known = prepared.get(first.channels.tobytes())
    own = Decoder.linear(known[1] if known else decoding.fit(first.responses, first.targets))
    days[start] = _stored(own, first, first.responses, recording, layout)
    return by_session(days, recording, start), notices


def _one_day(
    folds: Folds, method: str, old_probe: Probe, allow_unchecked: bool, decoding: Decoding
) -> tuple[xr.Dataset, Decoder, bool]:
    """Return a day's scores, the decoder to save, and whether that is the old one for lack of labels."""
    method = method_for_day(method, folds.problem(), old_probe, decoding)
    old = Decoder.linear(old_probe)

    def recalibrate(problem: Problem) -> Decoder:
        return recalibrated(method, problem, old_probe, decoding)

    def own_decoder(hidden: int) -> Decoder:
        rows = folds.blocks != hidden
        return Decoder.linear(decoding.fit(folds.responses[rows], folds.targets[rows]))

    new = recalibrate(folds.problem())
    old_score = folds.score(lambda _: old, decoding)
    new_score = folds.score(lambda _: new, decoding)
    held_out_score = new_score
    own_score = np.nan
    if len(np.unique(folds.blocks)) > 1:
        held_out_score = folds.score(lambda hidden: recalibrate(folds.problem(hidden)), decoding)
        own_score = folds.score(own_decoder, decoding)

    check = check_decoder(folds, old, new, recalibrate, decoding)
    # Without scored trials the scores are NaN, and these comparisons are false.
    if allow_unchecked:
        keep_old = new_score <= old_score
    else:
        keep_old = not check.is_better or new_score < old_score or held_out_score < old_score
    scores = {
        "continual": old_score,
        "repaired": held_out_score,
        "diagnostic": own_score,
        "saved": old_score if keep_old else new_score,
        "way": np.array("old" if keep_old else method, object),
        "calibration_trials": float((~folds.scored).sum()),
        "scored_trials": float(folds.scored.sum()),
        "checked_trials": float(check.n_trials),
    }
    return xr.Dataset(scores), old if keep_old else new, check.too_few and not allow_unchecked


def _stored(decoder: Decoder, reference: Trials, day: np.ndarray, recording: Recording, layout: Layout) -> xr.Dataset:
    """`fill`, from the `day`'s responses, stands in for a gap in a new trial."""
    outputs = decoder.readout.classes if layout.objective.exclusive else recording.outputs
    fill = day.mean(0) * (layout.undetected == "missing")
    readout, channels = decoder.readout, np.array(recording.channels, object)[reference.channels]
    labels = {"output": np.array([str(name) for name in outputs], object), "channel": channels}
    head = {"weight": (("output", "channel"), readout.weight), "bias": ("output", readout.bias)}
    inputs = {"knee": ("channel", decoder.knee), "fill": ("channel", fill), "used_neurons": float(len(fill))}
    return xr.Dataset({**head, **inputs}, labels)


def _check_size(channels: int, stimuli: int) -> None:
    if channels > MAX_CHANNELS or stimuli > MAX_STIMULI:
        raise InputError(
            f"There are {channels:,} channels and {stimuli:,} stimuli. Repair takes up to {MAX_CHANNELS:,} and "
            f"{MAX_STIMULI:,}."
        )
