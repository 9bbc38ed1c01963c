"""What the report of any result gives: to people, to tables, and to other programs."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.migrations import in_todays_form
from pentimento.common.report.page import Block, Page, Section
from pentimento.common.results import settings_of, warnings_of
from pentimento.common.terms import terms_of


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
        self.result, self.terms = in_todays_form(result), terms_of(result)

    @abstractmethod
    def answer(self) -> list[str]:
        """The result in a few sentences."""

    @abstractmethod
    def shown(self) -> list[pd.DataFrame]:
        """The tables that fit a terminal."""

    @abstractmethod
    def sections(self) -> list[Section]:
        """The evidence."""

    @abstractmethod
    def next_steps(self) -> list[Block]:
        """What to do next. It begins with a paragraph that can stand alone."""

    @abstractmethod
    def tables(self) -> dict[str, pd.DataFrame]:
        """The numbers in full."""

    @abstractmethod
    def record(self) -> dict[str, object]:
        """What `--json` prints, beside the warnings and the unit."""

    @property
    def main(self) -> xr.Dataset:
        """The part of the result that the headline is about."""
        return self.result.isel({axis: -1 for axis in ("time", "epoch") if axis in self.result.dims})

    def page(self) -> Page:
        versions = {f"{name} version": text for name, text in json.loads(self.result.attrs["versions"]).items()}
        settings, closing = settings_of(self.result) | versions, Section("What to do next", self.next_steps())
        return Page(self.title, self.answer(), warnings_of(self.result), self.sections(), settings, closing)

    def summary(self) -> dict[str, float]:
        flat, main = dict[str, float](), self.main
        for name, end in ((name, end) for name in self.headline for end in ("", "_low", "_high")):
            if (values := main.get(name + end)) is not None:
                for labels, value in _cells(values.mean(set(self.averaged) & set(values.dims))):
                    key = f"{name}{labels}{end}"
                    while key in flat:  # Labels may differ only in their punctuation.
                        key += "_"
                    flat[key] = value
        return flat


def _cells(values: xr.DataArray) -> Iterator[tuple[str, float]]:
    for place, value in np.ndenumerate(values.values):
        labels = (str(values[axis].values[at]) for axis, at in zip(values.dims, place, strict=True))
        if np.isfinite(value):
            yield "".join("/" + re.sub(r"[^\w.-]+", "_", label) for label in labels), float(value)
