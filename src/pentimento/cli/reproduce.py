"""`pentimento reproduce`."""

from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from pentimento.cli.allocator import keep_freed_memory
from pentimento.cli.common import Json, folder_option, progress_bar, show
from pentimento.cli.rerun import record_arguments
from pentimento.common import InputError, check_writable
from pentimento.common.checks import check_device_name
from pentimento.common.output_folder import check_output_folder


class Study(StrEnum):
    """The studies. Each is a module of `pentimento.papers` with a function `reproduce`."""

    lee2022 = "lee2022"
    anthes2023 = "anthes2023"
    strategies = "strategies"


class Preset(StrEnum):
    """How much of a study to run."""

    paper = "paper"
    quick = "quick"


def command(
    call: typer.Context,
    study: Annotated[Study, typer.Argument(help="A paper, or the comparison of repair with EWC, SI, LwF and replay.")],
    preset: Annotated[
        Preset | None, Option(help="How much to run.  [default: paper for lee2022, otherwise quick]")
    ] = None,
    seeds: Annotated[
        int | None,
        Option(
            min=1,
            help="Number of seeds for strategies. Choose it before seeing results.  [default: 24, or 5 for paper]",
        ),
    ] = None,
    data: Annotated[
        Path | None,
        Option(help="A folder with Fashion-MNIST for lee2022, or with cifar10 and cifar100 for the others."),
    ] = None,
    out: Annotated[Path | None, folder_option("Folder for the report.  [default: out/STUDY]")] = None,
    store: Annotated[
        Path | None, folder_option("Folder for finished runs, to resume from.  [default: OUT/store]")
    ] = None,
    workers: Annotated[int | None, Option(min=1, help="Number of processes.  [default: one per core or GPU]")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda (every GPU), cuda:1 or mps.  [default: cuda, if any]")] = None,
    as_json: Json = False,
) -> None:
    """Reproduce a paper's figures and test its claims."""
    out = out or Path("out", study.value)
    if preset is None:
        preset = Preset.paper if study is Study.lee2022 else Preset.quick
    check_device_name(device)
    check_writable(out)
    check_output_folder(out, study.value, [data])

    options: dict[str, Any] = {"store": store or out / "store", "workers": workers, "scheduler": scheduler}
    if study is not Study.lee2022:
        keep_freed_memory()
        options["device"] = device
    elif device not in (None, "cpu"):
        raise InputError("lee2022 runs on the CPU alone, so --device cannot be used with it.")
    if seeds:
        if study is not Study.strategies:
            raise InputError(f"--seeds applies only to the study strategies, not to {study.value}.")
        options["seeds"] = seeds
    if data is not None and not data.is_dir():
        raise InputError(f"--data must be a folder, and {data} is not one.")

    with progress_bar("Running") as progress:
        reproduce = import_module(f"pentimento.papers.{study.value}").reproduce
        result = reproduce(preset=preset.value, data=data, progress=progress, **options)
    result.attrs |= record_arguments(call)
    show(result, out, as_json)
