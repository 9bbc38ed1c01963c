"""`pentimento train`."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pentimento.cli.allocator import keep_freed_memory
from pentimento.cli.common import Json, folder_option, note, progress_bar, show
from pentimento.common import InputError
from pentimento.common.output_folder import check_output_folder


def command(
    call: typer.Context,
    data: Annotated[
        Path | None, Option(help="A folder that holds cifar10 and cifar100 folders, or one image set.")
    ] = None,
    pretrain_data: Annotated[Path | None, Option(help="The image set to pretrain on, if not CIFAR-10.")] = None,
    preset: Annotated[str, Option(help="quick, or paper (which wants a GPU).")] = "quick",
    width: Annotated[int | None, Option(help="Units in the last hidden layer.  [default: 512]")] = None,
    epochs: Annotated[int | None, Option(help="Epochs per task.  [quick: 10, paper: 60]")] = None,
    pretrain_epochs: Annotated[int | None, Option(help="0 skips pretraining.  [quick: 3, paper: 60]")] = None,
    batch_size: Annotated[int | None, Option(help="[quick: 128, paper: 256]")] = None,
    task_batch_size: Annotated[int | None, Option(help="A different batch size after pretraining.")] = None,
    lr: Annotated[float | None, Option(help="Adam's learning rate.  [default: 0.001]")] = None,
    tasks: Annotated[int | None, Option(help="[default: 10]")] = None,
    classes_per_task: Annotated[int | None, Option(help="By default, an equal share of all classes.")] = None,
    images_per_class: Annotated[int | None, Option(help="Train on at most this many.")] = None,
    validation: Annotated[bool, Option(help="Score on held-out training images, not on test images.")] = False,
    transfer: Annotated[bool, Option(help="Record every task from the start, for feature transfer.")] = True,
    scenario: Annotated[
        str, Option(help="task: a head for each task. class: one growing head, and no task at test time.")
    ] = "task",
    loss_over: Annotated[
        str | None, Option(help="A growing head's loss: all classes so far, or the current ones.  [default: all]")
    ] = None,
    strategy: Annotated[str, Option(help="none, ewc, si, lwf or replay.")] = "none",
    strength: Annotated[float | None, Option(help="The weight of the strategy's term in the loss.")] = None,
    memory: Annotated[int | None, Option(help="Images per class that replay keeps.  [default: 20]")] = None,
    seed: int = 0,
    device: Annotated[str | None, Option(help="By default cuda where there is a GPU, else cpu.")] = None,
    cache: Annotated[Path | None, folder_option("A folder in which runs share their pretraining.")] = None,
    out: Annotated[Path, folder_option("Folder for the recorded run and its report. Run again to resume.")] = Path(
        "runs/train"
    ),
    as_json: Json = False,
) -> None:
    """Train the network of Anthes et al. on a sequence of image tasks, record it, and diagnose it."""
    from pentimento.common.images.loading import CIFAR_SOURCES, read_protocol_data
    from pentimento.continual.diagnose import diagnose
    from pentimento.papers.training.settings import PRESETS, TrainingSettings
    from pentimento.papers.training.trainer import train

    if preset not in PRESETS:
        raise InputError(f"--preset is {preset!r}; choose from {', '.join(PRESETS)}.")
    if loss_over is not None and scenario != "class":
        raise InputError("--loss-over is for a growing head, so it needs --scenario class.")
    overrides = {field.name: call.params.get(field.name) for field in fields(TrainingSettings)}
    protocol = replace(PRESETS[preset], **{name: value for name, value in overrides.items() if value is not None})
    if data is None:
        raise InputError(f"Give the folder of the images with --data. {CIFAR_SOURCES}")
    check_output_folder(out, "diagnosis", [data, pretrain_data])
    note("Reading the images.")
    images, pretraining = read_protocol_data(data, pretrain_data, pretrain=protocol.pretrain_epochs > 0)
    keep_freed_memory()
    with progress_bar("Training") as progress:
        train(protocol, images, pretraining, out, device=device, cache=cache, progress=progress)
    with progress_bar("Diagnosing") as progress:
        result = diagnose(out, progress=progress)
    show(result, out, as_json)
