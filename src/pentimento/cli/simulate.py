"""`pentimento simulate`: teacher-student runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pentimento.cli.common import Json, Out, folder_option, print_json, print_table, progress_bar, write_outputs
from pentimento.core.errors import InputError


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def command(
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
    start: Annotated[Path | None, _option("FILE.npz", "Teachers and student to start from.")] = None,
    others: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Any other setting; may be repeated."),
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes to use.  [default: all cores]")] = None,
    scheduler: Annotated[str | None, _option("ADDRESS", "Run on this Dask cluster.")] = None,
    store: Annotated[Path | None, folder_option("Keep finished runs here, so that a sweep resumes.")] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Train a student on a sequence of teachers, and show what it forgets.

    Give a setting several values to sweep it: --ewc 0,1,10 or --set activation=erf,relu.
    """
    from pentimento.report.simulation_tables import curves, runs, summary
    from pentimento.theory.config import arguments_of, parse_values, read_config
    from pentimento.theory.simulate import simulate

    flags = {
        **{"engine": engine, "dim": dim, "student": student, "teacher": teacher, "similarity": similarity},
        **{
            "time": time,
            "steps": steps,
            "lr": lr,
            "seed": seed,
            "seeds": seeds,
            "ewc": ewc,
            "fisher": fisher,
        },
        "replay_period": replay_period,
    }
    for pair in others or []:
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not {pair!r}.")
        if flags.get(name := name.strip().replace("-", "_")) is not None:
            raise InputError(f"{name} is given twice.")
        flags[name] = text
    typed = {name: parse_values(name, text) for name, text in flags.items() if text is not None}
    arguments = arguments_of(read_config(config) if config else {}, typed | ({"start": [start]} if start else {}))
    with progress_bar("Simulating") as progress:
        result = simulate(**arguments, workers=workers, scheduler=scheduler, store=store, progress=progress)
    if out is not None:
        write_outputs(out, result, curves(result))
    if as_json:
        print_json({"runs": runs(result)})
    else:
        print_table(summary(result), "Forgetting of the first task and error on the last (mean over seeds)")
