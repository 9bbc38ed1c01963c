"""The report on drift in neural recordings."""

from typing import Any

import pandas as pd
import xarray as xr

from pentimento.common.report import Block, CollapsedTable, Plot, Report, Section
from pentimento.common.report.decomposition import decomposition_records, tabulate_decomposition
from pentimento.common.report.style import BLUE, GREEN, ORANGE, SKY
from pentimento.common.terms import Terms
from pentimento.recordings.report import tables
from pentimento.recordings.report.advice import advise_on_diagnosis
from pentimento.recordings.report.figures import describe_omitted_runs, plot_curves_by_day, plot_transfer_matrices

_CURVES = {
    "diagnostic": ("same-day decoder", GREEN),
    "procrustes": ("reference, after Procrustes alignment", ORANGE),
    "offset_gain": ("reference, offsets and gains corrected", SKY),
    "continual": ("reference decoder", BLUE),
}
_MAX_NAMED_RUNS = 8  # Runs that the answer gives a figure for.
_MIN_RECOVERY = 0.8  # The control's threshold, as `_CHECKS` states it.
_PARTS = (
    "The total loss is the sum of misalignment, which retraining the decoder recovers, and true forgetting, which it "
    "does not. Misalignment is then decomposed in two alternative ways. The first separates changes in each channel's "
    "offset and gain from the remaining remapping. The second separates rigid change (a shift, rotation and overall "
    "scale) from deformation. Each part is measured relative to the same analysis without drift."
)
_CAPTION = (
    "Scores are cross-validated over blocks of time. The gap between the green and dark blue curves is misalignment, "
    "and a fall in the green curve is lost information. On days when rigid change can be separated from "
    "deformation, the reference decoder is also scored after Procrustes alignment, in orange."
)
_CHECKS = (
    "Trials are not paired across days, so a rotation can only be fitted to the mean responses, and one fitted to all "
    "stimuli would align even an unrelated code. Each stimulus is therefore decoded through a Procrustes alignment "
    "fitted on the other stimuli. The alignment is used only if it passes two checks. First, after a known rotation "
    "of the reference day, it must recover at least 80% of its usual score above chance. Second, the distances "
    "between stimuli must match those of the reference day (Mantel test, p at most 0.01). If either check fails, the "
    "decomposition is given only when a shift alone removes nearly all of the misalignment."
)
_PAIRS = "Each day is compared separately with the reference day, using all trials of the stimuli that both days have."
_SAME_CELLS = "Without a cell map, channels with the same name or number on two days are assumed to be the same cell."
_NO_MATRIX = "The day-by-day matrix was turned off or would have taken too long. Give --matrix to compute it."
_MATCHED = "Every day was decoded from the same neurons and stimuli, with equal numbers of trials."


class RecordingsDiagnosis(Report):
    title = "Drift in neural recordings"
    headline = ("final_split", "mean_split")
    files = (*Report.files, ("matrix.csv", "matrix"))

    def answer(self) -> list[str]:
        result = self.result
        terms = self.terms
        return [
            _describe_loss(result, terms),
            _describe_parts(result, terms),
            _describe_rigid_change(result, terms),
            _describe_data_used(result),
        ]

    def terminal_tables(self) -> list[pd.DataFrame]:
        result = self.result
        shown = [tables.format_decomposition(result)]
        if result.sizes["run"] > 1:
            runs = tables.tabulate_runs(result)[["run", "lost", "low", "rigid", "deformation", "forgotten"]]
            shown.append(tables.format_scores(runs, result))
        else:
            days = tables.tabulate_records(result).rename(columns={"phase": "day"})
            days["without drift"] = days["continual"] + days["lost"]
            days = days[["day", "without drift", "continual", "diagnostic", "lost", "forgotten", "trials", "neurons"]]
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
            caption = "The score of each day's decoder on every day. The reference day's row is the dark blue curve."
            matrix = Plot("matrix", plot_transfer_matrices(result), caption)

        checks = CollapsedTable("Both checks, for every day", tables.tabulate_checks(result))
        data_used: list[Block] = [
            _PAIRS if "baseline" in result else _MATCHED,  # The earliest stored results matched all days at once.
            _SAME_CELLS,
            CollapsedTable("Trials, neurons and stimuli on every day", tables.tabulate_counts(result)),
            tables.tabulate_column_roles(result),
        ]
        return [
            Section("Decomposition of the loss", decomposition),
            Section("Day by day", [curves, CollapsedTable("Scores and decomposition for every day", day_scores)]),
            Section("Every pair of days", [matrix]),
            Section("Can rigid change be separated from deformation?", [_CHECKS, checks]),
            Section("Data used", data_used),
        ]

    def next_steps(self) -> list[Block]:
        return [advise_on_diagnosis(self.result)]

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
        f"The analysis used {counts['trials used'].sum():,} of {counts['trials recorded'].sum():,} trials, and "
        f"{neuron_range} of {n_neurons:,} channels for each pair of days.{tables.describe_scaling(result)}"
    )


def _describe_loss(result: xr.Dataset, terms: Terms) -> str:
    """Say what the reference decoder has lost on the last day, and whether that is significant."""
    runs = tables.tabulate_runs(result)
    significant = runs["low"] > 0
    mean = terms.format_with_metric(runs["lost"].mean())
    if len(runs) == 1:
        run = runs.iloc[0]
        last_day = result.isel(run=0, session=int(result["last"][0]))
        score = float(last_day.continual.mean())
        verdict = f"has lost {mean}" if significant.all() else f"shows no significant loss ({mean})"
        return (
            f"The decoder trained on day {run['reference']} {verdict} by day {run['last day']}. It scores "
            f"{terms.format_score(score)} on that day's {int(last_day.used_trials):,} trials, averaged over blocks of "
            f"time. Without drift, on the channels and stimuli that both days have, it scores "
            f"{terms.format_score(score + run['lost'])}."
        )

    if len(runs) <= _MAX_NAMED_RUNS:
        losses = []
        for name, lost, is_significant in zip(runs["run"], runs["lost"], significant, strict=True):
            caveat = "" if is_significant else ", not significant"
            losses.append(f"{name} ({terms.format_difference(lost)}{caveat})")
        detail = f"The losses are: {', '.join(losses)}."
    else:
        smallest = terms.format_difference(runs["lost"].min())
        detail = f"The losses range from {smallest} to {terms.format_change(runs['lost'].max())}."
    return (
        f"By the last day, the reference decoder is significantly worse in {significant.sum()} of {len(runs)} "
        f"recordings, and has lost {mean} on average. {detail}"
    )


def _describe_parts(result: xr.Dataset, terms: Terms) -> str:
    """Say how much of the loss retraining recovers, and how much a correction of each channel does."""
    decomposition = tabulate_decomposition(result)
    parts = decomposition["value"].map(terms.format_change)
    text = f"Retraining the decoder recovers {parts['misalignment']} (misalignment)."
    if decomposition.loc["forgotten", "low"] <= 0:
        text += f" The rest, {parts['forgotten']}, is too small to show any loss of information (true forgetting)."
    else:
        text += f" The remaining {parts['forgotten']} cannot be recovered by a linear decoder (true forgetting)."
    if "offset_gain" in parts:
        text += f" Correcting only each channel's offset and gain recovers {parts['offset_gain']}."
    return text


def _describe_rigid_change(result: xr.Dataset, terms: Terms) -> str:
    """Say how much of the misalignment is rigid, or why that is not known."""
    runs, split = tables.find_decomposed_runs(result)
    if not runs:
        reason = _explain_missing_decomposition(result)
        return f"Misalignment cannot be separated into rigid change and deformation for these data, because {reason}."
    rigid = terms.format_change(split["rigid"])
    deformation = terms.format_change(split["deformation"])
    parts = f"rigid change (a shift, rotation and scale) accounts for {rigid} and deformation for {deformation}."
    if len(runs) == result.sizes["run"]:
        return f"Of the misalignment, {parts}"
    return (
        f"Misalignment can be decomposed further in {len(runs)} of the {result.sizes['run']} recordings. Of their "
        f"{terms.format_change(split['misalignment'])}, {parts}"
    )


def _explain_missing_decomposition(result: xr.Dataset) -> str:
    """Say which check the last days failed. A day that passed the control has failed the Mantel test."""
    failed_control = result.day_recovery.isel(session=result["last"]) < _MIN_RECOVERY
    reasons = []
    if failed_control.any():
        reasons.append("the stimuli are too few or too unrelated to fit a rotation, as a test with a known one shows")
    if not failed_control.all():
        reasons.append("the distances between stimuli do not significantly match those of the reference day")
    return ", or ".join(reasons)


def _describe_intervals(result: xr.Dataset) -> str:
    if result.sizes["run"] > 1:
        return (
            f"Brackets give 95% confidence intervals for the mean over {result.sizes['run']} recordings. The interval "
            "of each single recording, in the next table, is computed over its blocks of time."
        )
    return "Brackets give 95% confidence intervals over blocks of time. They do not generalise to other animals."
