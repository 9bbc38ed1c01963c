"""The diagnosis of recorded trials."""

from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np
import xarray as xr

from pentimento.common import Notice, Progress, notice, stepper, titled
from pentimento.common.checks import check_seed, whole_number
from pentimento.common.results import stamp
from pentimento.recordings.decode import Decoding
from pentimento.recordings.drift import CURVES, measure_drift
from pentimento.recordings.layout import FileOptions, Layout
from pentimento.recordings.matrix import too_many_fits, transfer
from pentimento.recordings.notices import Code
from pentimento.recordings.pairs import Trials, UnpairedError, pair
from pentimento.recordings.reading.places import Table
from pentimento.recordings.results import by_run, by_session, not_compared, placed, rare_stimuli, references
from pentimento.recordings.scaling import scaling_notices, with_best_scaling
from pentimento.recordings.summary import summarised
from pentimento.recordings.trials import Recording, read_recordings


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
    blocks, seed = whole_number("blocks", blocks, 2, 100), check_seed(seed)
    names = {"phase_column": phase_column, "group_column": group_column, "undetected": undetected}
    layout = Layout.of(label_column, objective, ignore_columns, reference=reference, **names, **reading)
    runs, notices = read_recordings(table, layout)
    starts = references(runs, reference)

    parts = {}
    advance = stepper(progress, sum(2 * len(run.days) for run in runs.values()))
    for name, recording in runs.items():
        decoding = Decoding(layout.objective, bool(scale_channels), seed)
        if scale_channels is None:
            decoding = with_best_scaling(decoding, recording.days[starts[name]], layout, blocks)
        with titled(name):
            parts[name], own_notices = _one_animal(recording, starts[name], layout, blocks, decoding, advance)
        parts[name]["scaled"] = int(decoding.scale_channels)
        if matrix or (matrix is None and not too_many_fits(recording.days, layout, blocks)):
            scores = transfer(recording.days, layout, blocks, decoding, advance)
            parts[name]["transfer"] = ("trained", "session"), scores
            parts[name]["trained"] = np.arange(len(recording.days))
        else:
            for _ in recording.days:
                advance()
        if any(finding.code is Code.SCALING_MATTERS for finding in notices):  # One animal's figures make the point.
            own_notices = [finding for finding in own_notices if finding.code is not Code.SCALING_MATTERS]
        notices += placed(recording.notices + own_notices, name, runs)

    settings = layout.settings() | {
        "reference": layout.reference,
        "scale_channels": None if scale_channels is None else bool(scale_channels),
        "blocks": blocks,
        "seed": seed,
    }
    result = stamp(summarised(by_run(parts, runs)), "recordings", settings, notices)
    return result.assign_attrs(layout.objective.terms.attributes())


def _one_animal(
    recording: Recording, start: int, layout: Layout, blocks: int, decoding: Decoding, advance: Callable[[], None]
) -> tuple[xr.Dataset, list[Notice]]:
    home, days, reasons, notices = recording.days[start], {}, dict[str, str](), []
    for at, day in enumerate(recording.days):
        try:
            first, second = pair(home, day, layout, blocks)
        except UnpairedError as reason:
            reasons |= {} if at == start else {day.name: str(reason)}
            continue
        finally:
            advance()
        if at == start:
            own = decoding.scores(decoding.decoders(first), first, like=first)
            found = xr.Dataset(dict.fromkeys(CURVES, ("block", own)), {"block": np.arange(len(own))})
            notices += _near_chance(own.mean(), first, decoding)
        else:
            found, last = measure_drift(first, second, decoding), (at, first, second)
            notices += rare_stimuli(home, day, second.targets)
        days[at] = found.assign(_used(first, second))
    notices += not_compared(reasons, len(recording.days) - 1, home.name)

    at, first, second = last
    of_last = {name: int(days[at][f"used_{name}"]) for name in ("trials", "neurons", "stimuli")}
    result = by_session(days, recording, start)
    result = result.assign(of_last).assign(chance=decoding.chance(second), recovery=float(days[at].day_recovery))
    return result, notices + scaling_notices(first, second, decoding)


def _used(reference: Trials, other: Trials) -> dict[str, float]:
    return {
        "used_trials": float(len(other.targets)),
        "reference_trials": float(len(reference.targets)),
        "used_neurons": float(len(other.channels)),
        "used_stimuli": float(other.strata.max() + 1 if other.targets.ndim == 1 else 0),
    }


def _near_chance(score: float, trials: Trials, decoding: Decoding) -> list[Notice]:
    chance, count = decoding.chance(trials), len(trials.targets)
    error = np.sqrt(chance * (1 - chance) / count) if decoding.objective.exclusive else np.sqrt(2) / count + 0.01
    figures = {"accuracy": round(float(score), 2), "chance": round(float(chance), 2)}
    scores = [decoding.objective.terms.level(each) for each in (score, chance)]
    return [notice(Code.NEAR_CHANCE, [], scores=scores, **figures)] if score < chance + 2 * error else []
