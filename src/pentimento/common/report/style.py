"""One look for every figure. Figures never touch pyplot or the caller's Matplotlib settings."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import Formatter, PercentFormatter, ScalarFormatter
from matplotlib.typing import ColorType

from pentimento.common.terms import ACCURACY, Terms

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
VERMILION = "#D55E00"
SKY = "#56B4E9"
PURPLE = "#CC79A7"
YELLOW = "#F0E442"
GREY = "#666666"
PALETTE = (BLUE, ORANGE, GREEN, VERMILION, SKY, PURPLE, GREY, YELLOW)


Colours = Callable[[float], ColorType]
"""Gives the colour that stands for a value."""


def make_panels(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (4.2, 3.2), **shared: Any
) -> tuple[Figure, list[Axes]]:
    """Make a figure and its flat list of axes, each `size` inches."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.set_prop_cycle(color=PALETTE)
    return figure, axes


def legend_above(axis: Axes, columns: int = 2) -> None:
    """Put a legend above the axes, where it can cover nothing."""
    axis.legend(frameon=False, fontsize=8, ncols=columns, loc="lower center", bbox_to_anchor=(0.5, 1))


def escape_label(text: object) -> str:
    """Escape a user's text, so that Matplotlib neither reads it as mathematics nor hides it from a legend."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def percent_format(terms: Terms = ACCURACY) -> Formatter:
    """Return the tick formatter for an axis of scores."""
    return PercentFormatter(1) if terms.percent else ScalarFormatter()


def scale_scores(axis: Axes, terms: Terms = ACCURACY) -> None:
    """Set up an axis of scores. Below −1 its scale turns logarithmic, so that 0 to 1 stays readable."""
    axis.yaxis.set_major_formatter(percent_format(terms))
    if terms.constant is not None:
        axis.axhline(terms.constant, color=GREY, linewidth=0.8, linestyle="--", label="a constant answer")
    low, high = axis.get_ylim()
    if low < -3:
        axis.set_yscale("symlog", linthresh=1, linscale=1.5)
        axis.set_yticks([1, 0.5, 0, *-np.logspace(0, 6, 7)], ["1", "0.5", "0", *(f"−{10**n:,}" for n in range(7))])
        axis.set_ylim(1.2 * low, min(high, 1.1))
