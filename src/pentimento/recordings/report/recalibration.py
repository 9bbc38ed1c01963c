"""The report on recalibrated decoders."""

import pandas as pd

from pentimento.common.report import Block, Folded, Plot, Report, Section, in_units, share
from pentimento.common.report.decomposition import won_back
from pentimento.common.report.style import BLUE, GREEN, VERMILION
from pentimento.common.results import settings_of
from pentimento.recordings.report.figures import curves_by_day, shown_note
from pentimento.recordings.report.tables import MOST_NAMES, MOST_ROWS, as_number, columns_table, per_day, scaling_note

_SCORES = ("continual", "repaired", "diagnostic", "saved")
_COUNTS = ("calibration_trials", "scored_trials", "used_neurons", "checked_trials")
_CURVES = {
    "diagnostic": ("that day's own decoder", GREEN),
    "repaired": ("recalibrated", VERMILION),
    "continual": ("reference day's decoder", BLUE),
}
_CAPTION = (
    "Scores on the same trials, which gave no label to the calibration. Each block of time was hidden from the "
    "recalibrated decoder and from the day's own."
)
_SAVED = (
    "The saved decoder is recalibrated on all of a day's responses. Where it is not shown to beat the old one, the "
    "old one is saved, and the method is 'old'."
)


class RecordingsRepair(Report):
    title = "A decoder for each later day"
    headline, averaged = _SCORES, ("session",)

    def answer(self) -> list[str]:
        terms, scores, count = self.terms, self._means(), settings_of(self.result)["exemplars"]
        kind = "stimulus" if terms.group == "class" else terms.group
        budget = f"{count} labelled trial{'s' * (count > 1)} a {kind}" if count else "no labels"
        old = self.tables()["records"].way == "old"
        notes = scaling_note(self.result)
        if settings_of(self.result).get("allow_unchecked"):
            notes += " As asked, new decoders were saved without being shown to be better."
        if self.result.repaired.isnull().all():
            return [
                f"With {budget}, {(~old).sum()} of {len(old)} later days get a new decoder, and the rest keep the old "
                f"one. No labelled trials were left to score them on.{notes}"
            ]
        span = scores["continual"], scores["repaired"], scores["diagnostic"]
        kept = f"; on {old.sum()} of {len(old)} days that is the old one" if old.any() else ""
        return [
            won_back(terms, f"With {budget}, recalibration", "the later days", "each day's own decoder", span),
            f"The saved decoders score {terms.level(scores['saved'])}{kept}.{notes}",
        ]

    def shown(self) -> list[pd.DataFrame]:
        columns = columns_table(self.result, MOST_NAMES).head(MOST_ROWS)
        if self.result.sizes["run"] > 1:
            return [self._run_table(), columns]
        days = self._day_table()[["day", *_SCORES, "method", "scored trials"]]
        return [days, columns] if len(days) <= MOST_ROWS else [columns]

    def sections(self) -> list[Section]:
        days = Plot("days", curves_by_day(self.result, _CURVES), _CAPTION + shown_note(self.result))
        return [
            Section("What recalibration wins back", [self._run_table(), days]),
            Section("The saved decoders", [_SAVED, Folded("Every day", self._day_table())]),
            Section("What was used", [columns_table(self.result)]),
        ]

    def next_steps(self) -> list[Block]:
        advice = "Apply the decoders that --out saves to new trials, with “pentimento decode DIR TABLE”."
        if not settings_of(self.result)["exemplars"]:
            advice += " One labelled trial of each stimulus a day (--exemplars 1) usually does much better than none."
        return [advice]

    def tables(self) -> dict[str, pd.DataFrame]:
        counts = {name: self.result[name].fillna(0).astype(int) for name in _COUNTS if name in self.result}
        days = per_day(self.result, {name: self.result[name] for name in (*_SCORES, "way")} | counts)
        return {"records": days[days.way != ""]}

    def record(self) -> dict[str, object]:
        scores, exemplars = self._means(), settings_of(self.result)["exemplars"]
        days = [each | {"day": as_number(each["day"])} for each in self.tables()["records"].to_dict("records")]
        return {"saved": scores.pop("saved"), "final": scores, "exemplars": exemplars, "days": days}

    def _means(self) -> dict[str, float]:
        """Over each run's later days, and then over runs."""
        return {name: float(self.result[name].mean("session").mean()) for name in _SCORES}

    def _run_table(self) -> pd.DataFrame:
        table = self.result[list(_SCORES)].mean("session").to_dataframe().reset_index()
        closed = (self.terms.share_closed(row.continual, row.repaired, row.diagnostic) for row in table.itertuples())
        return in_units(table.assign(**{"gap closed": [*map(share, closed)]}), self.terms, _SCORES)

    def _day_table(self) -> pd.DataFrame:
        table = in_units(self.tables()["records"], self.terms, _SCORES).rename(columns={"way": "method"})
        return table.rename(columns=lambda name: name.replace("_", " "))
