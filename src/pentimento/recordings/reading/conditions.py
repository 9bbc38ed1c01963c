"""Conditions on trials, frames or cells, as a user types them: `quality == good`, `speed > 2`, or a flag's name."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pentimento.common import InputError, format_list
from pentimento.common.tables import as_text
from pentimento.recordings.reading.numbers import read_numbers, refuse_cells
from pentimento.recordings.reading.spellings import merge_similar_names, normalise_names, read_labels, spelling_key

_OPERATORS = {
    "==": operator.eq,
    "=": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
_EQUALITIES = ("==", "=", "!=")
_SYNTAX = re.compile(rf"([^<>=!]+)(?:({'|'.join(_OPERATORS)})([^<>=!]+))?")
_BOOLEANS = {"true": "1", "false": "0"}


class Condition(NamedTuple):
    """A name, an operator and a value. A flag has no operator, and must not be 0."""

    name: str
    sign: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        """Parse a condition such as `speed > 2`, or a flag's name."""
        match = _SYNTAX.fullmatch(text.strip())
        if not match:
            raise InputError(
                f"{text!r} is not a condition such as 'speed > 2' or 'quality == good'. To apply several conditions, "
                "repeat the option."
            )
        name, sign, value = match.groups()
        if sign is None:
            return cls(name.strip(), "", "0")
        return cls(name.strip(), sign, value.strip().strip("'\""))

    def evaluate(self, values: ArrayLike, merge_spellings: bool | None, table: pd.DataFrame | None) -> np.ndarray:
        """Return a mask of the values that meet the condition. A missing value never does."""
        column = pd.Series(values, name=self.name)
        if column.index.name is None:
            column.index = pd.RangeIndex(1, len(column) + 1, name="row")
        # The value is read as a table's cell is, so that it may have a decimal comma, or be true or false.
        value_as_column = pd.Series([self.value], pd.Index([1], name="condition"), name=self.name)
        (threshold,), _ = _as_numbers(value_as_column)
        if np.isfinite(threshold):
            met = self._compare_numbers(column, threshold, table)
        elif self.sign in _EQUALITIES:
            met = self._compare_texts(column, merge_spellings)
        else:
            raise InputError(f"{self.sign} needs a number after it, but {self.value!r} is not a number.")
        if not met.any():
            wanted = f"{self.name} {self.sign or '!='} {self.value}"
            raise InputError(
                f"No row satisfies {wanted}. The column's values are "
                f"{format_list(normalise_names(column).unique(), 6)}."
            )
        return met

    def _compare_numbers(self, column: pd.Series, threshold: float, table: pd.DataFrame | None) -> np.ndarray:
        numbers, is_text = _as_numbers(column, table)
        if self.sign not in _EQUALITIES:
            refuse_cells(column.to_frame(), is_text[:, None], "Correct the value, or leave it empty.")
        differences = numbers - threshold
        if threshold % 1:
            # A fraction that was saved in single precision, such as 0.800000012, equals the 0.8 that was typed.
            differences[numbers == float(np.float32(threshold))] = 0
        elif abs(threshold) >= 2**53 and self.value.isdecimal():
            # Identifiers can have more digits than a float holds.
            for row, text in enumerate(as_text(column)):
                if text.isdecimal():
                    differences[row] = int(text) - int(self.value)
        met = _OPERATORS[self.sign or "!="](differences, 0) & ~np.isnan(numbers)
        return met | is_text if self.sign == "!=" else met

    def _compare_texts(self, column: pd.Series, merge_spellings: bool | None) -> np.ndarray:
        texts = normalise_names(column)
        wanted = normalise_names(pd.Series([self.value]))[0]
        similar = [text for text in texts.unique() if spelling_key(text) == spelling_key(wanted)]
        spellings = pd.Series([wanted, *similar], name=self.name)
        same = spellings[merge_similar_names(spellings, merge_spellings) == wanted]
        equal = texts.isin(same).to_numpy(bool)
        return ~equal & (read_labels(column) != "").to_numpy(bool) if self.sign == "!=" else equal


def list_condition_names(conditions: Sequence[str] | None) -> list[str]:
    """Return the names that the conditions are about."""
    return [Condition.parse(text).name for text in conditions or ()]


def evaluate_conditions(
    conditions: Sequence[str] | None,
    column: Callable[[str], ArrayLike],
    count: int,
    merge_spellings: bool | None,
    table: pd.DataFrame | None = None,
) -> np.ndarray:
    """Return a mask of the `count` rows that meet all conditions.

    `column` gives the values of a name. If they are from a `table`, that can show which mark is the decimal one.
    """
    met = np.ones(count, bool)
    for condition in map(Condition.parse, conditions or ()):
        values = column(condition.name)
        if np.shape(values) != (count,):
            raise InputError(f"A condition needs one value of {condition.name!r} for each of the {count} rows.")
        met &= condition.evaluate(values, merge_spellings, table)
    if count and not met.any():
        raise InputError(f"No row satisfies all of the conditions {format_list(conditions or ())}.")
    return met


def _as_numbers(column: pd.Series, table: pd.DataFrame | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Read a column as `read_numbers` does, with true as 1 and false as 0."""
    if column.dtype.kind not in "biuf":
        texts = as_text(column)
        column = texts.mask(texts.str.lower().isin(_BOOLEANS), texts.str.lower().replace(_BOOLEANS))
    numbers, is_text = read_numbers(column.to_frame(), table)
    return numbers[:, 0], is_text[:, 0]
