"""Conditions on trials, frames or cells, as a user types them: `quality == good`, `speed > 2`, or a flag's name."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pentimento.core import InputError, listed
from pentimento.recordings.reading.columns import one_spelling
from pentimento.recordings.reading.numbers import read_numbers

_SIGNS = {
    "==": operator.eq,
    "=": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
_FORM = re.compile(rf"([^<>=!]+)(?:({'|'.join(_SIGNS)})([^<>=!]+))?")
_TRUTHS = {"true": "1", "false": "0"}


class Condition(NamedTuple):
    name: str
    sign: str
    value: str

    @classmethod
    def of(cls, text: str) -> "Condition":
        if not (parts := _FORM.fullmatch(text.strip())):
            raise InputError(f"{text!r} is not a condition such as 'speed > 2' or 'quality == good'. Give each apart.")
        return cls(parts[1].strip(), parts[2] or "!=", (parts[3] or "0").strip().strip("'\""))

    def holds(self, values: ArrayLike) -> np.ndarray:
        """It never does for a missing value. Numbers are compared in single precision, as many are saved."""
        texts = one_spelling(pd.Series([*np.asarray(values), self.value], dtype=object))
        numbers = read_numbers(texts.str.lower().replace(_TRUTHS).to_frame(self.name))[0][:, 0].astype(np.float32)
        if np.isfinite(numbers[-1]):
            met = _SIGNS[self.sign](numbers[:-1], numbers[-1]) & ~np.isnan(numbers[:-1])
        elif self.sign in ("==", "=", "!="):
            met = (_SIGNS[self.sign](texts, texts.iloc[-1]) & (texts != "")).to_numpy(bool)[:-1]
        else:
            raise InputError(f"{self.sign} needs a number after it, and {self.value!r} is none.")
        if not met.any():
            raise InputError(f"Nothing has {' '.join(self)}. The values are {listed(texts[:-1].unique(), 6)}.")
        return met


def names_in(conditions: Sequence[str] | None) -> list[str]:
    return [Condition.of(each).name for each in conditions or ()]


def meeting(conditions: Sequence[str] | None, column: Callable[[str], ArrayLike], count: int) -> np.ndarray:
    """Which of so many rows meet them all."""
    met = np.ones(count, bool)
    for each in map(Condition.of, conditions or ()):
        if np.shape(values := column(each.name)) != (count,):
            raise InputError(f"A condition needs one value of {each.name!r} for each of the {count} rows.")
        met &= each.holds(values)
    if count and not met.any():
        raise InputError(f"Nothing meets all of {listed(conditions or ())}.")
    return met
