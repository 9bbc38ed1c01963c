"""Checks on settings and arrays."""

import math
from numbers import Integral

import numpy as np

from pentimento.common.errors import InputError


def whole_number(name: str, value: object, least: int = 0, most: float = math.inf) -> int:
    """`value` as a plain `int`, if it is an integer from `least` to `most`."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise InputError(f"{name} is {value!r}; it must be a whole number {span}.")
    return int(value)


def check_seed(seed: object) -> int:
    """A seed that NumPy's generators take."""
    return whole_number("seed", seed)


def why_not_finite(array: np.ndarray) -> str | None:
    """What keeps `array` from being finite real numbers, in words that follow its name; None if nothing does."""
    if array.dtype.kind not in "biuf":
        return f"must hold real numbers, not {array.dtype}"
    if not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0].tolist()
        return f"has NaN or infinite values, first at index {place}"
    return None
