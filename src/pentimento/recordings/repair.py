"""The repair of a decoder for later days."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Unpack

import numpy as np
import xarray as xr

from pentimento.core import InputError, Notice, Progress, notice, stepper, titled
from pentimento.core.checks import check_seed, whole_number
from pentimento.core.results import stamp
from pentimento.linear import Probe
from pentimento.recordings.decode import Decoding
from pentimento.recordings.layout import FileOptions, Layout
from pentimento.recordings.notices import Code
from pentimento.recordings.pairs import Trials, UnpairedError
from pentimento.recordings.reading.found import stored
from pentimento.recordings.reading.places import Table
from pentimento.recordings.recalibration.choice import choose_method, method_for_day, recalibrated
from pentimento.recordings.recalibration.folds import Folds, folds_of
from pentimento.recordings.recalibration.problem import Decoder
from pentimento.recordings.results import by_run, by_session, not_compared, placed, references
from pentimento.recordings.trials import Recording, read_recordings

MAX_CHANNELS, MAX_STIMULI = 8192, 1000


def repair_trials(
    table: Table | Sequence[Table],
    /,
    *,
    phase_column: str | None = None,
    label_column: str | Sequence[str],
    exemplars: int = 0,
    group_column: str | None = None,
    ignore_columns: Sequence[str] = (),
    objective: str = "classification",
    reference: object = None,
    undetected: str = "missing",
    scale_channels: bool = False,
    blocks: int = 5,
    seed: int = 0,
    progress: Progress | None = None,
    **reading: Unpack[FileOptions],
) -> xr.Dataset:
    """Recalibrate the reference day's decoder for each later day. `decode_trials` applies the result to new trials.

    A day's first `exemplars` trials of each stimulus, or of each quintile of a regression's target, give their labels
    and are never scored. Its other trials, and rows without a label, give only their responses. Other arguments are
    those of `diagnose_trials`.

    Returns:
        A dataset in which a `run` is one animal of one table, and `session` counts its days from 0.
        `continual`, `repaired`, `diagnostic` (run, session): the scores of the old decoder, the recalibrated one and
        the day's own, on the same trials. Each block of them was hidden from the last two.
        `saved` (run, session): that of the decoder which is kept. It is recalibrated on all of the day's responses,
        unless the old one scores as well; `way` names its method.
        `weight` (run, session, output, channel), `bias`, `knee`: that decoder. Its outputs are
        `weight @ asinh(x / knee) + bias`, with x itself where the knee is 0. Unused entries are NaN. The reference
        day has its own decoder there, and no scores.
    """
    blocks, seed = whole_number("blocks", blocks, 2, 100), check_seed(seed)
    exemplars = whole_number("exemplars", exemplars)
    names = {"phase_column": phase_column, "group_column": group_column, "undetected": undetected}
    layout = Layout.of(label_column, objective, ignore_columns, **names, **reading)
    runs, notices = read_recordings(table, layout, unlabelled=True)
    starts, parts = references(runs, reference), {}

    decoding = Decoding(layout.objective, bool(scale_channels), seed, quick=True)
    advance = stepper(progress, sum(len(run.days) - 1 - starts[name] for name, run in runs.items()))
    for name, recording in runs.items():
        with titled(name):
            parts[name], noted = _one_animal(recording, starts[name], layout, exemplars, blocks, decoding, advance)
        notices += placed(recording.notices + noted, name, runs)

    options = {"reference": None if reference is None else str(reference), "scale_channels": bool(scale_channels)}
    settings = layout.settings() | options | {"exemplars": exemplars, "blocks": blocks, "seed": seed}
    result = by_run(parts, runs)
    result["way"] = result.way.fillna("").astype(object)
    stamped = stamp(result, "recordings_repair", settings, notices)
    read = {"layout": json.dumps(layout.settings()), "reading": stored({name: e.found for name, e in runs.items()})}
    return stamped.assign_attrs(layout.objective.terms.attributes(), **read)


def _one_animal(
    recording: Recording,
    start: int,
    layout: Layout,
    exemplars: int,
    blocks: int,
    decoding: Decoding,
    advance: Callable[[], None],
) -> tuple[xr.Dataset, list[Notice]]:
    home, later = recording.days[start], list(enumerate(recording.days))[start + 1 :]
    if not later:
        raise InputError(f"The reference, day {home.name!r}, is the last one, so there is no later day to repair.")
    days, reasons, notices, prepared = {}, {}, [], {}
    for at, day in later:
        try:
            folds = folds_of(home, day, layout, exemplars, blocks)
        except UnpairedError as reason:
            reasons[day.name] = str(reason)
        else:
            first = folds.reference
            _check_size(len(first.channels), first.strata.max() + 1)
            if (key := (first.channels.tobytes(), decoding.key(first))) not in prepared:
                prepared[key] = choose_method(first, exemplars, decoding), decoding.fit(first.responses, first.targets)
            days[at], decoder = _one_day(folds, *prepared[key], decoding)
            days[at] = days[at].merge(_stored(decoder, first, folds.problem().later, recording, layout))
            notices += _told(days[at], day.name, narrowed=layout.objective.exclusive and _narrowed(folds))
        advance()
    notices += not_compared(reasons, len(later), home.name)
    first = folds_of(home, home, layout, 0, blocks).reference
    known = prepared.get((first.channels.tobytes(), decoding.key(first)))
    own = Decoder.linear(known[1] if known else decoding.fit(first.responses, first.targets))
    days[start] = _stored(own, first, first.responses, recording, layout)
    return by_session(days, recording, start), notices


def _one_day(folds: Folds, method: str, old: Probe, decoding: Decoding) -> tuple[xr.Dataset, Decoder]:
    method = method_for_day(method, folds.problem(), old, decoding)

    @cache
    def new(hidden: int | None) -> Decoder:
        return recalibrated(method, folds.problem(hidden), old, decoding)

    def own(hidden: int) -> Decoder:
        rows = folds.blocks != hidden
        return Decoder.linear(decoding.fit(folds.responses[rows], folds.targets[rows]))

    as_it_was, several = Decoder.linear(old), len(np.unique(folds.blocks)) > 1
    continual, saved = folds.score(lambda _: as_it_was, decoding), folds.score(lambda _: new(None), decoding)
    keep_old = saved <= continual
    found = {
        "continual": continual,
        "repaired": folds.score(new, decoding) if several else saved,
        "diagnostic": folds.score(own, decoding) if several else np.nan,
        "saved": continual if keep_old else saved,
        "way": np.array("old" if keep_old else method, object),
        "calibration_trials": float((~folds.scored).sum()),
        "scored_trials": float(folds.scored.sum()),
    }
    return xr.Dataset(found), as_it_was if keep_old else new(None)


def _stored(decoder: Decoder, reference: Trials, day: np.ndarray, recording: Recording, layout: Layout) -> xr.Dataset:
    """`fill`, from the `day`'s responses, stands in for a gap in a new trial."""
    outputs = decoder.readout.classes if layout.objective.exclusive else recording.outputs
    fill = day.mean(0) * (layout.undetected == "missing")
    readout, channels = decoder.readout, np.array(recording.channels, object)[reference.channels]
    labels = {"output": np.array([str(name) for name in outputs], object), "channel": channels}
    head = {"weight": (("output", "channel"), readout.weight), "bias": ("output", readout.bias)}
    inputs = {"knee": ("channel", decoder.knee), "fill": ("channel", fill), "used_neurons": float(len(fill))}
    return xr.Dataset({**head, **inputs}, labels)


def _narrowed(folds: Folds) -> bool:
    return len(folds.reference.targets) < len(folds.reference.day.targets)


def _told(found: xr.Dataset, day: str, narrowed: bool) -> list[Notice]:
    said = {
        Code.DECODER_UNCHECKED: found.saved.isnull(),
        Code.DECODER_KEPT: found.way == "old",
        Code.DECODER_NARROWED: narrowed,
    }
    return [notice(code, [day]) for code, applies in said.items() if applies]


def _check_size(channels: int, stimuli: int) -> None:
    if channels > MAX_CHANNELS or stimuli > MAX_STIMULI:
        raise InputError(
            f"There are {channels:,} channels and {stimuli:,} stimuli. Repair takes up to {MAX_CHANNELS:,} and "
            f"{MAX_STIMULI:,}."
        )
