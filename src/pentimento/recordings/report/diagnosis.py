"""The report on drift in neural recordings."""

import pandas as pd
import xarray as xr

from pentimento.common.report import Block, Folded, Plot, Report, Section
from pentimento.common.report.decomposition import accounted_for, split_of, split_records
from pentimento.common.report.style import BLUE, GREEN, ORANGE, SKY
from pentimento.common.terms import Terms
from pentimento.recordings.report import tables
from pentimento.recordings.report.figures import curves_by_day, matrices, shown_note

_CURVES = {
    "diagnostic": ("that day's own decoder", GREEN),
    "procrustes": ("reference, after a rigid map", ORANGE),
    "offset_gain": ("reference, after offset and gain", SKY),
    "continual": ("reference day's decoder", BLUE),
}
_NAMED = 8  # Runs that the answer gives a figure for.
_MIN_RECOVERY = 0.8  # The control's threshold, as `_CHECKS` states it.
_PARTS = (
    "What is lost is misalignment plus true forgetting. Misalignment is cut in two ways: into each channel's offset "
    "and gain, and the remapping that is left; and into rigid change and deformation. Each part is measured against "
    "what the same steps give with no drift."
)
_CAPTION = (
    "Scores on held-out blocks of time. The gap between green and dark blue is misalignment, and a fall in green is "
    "lost information. Orange appears only where rigid change can be told from deformation."
)
_CHECKS = (
    "Trials are not paired across days, and aligning the means of all stimuli would rescue any code at all. "
    "So each stimulus is decoded through a rigid map fitted on the other stimuli. That is used only if it wins back "
    "at least 80% of its usual score above chance after a known rotation of the reference day, and if the day's "
    "arrangement of stimuli matches the reference's better than shuffled ones do (p at most 0.01). Otherwise the "
    "split is given only if a mere shift undoes nearly all of the misalignment."
)
_PAIRS = "Each day is compared with the reference alone, on all trials of the stimuli that both have."
_SAME_CELLS = "Without a cell map, a channel with the same name or number on two days is taken to be the same cell."
_NO_MATRIX = "The day-by-day matrix is left out, since it was not wanted or would take long. --matrix gives it."
_MATCHED = "Every day was decoded from the same neurons and stimuli, with as many trials of each."


class RecordingsDiagnosis(Report):
    title = "Drift in neural recordings"
    headline = ("final_split", "mean_split")
    files = (*Report.files, ("matrix.csv", "matrix"))

    def answer(self) -> list[str]:
        result, terms, split = self.result, self.terms, split_of(self.result)
        parts = accounted_for(terms, split, ["misalignment", "forgotten"])
        if "offset_gain" in split.index:
            parts += f" Undoing each channel's offset and gain wins back {terms.amount(split['value']['offset_gain'])}."
        return [_loss(result, terms), parts, _rigid(result, terms), _used(result)]

    def shown(self) -> list[pd.DataFrame]:
        result, rows = self.result, []
        if result.sizes["run"] > 1:
            rows.append(tables.run_table(result).drop(columns=["reference", "last day", "high", "offset_gain"]))
        elif len(days := tables.records(result).rename(columns={"phase": "day"})) <= tables.MOST_ROWS:
            rows.append(days[["day", "continual", "diagnostic", "lost", "forgotten", "trials", "neurons"]])
        columns = tables.columns_table(result, tables.MOST_NAMES).head(tables.MOST_ROWS)
        return [tables.main_split(result), *(tables.for_people(each, result) for each in rows), columns]

    def sections(self) -> list[Section]:
        result = self.result
        runs = [tables.for_people(tables.run_table(result), result)] if result.sizes["run"] > 1 else []
        days = Plot("days", curves_by_day(result, _CURVES), _CAPTION + shown_note(result))
        by_day = Folded("Every day's scores and parts", tables.for_people(tables.by_day(result), result))
        sections = [
            Section("Where the score went", [tables.main_split(result), _interval_note(result), _PARTS, *runs]),
            Section("Day by day", [days, by_day]),
        ]
        if "transfer" in result:
            caption = "Each day's decoder on every day. The reference's row is the dark blue curve above."
            sections.append(Section("Every pair of days", [Plot("matrix", matrices(result), caption)]))
        else:
            sections.append(Section("Every pair of days", [_NO_MATRIX]))
        used = [_PAIRS if "baseline" in result else _MATCHED, _SAME_CELLS, Folded("Every day", tables.counts(result))]
        checks = Folded("The checks", tables.checks(result))
        sections.append(Section("Can rigid change be told from deformation?", [_CHECKS, checks]))
        return [*sections, Section("What was used", [*used, tables.columns_table(result)])]

    def next_steps(self) -> list[Block]:
        if (self.result["split_low"].sel(part="misalignment") > 0).any():
            return [
                "A recalibrated decoder can win back misalignment. Run “pentimento repair” with the same files and "
                "columns, and --exemplars 1 --out DIR."
            ]
        return ["No day is clearly misaligned, so keep the reference day's decoder."]

    def tables(self) -> dict[str, pd.DataFrame]:
        result = self.result
        runs = tables.run_table(result).rename(columns={"last day": "last"})
        found = {"records": tables.records(result), "split": split_records(result), "runs": runs}
        return found | ({"matrix": tables.matrix(result)} if "transfer" in result else {})

    def record(self) -> dict[str, object]:
        result, found = self.result, {name: table.to_dict("records") for name, table in self.tables().items()}
        found["records"] = [each | {"phase": tables.as_number(each["phase"])} for each in found["records"]]
        splits = {name: result[f"{name}_split"].to_series().to_dict() for name in ("final", "mean")}
        others = ("misalignment", "offset_gain", "remapping")
        roles, (allowing, split) = result.role.to_pandas(), tables.where_split(result)
        return {
            "matrix": None,
            **found,
            **{part: {name: parts.pop(part) for name, parts in splits.items()} for part in others},
            **splits,
            "where_split": {"runs": allowing, "final": split.to_dict()},
            "neurons": {run: list(row.index[row == "neuron"]) for run, row in roles.iterrows()},
            "other_columns": {run: row[~row.isin(["neuron", ""])].to_dict() for run, row in roles.iterrows()},
        }


def _used(result: xr.Dataset) -> str:
    """How many trials and channels the comparisons had."""
    counts = tables.counts(result)
    neurons = counts.loc[tables.by_day(result)["lost"].notna(), "neurons used"]
    span = " to ".join(f"{count:,}" for count in sorted({neurons.min(), neurons.max()}))
    whole = int((result.role == "neuron").sum("column").max())
    return (
        f"Used: {counts['trials used'].sum():,} of {counts['trials recorded'].sum():,} trials, and "
        f"{span} of {whole:,} channels for each pair of days.{tables.scaling_note(result)}"
    )


def _loss(result: xr.Dataset, terms: Terms) -> str:
    runs = tables.run_table(result)
    clear, mean = runs["low"] > 0, terms.quantity(runs["lost"].mean())
    if len(runs) == 1:
        opening = f"On day {runs['last day'].iloc[0]}, the decoder of day {runs['reference'].iloc[0]}"
        return f"{opening} has lost {mean}." if clear.all() else f"{opening} shows no clear loss ({mean})."
    each = [
        f"{run} {terms.amount(lost)}" + " (not clear)" * (not sure)
        for run, lost, sure in zip(runs["run"], runs["lost"], clear, strict=True)
    ]
    span = " to ".join(map(terms.amount, runs["lost"].agg(["min", "max"])))
    listing = ", ".join(each) if len(runs) <= _NAMED else span
    return (
        f"On the last day, the reference decoder shows a clear loss in {clear.sum()} of {len(runs)} recordings: "
        f"{listing}. The mean is {mean}."
    )


def _rigid(result: xr.Dataset, terms: Terms) -> str:
    allowing, split = tables.where_split(result)
    if not allowing:
        return f"These data cannot split misalignment into rigid change and deformation, since {_why_no_split(result)}."
    parts = f"{terms.amount(split['rigid'])} is rigid change and {terms.amount(split['deformation'])} deformation."
    if len(allowing) == result.sizes["run"]:
        return f"Of the misalignment, {parts}"
    return (
        f"{len(allowing)} of the {result.sizes['run']} recordings allow a further split. Of their misalignment of "
        f"{terms.amount(split['misalignment'])}, {parts}"
    )


def _why_no_split(result: xr.Dataset) -> str:
    """Say which check the last days failed. A day that passed the control has failed the null."""
    failed_control = result.day_recovery.isel(session=result["last"]) < _MIN_RECOVERY
    reasons = []
    if failed_control.any():
        reasons.append("aligning these stimuli does not undo even a known rotation")
    if not failed_control.all():
        reasons.append("the stimuli's layout is not shown to match the reference day's")
    return ", or ".join(reasons)


def _interval_note(result: xr.Dataset) -> str:
    if result.sizes["run"] > 1:
        return (
            f"Brackets bound the mean over {result.sizes['run']} recordings, at 95%. Each recording's "
            "own interval, below, is over its blocks of time."
        )
    return "Brackets give a 95% interval over blocks of time. They say nothing of other animals."
