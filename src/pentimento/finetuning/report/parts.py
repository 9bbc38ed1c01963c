"""A report on checkpoints is made of parts, one for each thing that was measured."""

from abc import abstractmethod
from functools import cached_property

import pandas as pd
import xarray as xr

from pentimento.common.report import Report, Section
from pentimento.common.results import settings_of
from pentimento.common.terms import new_terms_of, terms_of
from pentimento.finetuning.report.gate import Change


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

    def changes(self, model: str) -> list[Change]:
        """Compare `model`, "after" or "repaired", with the base model on all that this part measured."""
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
        lines = [line for part in self.parts for line in part.answer()]
        settings = settings_of(self.result)
        for side in ("before", "after"):
            if step := settings.get(f"{side}_checkpoint"):
                lines.append(f"From {settings[side]}, {step} was used.")
        return lines

    def shown(self) -> list[pd.DataFrame]:
        return [each for part in self.parts for each in part.shown()]

    def sections(self) -> list[Section]:
        return [each for part in self.parts for each in part.sections()]

    def tables(self) -> dict[str, pd.DataFrame]:
        found = {name: each for part in self.parts for name, each in part.tables().items()}
        return found if "records" in found else {"records": found["answer_scores"]} | found

    def record(self) -> dict[str, object]:
        return {name: each for part in self.parts for name, each in part.record().items()}

    def changes(self, model: str) -> list[Change]:
        return [change for part in self.parts for change in part.changes(model)]
