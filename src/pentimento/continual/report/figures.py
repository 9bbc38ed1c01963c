"""The figures of a diagnosis."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pentimento.common.report import share, style
from pentimento.common.report.decomposition import draw_split
from pentimento.common.report.style import BLUE, GREEN, GREY, PALETTE, PURPLE, SKY, VERMILION
from pentimento.common.terms import ACCURACY, Terms, terms_of
from pentimento.continual.report.tables import headline, probe_scores

CURVE_STYLES = {
    "diagnostic": ("diagnostic: a new probe", GREEN, "o"),
    "procrustes": ("Procrustes: old head, features realigned", BLUE, "s"),
    "continual": ("continual: the old head", VERMILION, "^"),
    "live": ("live: the head as it is now", PURPLE, "D"),
    "joint": ("one probe over all classes seen", SKY, "v"),
}
_MARKERS = "os^Dv<>PX"


def draw_curves(
    axis: Axes, values: xr.DataArray, low: xr.DataArray, high: xr.DataArray, terms: Terms = ACCURACY
) -> None:
    """Scores by (curve, t) in a band. The live curve is left out where it is the continual one."""
    t = values["t"].values
    lines = [(curve, t >= 0, *look) for curve, look in CURVE_STYLES.items() if curve in values["curve"]]
    own, old = (values.reindex(curve=[curve]).values for curve in ("live", "continual"))
    if np.allclose(own, old, equal_nan=True):
        lines = [line for line in lines if line[0] != "live"]
    lines.append(("diagnostic", t < 0, "feature transfer: a probe before onset", GREY, "o"))
    for curve, side, label, colour, marker in lines:
        if (shown := side & values.sel(curve=curve).notnull().values).any():
            middle, bottom, top = (each.sel(curve=curve).values[shown] for each in (values, low, high))
            axis.plot(t[shown], middle, color=colour, marker=marker, markersize=4, label=label)
            axis.fill_between(t[shown], bottom, top, color=colour, alpha=0.15, linewidth=0)
    axis.axvline(0, color=GREY, linewidth=0.6, linestyle=":")
    axis.set(xlabel="phases since the task was learned", ylabel=f"test {terms.unit}")
    style.scale_scores(axis, terms)
    axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    style.legend_above(axis)


def draw_means(axis: Axes, onset: np.ndarray, now: np.ndarray, names: list[str]) -> None:
    """Up to 50 group means, (groups, 2), each joined to where it was at onset."""
    for at, name in enumerate(names[:50]):
        axis.plot(*np.transpose([onset[at], now[at]]), ".-", color="#d0d0d0", linewidth=0.7, zorder=0)
        axis.plot(*now[at], _MARKERS[at % len(_MARKERS)], color=PALETTE[at % 7], label=style.plain(name[:24]))
    axis.set(xticks=[], yticks=[], aspect="equal")


def curves_figure(result: xr.Dataset) -> Figure:
    """The curves aligned to onset. Bands are standard errors, or for one run bootstrap intervals."""
    main = headline(result)
    values, low, high = main["aligned"], main["aligned_low"], main["aligned_high"]
    if "aligned_se" in main:
        low, high = values - main["aligned_se"], values + main["aligned_se"]
    figure, (axis,) = style.panels(size=(7.5, 3.8))
    if "floor" in main:
        floor = float(main["floor"])
        axis.axhline(floor, color="black", linewidth=0.8, linestyle="--", label="floor: a constant answer")
    draw_curves(axis, values, low, high, terms_of(result))
    return figure


def split_figure(result: xr.Dataset) -> Figure:
    """The parts against phases since onset."""
    figure, (axis,) = style.panels(size=(7.5, 3.4))
    main = headline(result).sel(t=slice(1, None))
    split = main["aligned_split"]
    if "aligned_shared_split" in main:
        shared = main["aligned_shared_split"].rename(shared_part="part")
        split = xr.concat([shared, split.drop_sel(part="lost")], "part")
    total = "lost within tasks" if "shared_split" in main and "aligned_shared_split" not in main else None
    draw_split(axis, split, split["t"].values, terms_of(result), total)
    axis.set_xlabel("phases since the task was learned")
    axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def layers_figure(result: xr.Dataset) -> Figure:
    """What a probe reads from each layer at onset and at the end, and each layer's split."""
    figure, (left, right) = style.panels(1, 2, (4.8, 4))
    places, terms, (onset, now) = np.arange(result.sizes["layer"]), terms_of(result), probe_scores(result)
    left.plot(places, onset, "o--", color=GREY, label="at onset")
    left.plot(places, now, "s-", color=GREEN, label="at the end")
    left.set_ylabel(f"{terms.unit} of a new probe")
    style.scale_scores(left, terms)
    style.legend_above(left)
    draw_split(right, result["final_split"], places, terms, "lost within tasks" if "shared_split" in result else None)
    for axis in (left, right):
        axis.set_xticks(
            places, [style.plain(name) for name in result["layer"].values], rotation=35, ha="right", fontsize=8
        )
    return figure


def mds_figure(result: xr.Dataset, tasks: int = 2) -> Figure:
    """Group means of the first tasks of the first run: at onset, about halfway, and at the end."""
    first = headline(result).isel(run=0)
    planes = {str(name): first["mds"].sel(task=name).dropna("phase", how="all") for name in first["task"].values}
    planes = dict([(name, plane) for name, plane in planes.items() if plane.sizes["phase"] > 1][:tasks])
    columns = min(3, max(plane.sizes["phase"] for plane in planes.values()))
    figure, axes = style.panels(len(planes), columns, (3.1, 2.8), sharex="row", sharey="row")
    for row, (name, plane) in enumerate(planes.items()):
        names = [label for label in first["class_name"].sel(task=name).values if label]
        steps = np.ceil(np.linspace(0, plane.sizes["phase"] - 1, columns)).astype(int)
        for axis, step in zip(axes[row * columns :], steps, strict=False):
            draw_means(axis, plane.values[0], plane.values[step], names)
            axis.set_title(f"{style.plain(name[:30])}, phase {int(plane['phase'][step])}", fontsize=9)
        if len(names) <= 12:
            axis.legend(frameon=False, fontsize=7, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def matrix_figure(result: xr.Dataset) -> Figure:
    """Live scores by task and phase, in the first run."""
    live = headline(result)["live"].isel(run=0).dropna("task", how="all").dropna("phase", how="all")
    tasks, phases = live.shape
    figure, (axis,) = style.panels(size=(min(2.6 + 0.5 * phases, 10), min(1.2 + 0.32 * tasks, 8)))
    terms, shade = terms_of(result), Normalize(0, max(1, float(live.max())))
    image = axis.imshow(live, cmap="cividis", norm=shade, aspect="auto")
    beyond = "min" if live.min() < 0 else "neither"
    figure.colorbar(image, label=terms.unit, format=style.percent_format(terms), extend=beyond)
    for (row, column), value in np.ndenumerate(live.values if max(live.shape) <= 15 else np.empty((0, 0))):
        if value == value:
            text = share(value) if terms.percent else f"{value:z.{2 if abs(value) < 10 else 0}f}"
            axis.text(column, row, text, ha="center", va="center", size=8, c="k" if shade(value) > 0.55 else "w")
    rows, columns = (range(0, count, 1 + count // 25) for count in live.shape)
    axis.set_yticks(rows, [style.plain(name[:30]) for name in live["task"].values[rows]])
    axis.set_xticks(columns, live["phase"].values[columns])
    axis.set_xlabel("phase")
    return figure


def reuse_figure(result: xr.Dataset) -> Figure:
    """Each pair's forgetting against its re-use index, raw and as a cosine."""
    main, terms = headline(result), terms_of(result)
    figure, axes = style.panels(1, 2, sharey=True)
    labels = {"reuse": "re-use index I¹·I²", "reuse_cosine": "cosine of I¹ and I²"}
    for axis, (name, label) in zip(axes, labels.items(), strict=True):
        axis.scatter(main[name].values, terms.factor * main["pair_forgetting"].values, s=16, color=BLUE, alpha=0.7)
        axis.axhline(0, color=GREY, linewidth=0.6)
        axis.set_xlabel(label)
        axis.xaxis.set_major_locator(MaxNLocator(4))
    axes[0].set_ylabel(f"{terms.measure} that the earlier task lost")
    return figure
