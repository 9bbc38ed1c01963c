"""What a user says about their files: which column or variable is what."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from pentimento.common import InputError, PathLike
from pentimento.common.objectives import get_objective
from pentimento.common.objectives.base import Objective
from pentimento.recordings.options import as_tuple, check_objective, parse_options


class FileOptions(TypedDict, total=False):
    """The keywords that say how to read the files, where they do not show it themselves."""

    session_column: str | None
    channel_column: str | None
    response_column: str | None
    trial_column: str | None
    cell_map: PathLike | None
    window: Sequence[float] | None
    event_column: str | None
    map_days: Sequence[int] | None
    label_file: PathLike | None
    segment_file: PathLike | None
    bin_size: float | None
    intervals: str | None
    where: str | Sequence[str] | None
    cells_where: str | Sequence[str] | None
    channels: str | Sequence[str] | None
    merge_spellings: bool | None
    fill_gaps: bool | None
    session_order: Sequence[object] | str | None
    date_order: str | None
    session_gap: float | None
    cell_axis: int | None
    first_frame: int | None
    match_by_id: bool | None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The user's options for reading files, checked. Without `labels`, the trials are only to be decoded."""

    objective: Objective
    labels: tuple[str, ...]
    phase_column: str | None = None
    group_column: str | None = None
    ignore_columns: tuple[str, ...] = ()
    undetected: str = "missing"
    session_column: str | None = None
    channel_column: str | None = None
    response_column: str | None = None
    trial_column: str | None = None
    cell_map: str | None = None
    window: tuple[float, float] | None = None
    event_column: str | None = None
    map_days: tuple[int, ...] | None = None
    label_file: str | None = None
    segment_file: str | None = None
    bin_size: float | None = None
    intervals: str | None = None
    where: tuple[str, ...] | None = None
    cells_where: tuple[str, ...] | None = None
    channels: tuple[str, ...] | None = None
    merge_spellings: bool | None = None
    fill_gaps: bool | None = None
    reference: str | None = None
    session_order: tuple[str, ...] | None = None
    date_order: str | None = None
    session_gap: float | None = None
    cell_axis: int | None = None
    first_frame: int | None = None
    match_by_id: bool | None = None

    @classmethod
    def from_options(
        cls,
        label_column: str | Sequence[str],
        objective: str,
        ignore_columns: str | Sequence[str] = (),
        **options: Any,
    ) -> "Layout":
        """Parse and check the keywords of a public call. Commas separate the targets of a regression."""
        unknown = set(options) - {field.name for field in fields(cls)}
        if unknown:
            raise TypeError(f"There is no keyword {min(unknown)!r}.")
        check_objective(objective)
        parsed_objective = get_objective(objective)
        labels = as_tuple(label_column)
        if not parsed_objective.exclusive:
            labels = tuple(name.strip() for label in labels for name in label.split(","))
        elif len(labels) > 1:
            raise InputError(
                "Classification takes a single label column. To predict several columns, give --objective regression."
            )

        parsed = parse_options(options)
        layout = cls(objective=parsed_objective, labels=labels, ignore_columns=as_tuple(ignore_columns), **parsed)
        if layout.bin_size or layout.segment_file:
            layout.refuse_options(["window", "event_column"], "with --bin-size or --segment-file")
        return layout

    @property
    def id_columns(self) -> list[str]:
        """The columns that say when, and from whom, a trial was recorded."""
        return [name for name in (self.phase_column, self.group_column, self.session_column) if name is not None]

    @property
    def keys(self) -> list[str]:
        """The columns that describe a trial."""
        return [*self.id_columns, *self.labels]

    def settings(self) -> dict[str, object]:
        """Return the options as a result stores them. `Layout.from_options` takes them back."""
        settings = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "labels"}
        settings["label_column"] = ",".join(self.labels)
        settings["objective"] = self.objective.name
        return {name: value for name, value in settings.items() if value is not None}

    def refuse_options(self, names: Sequence[str], where: str) -> None:
        """Stop if any of these options was given, since it would have no effect."""
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} ({name}=) cannot be used {where}.")
