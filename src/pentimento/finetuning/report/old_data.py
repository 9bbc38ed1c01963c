"""The parts of a diagnosis that are about the old data and the new."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import Plot, Section, in_units
from pentimento.common.report.decomposition import NAMES, split_of, split_records, split_table, still_there
from pentimento.common.terms import Terms
from pentimento.finetuning.report.figures import blocks_figure, split_figure
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import Part
from pentimento.finetuning.report.reindexing import options_table

_PARTS = ("total", "head_change", "rigid", "deformation", "forgotten")
_CURVES = {
    "before": "the old model",
    "live": "the fine-tuned model",
    "continual": "its states under the old head",
    "procrustes": "… after a rigid map",
    "diagnostic": "… after an affine map",
}
_PROBES = {"diagnostic": "a new probe on its states", "probe_before": "a new probe on the old states"}
_SEARCHES = {
    "before": "old queries, old index",
    "live": "new queries, new index",
    "continual": "new queries, old index",
    "procrustes": "new queries through a rigid map, old index",
    "diagnostic": "new queries through the saved map, old index",
}


class Gain(Part):
    def answer(self) -> list[str]:
        before, after = self.result["new_score"].values
        change = _change(self.new_terms, before, after, self.result["gain_low"].item(), self.result["gain_high"].item())
        return [f"On the new data it {change}."]

    def changes(self, model: str) -> list[Change]:
        return [Change.of("the new data", self.new_terms, *self.result["new_score"].values, is_old=False)]

    def record(self) -> dict[str, object]:
        found = self.result["new_score"].to_series().to_dict() | {"gain": float(self.result["gain"])}
        return {"new": found | ({"unit": self.new_terms.unit} if self.new_terms != self.terms else {})}


class OnOldData(Part):
    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(result)
        self.split, self.scores = split_of(self.result), result["score"].mean("data").to_series()
        self.searched, self.in_nats = "recall" in result, self.terms.objective == "language"
        self.worse = self.split.loc["total", "low"] > 0
        self.names = {part: NAMES[part] for part in _PARTS} | {"forgotten": "true forgetting, at most"}
        if self.searched:
            self.names["head_change"] = "change of the index"

    def answer(self) -> list[str]:
        result, (total, low, high) = self.result, self.split.loc["total"]
        change = _change(self.terms, self.scores["before"], self.scores["live"], -high, -low)
        lines = [f"On the old data the model {change}."]
        if self.searched:
            lines += self._searches()
        elif self.worse and self.split.loc["forgotten", "low"] <= 0:
            lines.append("None of that is clearly forgotten: a new readout does about as well as before.")
        elif self.worse:
            lines.append(still_there(self.terms, total, self.split.loc["forgotten", "value"]))
        if self.worse and "block_damage" in result:
            damage = result["block_damage"].mean("data").to_series()
            lines.append(f"On a small sample, the weights that do most harm are: {damage.idxmax()}.")
        return lines

    def shown(self) -> list[pd.DataFrame]:
        tables = [split_table(self.terms, self.names, {"on the old data (95% interval)": self.split})]
        if self.result.sizes["data"] > 1:
            by_file = self.tables()["records"][["data", "before", "live", *_PARTS[1:]]]
            names = {"live": "after", "head_change": "head", "deformation": "deformed"}
            tables.append(in_units(by_file, self.terms, _CURVES, _PARTS).rename(columns=names))
        return tables + ([options_table(self.result)] if "search" in self.result else [])

    def sections(self) -> list[Section]:
        result, method = self.result, "Every map is scored on other documents than it was fitted on."
        caption = "The parts add up to the whole loss. Lines are 95% intervals, from resampling documents."
        sections = [
            Section("Why it got worse", [Plot("split", split_figure(result, self.names), caption), *self.shown()]),
            Section("Each way to read the model", [method, self._readouts()]),
        ]
        if "block_damage" in result:
            caption = "Each part's share of the rise in the loss, along the line from the old weights to the new."
            sections.append(Section("Where the damage is done", [Plot("blocks", blocks_figure(result), caption)]))
        if "passage" in result:
            sections += [_worst(result.sel(data=name), name) for name in result["data"].values]
        return sections

    def changes(self, model: str) -> list[Change]:
        scores = self.result["score"].to_pandas()
        changes = [Change.of(name, self.terms, row["before"], row["live"]) for name, row in scores.iterrows()]
        if self.searched:
            recall = self.result["recall"].to_series()
            for (name, top), before in recall.xs("before", level="curve").items():
                if top < self.result["top"].max():  # The last is the score itself.
                    changes.append(Change(name, f"recall@{top}", before - recall[name, "live", top], before))
        return changes

    def tables(self) -> dict[str, pd.DataFrame]:
        result = self.result
        sizes = result[["documents", "targets"]].to_dataframe()
        columns = sizes, result["score"].to_pandas(), result["split"].to_pandas()
        records = pd.concat(columns, axis=1).rename_axis("data").reset_index()
        scores = result["score"].to_dataframe().reset_index()
        return {"records": records, "split": split_records(result), "scores": scores}

    def record(self) -> dict[str, object]:
        result, split = self.result, self.split["value"].to_dict()
        live = {"before": self.scores["before"], "after": self.scores["live"]}
        found = {
            "live": live,
            "total": split.pop("total"),
            "head_change": split.pop("head_change"),
            "final": split,
            "intervals": dict(zip(self.split.index, self.split[["low", "high"]].values, strict=True)),
            "records": self.tables()["records"].to_dict("records"),
        }
        if self.in_nats:
            found["perplexity"] = {side: np.exp(loss) for side, loss in live.items()}
        if "block_damage" in result:
            found["blocks"] = result["block_damage"].mean("data").to_series().to_dict()
        if self.searched:
            curves = {"old_index": "continual", "new_index": "live", "mapped": "diagnostic", "before": "before"}
            found["recall"] = {name: self.scores[curve] for name, curve in curves.items()}
        if "search" in result:
            found["searches"] = result["search"].to_dataframe("score").reset_index().to_dict("records")
        return found

    def _searches(self) -> Iterator[str]:
        for name, scores in self.result["score"].to_pandas().iterrows():
            stale, mapped, fresh = map(self.terms.level, scores[["continual", "diagnostic", "live"]])
            yield f"{name}: new queries score {stale} on the old index, {mapped} through the map, {fresh} on a new one."

    def _readouts(self) -> pd.DataFrame:
        result, table = self.result, self.tables()["scores"]
        names = _SEARCHES if self.searched else _CURVES | (_PROBES if "probe_before" in self.scores else {})
        if self.in_nats:
            table["perplexity"] = np.exp(table["score"])
        for top in result["top"].values[:-1] if self.searched else ():
            table[f"recall@{top}"] = [*map(self.terms.level, result["recall"].sel(top=top).values.ravel())]
        table = in_units(table.assign(curve=table["curve"].map(names)), self.terms, ["score"])
        return table.rename(columns={"curve": "readout", "score": self.terms.unit})


def _change(terms: Terms, before: float, after: float, least_gain: float, most_gain: float) -> str:
    verdict = "got better" if least_gain > 0 else "got worse" if most_gain < 0 else "did not clearly change"
    span = f"{terms.level(before)} to {terms.level(after)}"
    if terms.objective == "language":
        return f"{verdict}: {span} {terms.unit}, or perplexity {np.exp(before):,.1f} to {np.exp(after):,.1f}"
    return f"{verdict}: {terms.unit} went from {span}"


def _worst(one: xr.Dataset, name: str) -> Section:
    passages = {"passage": "passage", "passage_before": "nats before", "passage_rise": "rise"}
    tokens = {"token": "token", "token_count": "times", "token_rise": "mean rise"}
    first, second = (
        pd.DataFrame({title: one[key].values for key, title in each.items()}).dropna() for each in (passages, tokens)
    )
    second = second.assign(token=second["token"].map(repr), times=second["times"].astype(int))
    lead = "Passages by their mean rise in loss, then tokens by their part of the whole rise."
    return Section(f"What got worst in {name}", [lead, first, second] if len(second) else ["Nothing got worse."])
