"""The part of a report that is about what an encoder-decoder wrote."""

import json

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import Section, in_units, share
from pentimento.common.report.decomposition import bounded
from pentimento.common.terms import Terms
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import Part

_SHOWN = 5


class Texts(Part):
    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(result)
        self.terms, self.models = Terms(**json.loads(result.attrs["text_terms"])), result["text_model"].values.tolist()

    def answer(self) -> list[str]:
        if "text_share" in self.result and self.result.attrs["repaired"]:
            shares, words = bounded(self.result, "text_share").dropna(), {"old": "wins back", "new": "keeps"}
            said = ["{} {} ({} to {})".format(words[task], *map(share, row)) for task, row in shares.iterrows()]
            return [f"In {self.terms.unit}, it {', and '.join(said)}."] * bool(said)
        return [
            f"On {row.data}, {self.terms.unit} went from {self.terms.level(row.before)} to "
            f"{self.terms.level(row.after)}: {verdict}."
            for row, verdict in zip(self._scores().itertuples(), self._verdicts(), strict=True)
        ]

    def changes(self, model: str) -> list[Change]:
        return [
            Change.of(
                f"the texts for {row['data']}", self.terms, row["before"], row[model], is_old=row["task"] == "old"
            )
            for row in self._scores().to_dict("records")
        ]

    def is_worse(self) -> bool:
        """On any old data."""
        return "worse" in self._verdicts()[self.result["text_task"].values == "old"]

    def shown(self) -> list[pd.DataFrame]:
        return [in_units(self._scores(), self.terms, self.models).rename(columns={"data": f"{self.terms.unit}, on"})]

    def sections(self) -> list[Section]:
        texts = self.tables()["texts"]
        changed = texts[texts["before"] != texts["after"]].groupby("data", sort=False).head(_SHOWN)
        return [Section("What it writes", [*self.shown(), "Some that changed. All are in texts.csv.", changed])]

    def tables(self) -> dict[str, pd.DataFrame]:
        result = self.result
        texts = {
            "data": result["text_name"].values[result["text_place"].values],
            "wanted": result["text_wanted"].values,
        }
        texts |= dict(zip(self.models, result["text_said"].values, strict=True))
        return {"text_scores": self._scores(), "texts": pd.DataFrame(texts)}

    def record(self) -> dict[str, object]:
        found = {"unit": self.terms.unit, "records": self._scores().to_dict("records")}
        if "text_share" in self.result:
            found |= dict(zip(("won_back", "kept"), self.result["text_share"].values, strict=True))
        return {"texts": found}

    def _verdicts(self) -> np.ndarray:
        changes = self.terms.sign * bounded(self.result, "text_change")[["low", "high"]].values
        return np.select([changes.min(1) > 0, changes.max(1) < 0], ["better", "worse"], "no clear change")

    def _scores(self) -> pd.DataFrame:
        names = {"task": self.result["text_task"].values, "data": self.result["text_name"].values}
        return pd.DataFrame(names | dict(zip(self.models, self.result["text_score"].values, strict=True)))
