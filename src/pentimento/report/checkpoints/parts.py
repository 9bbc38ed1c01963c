"""A report on checkpoints is made of parts, one for each thing that was measured."""

from abc import abstractmethod
from functools import cached_property

import pandas as pd
import xarray as xr

from pentimento.core.terms import new_terms_of, terms_of
from pentimento.report import Report, Section


class Part:
    """Its methods are those of a `Report`."""

    def __init__(self, result: xr.Dataset) -> None:
        self.result, self.terms, self.new_terms = result, terms_of(result), new_terms_of(result)

    def answer(self) -> list[str]:
        return []

    def shown(self) -> list[pd.DataFrame]:
        return []

    def sections(self) -> list[Section]:
        return []

    def tables(self) -> dict[str, pd.DataFrame]:
        return {}

    def record(self) -> dict[str, object]:
        return {}

    def losses(self) -> list[tuple[str, float]]:
        """Each file or task, with how much worse fine-tuning made it, in its own unit."""
        return []


class InParts(Report):
    files = (("result.csv", "records"), *((f"{name}.csv", name) for name in ("answers", "texts", "checkpoints")))

    @abstractmethod
    def _parts(self) -> list[Part]:
        """Those that apply, in order."""

    @cached_property
    def parts(self) -> list[Part]:
        return self._parts()

    def answer(self) -> list[str]:
        return [each for part in self.parts for each in part.answer()]

    def shown(self) -> list[pd.DataFrame]:
        return [each for part in self.parts for each in part.shown()]

    def sections(self) -> list[Section]:
        return [each for part in self.parts for each in part.sections()]

    def tables(self) -> dict[str, pd.DataFrame]:
        found = {name: each for part in self.parts for name, each in part.tables().items()}
        return found if "records" in found else {"records": found["answer_scores"]} | found

    def record(self) -> dict[str, object]:
        return {name: each for part in self.parts for name, each in part.record().items()}

    def losses(self) -> list[tuple[str, float]]:
        return [each for part in self.parts for each in part.losses()]
