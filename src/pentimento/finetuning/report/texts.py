"""The part of a report that covers the texts that an encoder-decoder generated."""

import json

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import Section, format_score_columns
from pentimento.common.report.decomposition import tabulate_with_interval
from pentimento.common.terms import Terms
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import ReportPart
from pentimento.finetuning.report.wording import MODEL_LABELS, format_share_with_interval, get_label

_N_EXAMPLES_SHOWN = 5
"""How many changed texts of each data set the page shows. All are in `texts.csv`."""


class TextsPart(ReportPart):
    """The scores of generated texts against their references, by a metric such as chrF or the word error rate."""

    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(result)
        self.terms = Terms(**json.loads(result.attrs["text_terms"]))
        self.models = result["text_model"].values.tolist()

    def list_worse(self, model: str) -> list[str]:
        is_worse = model == "after" and self.is_worse_on_old_data()
        return [f"the {self.terms.unit} of its generated texts"] if is_worse else []

    def answer(self) -> list[str]:
        if "text_share" in self.result and self.result.attrs["repaired"]:
            return self._describe_repair()

        lines = []
        for row, verdict in zip(self._build_scores().to_dict("records"), self._judge_changes(), strict=True):
            before = self.terms.format_score(row["before"])
            after = self.terms.format_score(row["after"])
            lines.append(f"On {row['data']}, {self.terms.unit} went from {before} to {after}, which is {verdict}.")
        return lines

    def shown(self) -> list[pd.DataFrame]:
        table = format_score_columns(self._build_scores(), self.terms, self.models)
        table["data"] = table["data"].map(get_label)
        return [table.rename(columns={"data": f"{self.terms.unit} on", **MODEL_LABELS})]

    def sections(self) -> list[Section]:
        texts = self._build_texts()
        changed = texts[texts["before"] != texts["after"]]
        examples = changed.groupby("data", sort=False).head(_N_EXAMPLES_SHOWN)
        examples = examples.rename(columns={"wanted": "reference", **MODEL_LABELS})
        introduction = "These are some of the texts that changed. All texts are in texts.csv."
        return [Section("Generated texts", [*self.shown(), introduction, examples])]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"text_scores": self._build_scores(), "texts": self._build_texts()}

    def record(self) -> dict[str, object]:
        record = {"unit": self.terms.unit, "records": self._build_scores().to_dict("records")}
        if "text_share" in self.result:
            recovered, retained = self.result["text_share"].values
            record["won_back"] = recovered
            record["kept"] = retained
        return {"texts": record}

    def changes(self, model: str) -> list[Change]:
        changes = []
        for row in self._build_scores().to_dict("records"):
            source = f"the texts for {row['data']}"
            is_old = row["task"] == "old"
            changes.append(Change.from_scores(source, self.terms, row["before"], row[model], is_old=is_old))
        return changes

    def is_worse_on_old_data(self) -> bool:
        """Tell whether fine-tuning made the texts clearly worse on any old data set."""
        is_old = self.result["text_task"].values == "old"
        return "worse" in self._judge_changes()[is_old]

    def _describe_repair(self) -> list[str]:
        """Give the shares that were recovered and retained. One is NaN if there was no clear loss, or gain."""
        templates = {"old": "recovered {} of what was lost", "new": "retained {} of the gain"}
        clauses = []
        for task, row in tabulate_with_interval(self.result, "text_share").dropna().iterrows():
            clauses.append(templates[task].format(format_share_with_interval(row)))
        if not clauses:
            return []
        return [f"Measured by {self.terms.unit}, the repair {', and '.join(clauses)}."]

    def _judge_changes(self) -> np.ndarray:
        """Give each data set a verdict on fine-tuning, from the interval of the change in its score."""
        intervals = tabulate_with_interval(self.result, "text_change")[["low", "high"]].values
        gains = self.terms.sign * intervals  # (n_datasets, 2). A negative sign swaps the ends.
        return np.select([gains.min(axis=1) > 0, gains.max(axis=1) < 0], ["better", "worse"], "not a clear change")

    def _build_scores(self) -> pd.DataFrame:
        """Build a table with a row for each data set, and each model's score."""
        columns = {"task": self.result["text_task"].values, "data": self.result["text_name"].values}
        columns.update(zip(self.models, self.result["text_score"].values, strict=True))
        return pd.DataFrame(columns)

    def _build_texts(self) -> pd.DataFrame:
        """Build a table with a row for each example: its reference, and each model's text."""
        dataset_names = self.result["text_name"].values
        dataset_indices = self.result["text_place"].values
        columns = {"data": dataset_names[dataset_indices], "wanted": self.result["text_wanted"].values}
        columns.update(zip(self.models, self.result["text_said"].values, strict=True))
        return pd.DataFrame(columns)
