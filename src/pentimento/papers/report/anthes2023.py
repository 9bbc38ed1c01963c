"""Figure 1 of Anthes et al. (2023), and the verdicts on its claims."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pentimento.common.report import Plot, Section
from pentimento.common.report.style import GREY, make_panels, scale_scores
from pentimento.common.results import get_settings
from pentimento.continual.report.figures import CURVE_STYLES, draw_curves, draw_means
from pentimento.papers.report.claims import Reproduction


class Anthes2023(Reproduction):
    """The report of `reproduce anthes2023`."""

    title = "Anthes et al. (2023), reproduced"

    def answer(self) -> list[str]:
        settings = get_settings(self.result)
        return [*super().answer(), f"Preset: {settings['preset']}. Data: {', '.join(settings['data folders'])}."]

    def sections(self) -> list[Section]:
        result = self.result
        width = result.attrs["main_width"]
        provenance = self.answer()[-1]
        main = result.isel(run=result["width"].values == width)
        spread = "Dots are runs; bars are standard errors where a width has several."
        figures = {
            "1A": (_plot_curves(main), f"Width {width}; bands are standard errors over {main.sizes['run']} runs."),
            "1B": (
                _plot_class_means(main),
                "The first task's class means in one shared MDS space; grey marks the onset.",
            ),
            "1C": (_plot_onset_accuracy(result), f"Accuracy at onset. {spread}"),
            "1D": (_plot_losses(result), f"Accuracy at onset minus its mean over later phases. {spread}"),
        }
        plots = [
            Plot(name, figure, f"Fig. {name}. {caption} {provenance}") for name, (figure, caption) in figures.items()
        ]
        losses = (
            result["loss"]
            .transpose("run", "curve")
            .to_pandas()
            .map(self.terms.format_difference)
            .add_prefix("points lost: ")
        )
        runs = losses.assign(width=result["width"].values, seed=result["seed"].values).set_index(["width", "seed"])
        return [
            Section("Verdicts", [self.verdicts()]),
            Section("Figures", plots),
            Section("Runs", [runs.reset_index()]),
        ]


def _plot_curves(main: xr.Dataset) -> Figure:
    by_run = main["accuracy"].mean("task")
    error = by_run.to_series().groupby(["curve", "t"]).sem().to_xarray()
    figure, (axis,) = make_panels(size=(7, 3.8))
    draw_curves(axis, by_run.mean("run"), by_run.mean("run") - error, by_run.mean("run") + error)
    return figure


def _plot_class_means(main: xr.Dataset) -> Figure:
    plane = main["mds"].isel(run=0).dropna("t", how="all").transpose("t", ...)
    figure, axes = make_panels(1, 3, (2.8, 2.8), sharex=True, sharey=True)
    for axis, step in zip(axes, (0, len(plane) // 2, len(plane) - 1), strict=True):
        draw_means(axis, plane.values[0], plane.values[step], [""] * plane.sizes["member"])
        axis.set_title(f"t = {step}", fontsize=10)
    return figure


def _plot_onset_accuracy(result: xr.Dataset) -> Figure:
    figure, (axis,) = make_panels(size=(4.6, 3.2))
    _draw_by_width(axis, result["accuracy"].sel(curve="continual", t=0).mean("task"), color=GREY, marker="o")
    axis.set(ylabel="accuracy at onset", ylim=(0, 1))
    scale_scores(axis)
    return figure


def _plot_losses(result: xr.Dataset) -> Figure:
    figure, (axis,) = make_panels(size=(4.6, 3.2))
    for curve in result["curve"].values:
        _, colour, marker = CURVE_STYLES[curve]
        _draw_by_width(axis, 100 * result["loss"].sel(curve=curve), color=colour, marker=marker, label=curve)
    axis.set_ylabel("points of accuracy lost")
    axis.legend(frameon=False, fontsize=8)
    return figure


def _draw_by_width(axis: Axes, values: xr.DataArray, **style: Any) -> None:
    groups = values.to_series().groupby(values["width"].values)
    means = groups.mean()
    axis.errorbar(means.index, means, np.nan_to_num(groups.sem()), capsize=3, **style)
    axis.plot(values["width"], values, ".", color=style["color"], alpha=0.4)
    axis.set_xscale("log", base=2)
    axis.set_xticks(means.index, means.index)
    axis.set_xlabel("width of the last hidden layer")
