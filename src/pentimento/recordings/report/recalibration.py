"""The report on recalibrated decoders."""

import pandas as pd

from pentimento.common.report import Block, CollapsedTable, Plot, Report, Section, format_score_columns
from pentimento.common.report.decomposition import describe_recovery, format_gap_closed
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
_SAME_DAY = (
    "The same-day decoder is a linear probe that is trained on that day's labelled trials alone. Recalibration can "
    "beat it, because it also uses the reference day and the unlabelled trials, and may use another kind of decoder."
)
_SAVED = (
    "The saved decoder is recalibrated on all of a day's responses. If it is not significantly better than the "
    "reference decoder, the reference decoder is saved instead, and the method is listed as 'old'. The saved "
    "decoder's score is slightly optimistic, because the same trials decided whether to save it."
)
_METHODS = (
    "The method 'follow' models the drift of each stimulus's mean response. The method 'ignore' self-trains on the "
    "directions that drift has spared. The method 'adjust' corrects offsets and gains, and updates the old weights."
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
        n_labelled = int((self.result.scored_trials + self.result.calibration_trials).median())
        same_day = f"a same-day decoder with about {n_labelled:,} labelled trials"
        return [
            describe_recovery(terms, f"With {budget}, recalibration", "the later days", same_day, progression),
            f"{saved}. The saved decoders score {terms.format_score(scores['saved'])} on {n_trials:,} trials.{notes}",
            "Cite the recalibrated score, which is cross-validated. The saved decoders have seen the responses of the "
            "trials that score them, though not their labels.",
        ]

    def terminal_tables(self) -> list[pd.DataFrame]:
        columns = tabulate_column_roles(self.result, MAX_TERMINAL_NAMES).head(MAX_TERMINAL_ROWS)
        if self.result.sizes["run"] > 1:
            return [self._run_table(), columns]
        days = self._day_table()[["day", *(TITLES.get(name, name) for name in _SCORES), "method", "scored trials"]]
        return [days, columns] if len(days) <= MAX_TERMINAL_ROWS else [columns]

    def sections(self) -> list[Section]:
        scores: list[Block] = ["No labelled trials were left for scoring."]
        if self.result.repaired.notnull().any():
            days = Plot("days", plot_curves_by_day(self.result, _CURVES), _CAPTION + describe_omitted_runs(self.result))
            scores = [self._run_table(), days, _SAME_DAY]
        every_day = CollapsedTable("Scores and method for every day", self._day_table())
        return [
            Section("Scores before and after recalibration", scores),
            Section("The saved decoders", [_SAVED, _METHODS, every_day]),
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
        table["gap closed"] = [
            format_gap_closed(self.terms, row.continual, row.repaired, row.diagnostic) for row in table.itertuples()
        ]
        table["trials"] = self.result.scored_trials.sum("session").values.astype(int)
        return format_score_columns(table, self.terms, _SCORES).rename(columns=TITLES)

    def _day_table(self) -> pd.DataFrame:
        table = format_score_columns(self.tables()["records"], self.terms, _SCORES).rename(columns={"way": "method"})
        return table.rename(columns=lambda name: TITLES.get(name, name.replace("_", " ")))
