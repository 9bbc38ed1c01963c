"""What Pentimento raises."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class InputError(ValueError):
    """Something given to Pentimento cannot be used. The message names the cause."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed. The message names the extra that brings it."""


def require(module: str, extra: str) -> None:
    """Raise `MissingExtraError` unless `module` can be imported."""
    if find_spec(module) is None:
        raise MissingExtraError(
            f"This needs {module}, which comes with Pentimento's '{extra}' extra. "
            f'In a checkout, run: pip install ".[{extra}]"'
        )


@contextmanager
def titled(title: object) -> Iterator[None]:
    """Say which file or animal an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{title}: {error}") from error.__cause__


def listed(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message."""
    shown = [repr(item) if isinstance(item, str) else str(item) for item in items]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
