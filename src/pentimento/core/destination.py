"""Refusing, before any work, a folder in which a command would write over an input or another kind of result."""

import os
from collections.abc import Iterable
from pathlib import Path

from pentimento.core.errors import InputError

_SHOWN = ("result.nc", "result.csv", "report.html")
_FOR_PAPER = [f"{name}.{suffix}" for name in ("methods", "differences", "split") for suffix in ("md", "tex")]
_FOR_PAPER += ["methods.csv", "differences.csv", "runs.csv", "curves.pdf", "split.pdf", "differences.pdf"]
_MORE = {
    "diagnosis": ["classes.csv", "destinations.csv", "lost_examples.csv"],
    "repair": ["heads.safetensors"],
    "checkpoint_diagnosis": ["map.safetensors", "answers.csv", "checkpoints.csv"],
    "checkpoint_repair": ["heads.safetensors", "answers.csv"],
    "recordings": ["matrix.csv"],
    "comparison": _FOR_PAPER,
}


def files_of(kind: str) -> list[str]:
    """The files that a result of this kind is written to."""
    return [*_SHOWN, *_MORE.get(kind, ())]


def check_out(out: Path | None, kind: str, inputs: Iterable[object] = ()) -> None:
    """A result of the same kind may be replaced, unless it is an input. Inputs that are no paths are passed over."""
    if out is None:
        return
    check_not_inputs([out / name for name in files_of(kind)], inputs)
    if (path := out / "result.nc").exists() and (found := _kind_in(path)) != kind:
        what = f"a result of the kind {found!r}" if found else "a file that is not a result"
        raise InputError(f"{path} is {what}, and would be replaced by one of the kind {kind!r}. Choose another folder.")


def check_not_inputs(files: Iterable[Path], inputs: Iterable[object]) -> None:
    given = [each for each in inputs if isinstance(each, str | os.PathLike) and os.path.exists(each)]
    for file in filter(Path.exists, files):
        if any(map(file.samefile, given)):
            raise InputError(f"{file} is an input, and would be overwritten. Choose another folder.")


def _kind_in(path: Path) -> str | None:
    import h5netcdf

    try:
        with h5netcdf.File(path) as file:
            return file.attrs.get("kind")
    except OSError:
        return None
