"""The kinds of value that a setting may take. Each has a `check` that returns the value in a plain form."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pentimento.common import InputError


def list_items(value: Any) -> list[Any]:
    """List the items of a sequence or an iterator. Text, a mapping and a single value have none."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return []
    return list(value)


class Range(NamedTuple):
    """The numbers that a setting may take."""

    kind: type
    low: float
    high: float

    def check(self, name: str, value: Any) -> Any:
        """Return `value` as this range's kind of number. 1e6 counts as a whole number."""
        number: Any = value
        if isinstance(value, bool) or not isinstance(value, Real):
            raise InputError(f"{name} must be a number, not {value!r}.")
        if not self.low <= number <= self.high:
            raise InputError(f"{name} must lie in [{self.low:g}, {self.high:g}], not {value}.")
        if self.kind is int and number != int(number):
            raise InputError(f"{name} must be a whole number, not {value}.")
        return self.kind(value)


class Choice(NamedTuple):
    """The words, or truth values, that a setting may take."""

    options: tuple[Any, ...]

    def check(self, name: str, value: Any) -> Any:
        """Return `value`, if it is one of the options."""
        if not any(type(value) is type(option) and value == option for option in self.options):
            raise InputError(f"{name} must be one of {', '.join(map(str, self.options)).lower()}; not {value!r}.")
        return value


class ListOf(NamedTuple):
    """A list of values, each under one rule. With a `ListOf` as the rule, it is a table."""

    rule: Any

    def check(self, name: str, value: Any) -> tuple[Any, ...]:
        """Return `value` as a tuple."""
        if isinstance(value, np.ndarray):
            value = value.tolist()
        items = list_items(value)
        if not items:
            raise InputError(f"{name} needs a list here, not {value!r}.")
        return tuple(self.rule.check(name, item) for item in items)


class Piece(NamedTuple):
    """A piece of a schedule: the learning rate and each task's share of the examples, from `start` until the next."""

    start: float
    lr: float | None = None
    mix: tuple[float, ...] | None = None

    @classmethod
    def check(cls, name: str, value: Any) -> "Piece":
        """Make a piece from a mapping with these keys, or the values in this order."""
        try:
            start, lr, mix = cls(**value) if isinstance(value, Mapping) else cls(*value)
        except TypeError:
            raise InputError(
                f"Each piece of {name} must have a start, and may have lr and mix, but one is {value!r}."
            ) from None
        if mix is not None:
            mix = ListOf(Range(float, 0, 1e15)).check(f"A mix in {name}", mix)
            if not sum(mix):
                raise InputError(f"A mix in {name} must give some task a share.")
        if lr is not None:
            lr = Range(float, 0, 1e6).check(f"An lr in {name}", lr)
        start = Range(float, 0, 1e15).check(f"A start in {name}", start)
        return cls(start, lr, mix)
