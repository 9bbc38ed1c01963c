"""`pentimento.compare`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import xarray as xr

from pentimento.common import InputError, PathLike, Progress, check_writable, notice, stepper
from pentimento.common.destination import FOR_PAPER, check_out, replacing
from pentimento.common.migrations import in_todays_form
from pentimento.common.results import load_result, stamp, warnings_of
from pentimento.common.terms import terms_of
from pentimento.continual.comparison.inputs import REPETITIONS
from pentimento.continual.comparison.report import Comparison
from pentimento.continual.comparison.statistics import compare_diagnoses
from pentimento.continual.comparison.tables import SPREADS
from pentimento.continual.decompose.settings import Settings
from pentimento.continual.diagnose import diagnosed
from pentimento.continual.notices import Code
from pentimento.continual.runs.options import Onsets, ReadOptions
from pentimento.continual.runs.screening import screened
from pentimento.continual.runs.sources import Source, open_runs
from pentimento.continual.runs.store import Store

Given: TypeAlias = Source | xr.Dataset


def compare(
    methods: Mapping[str, Given | Sequence[Given]] | Sequence[PathLike],
    *,
    shared_head: bool | None = None,
    objective: str | None = None,
    seed: int = 0,
    spread: str = "interval",
    varying: str | Sequence[str] = (),
    onsets: Onsets = None,
    ignore_keys: str | Sequence[str] = (),
    allow_overlap: bool = False,
    check_order: bool = True,
    resize_heads: bool = False,
    out: PathLike | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Set two or more methods side by side: runs over their seeds, fine-tuned checkpoints, or recordings.

    A method whose tasks were all learned at once is joint training. It is a reference, with only a final score.

    Runs are paired if they have the same tasks and test examples, and the same seed where that was recorded;
    fine-tunes if they were diagnosed on the same documents; and recordings by their animals' names. Otherwise they
    are compared unpaired. Another kind, unit or number of tasks is refused.

    Args:
        methods: By name, a run, any diagnosis, a saved one, a folder of these, or a list. Or just a list of paths,
            each a method that is named after it.
        shared_head, objective, seed, progress: As for `diagnose`, for the runs that are not diagnosed yet.
        varying: As for `diagnose`: the settings in which the runs of one method may differ.
        onsets, ignore_keys, allow_overlap, check_order, resize_heads: As for `diagnose`.
        spread: What ± stands for beside a method's mean in tables: half of its 95% `"interval"`, the standard
            deviation `"sd"`, or the standard error `"se"`.
        out: A folder for the tables as CSV, Markdown and LaTeX, and the figures as PDF.

    Returns:
        A dataset with `value` by (method_name, measure), and `difference` by (pair, measure), which is
        `pair_method` less `pair_baseline`. Both have `_low` and `_high`, the ends of a 95% interval over
        repetitions. That of a single fine-tune is over documents, and that of a single animal over blocks of time.
    """
    if spread not in SPREADS:
        raise InputError(f"spread is {spread!r}; choose from {', '.join(SPREADS)}.")
    if out is not None:
        check_writable(out)
        check_out(Path(out), "comparison", names=FOR_PAPER)  # No diagnosis has a file of these names.
    options = ReadOptions(
        onsets=onsets,
        ignore_keys=ignore_keys,
        allow_overlap=allow_overlap,
        check_order=check_order,
        resize_heads=resize_heads,
    )
    named = {name: _repetitions(name, given) for name, given in _named(methods).items()}
    for each in (each for given in named.values() for each in given if not isinstance(each, xr.Dataset)):
        open_runs(each, options, joint=True)  # Bad input is found before minutes are spent on the rest.
    advance, results = stepper(progress, sum(map(len, named.values()))), {name: list[xr.Dataset]() for name in named}
    for name, given in named.items():
        for each in given:
            if not isinstance(each, xr.Dataset):
                settings = Settings(shared_head=shared_head, resamples=20, seed=seed)
                layers = screened(open_runs(each, options, joint=True)[0], options)
                each = diagnosed([layers], objective, settings)[0]
            results[name].append(each)
            advance()
    result, notices = compare_diagnoses(results, [varying] if isinstance(varying, str) else varying)
    said = ((name, text) for name, found in results.items() for each in found for text in warnings_of(each))
    notices += [notice(Code.OF_METHOD, text=text).at(name) for name, text in said]
    result = stamp(result, "comparison", {"shared_head": shared_head, "seed": seed, "spread": spread}, notices)
    result = result.assign_attrs(terms_of(next(iter(results.values()))[0]).attributes())
    if out is not None:
        with replacing(Path(out), "comparison") as folder:
            Comparison(result).write_for_paper(folder)
    return result


def _named(
    methods: Mapping[str, Given | Sequence[Given]] | Sequence[PathLike],
) -> Mapping[str, Given | Sequence[Given]]:
    if isinstance(methods, str | os.PathLike | xr.Dataset) or len(methods) < 2:
        raise InputError("A comparison needs at least two methods.")
    if isinstance(methods, Mapping):
        return {str(name): given for name, given in methods.items()}
    if not all(isinstance(each, str | os.PathLike) for each in methods):
        raise InputError("Methods that are not paths need names: give a dictionary, as in {'replay': runs, …}.")
    return dict(zip(_names([Path(os.path.abspath(each)) for each in methods]), methods, strict=True))


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them all apart, without `.npz`, `.nc` or `/result.nc`."""
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise InputError(f"{twice[0]} is given twice.")
    bare = [path.with_suffix("") if path.suffix in (".npz", ".nc") else path for path in paths]
    bare = [path.parent if given.name == "result.nc" else path for path, given in zip(bare, paths, strict=True)]
    for whole in (bare, paths):
        for count in range(1, max(len(path.parts) for path in whole)):
            if len(set(names := ["/".join(path.parts[-count:]) for path in whole])) == len(paths):
                return names
    return list(map(str, paths))


def _repetitions(name: str, given: Given | Sequence[Given]) -> list[Given]:
    """Runs, and diagnoses that have been read."""
    if isinstance(given, list | tuple):
        found = [each for part in given for each in _repetitions(name, part)]
    elif isinstance(given, str | os.PathLike):
        found = _at(Path(given))
    elif isinstance(given, Mapping):
        found = [given]
    else:
        raise InputError(f"Method '{name}' is a {type(given).__name__}, not a run, a result or a list of these.")
    if not found:
        raise InputError(
            f"Method '{name}' has no run or result. Give runs, .npz files, or what `diagnose --out` wrote. "
            "Checkpoints and tables of trials are diagnosed first."
        )
    for each in found:
        if isinstance(each, xr.Dataset) and (kind := each.attrs.get("kind")) not in REPETITIONS:
            raise InputError(f"Method '{name}' has a result of the kind {kind!r}. Only diagnoses are compared.")
    return [in_todays_form(each) if isinstance(each, xr.Dataset) else each for each in found]


def _at(path: Path) -> list[Given]:
    """A folder that is not itself a run stands for the runs in it, and for the saved diagnoses of any others."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir() or Store.exists(path):
        return [load_result(path) if path.suffix == ".nc" else path]
    inside = [each for each in sorted(path.iterdir()) if not each.name.startswith(".")]
    runs: list[Given] = [each for each in inside if Store.exists(each) or each.suffix == ".npz"]
    files = (each / "result.nc" if each.is_dir() else each for each in inside)
    saved = [load_result(each) for each in files if each.suffix == ".nc" and each.exists()]
    diagnoses = [each for each in saved if each.attrs.get("kind") in REPETITIONS]
    here = {each.name for each in inside if each in runs}
    if not runs:
        return [*(diagnoses or saved)]
    for each in (each for each in diagnoses if each.attrs["kind"] == "diagnosis"):
        others = [at for at, name in enumerate(each["run"].values) if Path(name).name not in here]
        runs += [each.isel(run=others)] * bool(others)
    return runs
