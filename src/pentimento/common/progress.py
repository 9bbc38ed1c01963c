"""Telling a caller how far a computation has got."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

Progress = Callable[[int, int], None]
"""Called with `(done, total)`."""
Steps = Callable[[int], Callable[[], None]]
"""Takes a number of steps, and gives the function to call after each."""


def stepper(progress: Progress | None, total: int) -> Callable[[], None]:
    """Return a function to call after each of `total` steps."""
    done = count(1)
    return lambda: progress(next(done), total) if progress else None


class Stages:
    """The progress of a job that goes through named stages, in order.

    A callback whose attribute `shows_stages` is true gets each stage's own progress and name. Any other gets the
    progress of the whole job, in which all stages count alike.
    """

    def __init__(self, progress: Progress | None, names: Sequence[str]) -> None:
        self._progress: Any = progress
        self._names = list(names)
        self._reached = 0

    def steps(self, name: str) -> Steps:
        """Return the `Steps` of one stage."""
        return partial(stepper, partial(self.advance, name))

    def finish(self, name: str) -> None:
        """Report that a stage is over."""
        self.advance(name, 1, 1)

    def advance(self, name: str, done: int, total: int) -> None:
        """Report how far a stage has got. A stage may run again, but the whole job's progress never goes back."""
        if self._progress is None:
            return
        if getattr(self._progress, "shows_stages", False):
            self._progress(done, total, name)
            return
        percent_of_stage = 100 * min(done, total) // total
        self._reached = max(self._reached, 100 * self._names.index(name) + percent_of_stage)
        self._progress(self._reached, 100 * len(self._names))
