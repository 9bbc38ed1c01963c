"""Checks on settings and arrays. This module imports nothing heavy, so that a bad setting is refused at once."""

import math
import re
from numbers import Integral
from typing import TYPE_CHECKING

from pentimento.common.errors import InputError

if TYPE_CHECKING:
    import numpy as np

# PyTorch's types of device, and those that the common plugins for accelerators add.
_DEVICE_NAME = re.compile(r"(cpu|cuda|mps|xpu|hpu|xla|mtia|npu|mlu|musa)(:\d+)?")


def check_integer(name: str, value: object, least: int = 0, most: float = math.inf) -> int:
    """Return `value` as a plain `int`, and refuse it unless it is an integer from `least` to `most`."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise InputError(f"{name} is {value!r}; it must be a whole number {span}.")
    return int(value)


def check_seed(seed: object) -> int:
    """Return a seed as an `int`, and refuse one that NumPy's generators do not take."""
    return check_integer("seed", seed)


def check_device_name(device: object) -> None:
    """Refuse a name that is not a device's. Only PyTorch can tell whether the machine has the device."""
    if isinstance(device, str) and device and not _DEVICE_NAME.fullmatch(device):
        raise InputError(f"Device '{device}' cannot be used. Give a name such as cpu, cuda, cuda:1 or mps.")


def describe_non_finite(array: "np.ndarray") -> str | None:
    """Say why `array` is not all finite real numbers, in words that follow its name. Return None if it is."""
    import numpy as np

    if array.dtype.kind not in "biuf":
        return f"must hold real numbers, not {array.dtype}"
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0].tolist()
        return f"has NaN or infinite values, first at index {index}"
    return None
