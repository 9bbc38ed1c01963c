"""`pentimento diagnose` and `pentimento repair` on recorded trials."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from pentimento.cli.common import progress_bar, show
from pentimento.cli.modes import Mode, declare_output_options, option
from pentimento.common import InputError
from pentimento.common.output_folder import check_output_folder

_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xlsm", ".mat", ".npy", ".nwb"}
_FILES = ("cell_map", "label_file", "segment_file")
_OPTIONS = [
    option("label_column", str | None, "Column with each trial's stimulus, or the regression targets. Required."),
    option("phase_column", str | None, "Column with the day or session. Without it, each file is one day."),
    option("group_column", str | None, "Column with the animal or subject. Each is decoded separately."),
    option("ignore_columns", list[str] | None, "Columns that are not channels, separated by commas."),
    option("objective", str | None, "classification (the default), balanced, or regression for continuous targets."),
    option("reference", str | None, "The day on which the reference decoder is trained. By default, the first."),
    option("undetected", str, "Treat a cell that has no values on a day as 'missing' or as 'silent'.", "missing"),
    option("scale_channels", bool | None, "Divide each channel by its standard deviation. By default, if that helps."),
    option("blocks", int, "Maximum number of blocks of time for cross-validation.", 5),
    option("session_column", str | None, "Column that distinguishes several sessions within a day."),
    option("channel_column", str | None, "For long format, the column that names the channel."),
    option("trial_column", str | None, "For long format, the column that identifies the trial."),
    option("response_column", str | None, "The column, MATLAB variable or NWB series that holds the responses."),
    option("cell_map", Path | None, "CellReg's .mat file, which matches cells across days."),
    option("map_days", str | None, "Each day's column in the cell map, counted from 1.", metavar="N,N"),
    option("label_file", str | None, "The file with a day's labels, such as 'behaviour_{day}.csv'."),
    option("segment_file", str | None, "A table with the first and last frame of each labelled segment."),
    option("bin_size", float | None, "Average this many frames (for NWB, seconds) into each trial."),
    option(
        "window",
        tuple[float, float] | None,
        "The frames (for NWB, seconds) after each event that make a trial.",
        metavar="START STOP",
    ),
    option("event_column", str | None, "Column with the events that --window counts from. For NWB, start_time."),
    option("intervals", str | None, "For NWB, the table of intervals that holds the trials."),
    option("where", list[str] | None, "Keep only trials or bins that meet a condition, like 'speed > 2'. Repeatable."),
    option("cells_where", list[str] | None, "Keep only units that meet a condition, like 'quality == good'."),
    option("channels", list[str] | None, "Columns that are channels, separated by commas. Wildcards work: 'cell*'."),
    option("merge_spellings", bool | None, "Whether names such as Left and left mean the same thing."),
    option("fill_gaps", bool, "Fill missing responses with the channel's mean, however many there are.", False),
    option("session_order", str | None, "The names of the days or sessions, in order of time.", metavar="NAME,NAME"),
    option("date_order", str | None, "How dates such as 240304 are written: ymd, mdy or dmy."),
    option("session_gap", float | None, "A pause of this length starts a new session.", metavar="MINUTES"),
    option("cell_axis", int | None, "0 if each row of a matrix is a cell, or 1 if each column is."),
    option("first_frame", int | None, "Whether events and segments count frames from 0 or from 1."),
    option("match_by_id", bool, "Assume that the same name or NWB id means the same cell on every day.", False),
]


def are_meant(inputs: list[Path], typed: Collection[str]) -> bool:
    """Whether the inputs are meant as trials. If they are of another format, reading them says what to do."""
    own_options = {"matrix", *(entry.name for entry in _OPTIONS)} - {"objective", "blocks"}
    return not own_options.isdisjoint(typed) or any(path.suffix.lower() in _SUFFIXES for path in inputs)


def diagnose(inputs: list[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Measure how much a decoder degrades across days, and why.

    The loss is decomposed into misalignment, which retraining recovers, and lost information.
    """
    keywords = _to_keywords(options)
    check_output_folder(out, "recordings", [*inputs, *map(options.get, _FILES)])
    _check_arguments(inputs, keywords)
    from pentimento.recordings.diagnose import diagnose_trials

    with progress_bar("Decoding") as progress:
        result = diagnose_trials(inputs, progress=progress, **keywords)
    if out is not None:
        result.attrs["out"] = str(out)
    show(result, out, as_json)


def repair(inputs: list[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Recalibrate a decoder for each later day.

    With --out, the decoders are saved in that folder's result.nc, which "pentimento decode" reads.
    """
    keywords = _to_keywords(options)
    check_output_folder(out, "recordings_repair", [*inputs, *map(options.get, _FILES)])
    _check_arguments(inputs, keywords)
    from pentimento.recordings.repair import repair_trials

    with progress_bar("Recalibrating") as progress:
        result = repair_trials(inputs, progress=progress, **keywords)
    if out is not None:
        result.attrs["out"] = str(out)
    show(result, out, as_json)


def _to_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """Convert the options to the keywords of the Python call."""
    if options["label_column"] is None:
        raise InputError(
            "Recordings need --label-column, the column with each trial's stimulus. Most also need --phase-column, "
            "the column with the day."
        )
    columns = {name: list(filter(None, options[name] or ())) for name in ("ignore_columns", "channels")}
    return options | columns | {"objective": options["objective"] or "classification"}


def _check_arguments(inputs: list[Path], keywords: dict[str, Any]) -> None:
    """Refuse bad options and missing files before the solvers are imported."""
    from pentimento.recordings.options import check_blocks, check_objective, parse_options
    from pentimento.recordings.reading.locations import locate_files

    check_blocks(keywords["blocks"])
    check_objective(keywords["objective"])
    parse_options(keywords)
    locate_files(inputs)


_MODE = "recordings", "TABLE...", "CSV, Parquet, Excel, MATLAB, suite2p or NWB files, or a 'path/{animal}/{day}.mat'."
DIAGNOSE = Mode(
    *_MODE,
    [
        *_OPTIONS,
        option("matrix", bool | None, "Score each day's decoder on every day. By default, unless that is slow."),
        *declare_output_options("held-out trials and shuffles", "matrix.csv, "),
    ],
    diagnose,
)
REPAIR = Mode(
    *_MODE,
    [
        option(
            "exemplars", int, "Labelled calibration trials per day and stimulus (or quintile of the target).", 0, min=0
        ),
        option("allow_unchecked", bool, "Save a new decoder even if it is not shown to beat the reference one.", False),
        *_OPTIONS,
        *declare_output_options("held-out trials"),
    ],
    repair,
)
