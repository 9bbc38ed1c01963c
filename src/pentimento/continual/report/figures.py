"""The figures of a diagnosis."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pentimento.common.report import format_percent, style
from pentimento.common.report.decomposition import draw_decomposition
from pentimento.common.report.style import BLUE, GREEN, GREY, PALETTE, PURPLE, SKY, VERMILION
from pentimento.common.terms import ACCURACY, Terms, get_terms
from pentimento.continual.report.tables import get_probe_scores, select_readout_layer

CURVE_STYLES = {
    "diagnostic": ("diagnostic: a new linear probe", GREEN, "o"),
    "procrustes": ("Procrustes: old head, features realigned", BLUE, "s"),
    "continual": ("continual: the old head", VERMILION, "^"),
    "live": ("live: the head as it is now", PURPLE, "D"),
    "joint": ("one probe over all classes seen", SKY, "v"),
}
_MARKERS = "os^Dv<>PX"


def draw_curves(
    axis: Axes, values: xr.DataArray, low: xr.DataArray, high: xr.DataArray, terms: Terms = ACCURACY
) -> None:
    """Draw scores by (curve, t) in a band. The live curve is left out where it equals the continual one."""
    times = values["t"].values
    live = values.reindex(curve=["live"]).values
    continual = values.reindex(curve=["continual"]).values
    hidden_curves = ["live"] if np.allclose(live, continual, equal_nan=True) else []
    lines = []
    for curve, line_style in CURVE_STYLES.items():
        if curve in values["curve"] and curve not in hidden_curves:
            lines.append((curve, times >= 0, *line_style))
    lines.append(("diagnostic", times < 0, "feature transfer: a probe before onset", GREY, "o"))

    for curve, in_range, label, colour, marker in lines:
        shown = in_range & values.sel(curve=curve).notnull().values
        if not shown.any():
            continue
        axis.plot(
            times[shown], values.sel(curve=curve).values[shown], color=colour, marker=marker, markersize=4, label=label
        )
        bottom = low.sel(curve=curve).values[shown]
        top = high.sel(curve=curve).values[shown]
        axis.fill_between(times[shown], bottom, top, color=colour, alpha=0.15, linewidth=0)
    axis.axvline(0, color=GREY, linewidth=0.6, linestyle=":")
    axis.set(xlabel="phases since the task was learned", ylabel=f"test {terms.unit}")
    style.scale_scores(axis, terms)
    axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    style.legend_above(axis)


def draw_means(axis: Axes, onset: np.ndarray, now: np.ndarray, names: list[str]) -> None:
    """Draw up to 50 group means, (groups, 2), each joined to where it was at onset."""
    for index, name in enumerate(names[:50]):
        axis.plot(*np.transpose([onset[index], now[index]]), ".-", color="#d0d0d0", linewidth=0.7, zorder=0)
        axis.plot(
            *now[index], _MARKERS[index % len(_MARKERS)], color=PALETTE[index % 7], label=style.escape_label(name[:24])
        )
    axis.set(xticks=[], yticks=[], aspect="equal")


def plot_curves(result: xr.Dataset) -> Figure:
    """Plot the curves aligned to onset. Bands are standard errors, or for one run bootstrap intervals."""
    layer = select_readout_layer(result)
    values = layer["aligned"]
    low = layer["aligned_low"]
    high = layer["aligned_high"]
    if "aligned_se" in layer:
        low = values - layer["aligned_se"]
        high = values + layer["aligned_se"]
    figure, (axis,) = style.make_panels(size=(7.5, 3.8))
    if "floor" in layer:
        floor = float(layer["floor"])
        axis.axhline(floor, color="black", linewidth=0.8, linestyle="--", label="baseline: a constant prediction")
    draw_curves(axis, values, low, high, get_terms(result))
    return figure


def plot_split(result: xr.Dataset) -> Figure:
    """Plot the parts of the loss against the phases since onset."""
    figure, (axis,) = style.make_panels(size=(7.5, 3.4))
    layer = select_readout_layer(result).sel(t=slice(1, None))
    split = layer["aligned_split"]
    if "aligned_shared_split" in layer:
        shared = layer["aligned_shared_split"].rename(shared_part="part")
        split = xr.concat([shared, split.drop_sel(part="lost")], "part")
    total = "lost within tasks" if "shared_split" in layer and "aligned_shared_split" not in layer else None
    draw_decomposition(axis, split, split["t"].values, get_terms(result), total)
    axis.set_xlabel("phases since the task was learned")
    axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def plot_layers(result: xr.Dataset) -> Figure:
    """Plot what a probe reads from each layer at onset and at the end, and each layer's decomposition."""
    figure, (left, right) = style.make_panels(1, 2, (4.8, 4))
    positions = np.arange(result.sizes["layer"])
    terms = get_terms(result)
    onset, now = get_probe_scores(result)
    left.plot(positions, onset, "o--", color=GREY, label="at onset")
    left.plot(positions, now, "s-", color=GREEN, label="at the end")
    left.set_ylabel(f"{terms.unit} of a new probe")
    style.scale_scores(left, terms)
    style.legend_above(left)
    draw_decomposition(
        right, result["final_split"], positions, terms, "lost within tasks" if "shared_split" in result else None
    )
    for axis in (left, right):
        axis.set_xticks(
            positions,
            [style.escape_label(name) for name in result["layer"].values],
            rotation=35,
            ha="right",
            fontsize=8,
        )
    return figure


def plot_mds(result: xr.Dataset, tasks: int = 2) -> Figure:
    """Plot the group means of the first tasks of the first run: at onset, about halfway, and at the end."""
    first = select_readout_layer(result).isel(run=0)
    planes = {str(name): first["mds"].sel(task=name).dropna("phase", how="all") for name in first["task"].values}
    planes = dict([(name, plane) for name, plane in planes.items() if plane.sizes["phase"] > 1][:tasks])
    columns = min(3, max(plane.sizes["phase"] for plane in planes.values()))
    figure, axes = style.make_panels(len(planes), columns, (3.1, 2.8), sharex="row", sharey="row")
    for row, (name, plane) in enumerate(planes.items()):
        names = [label for label in first["class_name"].sel(task=name).values if label]
        steps = np.ceil(np.linspace(0, plane.sizes["phase"] - 1, columns)).astype(int)
        for axis, step in zip(axes[row * columns :], steps, strict=False):
            draw_means(axis, plane.values[0], plane.values[step], names)
            axis.set_title(f"{style.escape_label(name[:30])}, phase {int(plane['phase'][step])}", fontsize=9)
        if len(names) <= 24:
            axis.legend(
                frameon=False,
                fontsize=7,
                ncols=1 if len(names) <= 12 else 2,
                loc="center left",
                bbox_to_anchor=(1, 0.5),
            )
    return figure


def plot_matrix(result: xr.Dataset) -> Figure:
    """Plot the live scores by task and phase, in the first run."""
    terms = get_terms(result)
    live = select_readout_layer(result)["live"].isel(run=0).dropna("task", how="all").dropna("phase", how="all")
    n_tasks, n_phases = live.shape
    figure, (axis,) = style.make_panels(size=(min(2.6 + 0.5 * n_phases, 10), min(1.2 + 0.32 * n_tasks, 8)))
    colour_scale = Normalize(0, max(1, float(live.max())))
    image = axis.imshow(live, cmap="cividis", norm=colour_scale, aspect="auto")
    extend = "min" if live.min() < 0 else "neither"
    figure.colorbar(image, label=terms.unit, format=style.percent_format(terms), extend=extend)

    if max(n_tasks, n_phases) <= 15:  # The cells of a larger matrix are too small for text.
        for (row, column), value in np.ndenumerate(live.values):
            if np.isnan(value):
                continue
            n_decimals = 2 if abs(value) < 10 else 0
            text = format_percent(value) if terms.percent else f"{value:z.{n_decimals}f}"
            text_colour = "k" if colour_scale(value) > 0.55 else "w"
            axis.text(column, row, text, ha="center", va="center", size=8, c=text_colour)

    labelled_rows = range(0, n_tasks, 1 + n_tasks // 25)
    labelled_columns = range(0, n_phases, 1 + n_phases // 25)
    axis.set_yticks(labelled_rows, [style.escape_label(name[:30]) for name in live["task"].values[labelled_rows]])
    axis.set_xticks(labelled_columns, live["phase"].values[labelled_columns])
    axis.set_xlabel("phase")
    return figure
