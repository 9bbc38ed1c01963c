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
def prefix_errors(title: object) -> Iterator[None]:
    """Prefix any `InputError` from the block with `title`, such as the file or the animal that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{title}: {error}") from error.__cause__


def check_version(source: object, version: object, newest: int) -> None:
    """Refuse a stored format that this release does not know."""
    if version not in range(1, newest + 1):
        raise InputError(
            f"{source} has format_version {version}, and this release reads up to {newest}. Upgrade Pentimento."
        )


def is_out_of_memory(error: BaseException | None) -> bool:
    """Tell whether memory ran out. PyTorch, safetensors and the system each say so in their own way."""
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, InputError):
        return False
    message = str(error).lower()
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory", "bad_alloc")
    return any(sign in message for sign in signs)


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    """Turn running out of memory into a `MemoryError` that says what to lower."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError(advice) from error
        raise


def format_list(items: Iterable[object], most: int = 8) -> str:
    """Join the first `most` items with commas, for a message, and count the rest."""
    # A NumPy string is converted first, or it would be shown as np.str_('a').
    texts = [repr(str(item)) if isinstance(item, str) else str(item) for item in items]
    shown = ", ".join(texts[:most])
    return f"{shown} and {len(texts) - most} more" if len(texts) > most else shown
