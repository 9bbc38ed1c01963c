"""`pentimento simulate`: teacher-student runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pentimento.cli.common import Json, Out, folder_option, get_typed_flags, progress_bar, refuse, show
from pentimento.cli.rerun import record_arguments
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
        Path | None, typer.Argument(metavar="[FILE.toml]", help="A file of settings. Options override it.")
    ] = None,
    engine: Annotated[
        str | None, _option("ode|sgd|weights", "Solve the ODEs, or run SGD without or with weights.  [default: ode]")
    ] = None,
    dim: Annotated[str | None, _option("D", "Input dimension.  [default: 1000]")] = None,
    student: Annotated[str | None, _option("K", "Hidden units of the student.  [default: 2]")] = None,
    teacher: Annotated[str | None, _option("M", "Hidden units of each teacher.  [default: 1]")] = None,
    similarity: Annotated[
        str | None, _option("V", "Overlap of the teachers' weights.  [default: 0 to 1, in tenths]")
    ] = None,
    time: Annotated[str | None, _option("TAU", "Length of each task in steps divided by D.  [default: 1500]")] = None,
    steps: Annotated[str | None, _option("N", "Length of each task in steps.")] = None,
    lr: Annotated[str | None, _option("RATE", "Learning rate of both layers.  [default: 0.1]")] = None,
    seed: Annotated[str | None, _option("SEED", "One seed, or several separated by commas.  [default: 0]")] = None,
    seeds: Annotated[str | None, _option("N", "Run the seeds 0 to N-1.")] = None,
    ewc: Annotated[str | None, _option("LAMBDA", "Strength of elastic weight consolidation.")] = None,
    fisher: Annotated[
        str | None, _option("model|empirical", "The Fisher information that EWC uses.  [default: model]")
    ] = None,
    replay_period: Annotated[
        str | None, _option("T", "Replay one old example after every T new ones, or none.")
    ] = None,
    start: Annotated[Path | None, _option("FILE.npz", "Weights or order parameters to start from.")] = None,
    others: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Any other setting, as in --set l2=0.1. Repeatable."),
    ] = None,
    mark_diverged: Annotated[
        bool, typer.Option("--mark-diverged", help="Mark diverged runs instead of stopping.")
    ] = False,
    optimise: Annotated[
        bool, typer.Option("--optimise", help="Search for the best schedule of replay and learning rate.")
    ] = False,
    budget: Annotated[float, _option("SHARE", "With --optimise, the largest share of replay.")] = 0.5,
    budget_of: Annotated[
        str,
        _option(
            "examples|learning",
            "With --optimise, what --budget is a share of. 'learning' weights examples by learning rate.",
        ),
    ] = "examples",
    max_lr: Annotated[
        float | None, _option("RATE", "With --optimise, the highest learning rate.  [default: 10 times --lr]")
    ] = None,
    pieces: Annotated[int, _option("N", "With --optimise, the number of constant pieces in each later task.")] = 15,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes to use.  [default: all cores]")] = None,
    scheduler: Annotated[str | None, _option("ADDRESS", "Run on this Dask cluster.")] = None,
    store: Annotated[Path | None, folder_option("Keep finished runs here, so that a sweep can resume.")] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Simulate forgetting in a teacher-student model.

    A two-layer student network learns one teacher network and then another. To sweep a setting, give it several
    values, as in --ewc 0,1,10 or --set activation=erf,relu.
    """
    from pentimento.theory.capabilities import check_engine, check_optimisable, check_search_options
    from pentimento.theory.config import build_arguments, parse_values, read_config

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
        check_optimisable(arguments["experiment"])
        check_search_options(arguments["experiment"], **search_options)
        from pentimento.theory import control

        with progress_bar("Optimising") as progress:
            result = control.optimise(**arguments, **search_options, progress=progress)
    else:
        refuse(get_typed_flags(call, search_options).values(), "without --optimise")
        check_engine(arguments.get("engine", "ode"), arguments["experiment"])
        from pentimento.theory.simulate import simulate

        with progress_bar("Simulating") as progress:
            result = simulate(**arguments, progress=progress)
    result.attrs |= record_arguments(call)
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
