"""The report on drift in neural recordings."""

from typing import Any

import pandas as pd
import xarray as xr

from pentimento.common.report import Block, CollapsedTable, Plot, Report, Section
from pentimento.common.report.decomposition import decomposition_records, describe_parts, tabulate_decomposition
from pentimento.common.report.style import BLUE, GREEN, ORANGE, SKY
from pentimento.common.terms import Terms
from pentimento.recordings.report import tables
from pentimento.recordings.report.figures import describe_omitted_runs, plot_curves_by_day, plot_transfer_matrices

_CURVES = {
    "diagnostic": ("that day's own decoder", GREEN),
    "procrustes": ("reference, after a rigid map", ORANGE),
    "offset_gain": ("reference, after offset and gain", SKY),
    "continual": ("reference day's decoder", BLUE),
}
_MAX_NAMED_RUNS = 8  # Runs that the answer gives a figure for.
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
        result = self.result
        terms = self.terms
        split = tabulate_decomposition(result)
        parts = describe_parts(terms, split, ["misalignment", "forgotten"])
        if "offset_gain" in split.index:
            recovered = terms.format_difference(split["value"]["offset_gain"])
            parts += f" Undoing each channel's offset and gain wins back {recovered}."
        return [
            _describe_loss(result, terms),
            parts,
            _describe_rigid_change(result, terms),
            _describe_data_used(result),
        ]

    def terminal_tables(self) -> list[pd.DataFrame]:
        result = self.result
        shown = [tables.format_decomposition(result)]
        if result.sizes["run"] > 1:
            runs = tables.tabulate_runs(result).drop(columns=["reference", "last day", "high", "offset_gain"])
            shown.append(tables.format_scores(runs, result))
        else:
            days = tables.tabulate_records(result).rename(columns={"phase": "day"})
            days = days[["day", "continual", "diagnostic", "lost", "forgotten", "trials", "neurons"]]
            if len(days) <= tables.MAX_TERMINAL_ROWS:
                shown.append(tables.format_scores(days, result))
        roles = tables.tabulate_column_roles(result, tables.MAX_TERMINAL_NAMES)
        return [*shown, roles.head(tables.MAX_TERMINAL_ROWS)]

    def sections(self) -> list[Section]:
        result = self.result
        decomposition: list[Block] = [tables.format_decomposition(result), _describe_intervals(result), _PARTS]
        if result.sizes["run"] > 1:
            decomposition.append(tables.format_scores(tables.tabulate_runs(result), result))

        curves = Plot("days", plot_curves_by_day(result, _CURVES), _CAPTION + describe_omitted_runs(result))
        day_scores = tables.format_scores(tables.tabulate_day_scores(result), result)

        matrix: Block = _NO_MATRIX
        if "transfer" in result:
            caption = "Each day's decoder on every day. The reference's row is the dark blue curve above."
            matrix = Plot("matrix", plot_transfer_matrices(result), caption)

        checks = CollapsedTable("The checks", tables.tabulate_checks(result))
        data_used: list[Block] = [
            _PAIRS if "baseline" in result else _MATCHED,  # The earliest stored results matched all days at once.
            _SAME_CELLS,
            CollapsedTable("Every day", tables.tabulate_counts(result)),
            tables.tabulate_column_roles(result),
        ]
        return [
            Section("Where the score went", decomposition),
            Section("Day by day", [curves, CollapsedTable("Every day's scores and parts", day_scores)]),
            Section("Every pair of days", [matrix]),
            Section("Can rigid change be told from deformation?", [_CHECKS, checks]),
            Section("What was used", data_used),
        ]

    def next_steps(self) -> list[Block]:
        if (self.result["split_low"].sel(part="misalignment") > 0).any():
            return [
                "A recalibrated decoder can win back misalignment. Run “pentimento repair” with the same files and "
                "columns, and --exemplars 1 --out DIR."
            ]
        return ["No day is clearly misaligned, so keep the reference day's decoder."]

    def tables(self) -> dict[str, pd.DataFrame]:
        result = self.result
        by_name = {
            "records": tables.tabulate_records(result),
            "split": decomposition_records(result),
            "runs": tables.tabulate_runs(result).rename(columns={"last day": "last"}),
        }
        if "transfer" in result:
            by_name["matrix"] = tables.tabulate_matrix(result)
        return by_name

    def record(self) -> dict[str, object]:
        result = self.result
        record: dict[str, Any] = {"matrix": None}
        for name, table in self.tables().items():
            record[name] = table.to_dict("records")
        for row in record["records"]:
            row["phase"] = tables.parse_day_number(row["phase"])

        # `final` and `mean` have the parts that every kind of diagnosis has. The others get keys of their own.
        final = result["final_split"].to_series().to_dict()
        mean = result["mean_split"].to_series().to_dict()
        for part in ("misalignment", "offset_gain", "remapping"):
            record[part] = {"final": final.pop(part), "mean": mean.pop(part)}
        record["final"] = final
        record["mean"] = mean

        runs, split = tables.find_decomposed_runs(result)
        record["where_split"] = {"runs": runs, "final": split.to_dict()}
        record["neurons"] = {}
        record["other_columns"] = {}
        for run, roles in result.role.to_pandas().iterrows():
            record["neurons"][run] = list(roles.index[roles == "neuron"])
            record["other_columns"][run] = roles[~roles.isin(["neuron", ""])].to_dict()
        return record


def _describe_data_used(result: xr.Dataset) -> str:
    """Say how many trials and channels the comparisons had."""
    counts = tables.tabulate_counts(result)
    was_compared = tables.tabulate_day_scores(result)["lost"].notna()
    neurons = counts.loc[was_compared, "neurons used"]
    neuron_range = " to ".join(f"{count:,}" for count in sorted({neurons.min(), neurons.max()}))
    n_neurons = int((result.role == "neuron").sum("column").max())
    return (
        f"Used: {counts['trials used'].sum():,} of {counts['trials recorded'].sum():,} trials, and "
        f"{neuron_range} of {n_neurons:,} channels for each pair of days.{tables.describe_scaling(result)}"
    )


def _describe_loss(result: xr.Dataset, terms: Terms) -> str:
    """Say what the reference decoder has lost on the last day, and whether that is significant."""
    runs = tables.tabulate_runs(result)
    significant = runs["low"] > 0
    mean = terms.format_with_metric(runs["lost"].mean())
    if len(runs) == 1:
        opening = f"On day {runs['last day'].iloc[0]}, the decoder of day {runs['reference'].iloc[0]}"
        return f"{opening} has lost {mean}." if significant.all() else f"{opening} shows no clear loss ({mean})."

    if len(runs) <= _MAX_NAMED_RUNS:
        losses = []
        for run, lost, is_significant in zip(runs["run"], runs["lost"], significant, strict=True):
            caveat = "" if is_significant else " (not clear)"
            losses.append(f"{run} {terms.format_difference(lost)}{caveat}")
        listing = ", ".join(losses)
    else:
        listing = f"{terms.format_difference(runs['lost'].min())} to {terms.format_difference(runs['lost'].max())}"
    return (
        f"On the last day, the reference decoder shows a clear loss in {significant.sum()} of {len(runs)} recordings: "
        f"{listing}. The mean is {mean}."
    )


def _describe_rigid_change(result: xr.Dataset, terms: Terms) -> str:
    """Say how much of the misalignment is rigid, or why that is not known."""
    runs, split = tables.find_decomposed_runs(result)
    if not runs:
        reason = _explain_missing_decomposition(result)
        return f"These data cannot split misalignment into rigid change and deformation, since {reason}."
    rigid = terms.format_difference(split["rigid"])
    deformation = terms.format_difference(split["deformation"])
    parts = f"{rigid} is rigid change and {deformation} deformation."
    if len(runs) == result.sizes["run"]:
        return f"Of the misalignment, {parts}"
    return (
        f"{len(runs)} of the {result.sizes['run']} recordings allow a further split. Of their misalignment of "
        f"{terms.format_difference(split['misalignment'])}, {parts}"
    )


def _explain_missing_decomposition(result: xr.Dataset) -> str:
    """Say which check the last days failed. A day that passed the control has failed the null."""
    failed_control = result.day_recovery.isel(session=result["last"]) < _MIN_RECOVERY
    reasons = []
    if failed_control.any():
        reasons.append("aligning these stimuli does not undo even a known rotation")
    if not failed_control.all():
        reasons.append("the stimuli's layout is not shown to match the reference day's")
    return ", or ".join(reasons)


def _describe_intervals(result: xr.Dataset) -> str:
    if result.sizes["run"] > 1:
        return (
            f"Brackets bound the mean over {result.sizes['run']} recordings, at 95%. Each recording's "
            "own interval, below, is over its blocks of time."
        )
    return "Brackets give a 95% interval over blocks of time. They say nothing of other animals."
