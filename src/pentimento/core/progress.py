"""Telling a caller how far a computation has got."""

from collections.abc import Callable
from itertools import count

Progress = Callable[[int, int], None]
"""Called with `(done, total)`."""


def stepper(progress: Progress | None, total: int) -> Callable[[], None]:
    """A function to call after each of `total` steps."""
    done = count(1)
    return lambda: progress(next(done), total) if progress else None
