"""The base classes of the reports on checkpoints, which have one part for each thing that was measured."""

from abc import abstractmethod
from functools import cached_property

import pandas as pd
import xarray as xr

from pentimento.common.report import Report, Section
from pentimento.common.results import get_settings
from pentimento.common.terms import get_new_task_terms, get_terms
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.wording import label_terms


class ReportPart:
    """What one measurement adds to a report. The methods are those of `Report`, and add nothing by default.

    Attributes:
        result: The whole result.
        terms: How scores on the old data are named and formatted.
        new_terms: The same for the new data.
    """

    def __init__(self, result: xr.Dataset) -> None:
        self.result = result
        self.terms = label_terms(get_terms(result))
        self.new_terms = label_terms(get_new_task_terms(result))

    def list_worse(self, model: str) -> list[str]:
        """Name the old tasks on which `model` does worse than the base model, for the report's verdict."""
        return []

    def answer(self) -> list[str]:
        """Summarise the measurement in a few sentences."""
        return []

    def shown(self) -> list[pd.DataFrame]:
        """Build the tables that are printed in the terminal."""
        return []

    def sections(self) -> list[Section]:
        """Build the sections of `report.html`."""
        return []

    def tables(self) -> dict[str, pd.DataFrame]:
        """Build the tables of unformatted numbers, by name."""
        return {}

    def record(self) -> dict[str, object]:
        """Build the entries of what `--json` prints."""
        return {}

    def changes(self, model: str) -> list[Change]:
        """Compare `model`, which is "after" or "repaired", with the base model on all that this part measured."""
        return []


class CheckpointReport(Report):
    """A report on checkpoints, which joins what its parts give."""

    files = (
        ("result.csv", "records"),
        ("answers.csv", "answers"),
        ("skills.csv", "skill_responses"),
        ("new_task.csv", "new_task"),
        ("texts.csv", "texts"),
        ("checkpoints.csv", "checkpoints"),
    )

    @abstractmethod
    def _build_parts(self) -> list[ReportPart]:
        """Build the parts that the result has data for, in the order in which they are shown."""

    @abstractmethod
    def _state_verdict(self) -> str:
        """Write the report's first line."""

    def _list_worse(self, model: str) -> list[str]:
        return [name for part in self.parts for name in part.list_worse(model)]

    @cached_property
    def parts(self) -> list[ReportPart]:
        return self._build_parts()

    def answer(self) -> list[str]:
        lines = [self._state_verdict()]
        lines += [line for part in self.parts for line in part.answer()]
        settings = get_settings(self.result)
        for side in ("before", "after"):
            # This is set if the user gave a trainer's output folder, from which one checkpoint was selected.
            checkpoint = settings.get(f"{side}_checkpoint")
            if checkpoint:
                lines.append(f"From {settings[side]}, {checkpoint} was used.")
        return lines

    def terminal_tables(self) -> list[pd.DataFrame]:
        return [table for part in self.parts for table in part.shown()]

    def sections(self) -> list[Section]:
        return [section for part in self.parts for section in part.sections()]

    def tables(self) -> dict[str, pd.DataFrame]:
        tables: dict[str, pd.DataFrame] = {}
        for part in self.parts:
            tables.update(part.tables())
        if "records" not in tables:  # A chat model was diagnosed without old data.
            return {"records": tables.get("answer_scores", tables.get("skills")), **tables}
        return tables

    def record(self) -> dict[str, object]:
        record: dict[str, object] = {}
        for part in self.parts:
            record.update(part.record())
        return record

    def changes(self, model: str) -> list[Change]:
        """Compare `model`, which is "after" or "repaired", with the base model on all that was measured."""
        return [change for part in self.parts for change in part.changes(model)]
