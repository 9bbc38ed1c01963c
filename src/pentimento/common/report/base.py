"""What the report of any result gives: to people, to tables, and to other programs."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.migrations import migrate_result
from pentimento.common.report.page import Block, Page, Section
from pentimento.common.results import get_settings, get_warnings
from pentimento.common.terms import get_terms


class Report(ABC):
    """One result, as the terminal, `report.html`, `--json`, `tables` and `summary` show it.

    Attributes:
        headline: The variables that `summary` has, and `averaged` the axes that it takes the mean over.
        files: The files of `--out`, each with the name of its table.
    """

    title: str
    headline: tuple[str, ...]
    averaged: tuple[str, ...] = ("seed",)
    files: tuple[tuple[str, str], ...] = (("result.csv", "records"),)

    def __init__(self, result: xr.Dataset) -> None:
        self.result = migrate_result(result)
        self.terms = get_terms(result)

    @abstractmethod
    def answer(self) -> list[str]:
        """State the result in a few sentences."""

    @abstractmethod
    def terminal_tables(self) -> list[pd.DataFrame]:
        """Return the tables that fit a terminal."""

    @abstractmethod
    def sections(self) -> list[Section]:
        """Return the sections of the page, which give the evidence."""

    @abstractmethod
    def next_steps(self) -> list[Block]:
        """Say what to do next, beginning with a paragraph that can stand alone.

        A command to paste goes on a line of its own, at the end of that paragraph or of the last one. The terminal
        shows the first paragraph and the command.
        """

    @abstractmethod
    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the numbers in full, as tables by name."""

    @abstractmethod
    def record(self) -> dict[str, object]:
        """Return what `--json` prints, beside the warnings and the unit."""

    @property
    def main(self) -> xr.Dataset:
        """The part of the result that the headline is about."""
        return self.result.isel({axis: -1 for axis in ("time", "epoch") if axis in self.result.dims})

    def page(self) -> Page:
        """Assemble the content of `report.html`."""
        settings = dict(get_settings(self.result))
        for package, version in json.loads(self.result.attrs["versions"]).items():
            settings[f"{package} version"] = version
        closing = Section("What to do next", self.next_steps())
        return Page(self.title, self.answer(), get_warnings(self.result), self.sections(), settings, closing)

    def summary(self) -> dict[str, float]:
        """Flatten the headline variables and the ends of their intervals into one dictionary."""
        summary: dict[str, float] = {}
        main = self.main
        for name, suffix in product(self.headline, ("", "_low", "_high")):
            variable = main.get(name + suffix)
            if variable is None:
                continue
            means = variable.mean(set(self.averaged) & set(variable.dims))
            for path, value in _flatten(means):
                key = f"{name}{path}{suffix}"
                while key in summary:  # Labels may differ only in their punctuation.
                    key += "_"
                summary[key] = value
        return summary


def _flatten(variable: xr.DataArray) -> Iterator[tuple[str, float]]:
    """Yield each finite value with its labels as a path, such as "/rigid"."""
    for indices, value in np.ndenumerate(variable.values):
        if np.isfinite(value):
            labels = [str(variable[dim].values[index]) for dim, index in zip(variable.dims, indices, strict=True)]
            path = "".join("/" + re.sub(r"[^\w.-]+", "_", label) for label in labels)
            yield path, float(value)
