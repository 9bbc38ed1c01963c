"""The report of a teacher-student simulation: the hump, the curves, and what the units did."""

import math
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

from pentimento.common.report import Block, Plot, Report, Section
from pentimento.common.report.style import BLUE, GREY, ORANGE, VERMILION, Colours, make_panels
from pentimento.common.results import get_settings
from pentimento.theory.report.advice import advise_on_simulation
from pentimento.theory.report.simulation_tables import (
    build_curves_table,
    build_orders_table,
    build_run_records,
    build_summary_table,
    describe_orders,
    format_swept_value,
    list_swept_axes,
    name_settings,
)

ERROR_FLOOR = 1e-12  # Log axes stop here: smaller errors are at the limit of what the overlaps resolve.
_MAX_PLOTTED_SETTINGS = 8  # Each combination of settings gets a section of figures.
_UNLEARNED_SHARE = 0.9  # A task that keeps more of its initial error has hardly been learned.
_MAX_PRINTED_ORDERS = 24  # All those of four tasks. Of more, the five best and the five worst are printed.


class Simulation(Report):
    """The report of `simulate`."""

    title = "Teacher-student simulation"
    headline = ("error", "forgetting", "misalignment", "true_loss", "transfer")
    files = (("result.csv", "curves"),)

    def answer(self) -> list[str]:
        result = self.result
        verdicts = [*_check_learning(result), *describe_orders(result), *_describe_best_setting(result)]
        return [*verdicts, *_describe_outcome(result), _describe_runs(result)]

    def terminal_tables(self) -> list[pd.DataFrame]:
        if not describe_orders(self.result):
            return [build_summary_table(self.result)]
        table = build_orders_table(self.result)
        if len(table) > _MAX_PRINTED_ORDERS:
            table = pd.concat([table.head(5), table.tail(5)])
        return [table]

    def sections(self) -> list[Section]:
        result = self.result
        has_switch = result.sizes["task"] > 1
        if has_switch:
            hump_plots = [plot_hump(result)] if result.sizes["similarity"] > 1 else []
            sections = [Section("What was forgotten", [*hump_plots, _EXPLANATION, build_summary_table(result)])]
        else:
            sections = [Section("What was learned", [build_summary_table(result)])]

        for number, (name, part) in enumerate(_iterate_settings(result), start=1):
            suffix = f"-{number}" if name else ""
            plots = [_plot_errors(part, suffix), _plot_overlaps(part, suffix)]
            if has_switch:
                plots.append(_plot_units(part, suffix))
            sections.append(Section(f"Training with {name}" if name else "Training", plots))
        return sections

    def next_steps(self) -> list[Block]:
        return [advise_on_simulation(self.result)]

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"curves": build_curves_table(self.result)}
        if "order" in self.result.dims:
            tables["orders"] = build_orders_table(self.result)
        return tables

    def record(self) -> dict[str, object]:
        record: dict[str, object] = {"runs": build_run_records(self.result)}
        if "order" in self.result.dims:
            record["orders"] = build_orders_table(self.result).to_dict("records")
        return record


def plot_hump(result: xr.Dataset) -> Plot:
    """Plot the first task's forgetting at the end against similarity, split into misalignment and true loss."""
    settings = list(_iterate_settings(result))
    n_columns = min(len(settings), 4)
    size = (6.0, 3.6) if n_columns == 1 else (3.2, 2.8)
    figure, axes = make_panels(math.ceil(len(settings) / n_columns), n_columns, size, sharey=True)
    for axis, (name, part) in zip(axes, settings, strict=False):
        draw_split(axis, part.sel(task=1).isel(time=-1).sortby("similarity"))
        axis.set_title(name, fontsize=9)
    for axis in axes[len(settings) :]:
        axis.set_visible(False)
    axes[0].set_ylabel("rise in the first task's error")
    axes[0].legend(frameon=False, fontsize=8)
    caption = (
        "Forgetting against the similarity of the teachers. Misalignment is the part that retraining the first "
        "task's head would recover, and true loss is information that is gone from the hidden layer."
    )
    if result.sizes["seed"] > 1:
        caption += " Bands span the middle 80% of seeds."
    return Plot("hump", figure, caption)


def draw_split(axis: Axes, end: xr.Dataset) -> None:
    """Draw forgetting and its two parts, each with axes (similarity, seed)."""
    for name, colour in (("forgetting", VERMILION), ("misalignment", ORANGE), ("true_loss", BLUE)):
        draw_band(axis, end[name], color=colour, label=name.replace("_", " "), marker="o", markersize=3)


def draw_band(axis: Axes, values: xr.DataArray, **style: Any) -> None:
    """Draw the mean over seeds against similarity, in a band from the first decile to the last."""
    (line,) = axis.plot(values.similarity, values.mean("seed"), **style)
    low, high = values.transpose("seed", "similarity").to_pandas().quantile([0.1, 0.9]).to_numpy()
    axis.fill_between(values.similarity, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axis.set_xlabel("teacher similarity V")


def add_similarity_colourbar(figure: Figure, axes: list[Axes], similarities: np.ndarray) -> Colours:
    """Add a colour bar for V, and return the function from V to its colour."""
    scale: Any = ScalarMappable(Normalize(min(0, float(min(similarities))), 1), colormaps["viridis"])
    figure.colorbar(scale, ax=axes, label="teacher similarity V", aspect=30, pad=0.02)
    return lambda similarity: scale.to_rgba(float(similarity))


_EXPLANATION = (
    "Forgetting is the rise in the first task's error since it was learned. It is the sum of misalignment and true "
    "loss. The table gives its mean over seeds at the end of training, together with the last task's error."
)


def _iterate_settings(result: xr.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    """Yield the result at each combination of the settings swept besides similarity, up to a readable number."""
    axes = list_swept_axes(result)[:-1]
    for values in islice(product(*(result[axis].values.tolist() for axis in axes)), _MAX_PLOTTED_SETTINGS):
        chosen = dict(zip(axes, values, strict=True))
        name = ", ".join(f"{axis} = {format_swept_value(axis, value)}" for axis, value in chosen.items())
        yield name, result.sel(chosen)


def _count_runs(result: xr.Dataset) -> tuple[int, int]:
    """Count all runs, and those that diverged."""
    n_diverged = int(result.diverged.sum()) if "diverged" in result else 0
    return result.error.isel(task=0, time=0).size, n_diverged


def _describe_runs(result: xr.Dataset) -> str:
    n_runs, n_diverged = _count_runs(result)
    noun = "runs" if n_runs > 1 else "run"
    text = f"These results come from {n_runs:,} {noun} of the {get_settings(result)['engine']} engine."
    n_settings = n_runs // result.sizes["seed"] // result.sizes["similarity"]
    if n_settings > _MAX_PLOTTED_SETTINGS:
        text += f" The report plots the first {_MAX_PLOTTED_SETTINGS} of the {n_settings:,} combinations of settings."
    if n_diverged:
        text += f" Of those, {n_diverged:,} diverged, and are left out of the means."
    return text


def _check_learning(result: xr.Dataset) -> list[str]:
    """Say so if the first task was hardly learned in any run, since there is then little to forget."""
    if result.sizes["task"] == 1:
        return []
    first_task = result.sel(task=1)
    at_switch = (first_task.error - first_task.forgetting).isel(time=-1)
    remaining = float((at_switch / first_task.error.isel(time=0)).min())
    if math.isnan(remaining) or remaining <= _UNLEARNED_SHARE:
        return []
    return [
        f"The student hardly learned the first task, which kept {remaining:.0%} of its initial error, so it had little "
        "to forget. Raise time or lr. One unit of time is dim steps."
    ]


def _describe_best_setting(result: xr.Dataset) -> list[str]:
    """Name the swept setting that does best on all tasks. Least forgetting would favour not learning the last one."""
    axes = [axis for axis in list_swept_axes(result)[:-1] if result.sizes[axis] > 1]
    if not axes or "order" in axes or "tasks" in axes or result.sizes["task"] == 1:
        return []
    final_errors = result.error.isel(time=-1).mean("task", skipna=False).mean("seed")
    errors = final_errors.mean([axis for axis in final_errors.dims if axis not in axes], skipna=False)
    if errors.isnull().all():
        return []
    best = errors.isel(errors.argmin(...))
    return [
        f"The best setting is {name_settings(best, axes)}. Its final error is {float(best):.3g}, averaged over tasks "
        f"and similarities, and that of the worst setting is {float(errors.max()):.3g}."
    ]


def _describe_outcome(result: xr.Dataset) -> list[str]:
    """Say how the first task ended, at the settings that were worst for it."""
    n_runs, n_diverged = _count_runs(result)
    if n_diverged == n_runs:
        return []
    end = result[["error", "forgetting", "misalignment"]].sel(task=1).isel(time=-1).mean("seed")
    if result.sizes["task"] == 1:
        extremes = dict.fromkeys(f"{float(error):.3g}" for error in (end.error.min(), end.error.max()))
        return [f"The error ended at {' to '.join(extremes)}."]

    worst = end.isel(end.forgetting.argmax(...))
    forgetting = float(worst.forgetting)
    misalignment = float(worst.misalignment)
    if forgetting <= 0:
        return [f"The first task was not forgotten: its error ended at {float(worst.error):.3g}."]
    settings = name_settings(worst, list_swept_axes(result))
    opening = f"Forgetting is worst at {settings}, where" if end.forgetting.size > 1 else f"At {settings},"
    return [
        f"{opening} the first task's error rose by {forgetting:.3g}. "
        f"Of that, {misalignment:.3g} is misalignment, which retraining the head would recover, and "
        f"{forgetting - misalignment:.3g} is true loss in the hidden layer."
    ]


def _iterate_coloured_runs(
    part: xr.Dataset, figure: Figure, axes: list[Axes]
) -> Iterator[tuple[xr.Dataset, ColorType]]:
    """Yield the first seed's run at each similarity, and its colour. Afterwards, label the axes and mark switches."""
    colour = add_similarity_colourbar(figure, axes, part.similarity.values)
    for similarity in part.similarity.values:
        run = part.sel(similarity=similarity).isel(seed=0)
        yield run, colour(similarity)
    runs_switch_together = part.end_step.ndim == 1
    switches = part.end_step.values[:-1] if runs_switch_together else ()
    for axis in axes:
        axis.set_xlabel("step")
        axis.ticklabel_format(axis="x", scilimits=(-3, 4))
        for switch in switches:
            axis.axvline(switch, color=GREY, linewidth=0.6, linestyle=":")


def _plot_errors(part: xr.Dataset, suffix: str) -> Plot:
    tasks = part.task.values[:9]
    figure, axes = make_panels(math.ceil(len(tasks) / 3), min(len(tasks), 3), (3.9, 3.0), sharey=True)
    for run, colour in _iterate_coloured_runs(part, figure, axes):
        for axis, task in zip(axes, tasks, strict=False):
            axis.semilogy(run.step, run.error.sel(task=task).clip(ERROR_FLOOR), color=colour)
            axis.semilogy(run.step, run.best_error.sel(task=task).clip(ERROR_FLOOR), "--", color=colour, linewidth=0.7)
            axis.set_title(f"task {task}")
    for axis in axes[len(tasks) :]:
        axis.set_visible(False)
    axes[0].set_ylabel("generalisation error")
    caption = f"Each task's error for seed {int(part.seed[0])}. Dashed lines show the error with an optimal head."
    return Plot(f"errors{suffix}", figure, caption)


def _plot_overlaps(part: xr.Dataset, suffix: str) -> Plot:
    names = [name for name in "QRU" if name in part]
    figure, axes = make_panels(1, len(names), (3.4, 2.9))
    titles = {"Q": "Q: squared norms", "R": "R: with teacher 1", "U": "U: with teacher 2"}
    for run, colour in _iterate_coloured_runs(part, figure, axes):
        for axis, name in zip(axes, names, strict=True):
            values = run[name].values
            if name == "Q":
                values = np.einsum("nkk->nk", values)[..., None]  # Only the diagonal is drawn.
            for unit in range(min(run.sizes["unit"], 8)):
                style = "-" if unit == int(run.get("specialised_unit", unit)) else "--"
                axis.plot(run.step, values[:, unit, :4], style, color=colour, linewidth=1)
            axis.set_title(titles[name])
    caption = "Overlaps of the student's units. Solid lines are the unit that mattered most for the first task."
    return Plot(f"overlaps{suffix}", figure, caption)


def _plot_units(part: xr.Dataset, suffix: str) -> Plot:
    figure, axes = make_panels(1, 4, (2.8, 2.7))
    part = part.sortby("similarity")
    shown = {
        "specialised unit: change in Q": part.specialised_movement.isel(time=-1),
        "spare unit: change in Q": part.spare_movement.isel(time=-1),
        "I¹·I²": part.importance_overlap,
        "cost of full re-use": part.reuse_cost,
    }
    for axis, (title, values) in zip(axes, shown.items(), strict=True):
        draw_band(axis, values, marker="o", markersize=3)
        axis.set_title(title, fontsize=10)
    caption = (
        "The student can learn the second task by re-using its specialised unit or by activating a spare one. Q is a "
        "unit's squared norm. I¹·I², "
        "the dot product of the units' importances for the two tasks, is high when the same units matter for both. "
        "The cost of re-use is the first task's error if its specialised units moved onto the second teacher's."
    )
    return Plot(f"units{suffix}", figure, caption)
