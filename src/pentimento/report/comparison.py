"""The report of a comparison, and its tables and figures as files for a paper."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pentimento.core import atomic, write_whole
from pentimento.core.results import save_csv
from pentimento.core.terms import Terms, terms_of
from pentimento.report.base import Report
from pentimento.report.page import Block, Plot, Section
from pentimento.report.split import NAMES, draw_split
from pentimento.report.style import BLUE, GREY, PALETTE, panels, plain, scale_scores
from pentimento.report.typeset import latex, markdown

_MARKERS = "os^Dv<>PX"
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
        names = {key: name for key, name in self.told.measures.items() if known[key]}
        self.measures = {key: name.format(unit=self.terms.unit) for key, name in names.items()}
        self.judged = [measure for measure in self.told.verdicts if known[measure] == result.sizes["method_name"]]

    def answer(self) -> list[str]:
        return [line for measure in self.judged for line in self._ranking(measure)]

    def shown(self) -> list[pd.DataFrame]:
        return [*self.for_people().values()]

    def sections(self) -> list[Section]:
        result, terms, shown = self.result, self.terms, self.for_people()
        defined = f"Means over {self.told.repetitions}, ± half of a 95% interval. {self.told.defined}"
        methods: list[Block] = [shown["methods"], defined.format(unit=terms.unit, measure=terms.measure)]
        if "seen" in result:
            caption = f"The model's own test {terms.unit}, with 95% intervals over runs."
            methods.insert(0, Plot("curves", _curves_figure(result), caption))
        split = Plot("split", _split_figure(self._split(), terms), "True forgetting is an upper bound.")
        caption = "With 95% intervals. Open dots are unpaired."
        differences = Plot("differences", _differences_figure(result, self.measures), caption)
        return [
            Section("The methods", methods),
            Section("Where the loss went", [split, shown["split"]]),
            Section("Differences", [differences, shown["differences"]]),
        ]

    def next_steps(self) -> list[Block]:
        best, *others = dict.fromkeys(self._order(measure)[0] for measure in self.judged)
        judged = self.result.sel(measure=self.judged)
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
            "methods": methods.assign(runs=_counts(result)).to_dataframe(["method", "measure"]).reset_index(),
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

    def for_people(self) -> dict[str, pd.DataFrame]:
        """A row for each method or pair, with the intervals in the cells."""
        result, methods = self.result, {"method": self.result["method_name"].values}
        pairs = {"method": result["pair_method"].values, "minus": result["pair_baseline"].values}
        pairs[self.told.repetitions] = np.where(result["paired"], "paired", "unpaired")
        counts = {self.told.repetitions: _counts(result).values}
        parts = {part: NAMES[part] for part in self._split()["part"].values[1:]}
        return {
            "methods": pd.DataFrame(methods | counts | self._columns("value", self.measures)),
            "split": pd.DataFrame(methods | self._columns("value", parts)),
            "differences": pd.DataFrame(pairs | self._columns("difference", self.measures)),
        }

    def write_for_paper(self, folder: Path) -> None:
        """The tables as CSV, Markdown and LaTeX, and the figures as PDF with fonts that publishers accept."""
        for name, table in self.tables().items():
            save_csv(table, folder / f"{name}.csv")
        for name, table in self.for_people().items():
            for suffix, written in ((".md", markdown), (".tex", latex)):
                write_whole(folder / (name + suffix), written(table, 3 if name == "differences" else 1).encode())
        with matplotlib.rc_context({"pdf.fonttype": 42}):
            for plot in self.page().plots:
                with atomic(folder / f"{plot.name}.pdf") as temporary:
                    plot.figure.savefig(temporary, metadata={"CreationDate": None})

    def _order(self, measure: str) -> pd.Index:
        """The methods, from best to worst."""
        values = self.result["value"].sel(measure=measure).to_series().dropna()
        sign = self.terms.sign if _is_score(measure) else 1 if measure == "gain" else -1
        return (sign * values).sort_values(ascending=False, kind="stable").index

    def _ranking(self, measure: str) -> Iterator[str]:
        """Who leads, and whether the lead over each other method is clear."""
        terms, values = self.terms, self.result["value"].sel(measure=measure).to_series()
        best, *others = self._order(measure)
        value = terms.level(values[best]) if _is_score(measure) else terms.quantity(values[best])
        yield self.told.verdicts[measure].format(name=best, unit=terms.unit, value=value)
        pairs = self.tables()["differences"].query("measure == @measure")
        for other in others:
            pair = pairs[pairs["method"].isin([best, other]) & pairs["baseline"].isin([best, other])].iloc[0]
            lead, half = abs(pair["difference"]), (pair["high"] - pair["low"]) / 2
            ending = ", which one run cannot show to be more than luck"
            if np.isfinite(half):
                pairing = "paired" if pair["paired"] else "unpaired"
                ending = f" ({terms.amount(lead - half)} to {terms.amount(lead + half)}, {pairing})"
                ending += "" if lead > half else ", which is within the uncertainty"
            yield f"It leads “{other}” by {terms.change(lead)}{ending}."

    def _columns(self, variable: str, names: Mapping[str, str]) -> dict[str, list[str]]:
        columns = {}
        for measure, name in names.items():
            means, highs = (self.result[variable + end].sel(measure=measure).values for end in ("", "_high"))
            write = self.terms.level if variable == "value" and _is_score(measure) else self.terms.amount
            cells = ("–" if np.isnan(mean) else write(mean).replace("-", "−") for mean in means)
            halves = ("" if np.isnan(half) else f" ± {self.terms.amount(half)}" for half in highs - means)
            columns[name] = [cell + half for cell, half in zip(cells, halves, strict=True)]
        return columns

    def _split(self) -> xr.DataArray:
        """The whole loss, and then its parts, without a head's that no method has."""
        parts = self.result["value"].sel(measure=[*self.told.parts]).rename(measure="part")
        idle = [part for part in self.told.parts if part not in _PARTS and abs(parts.sel(part=part)).max() < 1e-9]
        return xr.concat([parts.sum("part").expand_dims(part=["lost"]), parts.drop_sel(part=idle)], "part")


def _is_score(measure: str) -> bool:
    """The other measures are differences of scores."""
    return measure.startswith("average")


def _counts(result: xr.Dataset) -> xr.DataArray:
    return (result["source"] != "").sum("repetition")


def _curves_figure(result: xr.Dataset) -> Figure:
    figure, axes = panels(1, 2, (3.5, 3.0), sharey=True)
    sides = {"seen": ("tasks_learned", "tasks learned"), "aligned": ("t", "phases since a task was learned")}
    for axis, (name, (along, label)) in zip(axes, sides.items(), strict=True):
        for at, method in enumerate(result["method_name"].values):
            mean, low, high = (result[name + end].sel(method_name=method).values for end in ("", "_low", "_high"))
            colour, marker = PALETTE[at % 7], _MARKERS[at % len(_MARKERS)]
            axis.plot(result[along], mean, color=colour, marker=marker, markersize=4, label=plain(method[:40]))
            axis.fill_between(result[along].values, low, high, color=colour, alpha=0.15, linewidth=0)
        axis.set_xlabel(label)
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if terms_of(result).percent:
        axes[0].set_ylim(*np.clip(axes[0].get_ylim(), -0.02, 1.02))
    scale_scores(axes[0], terms_of(result))
    axes[0].set_ylabel(f"mean test {terms_of(result).unit}")
    figure.legend(*axes[0].get_legend_handles_labels(), frameon=False, fontsize=8, ncols=4, loc="outside upper center")
    return figure


def _split_figure(split: xr.DataArray, terms: Terms) -> Figure:
    names = split["method_name"].values
    figure, (axis,) = panels(size=(max(5.5, 0.6 * len(names)), 3.2))
    draw_split(axis, split, np.arange(len(names)), terms)
    axis.set_xticks(range(len(names)), [plain(name[:40]) for name in names], rotation=20, ha="right")
    return figure


def _differences_figure(result: xr.Dataset, measures: Mapping[str, str]) -> Figure:
    terms, rows = terms_of(result), np.arange(result.sizes["pair"])
    figure, axes = panels(1, len(measures), (7 / len(measures), 1.2 + 0.3 * len(rows)), sharey=True)
    for axis, (measure, name) in zip(axes, measures.items(), strict=True):
        one = result.sel(measure=measure)
        mean, low, high = (terms.factor * one[f"difference{end}"] for end in ("", "_low", "_high"))
        axis.axvline(0, color=GREY, linewidth=0.6)
        axis.hlines(rows, low, high, color=BLUE)
        axis.scatter(mean, rows, 20, np.where(result["paired"], BLUE, "white"), edgecolors=BLUE, zorder=3)
        axis.set_title(name, fontsize=9)
    pairs = zip(result["pair_method"].values, result["pair_baseline"].values, strict=True)
    axes[0].set_yticks(rows, [f"{plain(one[:20])} − {plain(other[:20])}" for one, other in pairs], fontsize=8)
    axes[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.supxlabel(f"difference, in {terms.measure}", fontsize=10)
    return figure
