"""Telling a caller how far a computation has got."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count

Progress = Callable[[int, int], None]
"""Called with `(done, total)`."""
Steps = Callable[[int], Callable[[], None]]
"""Takes a number of steps, and gives the function to call after each."""


def stepper(progress: Progress | None, total: int) -> Callable[[], None]:
    """A function to call after each of `total` steps."""
    done = count(1)
    return lambda: progress(next(done), total) if progress else None


@dataclass(frozen=True)
class Stretches:
    """Progress through named stretches of work, in order. Their `sizes` are known before their numbers of steps."""

    progress: Progress | None
    sizes: Mapping[str, int]

    def steps(self, name: str) -> Steps:
        """For one of the stretches."""
        return partial(stepper, partial(self.advance, name))

    def advance(self, name: str, done: int, total: int) -> None:
        """Say how far one of the stretches has got."""
        sizes, at = [*self.sizes.values()], [*self.sizes].index(name)
        if self.progress and sizes[at]:
            self.progress(sum(sizes[:at]) + sizes[at] * min(done, total) // total, sum(sizes))
