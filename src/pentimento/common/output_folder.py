"""The one rule for output folders: a run replaces only what the last run of its kind wrote there, and all of that.

Each folder keeps a record of the files that were written in it, with their checksums. A file that is not in the record,
or that has changed since, is the user's. A run that would replace such a file, or one of its own inputs, is refused.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pentimento.common.errors import InputError, check_version
from pentimento.common.files import write_bytes_atomically

RECORD = ".pentimento-files.json"
FORMAT_VERSION = 1

Checksums = dict[str, list[str]]
"""For each name in the folder, its checksum. A name has two while it is being replaced, so that a kill does no harm."""

_REPORT = ("result.nc", "result.csv", "report.html")
COMPARISON_FILES = [f"{name}.{suffix}" for name in ("methods", "differences", "split") for suffix in ("md", "tex")]
COMPARISON_FILES += ["methods.csv", "differences.csv", "runs.csv", "curves.pdf", "split.pdf", "differences.pdf"]
_BESIDE_THE_REPORT = {
    "diagnosis": ["classes.csv", "destinations.csv", "lost_examples.csv"],
    "repair": ["heads.safetensors"],
    "checkpoint_diagnosis": ["answers.csv", "skills.csv", "texts.csv", "checkpoints.csv"],
    "checkpoint_repair": ["answers.csv", "skills.csv", "new_task.csv", "texts.csv"],
    "recordings": ["matrix.csv"],
    "comparison": COMPARISON_FILES,
}


class OccupiedError(InputError):
    """A run would replace a file that is not its own."""


def list_output_files(kind: str) -> list[str]:
    """List the files that a command may write for a result of this kind."""
    return [*_REPORT, *_BESIDE_THE_REPORT.get(kind, ())]


def check_output_folder(
    out: Path | None, kind: str, inputs: Iterable[object] = (), names: Iterable[str] | None = None
) -> None:
    """Refuse, before any work, a folder in which a run of this kind would replace an input or a user's file.

    Args:
        inputs: What the run reads. Those that are not paths are passed over.
        names: The files and folders that the run may write; by default `list_output_files(kind)`.
    """
    if out is None:
        return
    written = _read_record(out).get(kind, {})
    claimed = dict.fromkeys([*(list_output_files(kind) if names is None else names), *written])
    paths = [out / name for name in claimed if os.path.lexists(out / name)]
    check_not_inputs(paths, inputs)
    for path in paths:
        if path.name not in written:
            cause = "is there already, and was not written by an earlier run of this kind"
        elif _checksum(path) not in written[path.name]:
            cause = "has changed since it was written"
        else:
            continue
        raise OccupiedError(f"{path} {cause}, so it will not be replaced. Choose another folder, or move it away.")


def check_not_inputs(paths: Iterable[Path], inputs: Iterable[object]) -> None:
    """Refuse to replace any of `paths` that is an input, or holds one."""
    given = [Path(name).resolve() for name in inputs if isinstance(name, str | os.PathLike) and os.path.exists(name)]
    for path in filter(Path.exists, paths):
        if any(path.samefile(source) or source.is_relative_to(path.resolve()) for source in given):
            raise OccupiedError(f"{path} is or holds an input, and would be replaced. Choose another folder.")


@contextmanager
def stage_output(out: Path, kind: str, keep: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder to write in, and `publish` its files once the block ends without an error."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as staging:
        yield Path(staging)
        publish(Path(staging), out, kind, keep)


def publish(staging: Path, out: Path, kind: str, keep: Collection[str] = ()) -> None:
    """Move all that is in `staging` to `out`, in place of what the last run of this kind wrote there.

    `keep` names what this same run has published already.
    """
    new = {path.name: [_checksum(path)] for path in sorted(staging.iterdir())}
    record = _read_record(out)
    written = record.get(kind, {})
    kept = {name: checksums for name, checksums in written.items() if name in keep and name not in new}
    check_output_folder(out, kind, names=new)  # A long run gives the user time to put something there.

    both = written | {name: written.get(name, []) + checksums for name, checksums in new.items()}
    _write_record(out, record | {kind: both})
    with tempfile.TemporaryDirectory(prefix=".replaced-", dir=staging) as replaced:
        for name in written.keys() - kept.keys():
            if (out / name).exists():
                (out / name).rename(Path(replaced, name))
        for name in new:
            (staging / name).rename(out / name)
    _write_record(out, record | {kind: kept | new})


def _checksum(path: Path) -> str:
    """Hash a file, or all the names and contents in a folder. A link is never taken for its target."""
    if path.is_symlink():
        return "a link"
    if path.is_dir():
        contents = [(child.name, _checksum(child)) for child in sorted(path.iterdir())]
        return hashlib.sha256(json.dumps(contents).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_record(out: Path) -> dict[str, Checksums]:
    """Read what each kind of run has written in the folder."""
    path = out / RECORD
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        record = {kind: dict(written) for kind, written in content["written"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged. Choose another folder.") from error
    check_version(path, version, FORMAT_VERSION)
    if any(Path(name).name != name or name in ("", "..") for written in record.values() for name in written):
        raise InputError(f"{path} names a file outside its folder. Choose another folder.")
    return record


def _write_record(out: Path, record: dict[str, Checksums]) -> None:
    write_bytes_atomically(
        out / RECORD, json.dumps({"format_version": FORMAT_VERSION, "written": record}, indent=1).encode()
    )
