"""The report of a comparison, and its tables and figures as files for a paper."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import atomic_write, write_bytes_atomically
from pentimento.common.report.base import Report
from pentimento.common.report.decomposition import NAMES
from pentimento.common.report.page import Block, Plot, Section
from pentimento.common.results import save_csv
from pentimento.continual.comparison.figures import plot_curves, plot_differences, plot_split
from pentimento.continual.comparison.tables import (
    TableBuilder,
    count_repetitions,
    drop_joint_training,
    is_score,
    rank_methods,
    select_decomposed,
)
from pentimento.continual.comparison.typeset import FormattedTable
from pentimento.continual.runs.calls import Call

_FORWARD_TRANSFER_DEFINITION = (
    " “Forward transfer” is a task's score just before it is learned, minus its score at the start."
)
_PARTS = ("rigid", "deformation", "forgotten")


class _Wording(NamedTuple):
    """The words for one kind of diagnosis. `verdicts` has the sentence on the method that leads in a measure."""

    repetitions: str
    measures: dict[str, str]
    verdicts: dict[str, str]
    parts: tuple[str, ...]
    defined: str


_WORDINGS = {
    "diagnosis": _Wording(
        "runs",
        {
            "average_accuracy": "final {unit}",
            "average_incremental_accuracy": "average incremental {unit}",
            "forgetting_from_best": "forgetting",
            "forward_transfer": "forward transfer",
        },
        {"average_accuracy": "At the end “{name}” has the best mean {unit} over all tasks, {value}."},
        ("confusion", "head_change", *_PARTS),
        "“Final” is the mean {unit} of all tasks at the end. “Average incremental” is the mean {unit} of the tasks "
        "learned so far, averaged over the steps at which a task was learned. “Forgetting” is an earlier task's best "
        "score minus its last.",
    ),
    "checkpoint_diagnosis": _Wording(
        "fine-tunes",
        {"total": "lost on old data", "gain": "gained on new data"},
        {
            "total": "On the old data “{name}” lost least: {value}.",
            "gain": "On the new data “{name}” gained most: {value}.",
        },
        ("head_change", *_PARTS),
        "Each fine-tune is compared with its own base model, in {measure}.",
    ),
    "recordings": _Wording(
        "animals",
        {"lost": "lost by the last day"},
        {"lost": "By the last day “{name}” lost least: {value}."},
        ("misalignment", "forgotten"),
        "The loss is that of the reference day's decoder, in {measure}.",
    ),
}


class Comparison(Report):
    title = "How the methods compare"
    headline = ("value",)
    files = (("result.csv", "runs"),)

    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(result)
        self.wording = _WORDINGS[result.attrs.get("compared", "diagnosis")]
        known = result["value"].count("method_name").to_series()
        names = {key: name for key, name in self.wording.measures.items() if known.get(key)}
        self.measures = {key: name.format(unit=self.terms.unit) for key, name in names.items()}
        self.judged = [measure for measure in self.wording.verdicts if known[measure] == result.sizes["method_name"]]

    def answer(self) -> list[str]:
        ranking = [line for measure in self.judged for line in self._describe_ranking(measure)]
        spread = self.format_tables()["methods"].caption.partition(". ")[0]
        return [*ranking, f"The tables give {spread[0].lower()}{spread[1:]}."]

    def terminal_tables(self) -> list[pd.DataFrame]:
        return [formatted.table for formatted in self.format_tables().values()]

    def sections(self) -> list[Section]:
        result = self.result
        terms = self.terms
        shown: dict[str, list[Block]] = {
            name: [formatted.table, formatted.caption] for name, formatted in self.format_tables().items()
        }
        methods = shown["methods"]
        if "seen" in result:
            intervals = ", with 95% intervals over runs" if result["seen_high"].notnull().any() else ""
            caption = f"The curves show the model's own test {terms.unit}{intervals}."
            methods.insert(0, Plot("curves", plot_curves(result), caption))
        sections = [Section("The methods", methods)]
        if "split" in shown:
            split = Plot("split", plot_split(self._get_split(), terms), "True forgetting is an upper bound.")
            sections.append(Section("Where the loss went", [split, *shown["split"]]))
        caption = "The lines are 95% intervals. Open dots mark unpaired comparisons."
        differences = Plot("differences", plot_differences(result, self.measures), caption)
        return [*sections, Section("Differences", [differences, *shown["differences"]])]

    def next_steps(self) -> list[Block]:
        return [f"{self._recommend_method()} {self._explain_how_to_write_tables()}"]

    def _explain_how_to_write_tables(self) -> str:
        call = Call.from_result(self.result)
        out = call.options.get("out", "out/comparison")
        if "out" in call.options:
            purpose = f"To update the Markdown and LaTeX tables after you add {self.wording.repetitions}"
        else:
            purpose = "To write the tables as Markdown and LaTeX"
        if call.paths:
            return f"{purpose}, run:\n{call.format_command('compare', out=out)}"
        return f"{purpose}, pass the same methods to this call:\n{call.format_python('compare', 'methods', out=out)}"

    def _recommend_method(self) -> str:
        best, *others = dict.fromkeys(rank_methods(self.result, measure).index[0] for measure in self.judged)
        sequential_methods = drop_joint_training(self.result)["method_name"]
        is_sequential_pair = self.result["pair_method"].isin(sequential_methods) & self.result["pair_baseline"].isin(
            sequential_methods
        )
        judged = self.result.sel(measure=self.judged).isel(pair=is_sequential_pair.values)
        if not (judged["difference_low"] * judged["difference_high"] > 0).all():
            return f"Some differences are within the uncertainty, and need more {self.wording.repetitions} or data."
        if others:
            return f"There is a trade-off: “{best}” loses least on old data, and “{others[0]}” gains most on new data."
        return f"These results favour “{best}”."

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return every number, in long form: for each method, for each repetition, and for each pair."""
        result = self.result.rename(method_name="method")
        methods = result[["value", "value_low", "value_high"]].rename(value_low="low", value_high="high")
        runs = result[["source", "value_by_run"]].rename(source="run", value_by_run="value")
        by_run = runs.to_dataframe(["method", "repetition", "measure"]).reset_index().query("run != ''")
        names = {"pair_method": "method", "pair_baseline": "baseline"}
        names |= {"difference_low": "low", "difference_high": "high"}
        pairs = result[[*names, "paired", "difference"]].to_dataframe(["pair", "measure"])
        differences = pairs.rename(columns=names).astype({"paired": bool}).reset_index()
        return {
            "methods": methods.assign(runs=count_repetitions(result)).to_dataframe(["method", "measure"]).reset_index(),
            "runs": by_run[["method", "run", "measure", "value"]].reset_index(drop=True),
            "differences": differences[["method", "baseline", "measure", "difference", "low", "high", "paired"]],
        }

    def record(self) -> dict[str, object]:
        tables = self.tables()
        methods = {}
        for name, rows in tables["methods"].groupby("method", sort=False):
            values = dict(zip(rows["measure"], rows["value"], strict=True))
            methods[name] = {
                "final": {part: values.pop(part) for part in ("lost", *_PARTS)},
                **{part: values.pop(part) for part in NAMES if part in values},
                "metrics": values,
                "intervals": dict(zip(rows["measure"], rows[["low", "high"]].values, strict=True)),
                "runs": rows["runs"].iloc[0],
            }
        return {"methods": methods, "differences": tables["differences"].to_dict("records")}

    def format_tables(self) -> dict[str, FormattedTable]:
        tables = TableBuilder(self.result, self.wording.repetitions)
        terms = self.terms
        defined = self.wording.defined
        if "forward_transfer" in self.measures:
            defined += _FORWARD_TRANSFER_DEFINITION
        formatted = {"methods": tables.methods(self.measures, defined.format(unit=terms.unit, measure=terms.measure))}
        if select_decomposed(self.result).sizes["method_name"]:
            formatted["split"] = tables.split({part: NAMES[part] for part in self._get_split()["part"].values[1:]})
        return formatted | {"differences": tables.differences(self.measures)}

    def write_for_paper(self, folder: Path) -> None:
        """Write the tables as CSV, Markdown and LaTeX, and the figures as PDF with fonts that publishers accept."""
        for name, table in self.tables().items():
            save_csv(table, folder / f"{name}.csv")
        for name, table in self.format_tables().items():
            write_bytes_atomically(folder / f"{name}.md", table.markdown().encode())
            write_bytes_atomically(folder / f"{name}.tex", table.latex(name).encode())
        with matplotlib.rc_context({"pdf.fonttype": 42}):
            for plot in self.page().plots:
                with atomic_write(folder / f"{plot.name}.pdf") as temporary:
                    plot.figure.savefig(temporary, metadata={"CreationDate": None})

    def _describe_ranking(self, measure: str) -> Iterator[str]:
        """Say which method leads, and whether its lead over each other method is clear."""
        terms = self.terms
        values = self.result["value"].sel(measure=measure).to_series()
        best, *others = rank_methods(self.result, measure).index
        references = [name for name in values.index if name not in (best, *others)]
        best_value = terms.format_score(values[best]) if is_score(measure) else terms.format_with_metric(values[best])
        yield self.wording.verdicts[measure].format(name=best, unit=terms.unit, value=best_value)

        pairs = self.tables()["differences"].query("measure == @measure")
        for other in (*others, *references):
            pair = pairs[pairs["method"].isin([best, other]) & pairs["baseline"].isin([best, other])].iloc[0]
            lead = abs(pair["difference"])
            half_width = (pair["high"] - pair["low"]) / 2
            if np.isfinite(half_width):
                pairing = "paired" if pair["paired"] else "unpaired"
                low = terms.format_difference(lead - half_width)
                high = terms.format_difference(lead + half_width)
                ending = f" ({low} to {high}, {pairing})"
                if not lead > half_width:
                    ending += ", which is within the uncertainty"
            else:
                ending = ", but a single run cannot show that this is more than chance"

            if other in references:
                verb = "trails" if terms.sign * (values[other] - values[best]) > 0 else "leads"
                yield f"It {verb} joint training, “{other}”, by {terms.format_change(lead)}{ending}."
            else:
                yield f"It leads “{other}” by {terms.format_change(lead)}{ending}."

    def _get_split(self) -> xr.DataArray:
        """Return the whole loss and then its parts, without those about the head that no method has."""
        parts = select_decomposed(self.result)["value"].sel(measure=[*self.wording.parts]).rename(measure="part")
        empty_parts = [
            part for part in self.wording.parts if part not in _PARTS and abs(parts.sel(part=part)).max() < 1e-9
        ]
        return xr.concat([parts.sum("part").expand_dims(part=["lost"]), parts.drop_sel(part=empty_parts)], "part")
