"""The teacher-student figures of Lee et al. Lines are the ODE, and crosses are SGD from the same start."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pentimento.common.report.style import BLUE, GREY, ORANGE, PALETTE, VERMILION, Colours, make_panels
from pentimento.theory.report.simulation import ERROR_FLOOR, add_similarity_colourbar

_CROSSES_PER_CURVE = 14  # More would hide the curve that they lie on.
_STEPS_AFTER_SWITCH = 30_000  # The span of Fig. 3d and 3e.


def plot_forgetting(result: xr.Dataset) -> Figure:
    """Plot Fig. 1b at two horizons."""
    rows = {"forgetting soon": "forgetting, 10,000 steps on", "forgetting": "forgetting at the end"}
    return _plot_by_similarity(result, rows)


def plot_transfer(result: xr.Dataset) -> Figure:
    """Plot Fig. 17."""
    return _plot_by_similarity(result, {"transfer soon": "transfer"})


def plot_reuse(result: xr.Dataset) -> Figure:
    """Plot Fig. 3f and 3g."""
    rows = {"reuse cost": "(f) cost of re-use", "importance overlap": "(g) I¹·I²", "spare growth": "spare unit: ΔQ"}
    return _plot_by_similarity(result, rows)


def plot_decomposition(result: xr.Dataset) -> Figure:
    """Plot the hump as misalignment and true loss."""
    figure, axes = make_panels(1, result.sizes["setup"], (3.3, 2.9), sharey=True)
    for axis, setup in zip(axes, _iterate_setups(result), strict=True):
        for measure, colour in (("forgetting", VERMILION), ("misalignment", ORANGE), ("true_loss", BLUE)):
            _draw_means(axis, setup, measure, colour)
        axis.set_title(_get_setup_name(setup), fontsize=10)
    axes[0].set_ylabel("rise in the first task's error")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def plot_deciles(result: xr.Dataset) -> Figure:
    """Plot Fig. 8's counterpart for teacher and student."""
    figure, axes = make_panels(1, result.sizes["setup"], (3.3, 2.7), sharey=True)
    for axis, setup in zip(axes, _iterate_setups(result), strict=True):
        for level in np.arange(1, 10) / 10:
            values = setup.plain.sel(measure="importance overlap").quantile(level, "seed")
            axis.plot(values.similarity, values, color=colormaps["magma"](0.9 * level))
        axis.set(xlabel="teacher similarity V")
        axis.set_title(_get_setup_name(setup), fontsize=10)
    axes[0].set_ylabel("I¹·I²")
    return figure


def plot_idle_unit(result: xr.Dataset) -> Figure:
    """Plot Fig. 3e as a function of similarity, as the spare unit's start shrinks."""
    figure, (axis,) = make_panels(size=(6.0, 3.2))
    for scale in result.spare_scale.values[::-1]:
        moved = result.idle.sel(spare_scale=scale).median("fresh_seed")
        axis.semilogy(moved.similarity, moved, marker="o", markersize=3, label=f"{scale:g}")
    axis.set(xlabel="teacher similarity V", ylabel="spare unit: |ΔQ|, 10,000 steps on")
    figure.legend(title="its start, scaled by", loc="outside right center", frameon=False)
    return figure


def plot_specialisation(result: xr.Dataset) -> Figure:
    """Plot Appendix B, for which the paper has no figure."""
    figure, axes = make_panels(1, result.sizes["activation"], (3.3, 2.7), sharey=True)
    places = np.arange(result.sizes["width"])
    for axis, activation in zip(axes, result.activation.values, strict=True):
        for index, noise in enumerate(result.noise.values):
            values = result.concentration.sel(activation=activation, noise=noise).transpose("width", ...)
            across = np.broadcast_to(places[:, None] + 0.24 * index - 0.12, values.shape)
            axis.scatter(across, values, 9, PALETTE[index], alpha=0.6, label=f"label noise {noise:g}")
        axis.axhline(0.9, color=GREY, linestyle=":", linewidth=0.8)
        axis.set_xticks(places, result.width.values)
        axis.set(title=activation, xlabel="student units : teacher units")
    axes[0].set_ylabel("share in the top M units")
    axes[0].legend(frameon=False, fontsize=8)
    return figure


def plot_overlaps(result: xr.Dataset) -> Figure:
    """Plot Fig. 3a to 3c."""
    figure, rows, colour = _make_grid(result, 3)
    for row, setup in zip(rows, _iterate_setups(result), strict=True):
        for axis, letter, name in zip(row, "abc", "QRU", strict=True):
            _draw_curves(axis, setup.plain_curves.sel(curve=[f"{name} specialised", f"{name} spare"]), colour)
            axis.set_title(f"({letter}) {name}", fontsize=10)
    return figure


def plot_movement(result: xr.Dataset) -> Figure:
    """Plot Fig. 3d and 3e."""
    figure, rows, colour = _make_grid(result, 2)
    for row, setup in zip(rows, _iterate_setups(result), strict=True):
        switch = int(setup.step[-1]) // 2
        after = setup.plain_curves.sel(step=slice(switch, switch + _STEPS_AFTER_SWITCH))
        for axis, letter, role in zip(row, "de", ("specialised", "spare"), strict=True):
            _draw_curves(axis, after.sel(curve=[f"Q {role}"]).assign_coords(step=after.step - switch), colour)
            axis.set(xlabel="steps after the switch")
            axis.set_title(f"({letter}) Q of the {role} unit", fontsize=10)
    return figure


def plot_remedy(result: xr.Dataset, name: str, curves: Sequence[str]) -> Figure:
    """Plot a row for each set-up and a column for each strength of "ewc" or period of "replay"."""
    figure, rows, colour = _make_grid(result, 4, sharey="row")
    for row, setup in zip(rows, _iterate_setups(result), strict=True):
        values = setup[f"{name}_curves"].sel(curve=list(curves))
        if name == "ewc":
            levels = enumerate(setup.drawn_strength.values)
            columns = {f"λ = {level:g}": values.isel(drawn_level=index) for index, level in levels}
        else:
            periods = sorted(setup.replay_period.values, reverse=True)
            columns = {f"T = {period}": values.sel(replay_period=period) for period in periods}
        for axis, (title, column) in zip(row, columns.items(), strict=True):
            _draw_curves(axis, column, colour)
            axis.set_title(title, fontsize=10)
        row[0].set_ylabel(f"{_get_setup_name(setup)}\n{_get_axis_label(curves[0])}")
    return figure


def plot_against_replay(result: xr.Dataset, other: str, curve: str) -> Figure:
    """Plot replay at T = 1 beside "ewc" at the λ of Fig. 7a, or beside a "restart"."""
    figure, axes = make_panels(1, result.sizes["setup"], (3.5, 3.1))
    colour = add_similarity_colourbar(figure, axes, result.drawn_similarity.values)
    for axis, setup in zip(axes, _iterate_setups(result), strict=True):
        level = int(result.get("compared_level", -1))
        other_curves = setup.ewc_curves.isel(drawn_level=level) if other == "ewc" else setup.restart_curves
        _draw_curves(axis, setup.replay_curves.sel(replay_period=1, curve=[curve]), colour)
        _draw_curves(axis, other_curves.sel(curve=[curve]), colour, styles=["--"])
        axis.set_title(_get_setup_name(setup), fontsize=10)
    axes[0].set_ylabel(_get_axis_label(curve))
    return figure


def _iterate_setups(result: xr.Dataset) -> Iterator[xr.Dataset]:
    """Yield each set-up's part of the result, with only its own steps."""
    return (result.sel(setup=name).dropna("step", subset=["plain_curves"]) for name in result.setup.values)


def _get_setup_name(setup: xr.Dataset) -> str:
    return str(setup.setup.item()).removeprefix("set up ")


def _get_axis_label(curve: str) -> str:
    return curve.replace(" error", " task's error").removesuffix(" specialised")


def _make_grid(result: xr.Dataset, columns: int, **shared: Any) -> tuple[Figure, np.ndarray, Colours]:
    """Make a row of axes for each set-up, and give the colour of each similarity."""
    figure, axes = make_panels(result.sizes["setup"], columns, (2.7 if columns > 2 else 3.8, 2.3), **shared)
    rows = np.array(axes).reshape(-1, columns)
    for row, setup in zip(rows, _iterate_setups(result), strict=True):
        row[0].set_ylabel(_get_setup_name(setup))
    return figure, rows, add_similarity_colourbar(figure, axes, result.drawn_similarity.values)


def _plot_by_similarity(result: xr.Dataset, rows: dict[str, str]) -> Figure:
    figure, axes = make_panels(len(rows), result.sizes["setup"], (3.3, 2.5))
    for row, (measure, label) in zip(np.array(axes).reshape(len(rows), -1), rows.items(), strict=True):
        for axis, setup in zip(row, _iterate_setups(result), strict=True):
            _draw_means(axis, setup, measure, BLUE)
            axis.set_title(_get_setup_name(setup) if axis in axes[: len(row)] else "", fontsize=10)
        row[0].set_ylabel(label)
    return figure


def _draw_means(axis: Axes, setup: xr.Dataset, measure: str, colour: str) -> None:
    marks = setup.marks.sel(measure=measure)
    line = setup.plain.sel(measure=measure, seed=marks.marked_seed).mean("marked_seed")
    axis.plot(line.similarity, line, color=colour, label=measure.replace("_", " "))
    axis.plot(marks.similarity, marks.mean("marked_seed"), "x", color=colour, markersize=5)
    axis.ticklabel_format(axis="y", scilimits=(-3, 3))
    axis.set_xlabel("teacher similarity V")


def _draw_curves(axis: Axes, curves: xr.DataArray, colour: Colours, styles: Sequence[str] = ("-", "--")) -> None:
    """Draw values with axes (engine, curve, drawn_similarity, step). Errors get a log scale."""
    steps = curves.step.values
    marked = np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], _CROSSES_PER_CURVE)))
    values = curves.transpose("curve", "drawn_similarity", "engine", "step").sel(engine=["ode", "sgd"]).values
    if "error" in curves.curve.values[0]:
        values = values.clip(ERROR_FLOOR)
        axis.set_yscale("log")
    for style, family in zip(styles, values, strict=False):
        for similarity, (ode, sgd) in zip(curves.drawn_similarity.values, family, strict=True):
            axis.plot(steps, ode, style, color=colour(similarity), linewidth=1.1)
            axis.plot(steps[marked], sgd[marked], "x", color=colour(similarity), markersize=3, markeredgewidth=0.6)
    axis.ticklabel_format(axis="x", scilimits=(-3, 4))
    axis.set_xlabel("step")
