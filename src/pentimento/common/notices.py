"""Warnings as data. A computation says what it found with a `Notice`, which a result can store."""

import contextlib
import inspect
import traceback
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, unique
from pathlib import Path
from typing import Any

from pentimento.common.errors import format_list


class Wording(Enum):
    """What a notice says. Each area of the product lists its own, as `Code` in its `notices.py`.

    In the wording, `{about}` lists its subjects, and `{n:one|many}` picks the form that suits their number.
    """


@unique
class Code(Wording):
    """The notices about text files, the theory and the studies."""

    # Text files
    NOT_UTF8 = (
        "{about} {n:is|are} not valid UTF-8, and {n:was|were} read as {encoding}. This changes no score, but names "
        "with non-ASCII letters may be shown wrongly."
    )

    # Theory and studies
    UNPAIRED = "{count} {split} examples had no partner in the other data set, and were left out."
    NOTHING_LEARNED = (
        "Some networks did no better on the first task than a constant prediction, so they had nothing to forget. "
        "Try more epochs or another learning rate, and scale the inputs to about unit variance."
    )
    NO_IMAGES = "Figures 4 and 8 are left out, because their images were not found. {source}"
    STRENGTH_AT_EDGE = "The best strength for {strategy}, {strength:g}, is at the edge of the range that was tried."


@dataclass(frozen=True)
class Notice:
    """One finding: its subjects (tasks, layers, columns), other `fields`, and the tables or animals it is from.

    Everything in it is plain data that JSON can hold.
    """

    code: Wording
    about: tuple[object, ...] = ()
    fields: Mapping[str, object] = field(default_factory=dict)
    places: tuple[str, ...] = ()

    def with_place(self, place: str) -> "Notice":
        """Return the same notice, marked as coming from `place`."""
        return replace(self, places=(place,))

    def record(self) -> dict[str, object]:
        """Convert the notice to the dictionary that a result stores."""
        return {"code": self.code.name.lower(), "about": self.about, "places": self.places, **self.fields}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], codes: type[Wording]) -> "Notice":
        """Rebuild a notice from the dictionary that a result stored."""
        fields = {name: value for name, value in record.items() if name not in ("code", "about", "places")}
        return cls(codes[record["code"].upper()], tuple(record["about"]), fields, tuple(record["places"]))

    def __str__(self) -> str:
        text = self.code.value.format(about=_Subjects(self.about), n=_Number(len(self.about)), **self.fields)
        return f"{', '.join(self.places)}: {text}" if self.places else text


def notice(code: Wording, about: Iterable[object] = (), **fields: object) -> Notice:
    """Make a `Notice`, from any collection of subjects."""
    return Notice(code, tuple(about), fields)


def merge_notices(notices: Iterable[Notice]) -> list[Notice]:
    """Merge the notices that differ only in their subjects, and then those that differ only in their places."""
    return _merge_field(_merge_field(notices, "about"), "places")


def warn(finding: Notice) -> None:
    """Issue a notice as a Python warning, where there is no result yet to carry it. It points at the user's line."""
    internal_paths = (str(Path(__file__).parents[1]), contextlib.__file__)
    stacklevel = 1
    for depth, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe()), 1):
        if not frame.f_code.co_filename.startswith(internal_paths):
            stacklevel = depth
            break
    warnings.warn(str(finding), stacklevel=stacklevel)


def _merge_field(notices: Iterable[Notice], name: str) -> list[Notice]:
    """Merge the notices that are equal but for the field `name`, which then has the distinct values of them all."""
    merged: dict[str, Notice] = {}
    for finding in notices:
        key = repr(finding.record() | {name: ()})
        earlier_values = getattr(merged[key], name) if key in merged else ()
        values = dict.fromkeys([*earlier_values, *getattr(finding, name)])
        changes: dict[str, Any] = {name: tuple(values)}
        merged[key] = replace(finding, **changes)
    return list(merged.values())


@dataclass(frozen=True)
class _Subjects:
    """The value of `{about}` in a wording. `{about:3}` lists at most three."""

    items: tuple[object, ...]

    def __format__(self, limit: str) -> str:
        return format_list(self.items, int(limit)) if limit else format_list(self.items)


class _Number(int):
    """The value of `{n}` in a wording. `{n:is|are}` picks the singular or the plural."""

    def __format__(self, forms: str) -> str:
        if not forms:
            return str(int(self))
        singular, plural = forms.split("|")
        return singular if self == 1 else plural
