"""The report on recalibrated decoders."""

import pandas as pd

from pentimento.common.report import Block, CollapsedTable, Plot, Report, Section, format_percent, format_score_columns
from pentimento.common.report.decomposition import describe_recovery
from pentimento.common.report.style import BLUE, GREEN, VERMILION
from pentimento.common.results import get_settings
from pentimento.recordings.report.advice import advise_on_repair
from pentimento.recordings.report.figures import describe_omitted_runs, plot_curves_by_day
from pentimento.recordings.report.tables import (
    MAX_TERMINAL_NAMES,
    MAX_TERMINAL_ROWS,
    TITLES,
    describe_scaling,
    parse_day_number,
    tabulate_column_roles,
    tabulate_days,
)

_SCORES = ("continual", "repaired", "diagnostic", "saved")
_COUNTS = ("calibration_trials", "scored_trials", "used_neurons", "checked_trials")
_CURVES = {
    "diagnostic": ("same-day decoder", GREEN),
    "repaired": ("recalibrated", VERMILION),
    "continual": ("reference decoder", BLUE),
}
_CAPTION = (
    "All three decoders are scored on the same trials, whose labels were not used for calibration. The recalibrated "
    "and same-day decoders are cross-validated over blocks of time."
)
_SAVED = (
    "The saved decoder is recalibrated on all of a day's responses. If it is not significantly better than the "
    "reference decoder, the reference decoder is saved instead, and the method is listed as 'old'."
)


class RecordingsRepair(Report):
    title = "Decoder recalibration"
    headline = _SCORES
    averaged = ("session",)

    def answer(self) -> list[str]:
        terms = self.terms
        scores = self._mean_scores()
        budget = self._describe_label_budget()
        keeps_old = self.tables()["records"].way == "old"
        n_days = len(keeps_old)
        notes = describe_scaling(self.result)
        if get_settings(self.result).get("allow_unchecked"):
            notes += " As requested, new decoders were saved without being shown to be better."
        saved = f"A new decoder is saved for {(~keeps_old).sum()} of {n_days} later days"
        if keeps_old.any():
            saved += f", and the reference decoder is kept for {keeps_old.sum()}"
        if self.result.repaired.isnull().all():
            return [f"{saved}. Calibration used {budget}, and no labelled trials were left for scoring.{notes}"]
        progression = (scores["continual"], scores["repaired"], scores["diagnostic"])
        n_trials = int(self.result.scored_trials.sum())
        return [
            describe_recovery(
                terms, f"With {budget}, recalibration", "the later days", "a same-day decoder", progression
            ),
            f"{saved}. The saved decoders score {terms.format_score(scores['saved'])} on {n_trials:,} trials.{notes}",
        ]

    def terminal_tables(self) -> list[pd.DataFrame]:
        columns = tabulate_column_roles(self.result, MAX_TERMINAL_NAMES).head(MAX_TERMINAL_ROWS)
        if self.result.sizes["run"] > 1:
            return [self._run_table(), columns]
        days = self._day_table()[["day", *(TITLES.get(name, name) for name in _SCORES), "method", "scored trials"]]
        return [days, columns] if len(days) <= MAX_TERMINAL_ROWS else [columns]

    def sections(self) -> list[Section]:
        days = Plot("days", plot_curves_by_day(self.result, _CURVES), _CAPTION + describe_omitted_runs(self.result))
        return [
            Section("Scores before and after recalibration", [self._run_table(), days]),
            Section(
                "The saved decoders", [_SAVED, CollapsedTable("Scores and method for every day", self._day_table())]
            ),
            Section("Data used", [tabulate_column_roles(self.result)]),
        ]

    def next_steps(self) -> list[Block]:
        return [advise_on_repair(self.result)]

    def tables(self) -> dict[str, pd.DataFrame]:
        counts = {name: self.result[name].fillna(0).astype(int) for name in _COUNTS if name in self.result}
        days = tabulate_days(self.result, {name: self.result[name] for name in (*_SCORES, "way")} | counts)
        return {"records": days[days.way != ""]}

    def record(self) -> dict[str, object]:
        scores = self._mean_scores()
        saved = scores.pop("saved")
        days = self.tables()["records"].to_dict("records")
        for row in days:
            row["day"] = parse_day_number(row["day"])
        return {"saved": saved, "final": scores, "exemplars": get_settings(self.result)["exemplars"], "days": days}

    def _describe_label_budget(self) -> str:
        exemplars = get_settings(self.result)["exemplars"]
        if not exemplars:
            return "no labels"
        trials = "trials" if exemplars > 1 else "trial"
        group = "stimulus" if self.terms.group == "class" else self.terms.group
        return f"{exemplars} labelled {trials} per {group}"

    def _mean_scores(self) -> dict[str, float]:
        """Average each score over each run's later days, and then over runs."""
        return {name: float(self.result[name].mean("session").mean()) for name in _SCORES}

    def _run_table(self) -> pd.DataFrame:
        table = self.result[list(_SCORES)].mean("session").to_dataframe().reset_index()
        fractions = [
            self.terms.fraction_closed(row.continual, row.repaired, row.diagnostic) for row in table.itertuples()
        ]
        table["gap closed"] = [format_percent(fraction) for fraction in fractions]
        table["trials"] = self.result.scored_trials.sum("session").values.astype(int)
        return format_score_columns(table, self.terms, _SCORES).rename(columns=TITLES)

    def _day_table(self) -> pd.DataFrame:
        table = format_score_columns(self.tables()["records"], self.terms, _SCORES).rename(columns={"way": "method"})
        return table.rename(columns=lambda name: TITLES.get(name, name.replace("_", " ")))
