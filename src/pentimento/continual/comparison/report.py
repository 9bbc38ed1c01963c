"""The report of a comparison, and its tables and figures as files for a paper."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import atomic, write_whole
from pentimento.common.report.base import Report
from pentimento.common.report.decomposition import NAMES
from pentimento.common.report.page import Block, Plot, Section
from pentimento.common.results import save_csv
from pentimento.continual.comparison.figures import curves_figure, differences_figure, split_figure
from pentimento.continual.comparison.tables import Tables, counts, is_score, merits, sequential
from pentimento.continual.comparison.typeset import Typeset

_FORWARD = " “Forward transfer” is a task's score just before it is learned, less that at the start."
_PARTS = ("rigid", "deformation", "forgotten")


class _Compared(NamedTuple):
    """How one kind of diagnosis is told. `verdicts` has the sentence on whoever leads in a measure."""

    repetitions: str
    measures: dict[str, str]
    verdicts: dict[str, str]
    parts: tuple[str, ...]
    defined: str


_COMPARED = {
    "diagnosis": _Compared(
        "runs",
        {
            "average_accuracy": "final {unit}",
            "average_incremental_accuracy": "average incremental {unit}",
            "forgetting_from_best": "forgetting",
            "forward_transfer": "forward transfer",
        },
        {"average_accuracy": "At the end “{name}” has the best mean {unit} over all tasks, {value}."},
        ("confusion", "head_change", *_PARTS),
        "“Final” is the mean {unit} of all tasks at the end; “average incremental” is the mean, over the tasks' "
        "onsets, of that of the tasks so far; and “forgetting” is an earlier task's best score less its last.",
    ),
    "checkpoint_diagnosis": _Compared(
        "fine-tunes",
        {"total": "lost on old data", "gain": "gained on new data"},
        {
            "total": "On the old data “{name}” lost least: {value}.",
            "gain": "On the new data “{name}” gained most: {value}.",
        },
        ("head_change", *_PARTS),
        "Each is measured against its own old model, in {measure}.",
    ),
    "recordings": _Compared(
        "animals",
        {"lost": "lost by the last day"},
        {"lost": "By the last day “{name}” lost least: {value}."},
        ("misalignment", "forgotten"),
        "That is what the reference day's decoder lost, in {measure}.",
    ),
}


class Comparison(Report):
    title = "How the methods compare"
    headline = ("value",)
    files = (("result.csv", "runs"),)

    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(result)
        self.told = _COMPARED[result.attrs.get("compared", "diagnosis")]
        known = result["value"].count("method_name").to_series()
        names = {key: name for key, name in self.told.measures.items() if known.get(key)}
        self.measures = {key: name.format(unit=self.terms.unit) for key, name in names.items()}
        self.judged = [measure for measure in self.told.verdicts if known[measure] == result.sizes["method_name"]]

    def answer(self) -> list[str]:
        ranking = [line for measure in self.judged for line in self._ranking(measure)]
        return [*ranking, self.for_people()["methods"].caption.partition(". ")[0] + "."]

    def shown(self) -> list[pd.DataFrame]:
        return [each.table for each in self.for_people().values()]

    def sections(self) -> list[Section]:
        result, terms = self.result, self.terms
        shown: dict[str, list[Block]] = {name: [each.table, each.caption] for name, each in self.for_people().items()}
        methods = shown["methods"]
        if "seen" in result:
            caption = f"The model's own test {terms.unit}, with 95% intervals over runs."
            methods.insert(0, Plot("curves", curves_figure(result), caption))
        split = Plot("split", split_figure(self._split(), terms), "True forgetting is an upper bound.")
        caption = "With 95% intervals. Open dots are unpaired."
        differences = Plot("differences", differences_figure(result, self.measures), caption)
        return [
            Section("The methods", methods),
            Section("Where the loss went", [split, *shown["split"]]),
            Section("Differences", [differences, *shown["differences"]]),
        ]

    def next_steps(self) -> list[Block]:
        best, *others = dict.fromkeys(merits(self.result, measure).index[0] for measure in self.judged)
        rivals = sequential(self.result)["method_name"]
        among = self.result["pair_method"].isin(rivals) & self.result["pair_baseline"].isin(rivals)
        judged = self.result.sel(measure=self.judged).isel(pair=among.values)
        if not (judged["difference_low"] * judged["difference_high"] > 0).all():
            return [f"Some differences are within the uncertainty. To rank those, add {self.told.repetitions} or data."]
        if others:
            return [f"It is a trade: take “{best}” to keep most of the old, or “{others[0]}” to gain most on the new."]
        return [f"By these figures, take “{best}”. With --out, tables are written as Markdown and LaTeX too."]

    def tables(self) -> dict[str, pd.DataFrame]:
        """Every number, in long form: for each method, for each repetition, and for each pair."""
        result = self.result.rename(method_name="method")
        methods = result[["value", "value_low", "value_high"]].rename(value_low="low", value_high="high")
        runs = result[["source", "value_by_run"]].rename(source="run", value_by_run="value")
        by_run = runs.to_dataframe(["method", "repetition", "measure"]).reset_index().query("run != ''")
        names = {"pair_method": "method", "pair_baseline": "baseline"}
        names |= {"difference_low": "low", "difference_high": "high"}
        pairs = result[[*names, "paired", "difference"]].to_dataframe(["pair", "measure"])
        differences = pairs.rename(columns=names).astype({"paired": bool}).reset_index()
        return {
            "methods": methods.assign(runs=counts(result)).to_dataframe(["method", "measure"]).reset_index(),
            "runs": by_run[["method", "run", "measure", "value"]].reset_index(drop=True),
            "differences": differences[["method", "baseline", "measure", "difference", "low", "high", "paired"]],
        }

    def record(self) -> dict[str, object]:
        tables, found = self.tables(), {}
        for name, rows in tables["methods"].groupby("method", sort=False):
            values = dict(zip(rows["measure"], rows["value"], strict=True))
            found[name] = {
                "final": {part: values.pop(part) for part in ("lost", *_PARTS)},
                **{part: values.pop(part) for part in NAMES if part in values},
                "metrics": values,
                "intervals": dict(zip(rows["measure"], rows[["low", "high"]].values, strict=True)),
                "runs": rows["runs"].iloc[0],
            }
        return {"methods": found, "differences": tables["differences"].to_dict("records")}

    def for_people(self) -> dict[str, Typeset]:
        tables, terms = Tables(self.result, self.told.repetitions), self.terms
        defined = self.told.defined + _FORWARD * ("forward_transfer" in self.measures)
        return {
            "methods": tables.methods(self.measures, defined.format(unit=terms.unit, measure=terms.measure)),
            "split": tables.split({part: NAMES[part] for part in self._split()["part"].values[1:]}),
            "differences": tables.differences(self.measures),
        }

    def write_for_paper(self, folder: Path) -> None:
        """The tables as CSV, Markdown and LaTeX, and the figures as PDF with fonts that publishers accept."""
        for name, table in self.tables().items():
            save_csv(table, folder / f"{name}.csv")
        for name, table in self.for_people().items():
            write_whole(folder / f"{name}.md", table.markdown().encode())
            write_whole(folder / f"{name}.tex", table.latex(name).encode())
        with matplotlib.rc_context({"pdf.fonttype": 42}):
            for plot in self.page().plots:
                with atomic(folder / f"{plot.name}.pdf") as temporary:
                    plot.figure.savefig(temporary, metadata={"CreationDate": None})

    def _ranking(self, measure: str) -> Iterator[str]:
        """Who leads, and whether the lead over each other method is clear."""
        terms, values = self.terms, self.result["value"].sel(measure=measure).to_series()
        best, *others = merits(self.result, measure).index
        references = [name for name in values.index if name not in (best, *others)]
        value = terms.level(values[best]) if is_score(measure) else terms.quantity(values[best])
        yield self.told.verdicts[measure].format(name=best, unit=terms.unit, value=value)
        pairs = self.tables()["differences"].query("measure == @measure")
        for other in (*others, *references):
            pair = pairs[pairs["method"].isin([best, other]) & pairs["baseline"].isin([best, other])].iloc[0]
            lead, half = abs(pair["difference"]), (pair["high"] - pair["low"]) / 2
            ending = ", which one run cannot show to be more than luck"
            if np.isfinite(half):
                pairing = "paired" if pair["paired"] else "unpaired"
                ending = f" ({terms.amount(lead - half)} to {terms.amount(lead + half)}, {pairing})"
                ending += "" if lead > half else ", which is within the uncertainty"
            verb = "trails" if other in references and terms.sign * (values[other] - values[best]) > 0 else "leads"
            name = f"joint training, “{other}”," if other in references else f"“{other}”"
            yield f"It {verb} {name} by {terms.change(lead)}{ending}."

    def _split(self) -> xr.DataArray:
        """The whole loss, and then its parts, without a head's that no method has."""
        parts = sequential(self.result)["value"].sel(measure=[*self.told.parts]).rename(measure="part")
        idle = [part for part in self.told.parts if part not in _PARTS and abs(parts.sel(part=part)).max() < 1e-9]
        return xr.concat([parts.sum("part").expand_dims(part=["lost"]), parts.drop_sel(part=idle)], "part")
