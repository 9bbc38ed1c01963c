"""The repair of a decoder for later days."""

import json
from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np
import xarray as xr

from pentimento.common import InputError, Notice, Progress, notice, prefix_errors, stepper
from pentimento.common.checks import check_integer, check_seed
from pentimento.common.linear import Probe
from pentimento.common.results import add_metadata
from pentimento.recordings.layout import FileOptions, Layout
from pentimento.recordings.notices import Code
from pentimento.recordings.options import check_blocks
from pentimento.recordings.pairs import Trials, UnpairedError
from pentimento.recordings.reading.locations import Table
from pentimento.recordings.reading.metadata import dump_metadata
from pentimento.recordings.recalibration.folds import Folds, make_folds
from pentimento.recordings.recalibration.problem import Decoder, Problem
from pentimento.recordings.recalibration.selection import confirm_method, recalibrate, select_method
from pentimento.recordings.recalibration.significance import check_decoder
from pentimento.recordings.recording import Recording, read_recordings
from pentimento.recordings.results import (
    concat_runs,
    concat_sessions,
    find_reference_days,
    merge_run_notices,
    record_inputs,
    report_rare_stimuli,
    report_skipped_days,
)
from pentimento.recordings.scaling import select_scaling
from pentimento.recordings.training import DecoderTrainer

# Recalibration inverts matrices of these sizes, which beyond them takes too much time and memory.
MAX_CHANNELS = 8192
MAX_STIMULI = 1000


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
    blocks = check_blocks(blocks)
    seed = check_seed(seed)
    exemplars = check_integer("exemplars", exemplars)
    layout = Layout.from_options(
        label_column,
        objective,
        ignore_columns,
        reference=reference,
        phase_column=phase_column,
        group_column=group_column,
        undetected=undetected,
        **reading,
    )
    runs, notices = read_recordings(table, layout, unlabelled=True)
    reference_indices = find_reference_days(runs, reference)

    results = {}
    n_later_days = sum(len(run.days) - 1 - reference_indices[name] for name, run in runs.items())
    advance = stepper(progress, n_later_days)
    for name, recording in runs.items():
        reference_index = reference_indices[name]
        trainer = DecoderTrainer(layout.objective, bool(scale_channels), seed, approximate=True)
        if scale_channels is None:
            trainer = select_scaling(trainer, recording.days[reference_index], layout, blocks)
        with prefix_errors(name):
            results[name], run_notices = _repair_animal(
                recording, reference_index, layout, exemplars, blocks, bool(allow_unchecked), trainer, advance
            )
        results[name]["scaled"] = int(trainer.scale_channels)
        notices += merge_run_notices(recording.notices + run_notices, name, len(runs))

    settings = layout.settings() | {
        "reference": layout.reference,
        "scale_channels": None if scale_channels is None else bool(scale_channels),
        "exemplars": exemplars,
        "allow_unchecked": bool(allow_unchecked),
        "blocks": blocks,
        "seed": seed,
    }
    result = concat_runs(results, runs)
    result["way"] = result.way.fillna("").astype(object)
    return add_metadata(result, "recordings_repair", settings, notices).assign_attrs(
        layout.objective.terms.attributes() | record_inputs(table),
        layout=json.dumps(layout.settings()),
        reading=dump_metadata({name: recording.metadata for name, recording in runs.items()}),
    )


def _repair_animal(
    recording: Recording,
    reference_index: int,
    layout: Layout,
    exemplars: int,
    max_blocks: int,
    allow_unchecked: bool,
    trainer: DecoderTrainer,
    advance: Callable[[], None],
) -> tuple[xr.Dataset, list[Notice]]:
    """Recalibrate one animal's decoder for each day after its reference day."""
    reference_day = recording.days[reference_index]
    later_sessions = range(reference_index + 1, len(recording.days))
    if not later_sessions:
        raise InputError(
            f"The reference, day {reference_day.name!r}, is the last one, so there is no later day to repair."
        )
    results = {}
    skip_reasons = {}
    notices = []
    # Days that share the same channels with the reference also share its method and its decoder.
    methods: dict[bytes, str] = {}
    old_probes: dict[bytes, Probe] = {}
    for session in later_sessions:
        day = recording.days[session]
        try:
            folds = make_folds(reference_day, day, layout, exemplars, max_blocks)
        except UnpairedError as reason:
            skip_reasons[day.name] = str(reason)
            advance()
            continue
        reference = folds.reference
        _check_size(len(reference.channels), reference.strata.max() + 1)
        channels = reference.channels.tobytes()
        if channels not in methods:
            methods[channels] = select_method(reference, exemplars, trainer)
            old_probes[channels] = trainer.fit(reference.responses, reference.targets)

        scores, decoder, too_few = _repair_day(folds, methods[channels], old_probes[channels], allow_unchecked, trainer)
        results[session] = scores.merge(_store_decoder(decoder, reference, folds.problem().later, recording, layout))
        notices += report_rare_stimuli(reference_day, day, reference.targets)
        if too_few:
            notices.append(notice(Code.TOO_FEW_TO_CHECK, [day.name]))
        advance()
    notices += report_skipped_days(skip_reasons, len(later_sessions), reference_day.name)

    # The reference day's own decoder is saved too, for new trials of that day.
    reference = make_folds(reference_day, reference_day, layout, 0, max_blocks).reference
    probe = old_probes.get(reference.channels.tobytes())
    if probe is None:
        probe = trainer.fit(reference.responses, reference.targets)
    results[reference_index] = _store_decoder(Decoder.linear(probe), reference, reference.responses, recording, layout)
    return concat_sessions(results, recording, reference_index), notices


def _repair_day(
    folds: Folds, method: str, old_probe: Probe, allow_unchecked: bool, trainer: DecoderTrainer
) -> tuple[xr.Dataset, Decoder, bool]:
    """Return a day's scores, the decoder to save, and whether that is the old one for lack of labels."""
    method = confirm_method(method, folds.problem(), old_probe, trainer)

    def fit_new_decoder(problem: Problem) -> Decoder:
        return recalibrate(method, problem, old_probe, trainer)

    def fit_own_decoder(test_block: int) -> Decoder:
        train = folds.blocks != test_block
        return Decoder.linear(trainer.fit(folds.responses[train], folds.targets[train]))

    old = Decoder.linear(old_probe)
    new = fit_new_decoder(folds.problem())
    old_score = folds.score(lambda _: old, trainer)
    new_score = folds.score(lambda _: new, trainer)
    # The new decoder has seen the responses that it is scored on. The reported score is of decoders that have not.
    held_out_score = new_score
    own_score = np.nan
    if len(np.unique(folds.blocks)) > 1:
        held_out_score = folds.score(lambda test_block: fit_new_decoder(folds.problem(test_block)), trainer)
        own_score = folds.score(fit_own_decoder, trainer)

    comparison = check_decoder(folds, old, new, fit_new_decoder, trainer)
    # Without scored trials the scores are NaN, and these comparisons are false.
    if allow_unchecked:
        keep_old = new_score <= old_score
    else:
        keep_old = not comparison.is_better or new_score < old_score or held_out_score < old_score
    scores = {
        "continual": old_score,
        "repaired": held_out_score,
        "diagnostic": own_score,
        "saved": old_score if keep_old else new_score,
        "way": np.array("old" if keep_old else method, object),
        "calibration_trials": float((~folds.scored).sum()),
        "scored_trials": float(folds.scored.sum()),
        "checked_trials": float(comparison.n_trials),
    }
    decoder = old if keep_old else new
    return xr.Dataset(scores), decoder, comparison.too_few and not allow_unchecked


def _store_decoder(
    decoder: Decoder, reference: Trials, day_responses: np.ndarray, recording: Recording, layout: Layout
) -> xr.Dataset:
    """Convert a decoder to the result's variables. `fill` is what stands in for a missing response in a new trial.

    `response_mean` and `response_std` describe the day, so that new trials on another scale can be recognised.
    """
    outputs = decoder.readout.classes if layout.objective.exclusive else recording.outputs
    channels = np.array(recording.channels, object)[reference.channels]
    response_mean = day_responses.mean(0)
    fill = response_mean if layout.undetected == "missing" else np.zeros(len(channels))
    variables = {
        "weight": (("output", "channel"), decoder.readout.weight),
        "bias": ("output", decoder.readout.bias),
        "knee": ("channel", decoder.knee),
        "fill": ("channel", fill),
        "response_mean": ("channel", response_mean),
        "response_std": ("channel", day_responses.std(0)),
        "used_neurons": float(len(channels)),
    }
    return xr.Dataset(
        variables, coords={"output": np.array([str(name) for name in outputs], object), "channel": channels}
    )


def _check_size(n_channels: int, n_stimuli: int) -> None:
    if n_channels > MAX_CHANNELS or n_stimuli > MAX_STIMULI:
        raise InputError(
            f"There are {n_channels:,} channels and {n_stimuli:,} stimuli. Repair supports up to {MAX_CHANNELS:,} "
            f"channels and {MAX_STIMULI:,} stimuli."
        )
