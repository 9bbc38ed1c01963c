"""The comparison of repair with EWC, synaptic intelligence, learning without forgetting and replay."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from pentimento.common.report import Plot, Section, format_score_columns
from pentimento.common.report.decomposition import draw_decomposition
from pentimento.common.report.style import BLUE, GREY, SKY, VERMILION, legend_above, make_panels, scale_scores
from pentimento.common.results import get_settings
from pentimento.common.terms import ACCURACY
from pentimento.papers.report.claims import Reproduction

_NAMES = {"none": "none", "ewc": "EWC", "si": "SI", "lwf": "LwF", "replay": "replay"}
_COSTS = (
    "Memory is for the whole sequence; repair's stored images come on top. Repair's time is for all four budgets "
    "together, given the features."
)


class Strategies(Reproduction):
    """The report of `reproduce strategies`."""

    title = "Repair against restricted learning"

    def answer(self) -> list[str]:
        settings = get_settings(self.result)
        provenance = (
            f"Preset: {settings['preset']}, {settings['seeds']} seeds. Data: {', '.join(settings['data folders'])}."
        )
        return [*super().answer(), provenance]

    def sections(self) -> list[Section]:
        result = self.result
        caption = (
            "Left: mean accuracy over all tasks, with standard errors. Right: the split, under the heads at onset."
        )
        plot = Plot("strategies", _plot_strategies(result), f"{caption} {self.answer()[-1]}")
        tuning = result[["tried_strength", "tried_score"]].to_dataframe().reset_index().drop(columns="trial")
        tuning.columns = pd.Index(["strategy", "strength", "validation accuracy at the end"])
        return [
            Section("Verdicts", [self.verdicts()]),
            Section("Accuracy", [plot, _build_accuracy_table(result)]),
            Section("Memory and time", [_build_cost_table(result), _COSTS]),
            Section("Choice of strengths", [format_score_columns(tuning, self.terms, tuning.columns[2:])]),
        ]


def _build_accuracy_table(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate means over seeds: accuracy at onset, at the end, after each repair, and the decomposition."""
    mean = result[["onset", "end", "repaired", "split"]].mean("seed")
    columns = {"strategy": _list_labels(result), "at onset": mean["onset"], "at the end": mean["end"]}
    columns |= {f"repair, {count}": mean["repaired"].sel(exemplars=count) for count in result["exemplars"].values}
    parts = {str(part): mean["split"].sel(part=part) for part in result["part"].values[1:]}
    return format_score_columns(pd.DataFrame(columns | parts), ACCURACY, [*columns][1:], parts)


def _build_cost_table(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate means over seeds of what each strategy, and repair on top of it, costs."""
    mean = result[["strategy_bytes", "repair_bytes", "train_seconds", "repair_seconds"]].mean("seed")
    return pd.DataFrame(
        {
            "strategy": _list_labels(result),
            "strength": [f"{value:g}" for value in result["strength"].values],
            "its memory, MB": mean["strategy_bytes"] / 1e6,
            "repair's memory, MB": mean["repair_bytes"].sel(exemplars=0) / 1e6,
            "training, s": mean["train_seconds"].round().astype(int),
            "repair, s": mean["repair_seconds"].round().astype(int),
        }
    )


def _list_labels(result: xr.Dataset) -> list[str]:
    return [_NAMES[name] for name in result["strategy"].values]


def _plot_strategies(result: xr.Dataset) -> Figure:
    figure, (left, right) = make_panels(1, 2, (4.8, 3.7))
    positions = np.arange(result.sizes["strategy"])
    series = [
        ("at onset", result["onset"], GREY, "o"),
        ("at the end", result["end"], VERMILION, "^"),
        ("repaired, no old examples", result["repaired"].sel(exemplars=0), SKY, "s"),
        ("repaired, 20 per class", result["repaired"].sel(exemplars=20), BLUE, "D"),
    ]
    for offset, (label, values, colour, marker) in enumerate(series):
        table = pd.DataFrame(values.transpose("seed", "strategy").values)
        left.errorbar(
            positions + 0.16 * (offset - 1.5), table.mean(), table.sem(), fmt=marker, color=colour, label=label
        )
    left.set_ylabel("test accuracy")
    scale_scores(left)
    legend_above(left)
    draw_decomposition(right, result["split"].mean("seed"), positions)
    for axis in (left, right):
        axis.set_xticks(positions, _list_labels(result))
    return figure
