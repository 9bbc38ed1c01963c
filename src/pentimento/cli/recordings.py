"""`pentimento diagnose` and `pentimento repair` on recorded trials."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from pentimento.cli.common import note, progress_bar, show
from pentimento.cli.modes import Mode, declare_output_options, option
from pentimento.common import InputError
from pentimento.common.output_folder import check_output_folder

_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xlsm", ".mat", ".npy", ".nwb"}
_FILES = ("cell_map", "label_file", "segment_file")
_OPTIONS = [
    option("label_column", str | None, "The column with a trial's stimulus, or a regression's targets. Needed."),
    option("phase_column", str | None, "The column with the day. Without it, each file is a day."),
    option("group_column", str | None, "The column with the animal."),
    option("ignore_columns", list[str] | None, "Columns that are not channels, separated by commas."),
    option("objective", str | None, "classification, balanced, or regression for continuous targets."),
    option("reference", str | None, "The day whose decoder is followed; by default the first."),
    option("undetected", str, "A cell without values on a day is missing or silent.", "missing"),
    option("scale_channels", bool | None, "Divide each channel by its standard deviation; by default if it helps."),
    option("blocks", int, "The most blocks of time to cross-validate over.", 5),
    option("session_column", str | None, "The column that tells a day's sessions apart."),
    option("channel_column", str | None, "Long format: the column with the channel."),
    option("trial_column", str | None, "Long format: the column with the trial."),
    option("response_column", str | None, "The responses' column, MATLAB variable or NWB series."),
    option("cell_map", Path | None, "CellReg's .mat file, which matches cells across days."),
    option("map_days", str | None, "These days' columns in the cell map, from 1.", metavar="N,N"),
    option("label_file", str | None, "The file with a day's labels, such as 'behaviour_{day}.csv'."),
    option("segment_file", str | None, "A table of the first and last frame of each part of the labels."),
    option("bin_size", float | None, "Make a trial of every so many frames, or for NWB seconds."),
    option("window", tuple[float, float] | None, "A trial's frames, or for NWB its seconds.", metavar="START STOP"),
    option("event_column", str | None, "What the window counts from; for NWB by default start_time."),
    option("intervals", str | None, "NWB: the table of trials, if that is unclear."),
    option("where", list[str] | None, "Use only these trials or bins, as in 'speed > 2'. It may be repeated."),
    option("cells_where", list[str] | None, "Use only these units, as in 'quality == good'. It may be repeated."),
    option("channels", list[str] | None, "The columns that are channels, separated by commas, as in 'cell*'."),
    option("merge_spellings", bool | None, "Whether names such as Left and left are the same."),
    option("fill_gaps", bool, "Fill missing responses with the channel's mean, however many they are.", False),
    option("session_order", str | None, "Named days or sessions, in order of time.", metavar="NAME,NAME"),
    option("date_order", str | None, "How dates such as 240304 are written: ymd, mdy or dmy."),
    option("session_gap", float | None, "The pause between trials that starts a new session.", metavar="MINUTES"),
    option("cell_axis", int | None, "0 if each row of a matrix is a cell, or 1 if each column is."),
    option("first_frame", int | None, "Whether events and segments count frames from 0 or from 1."),
    option("match_by_id", bool, "Take cells with the same name or NWB id for the same cell.", False),
]


def are_meant(inputs: list[Path], typed: Collection[str]) -> bool:
    """Whether the inputs are meant as trials. If they are of another format, reading them says what to do."""
    own_options = {"matrix", *(entry.name for entry in _OPTIONS)} - {"objective", "blocks"}
    return not own_options.isdisjoint(typed) or any(path.suffix.lower() in _SUFFIXES for path in inputs)


def diagnose(inputs: list[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Say how much a decoder loses over days, and whether the information has moved or is gone."""
    keywords = _to_keywords(options)
    check_output_folder(out, "recordings", [*inputs, *map(options.get, _FILES)])
    from pentimento.recordings.diagnose import diagnose_trials

    with progress_bar("Decoding") as progress:
        result = diagnose_trials(inputs, progress=progress, **keywords)
    show(result, out, as_json)


def repair(inputs: list[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Recalibrate the reference day's decoder for each later day."""
    keywords = _to_keywords(options)
    check_output_folder(out, "recordings_repair", [*inputs, *map(options.get, _FILES)])
    from pentimento.recordings.repair import repair_trials

    with progress_bar("Recalibrating") as progress:
        result = repair_trials(inputs, progress=progress, **keywords)
    show(result, out, as_json)
    if out is not None:
        note(f"Decoders: {out / 'result.nc'}, for pentimento decode")


def _to_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """Convert the options to the keywords of the Python call."""
    if options["label_column"] is None:
        raise InputError("Trials need --label-column, to name their stimuli, and usually --phase-column, for the days.")
    columns = {name: _split_at_commas(options[name]) for name in ("ignore_columns", "channels")}
    return options | columns | {"objective": options["objective"] or "classification"}


def _split_at_commas(texts: list[str] | None) -> list[str]:
    names = (name.strip() for name in ",".join(texts or ()).split(","))
    return [name for name in names if name]


_MODE = "recordings", "TABLE...", "CSV, Parquet, Excel, MATLAB, suite2p or NWB files, or a 'path/{animal}/{day}.mat'."
DIAGNOSE = Mode(
    *_MODE,
    [
        *_OPTIONS,
        option("matrix", bool | None, "Score each day's decoder on every day; by default if that is quick."),
        *declare_output_options("held-out trials and shuffles", "matrix.csv, "),
    ],
    diagnose,
)
REPAIR = Mode(
    *_MODE,
    [
        option("exemplars", int, "Labelled trials a day, per stimulus or quintile.", 0, min=0),
        option("allow_unchecked", bool, "Save new decoders that the labelled trials do not show to be better.", False),
        *_OPTIONS,
        *declare_output_options("held-out trials"),
    ],
    repair,
)
