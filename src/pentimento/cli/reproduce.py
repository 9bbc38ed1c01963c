"""`pentimento reproduce`."""

from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from pentimento.cli.allocator import keep_freed_memory
from pentimento.cli.common import Json, folder_option, progress_bar, show
from pentimento.common import InputError, check_writable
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
    study: Annotated[Study, typer.Argument(help="A paper, or the comparison of repair with EWC, SI, LwF and replay.")],
    preset: Annotated[Preset | None, Option(help="By default paper for lee2022, and quick for the others.")] = None,
    seeds: Annotated[
        int | None, Option(min=1, help="For strategies. Fix it before you look.  [default: 24, or 5 for paper]")
    ] = None,
    data: Annotated[
        Path | None, Option(help="Fashion-MNIST for lee2022; else a folder with cifar10 and cifar100 folders.")
    ] = None,
    out: Annotated[Path | None, folder_option("Folder for the report.  [default: out/STUDY]")] = None,
    store: Annotated[
        Path | None, folder_option("Folder for finished runs, to resume from.  [default: OUT/store]")
    ] = None,
    workers: Annotated[int | None, Option(min=1, help="Processes.  [default: one per core or GPU]")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda (every GPU), cuda:1 or mps.  [default: cuda, if any]")] = None,
    as_json: Json = False,
) -> None:
    """Redraw a paper's figures from new runs, and judge each of its claims."""
    out = out or Path("out", study.value)
    if preset is None:
        preset = Preset.paper if study is Study.lee2022 else Preset.quick
    check_writable(out)
    check_output_folder(out, study.value, [data])

    options: dict[str, Any] = {"store": store or out / "store", "workers": workers, "scheduler": scheduler}
    if study is not Study.lee2022:
        keep_freed_memory()
        options["device"] = device
    elif device not in (None, "cpu"):
        raise InputError("lee2022 runs on the CPU alone, so --device does nothing for it.")
    if seeds:
        if study is not Study.strategies:
            raise InputError(f"--seeds is for the study strategies, and not for {study.value}.")
        options["seeds"] = seeds

    with progress_bar("Running") as progress:
        reproduce = import_module(f"pentimento.papers.{study.value}").reproduce
        result = reproduce(preset=preset.value, data=data, progress=progress, **options)
    show(result, out, as_json)
