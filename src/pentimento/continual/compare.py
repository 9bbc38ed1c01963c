"""Compare methods side by side: `pentimento.compare`."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import xarray as xr

from pentimento.common import InputError, PathLike, Progress, check_writable, notice, stepper
from pentimento.common.migrations import migrate_result
from pentimento.common.output_folder import COMPARISON_FILES, check_output_folder, stage_output
from pentimento.common.results import add_metadata, get_warnings, load_result
from pentimento.common.terms import get_terms
from pentimento.continual.comparison.inputs import REPETITIONS
from pentimento.continual.comparison.report import Comparison
from pentimento.continual.comparison.statistics import collect_distinct_repetitions, compare_diagnoses
from pentimento.continual.comparison.tables import SPREADS
from pentimento.continual.decompose.settings import DiagnosisConfig
from pentimento.continual.diagnose import diagnose_screened_runs
from pentimento.continual.notices import Code
from pentimento.continual.runs.calls import Call
from pentimento.continual.runs.options import Onsets, ReadOptions
from pentimento.continual.runs.screening import screen_run
from pentimento.continual.runs.sources import Source, open_runs
from pentimento.continual.runs.store import Store

RunOrResult: TypeAlias = Source | xr.Dataset


def compare(
    methods: Mapping[str, RunOrResult | Sequence[RunOrResult]] | Sequence[PathLike],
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
    """Compare two or more methods: runs over their seeds, fine-tuned checkpoints, or recordings.

    A method whose tasks were all learned at once is joint training. It is a reference, with only a final score.
    A result of `realign` is a method too: its run, with the repair's scores at the last phase.

    Runs are paired if they have the same tasks and test examples, and the same seed where that was recorded;
    fine-tunes if they were diagnosed on the same documents; and recordings by their animals' names. Otherwise they
    are compared unpaired. Another kind, unit or number of tasks is refused.

    Args:
        methods: By name, a run, any diagnosis or a run's repair, a saved one, a folder of these, or a list. Or just
            a list of paths, each a method that is named after it.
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
        check_output_folder(Path(out), "comparison", names=COMPARISON_FILES)  # No diagnosis has a file of these names.
    options = ReadOptions(
        onsets=onsets,
        ignore_keys=ignore_keys,
        allow_overlap=allow_overlap,
        check_order=check_order,
        resize_heads=resize_heads,
    )
    repetitions = {name: _collect_repetitions(name, source) for name, source in _name_methods(methods).items()}
    all_sources = list(chain.from_iterable(repetitions.values()))
    for source in all_sources:
        if not isinstance(source, xr.Dataset):
            open_runs(source, options, joint=True)  # Bad input is found before minutes are spent on the rest.
    varying_settings = [varying] if isinstance(varying, str) else varying
    for name, sources in repetitions.items():
        saved_results = [source for source in sources if isinstance(source, xr.Dataset)]
        collect_distinct_repetitions(name, saved_results, varying_settings)

    report_progress = stepper(progress, len(all_sources))
    diagnoses: dict[str, list[xr.Dataset]] = {name: [] for name in repetitions}
    for name, sources in repetitions.items():
        for source in sources:
            diagnoses[name].append(_diagnose_if_needed(source, options, shared_head, objective, seed))
            report_progress()

    result, notices = compare_diagnoses(diagnoses, varying_settings)
    for name, method_diagnoses in diagnoses.items():
        for diagnosis in method_diagnoses:
            notices += [notice(Code.OF_METHOD, text=text).with_place(name) for text in get_warnings(diagnosis)]
    result = add_metadata(result, "comparison", {"shared_head": shared_head, "seed": seed, "spread": spread}, notices)
    first_diagnosis = next(iter(diagnoses.values()))[0]
    result = result.assign_attrs(get_terms(first_diagnosis).attributes())
    choices = {"shared_head": shared_head, "objective": objective, "seed": seed, "spread": spread, "varying": varying}
    call = Call.record(methods.values() if isinstance(methods, Mapping) else methods, options, **choices, out=out)
    result = result.assign_attrs(call.attributes())
    if out is not None:
        with stage_output(Path(out), "comparison") as folder:
            Comparison(result).write_for_paper(folder)
    return result


def _diagnose_if_needed(
    source: RunOrResult, options: ReadOptions, shared_head: bool | None, objective: str | None, seed: int
) -> xr.Dataset:
    if isinstance(source, xr.Dataset):
        return source
    # A comparison's intervals are over repetitions, so a run's own bootstrap is as small as it may be.
    config = DiagnosisConfig(shared_head=shared_head, resamples=20, seed=seed)
    (layers,) = open_runs(source, options, joint=True)
    diagnosis, _, _ = diagnose_screened_runs([screen_run(layers, options)], objective, config)
    return diagnosis


def _name_methods(
    methods: Mapping[str, RunOrResult | Sequence[RunOrResult]] | Sequence[PathLike],
) -> Mapping[str, RunOrResult | Sequence[RunOrResult]]:
    """Return the methods by name. Those that are given as a list of paths are named after them."""
    if isinstance(methods, str | os.PathLike | xr.Dataset) or len(methods) < 2:
        raise InputError("A comparison needs at least two methods.")
    if isinstance(methods, Mapping):
        return {str(name): source for name, source in methods.items()}
    if not all(isinstance(path, str | os.PathLike) for path in methods):
        raise InputError(
            "Methods that are not given as paths need names. Pass a dictionary, such as "
            "{'replay': runs, 'ewc': other_runs}."
        )
    return dict(zip(_shorten_paths([Path(os.path.abspath(path)) for path in methods]), methods, strict=True))


def _shorten_paths(paths: Sequence[Path]) -> list[str]:
    """Return the shortest ends of the paths that tell them all apart, without `.npz`, `.nc` or `/result.nc`."""
    short_paths = []
    for path in paths:
        if paths.count(path) > 1:
            raise InputError(f"{path} is given twice.")
        if path.name == "result.nc":
            short_paths.append(path.parent)
        elif path.suffix in (".npz", ".nc"):
            short_paths.append(path.with_suffix(""))
        else:
            short_paths.append(path)

    for candidates in (short_paths, paths):
        for n_parts in range(1, max(len(path.parts) for path in candidates)):
            names = ["/".join(path.parts[-n_parts:]) for path in candidates]
            if len(set(names)) == len(paths):
                return names
    return [str(path) for path in paths]


def _collect_repetitions(name: str, source: RunOrResult | Sequence[RunOrResult]) -> list[RunOrResult]:
    """List a method's runs, and its diagnoses, which are loaded."""
    repetitions: list[RunOrResult] = []
    if isinstance(source, list | tuple):
        for item in source:
            repetitions += _collect_repetitions(name, item)
    elif isinstance(source, str | os.PathLike):
        repetitions = _collect_from_path(Path(source))
    elif isinstance(source, Mapping):
        repetitions = [source]
    else:
        raise InputError(f"Method '{name}' is a {type(source).__name__}, not a run, a result or a list of these.")
    if not repetitions:
        raise InputError(
            f"Method '{name}' has no run or result. Give recorded runs, .npz files, or a folder that `diagnose --out` "
            "wrote. To compare checkpoints or tables of trials, diagnose them first."
        )

    for item in repetitions:
        if isinstance(item, xr.Dataset) and item.attrs.get("kind") not in REPETITIONS:
            kind = item.attrs.get("kind")
            raise InputError(
                f"Method '{name}' has a result of the kind {kind!r}. Only diagnoses and repairs of recorded runs can "
                "be compared."
            )
    return [migrate_result(item) if isinstance(item, xr.Dataset) else item for item in repetitions]


def _collect_from_path(path: Path) -> list[RunOrResult]:
    """List what a path stands for. A folder stands for its runs, and for the saved diagnoses of any others.

    Only a folder with neither stands for the repairs in it.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir() or Store.exists(path):
        return [load_result(path) if path.suffix == ".nc" else path]

    entries = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith(".")]
    run_paths = [entry for entry in entries if Store.exists(entry) or entry.suffix == ".npz"]
    result_files = [entry / "result.nc" if entry.is_dir() else entry for entry in entries]
    results = [load_result(file) for file in result_files if file.suffix == ".nc" and file.exists()]
    diagnoses = [result for result in results if result.attrs.get("kind") in REPETITIONS.keys() - {"repair"}]
    if not run_paths:
        return list(diagnoses or results)  # The others are repairs, or the caller explains why they are refused.

    repetitions: list[RunOrResult] = list(run_paths)
    run_names = {run_path.name for run_path in run_paths}
    for diagnosis in diagnoses:
        if diagnosis.attrs["kind"] != "diagnosis":
            continue
        other_runs = [index for index, name in enumerate(diagnosis["run"].values) if Path(name).name not in run_names]
        if other_runs:
            repetitions.append(diagnosis.isel(run=other_runs))
    return repetitions
