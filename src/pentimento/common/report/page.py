"""A report as data, and its rendering as one self-contained HTML file."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from pentimento.common import PathLike, atomic_write
from pentimento.common.report.cells import format_cell, is_numeric_column, setting_rows

# A line that starts with one of our commands or Python calls.
_COMMAND_START = re.compile(r"^(pentimento [a-z]+\b|(\w+ = )?pentimento\.\w+\()", re.MULTILINE)


@dataclass(frozen=True)
class Plot:
    """A figure, the name that `figures` gives it, and its caption."""

    name: str
    figure: Figure
    caption: str


@dataclass(frozen=True)
class CollapsedTable:
    """A table that opens on a click."""

    title: str
    table: pd.DataFrame


Block: TypeAlias = str | Plot | pd.DataFrame | CollapsedTable


@dataclass(frozen=True)
class Section:
    """A heading, then paragraphs, plots and tables in order. All text is escaped."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    """A report: the answer in plain words, the evidence, the settings, and a `closing` section on what to do next."""

    title: str
    answer: Sequence[str]
    warnings: Sequence[str]
    sections: Sequence[Section]
    settings: Mapping[str, object]
    closing: Section

    @property
    def plots(self) -> list[Plot]:
        """The plots of all sections, in order."""
        return [block for section in self.sections for block in section.blocks if isinstance(block, Plot)]

    def write(self, path: PathLike) -> None:
        """Write the page as one HTML file."""
        with atomic_write(path) as temporary:
            temporary.write_text(self._rendered("page.html"), encoding="utf-8")

    def brief(self, dataset: str) -> str:
        """Render the answer, the warnings and the first figure for a notebook, followed by the HTML `dataset`."""
        return self._rendered("brief.html", plot=next(iter(self.plots), None), dataset=dataset)

    def _rendered(self, template: str, **content: object) -> str:
        templates = jinja2.Environment(loader=jinja2.PackageLoader("pentimento.common.report", "."), autoescape=True)
        templates.filters.update(png=_png, cell=format_cell, rows=setting_rows, figures=is_numeric_column)
        templates.filters.update(split_command=split_command, summarise_advice=summarise_advice)
        templates.tests["plot"] = lambda block: isinstance(block, Plot)
        templates.tests["folded"] = lambda block: isinstance(block, CollapsedTable)
        return templates.get_template(template).render(content, page=self)


def split_command(advice: str) -> tuple[str, str]:
    """Split a paragraph of advice into its prose and the command on its last lines. Either may be empty."""
    start = _COMMAND_START.search(advice)
    if start is None:
        return advice, ""
    return advice[: start.start()].rstrip(), advice[start.start() :]


def summarise_advice(blocks: Sequence[Block]) -> str:
    """Return the first paragraph of a report's advice, followed by the command that the advice ends with, if any."""
    first, *others = [block for block in blocks if isinstance(block, str)]
    command = split_command(others[-1])[1] if others else ""
    if not command or first.endswith(command):
        return first
    return f"{first}\n{command}"


def _png(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=144)
    return base64.b64encode(image.getvalue()).decode("ascii")
