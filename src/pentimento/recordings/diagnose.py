"""The diagnosis of recorded trials."""

from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np
import xarray as xr

from pentimento.common import Notice, Progress, notice, prefix_errors, stepper
from pentimento.common.checks import check_seed
from pentimento.common.results import add_metadata
from pentimento.recordings.decomposition import add_decomposition
from pentimento.recordings.drift import CURVES, measure_drift
from pentimento.recordings.layout import FileOptions, Layout
from pentimento.recordings.notices import Code
from pentimento.recordings.options import check_blocks
from pentimento.recordings.pairs import Trials, UnpairedError, pair_days
from pentimento.recordings.reading.locations import Table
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
from pentimento.recordings.scaling import check_scaling, select_scaling
from pentimento.recordings.training import DecoderTrainer
from pentimento.recordings.transfer import compute_transfer_matrix, takes_too_many_fits


def diagnose_trials(
    table: Table | Sequence[Table],
    /,
    *,
    phase_column: str | None = None,
    label_column: str | Sequence[str],
    group_column: str | None = None,
    ignore_columns: Sequence[str] = (),
    objective: str = "classification",
    reference: object = None,
    undetected: str = "missing",
    scale_channels: bool | None = None,
    matrix: bool | None = None,
    blocks: int = 5,
    seed: int = 0,
    progress: Progress | None = None,
    **reading: Unpack[FileOptions],
) -> xr.Dataset:
    """Split what the reference day's decoder loses on other days into misalignment and lost information.

    Each day is compared with the reference alone. Misalignment is cut in two ways: into each channel's offset and
    gain, and the rest; and, where the stimuli allow it, into rigid change and deformation.

    Args:
        table: A DataFrame or a file, with a row for each trial in order of time and a column for each channel; or
            `.mat`, `.npy` or `.nwb` files. Files of one day each are one recording. Others are repetitions. A path
            with {day} or {animal} in it stands for all that fit it.
        phase_column: The column of days or sessions. Without it, each file or sheet is a day.
        label_column: The column of stimuli, or the columns of a regression's targets.
        group_column: The column of animals, each of which is decoded on its own.
        ignore_columns: Columns that are not channels, by name or with wildcards, as in "pupil_*".
        objective: "classification", "balanced" or "regression".
        reference: The day whose decoder is followed; by default the first.
        undetected: A cell without values on a day is "missing", and left out of that day's pairs; or "silent", and 0.
        scale_channels: Divide each channel by its standard deviation in a decoder's training trials. By default this
            is done if the channels' spreads differ tenfold and it raises the reference day's own score by 5 points.
        matrix: Whether to score each day's decoder on every day; by default, unless that takes very long.
        blocks: The most blocks of time to cross-validate over.
        seed: For the probes' held-out trials, the control and the null.
        progress: Called with `(done, total)`.
        reading: For other layouts of files: `session_column`, `channel_column`, `response_column`, `trial_column`,
            `cell_map`, `map_days`, `label_file`, `segment_file`, `bin_size`, `window`, `event_column`, `intervals`,
            `where` and `cells_where`. For files that could be read in several ways: `channels`, `merge_spellings`,
            `fill_gaps`, `session_order`, `date_order`, `session_gap`, `cell_axis`, `first_frame` and `match_by_id`.

    Returns:
        A dataset in which a `run` is one animal of one table, and `session` counts its days from 0.
        `day` (run, session): the day's name. `reference` and `last` (run) are sessions.
        `continual`, `offset_gain`, `procrustes`, `diagnostic` (run, session, block): test scores.
        `baseline` (run, session, curve, block): each of them with no drift.
        `split` (run, session, part), with `_low` and `_high`: each day's loss. "lost" is "misalignment" plus
        "forgotten". "misalignment" is "offset_gain" plus "remapping", and also "rigid" plus "deformation".
        `final_split`, `mean_split` (part), each with `_low` and `_high`: the loss on the last day and over all days,
        averaged over runs. "rigid" and "deformation" are NaN unless every day in the average has them.
        `transfer` (run, trained, session): the day-by-day matrix.
        `used_trials`, `used_neurons`, `used_stimuli` (run, session): what each comparison had.
        `scaled` (run): 1 if the channels were scaled, and else 0.
        `role` (run, column): "neuron", or what else became of each column.
    """
    blocks = check_blocks(blocks)
    seed = check_seed(seed)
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
    runs, notices = read_recordings(table, layout)
    reference_indices = find_reference_days(runs, reference)

    results = {}
    # Each day is one step in the comparison with the reference, and one in the matrix.
    advance = stepper(progress, sum(2 * len(run.days) for run in runs.values()))
    for name, recording in runs.items():
        reference_index = reference_indices[name]
        trainer = DecoderTrainer(layout.objective, bool(scale_channels), seed)
        if scale_channels is None:
            trainer = select_scaling(trainer, recording.days[reference_index], layout, blocks)
        with prefix_errors(name):
            result, run_notices = _diagnose_animal(recording, reference_index, layout, blocks, trainer, advance)
        result["scaled"] = int(trainer.scale_channels)

        if matrix or (matrix is None and not takes_too_many_fits(recording.days, layout, blocks)):
            scores = compute_transfer_matrix(recording.days, layout, blocks, trainer, advance)
            result["transfer"] = (("trained", "session"), scores)
            result["trained"] = np.arange(len(recording.days))
        else:
            for _ in recording.days:
                advance()
        results[name] = result

        if any(finding.code is Code.SCALING_MATTERS for finding in notices):  # One animal's figures make the point.
            run_notices = [finding for finding in run_notices if finding.code is not Code.SCALING_MATTERS]
        notices += merge_run_notices(recording.notices + run_notices, name, len(runs))

    settings = layout.settings() | {
        "reference": layout.reference,
        "scale_channels": None if scale_channels is None else bool(scale_channels),
        "blocks": blocks,
        "seed": seed,
    }
    result = add_metadata(add_decomposition(concat_runs(results, runs)), "recordings", settings, notices)
    return result.assign_attrs(layout.objective.terms.attributes() | record_inputs(table))


def _diagnose_animal(
    recording: Recording,
    reference_index: int,
    layout: Layout,
    max_blocks: int,
    trainer: DecoderTrainer,
    advance: Callable[[], None],
) -> tuple[xr.Dataset, list[Notice]]:
    """Compare each of one animal's days with its reference day."""
    reference_day = recording.days[reference_index]
    results = {}
    skip_reasons = {}
    notices = []
    for session, day in enumerate(recording.days):
        is_reference = session == reference_index
        advance()
        try:
            reference, other = pair_days(reference_day, day, layout, max_blocks)
        except UnpairedError as reason:
            if not is_reference:
                skip_reasons[day.name] = str(reason)
            continue
        if is_reference:
            scores = trainer.score_blocks(trainer.fit_per_block(reference), reference, weighted_as=reference)
            curves = xr.Dataset(dict.fromkeys(CURVES, ("block", scores)), coords={"block": np.arange(len(scores))})
            notices += _check_above_chance(scores.mean(), reference, trainer)
        else:
            curves = measure_drift(reference, other, trainer)
            notices += report_rare_stimuli(reference_day, day, other.targets)
            last_session = session
            last_pair = (reference, other)
        results[session] = curves.assign(_count_used(reference, other))
    # This raises unless some day was compared, so there is a last one below.
    notices += report_skipped_days(skip_reasons, len(recording.days) - 1, reference_day.name)

    reference, last_trials = last_pair
    last_result = results[last_session]
    result = concat_sessions(results, recording, reference_index).assign(
        trials=int(last_result.used_trials),
        neurons=int(last_result.used_neurons),
        stimuli=int(last_result.used_stimuli),
        chance=trainer.score_chance(last_trials),
        recovery=float(last_result.day_recovery),
    )
    return result, notices + check_scaling(reference, last_trials, trainer)


def _count_used(reference: Trials, other: Trials) -> dict[str, float]:
    """Count what a comparison used. The counts are floats, since a day without a comparison has NaN."""
    n_stimuli = other.strata.max() + 1 if other.targets.ndim == 1 else 0
    return {
        "used_trials": float(len(other.targets)),
        "reference_trials": float(len(reference.targets)),
        "used_neurons": float(len(other.channels)),
        "used_stimuli": float(n_stimuli),
    }


def _check_above_chance(score: float, trials: Trials, trainer: DecoderTrainer) -> list[Notice]:
    """Return a notice if the reference day's score is within two standard errors of chance."""
    chance = trainer.score_chance(trials)
    n_trials = len(trials.targets)
    if trainer.objective.exclusive:
        standard_error = np.sqrt(chance * (1 - chance) / n_trials)
    else:
        standard_error = np.sqrt(2) / n_trials + 0.01
    if score < chance + 2 * standard_error:
        terms = trainer.objective.terms
        numbers = {"accuracy": round(float(score), 2), "chance": round(float(chance), 2)}
        return [notice(Code.NEAR_CHANCE, [], scores=[terms.format_score(score), terms.format_score(chance)], **numbers)]
    return []
