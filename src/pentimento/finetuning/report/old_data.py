"""The parts of a diagnosis that report the scores on the old data and on the new data."""

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import Plot, Section, format_score_columns
from pentimento.common.report.decomposition import (
    NAMES,
    decomposition_records,
    describe_recoverable,
    format_decomposition_table,
    tabulate_decomposition,
)
from pentimento.common.terms import Terms, get_new_task_terms
from pentimento.finetuning.report.figures import plot_blocks, plot_decomposition
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import ReportPart
from pentimento.finetuning.report.reindexing import format_serving_options
from pentimento.finetuning.report.wording import MODEL_LABELS

_SHOWN_PARTS = ("total", "head_change", "rigid", "deformation", "forgotten")
"""The total, and the four parts that add up to it."""

_CURVE_LABELS = {
    "before": "the base model",
    "live": "the fine-tuned model",
    "continual": "its hidden states under the base model's head",
    "procrustes": "… after a rigid map",
    "diagnostic": "… after an affine map",
}
"""What each curve is called in the table of readouts."""

_PROBE_CURVE_LABELS = _CURVE_LABELS | {
    "diagnostic": "a new linear probe on its hidden states",
    "probe_before": "a new linear probe on the base model's hidden states",
}
"""The same for a classifier, where a linear probe takes the place of the affine map."""

_EMBEDDER_CURVE_LABELS = {
    "before": "old queries, old index",
    "live": "new queries, new index",
    "continual": "new queries, old index",
    "procrustes": "new queries through a rigid map, old index",
    "diagnostic": "new queries through the saved map, old index",
}
"""The same for an embedder."""


class NewDataPart(ReportPart):
    """What fine-tuning gained on the new data."""

    def answer(self) -> list[str]:
        before, after = self.result["new_score"].values
        gain_interval = (self.result["gain_low"].item(), self.result["gain_high"].item())
        return [f"On the new data the model {_describe_change(self.new_terms, before, after, gain_interval)}."]

    def changes(self, model: str) -> list[Change]:
        before, after = self.result["new_score"].values
        return [Change.from_scores("the new data", self.new_terms, before, after, is_old=False)]

    def record(self) -> dict[str, object]:
        record = self.result["new_score"].to_series().to_dict()
        record["gain"] = float(self.result["gain"])
        if self.new_terms != self.terms:
            record["unit"] = get_new_task_terms(self.result).unit
        return {"new": record}


class OldDataPart(ReportPart):
    """What fine-tuning lost on the old data, and the decomposition of that loss.

    Attributes:
        decomposition: A row for each part, with its `value`, `low` and `high`, as means over the data sets.
        mean_scores: The score of each curve, as a mean over the data sets.
    """

    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(result)
        self.decomposition = tabulate_decomposition(result)
        self.mean_scores = result["score"].mean("data").to_series()
        self.is_embedder = "recall" in result
        self.is_language_model = self.terms.objective == "language"

        self.part_labels = {part: NAMES[part] for part in _SHOWN_PARTS}
        self.part_labels["forgotten"] = "true forgetting, at most"
        if self.is_embedder:
            self.part_labels["head_change"] = "change of the index"

    @property
    def is_clearly_worse(self) -> bool:
        """Whether the whole interval of the loss is above zero."""
        return bool(self.decomposition.loc["total", "low"] > 0)

    def list_worse(self, model: str) -> list[str]:
        if self.is_clearly_worse:
            return ["the old data"]
        # A gain on one file can hide a loss on another in the mean.
        lows = self.result["split_low"].sel(part="total").to_series()
        return lows.index[lows > 0].tolist()

    def answer(self) -> list[str]:
        _, loss_low, loss_high = self.decomposition.loc["total"]
        gain_interval = (-loss_high, -loss_low)

        change = _describe_change(self.terms, self.mean_scores["before"], self.mean_scores["live"], gain_interval)
        lines = [f"On the old data the model {change}."]
        if self.is_embedder:
            lines += self._describe_retrieval()
        elif self.is_clearly_worse:
            lines.append(self._describe_true_forgetting())
        if self.is_clearly_worse and "block_damage" in self.result:
            worst_block = self._get_block_damage().idxmax()
            lines.append(f"On a small sample, the largest share of the rise in loss comes from: {worst_block}.")
        return lines

    def shown(self) -> list[pd.DataFrame]:
        tables = [
            format_decomposition_table(
                self.terms, self.part_labels, {"on the old data (95% interval)": self.decomposition}
            )
        ]
        if self.result.sizes["data"] > 1:
            tables.append(self._format_by_dataset())
        if "search" in self.result:
            tables.append(format_serving_options(self.result))
        return tables

    def sections(self) -> list[Section]:
        result = self.result
        caption = "The four parts add up to the total. The lines are 95% intervals from resampling documents."
        plot = Plot("split", plot_decomposition(result, self.part_labels), caption)
        method = (
            "Each row reads the final hidden states in another way. Every map and probe is scored on documents that it "
            "was not fitted on."
        )
        sections = [
            Section(
                "Why it got worse" if self.is_clearly_worse else "The change on the old data", [plot, *self.shown()]
            ),
            Section("Scores under each readout", [method, self._format_readouts()]),
        ]
        if "block_damage" in result:
            caption = "Each block's share of the rise in loss, along the line from the base to the fine-tuned weights."
            sections.append(Section("Rise in loss by block", [Plot("blocks", plot_blocks(result), caption)]))
        if "passage" in result:
            sections += [_build_worst_passages_section(result, name) for name in result["data"].values]
        return sections

    def changes(self, model: str) -> list[Change]:
        changes = [
            Change.from_scores(name, self.terms, scores["before"], scores["live"])
            for name, scores in self.result["score"].to_pandas().iterrows()
        ]
        if self.is_embedder:
            changes += self._compare_recall()
        return changes

    def tables(self) -> dict[str, pd.DataFrame]:
        return {
            "records": self._build_records(),
            "split": decomposition_records(self.result),
            "scores": self._build_scores(),
        }

    def record(self) -> dict[str, object]:
        parts = self.decomposition["value"].to_dict()
        total = parts.pop("total")
        head_change = parts.pop("head_change")
        intervals = self.decomposition[["low", "high"]].values
        own_scores = {"before": self.mean_scores["before"], "after": self.mean_scores["live"]}
        record = {
            "live": own_scores,
            "total": total,
            "head_change": head_change,
            "final": parts,
            "intervals": dict(zip(self.decomposition.index, intervals, strict=True)),
            "records": self._build_records().to_dict("records"),
        }
        if self.is_language_model:
            record["perplexity"] = {model: np.exp(loss) for model, loss in own_scores.items()}
        if "block_damage" in self.result:
            record["blocks"] = self._get_block_damage().to_dict()
        if self.is_embedder:
            record["recall"] = {
                "old_index": self.mean_scores["continual"],
                "new_index": self.mean_scores["live"],
                "mapped": self.mean_scores["diagnostic"],
                "before": self.mean_scores["before"],
            }
        if "search" in self.result:
            record["searches"] = self.result["search"].to_dataframe("score").reset_index().to_dict("records")
        return record

    def _describe_true_forgetting(self) -> str:
        forgotten = self.decomposition.loc["forgotten"]
        if forgotten["low"] <= 0:
            return "None of that is clearly forgotten, since a new readout does about as well as the base model did."
        readout = "A new linear probe" if "probe_before" in self.mean_scores else "An affine map of the hidden states"
        return describe_recoverable(self.terms, self.decomposition.loc["total", "value"], forgotten["value"], readout)

    def _describe_retrieval(self) -> list[str]:
        lines = []
        for name, scores in self.result["score"].to_pandas().iterrows():
            old_index = self.terms.format_score(scores["continual"])
            mapped = self.terms.format_score(scores["diagnostic"])
            new_index = self.terms.format_score(scores["live"])
            lines.append(
                f"On {name}, the fine-tuned model's queries score {old_index} on the old index, {mapped} through the "
                f"map, and {new_index} on a new one."
            )
        return lines

    def _compare_recall(self) -> list[Change]:
        changes = []
        for name in self.result["data"].values.tolist():
            for cutoff in self._get_extra_cutoffs():
                recall = self.result["recall"].sel(data=name, top=cutoff).to_series()
                loss = recall["before"] - recall["live"]
                changes.append(Change(name, f"recall@{cutoff}", loss, max_loss=recall["before"]))
        return changes

    def _get_extra_cutoffs(self) -> list[int]:
        """Return the values of k for recall@k, without the last, which is that of the main score."""
        return self.result["top"].values[:-1].tolist()

    def _get_block_damage(self) -> pd.Series:
        return self.result["block_damage"].mean("data").to_series()

    def _build_records(self) -> pd.DataFrame:
        """Build a table with a row for each data set: its size, the score of each curve, and each part."""
        sizes = self.result[["documents", "targets"]].to_dataframe()
        scores = self.result["score"].to_pandas()
        parts = self.result["split"].to_pandas()
        return pd.concat([sizes, scores, parts], axis=1).rename_axis("data").reset_index()

    def _build_scores(self) -> pd.DataFrame:
        """Build a table with a row for each data set and curve."""
        return self.result["score"].to_dataframe().reset_index()

    def _format_by_dataset(self) -> pd.DataFrame:
        table = self._build_records()[["data", "before", "live", "head_change", "rigid", "deformation", "forgotten"]]
        table = format_score_columns(table, self.terms, ["before", "live"], _SHOWN_PARTS)
        return table.rename(
            columns={**MODEL_LABELS, "live": MODEL_LABELS["after"], "head_change": "head", "deformation": "deformed"}
        )

    def _format_readouts(self) -> pd.DataFrame:
        table = self._build_scores()
        table["curve"] = table["curve"].map(self._get_curve_labels())
        if self.is_language_model:
            table["perplexity"] = np.exp(table["score"])
        if self.is_embedder:
            for cutoff in self._get_extra_cutoffs():
                recalls = self.result["recall"].sel(top=cutoff).values.ravel()
                table[f"recall@{cutoff}"] = [self.terms.format_score(recall) for recall in recalls]
        table = format_score_columns(table, self.terms, ["score"])
        return table.rename(columns={"curve": "readout", "score": self.terms.unit})

    def _get_curve_labels(self) -> dict[str, str]:
        if self.is_embedder:
            return _EMBEDDER_CURVE_LABELS
        return _PROBE_CURVE_LABELS if "probe_before" in self.mean_scores else _CURVE_LABELS


def _describe_change(terms: Terms, before: float, after: float, gain_interval: tuple[float, float]) -> str:
    """Say how a score changed, as the rest of a sentence about the model."""
    gain_low, gain_high = gain_interval
    if gain_low > 0:
        verdict = "got better"
    elif gain_high < 0:
        verdict = "got worse"
    else:
        verdict = "did not clearly change"

    scores = f"{terms.format_score(before)} to {terms.format_score(after)}"
    if terms.objective == "language":
        scores += f" (perplexity {np.exp(before):,.1f} to {np.exp(after):,.1f})"
    return f"{verdict}: {terms.unit} went from {scores}"


def _build_worst_passages_section(result: xr.Dataset, name: str) -> Section:
    """List the passages and the tokens of one data set whose loss rose most."""
    selection = result.sel(data=name)

    def build_table(variables_by_column: dict[str, str]) -> pd.DataFrame:
        columns = {column: selection[variable].values for column, variable in variables_by_column.items()}
        return pd.DataFrame(columns).dropna()  # Short lists are padded with NaN.

    passages = build_table({"passage": "passage", "base loss": "passage_before", "rise": "passage_rise"})
    tokens = build_table({"token": "token", "count": "token_count", "mean rise": "token_rise"})
    title = f"Passages and tokens that got worse in {name}"
    if tokens.empty:
        return Section(title, ["Nothing got worse."])

    tokens = tokens.assign(token=tokens["token"].map(repr), count=tokens["count"].astype(int))
    introduction = "Passages are ranked by their mean rise in loss, and tokens by their share of the total rise."
    return Section(title, [introduction, passages, tokens])
