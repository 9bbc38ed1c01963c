"""`pentimento simulate`: teacher-student runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pentimento.cli.common import Json, Out, folder_option, get_typed_flags, progress_bar, refuse, show
from pentimento.common import InputError
from pentimento.common.output_folder import check_output_folder

_SETTING_OPTIONS = (
    "engine",
    "dim",
    "student",
    "teacher",
    "similarity",
    "time",
    "steps",
    "lr",
    "seed",
    "seeds",
    "ewc",
    "fisher",
    "replay_period",
)
"""The options that are short for `--set NAME=VALUE`. They are taken as text, since each may list several values."""


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def command(
    call: typer.Context,
    config: Annotated[
        Path | None, typer.Argument(metavar="[FILE.toml]", help="Any settings. Flags override them.")
    ] = None,
    engine: Annotated[str | None, _option("ode|sgd|weights", "How to run it.  [default: ode]")] = None,
    dim: Annotated[str | None, _option("D", "Input dimension.  [default: 1000]")] = None,
    student: Annotated[str | None, _option("K", "Student units.  [default: 2]")] = None,
    teacher: Annotated[str | None, _option("M", "Units in each teacher.  [default: 1]")] = None,
    similarity: Annotated[str | None, _option("V", "Overlap of the teachers.  [default: 0,0.1,...,1]")] = None,
    time: Annotated[str | None, _option("TAU", "Length of each task in steps/D.  [default: 1500]")] = None,
    steps: Annotated[str | None, _option("N", "Length of each task in steps.")] = None,
    lr: Annotated[str | None, _option("RATE", "Learning rate of both layers.  [default: 0.1]")] = None,
    seed: Annotated[str | None, _option("SEED", "The seed, or several.  [default: 0]")] = None,
    seeds: Annotated[str | None, _option("N", "Run the seeds 0 to N-1.")] = None,
    ewc: Annotated[str | None, _option("LAMBDA", "Strength of elastic weight consolidation.")] = None,
    fisher: Annotated[str | None, _option("model|empirical", "EWC's Fisher.  [default: model]")] = None,
    replay_period: Annotated[str | None, _option("T", "Replay one old example after every T new ones.")] = None,
    start: Annotated[Path | None, _option("FILE.npz", "Weights or order parameters to start from.")] = None,
    others: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Any other setting; may be repeated.")
    ] = None,
    mark_diverged: Annotated[
        bool, typer.Option("--mark-diverged", help="Mark a run that diverges, and carry on.")
    ] = False,
    optimise: Annotated[bool, typer.Option("--optimise", help="Find the best schedule of replay and rate.")] = False,
    budget: Annotated[float, _option("SHARE", "With --optimise: the most that may be replayed.")] = 0.5,
    budget_of: Annotated[
        str, _option("examples|learning", "With --optimise: what that is a share of. Learning counts each by its rate.")
    ] = "examples",
    max_lr: Annotated[float | None, _option("RATE", "With --optimise: the highest rate; by default 10 × --lr.")] = None,
    pieces: Annotated[int, _option("N", "With --optimise: pieces of the schedule in each later task.")] = 15,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes to use.  [default: all cores]")] = None,
    scheduler: Annotated[str | None, _option("ADDRESS", "Run on this Dask cluster.")] = None,
    store: Annotated[Path | None, folder_option("Keep finished runs here, so that a sweep resumes.")] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Train a student on a sequence of teachers, and show what it forgets.

    Give a setting several values to sweep it: --ewc 0,1,10 or --set activation=erf,relu.
    """
    from pentimento.theory import control
    from pentimento.theory.config import build_arguments, parse_values, read_config
    from pentimento.theory.simulate import simulate

    texts = _collect_setting_texts(call.params, others or [])
    flags = {name: parse_values(name, text) for name, text in texts.items()}
    if start:
        flags["start"] = [start]
    if mark_diverged:
        flags["mark_diverged"] = [True]
    arguments = build_arguments(read_config(config) if config else {}, flags, rank_orders=not optimise)
    arguments |= {"workers": workers, "scheduler": scheduler, "store": store}
    search_options: dict[str, Any] = {"budget": budget, "budget_of": budget_of, "max_lr": max_lr, "pieces": pieces}
    check_output_folder(out, "schedule" if optimise else "simulation", [config, start])

    if optimise:
        unusable_flags = []
        if arguments.pop("engine", "ode") != "ode":
            unusable_flags.append("--engine")
        if arguments.pop("mark_diverged", False):
            unusable_flags.append("--mark-diverged")
        refuse(unusable_flags, "with --optimise")
        with progress_bar("Optimising") as progress:
            result = control.optimise(**arguments, **search_options, progress=progress)
    else:
        refuse(get_typed_flags(call, search_options).values(), "without --optimise")
        with progress_bar("Simulating") as progress:
            result = simulate(**arguments, progress=progress)
    show(result, out, as_json)


def _collect_setting_texts(params: dict[str, Any], assignments: list[str]) -> dict[str, str]:
    """Return the text that was typed for each setting, after its own option or in one of `--set`'s `assignments`."""
    texts = {name: params[name] for name in _SETTING_OPTIONS}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not {assignment!r}.")
        name = name.strip().replace("-", "_")
        if texts.get(name) is not None:
            raise InputError(f"{name} is given twice.")
        texts[name] = text
    return {name: text for name, text in texts.items() if text is not None}
