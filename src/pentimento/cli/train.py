"""`pentimento train`."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pentimento.cli.allocator import keep_freed_memory
from pentimento.cli.common import Json, folder_option, note, progress_bar, show
from pentimento.cli.runs import check_choice, check_paths_exist
from pentimento.common import InputError
from pentimento.common.checks import check_device_name
from pentimento.common.output_folder import check_output_folder

# These choices are repeated here, so that a wrong one is refused before NumPy is imported. A test compares them.
CHOICES = {
    "preset": ("quick", "paper"),
    "strategy": ("none", "ewc", "si", "lwf", "replay"),
    "scenario": ("task", "class"),
    "loss_over": ("all", "current"),
}


def command(
    call: typer.Context,
    data: Annotated[
        Path | None, Option(help="A folder that holds cifar10 and cifar100 folders, or one image set.")
    ] = None,
    pretrain_data: Annotated[Path | None, Option(help="The image set to pretrain on, if not CIFAR-10.")] = None,
    preset: Annotated[
        str, Option(help="The training schedule: quick, or paper, which trains nine times as long.")
    ] = "quick",
    width: Annotated[int | None, Option(help="The size of the last hidden layer.  [default: 512]")] = None,
    epochs: Annotated[int | None, Option(help="The number of epochs for each task.  [quick: 10, paper: 60]")] = None,
    pretrain_epochs: Annotated[
        int | None, Option(help="The number of epochs of pretraining. 0 skips it.  [quick: 3, paper: 60]")
    ] = None,
    batch_size: Annotated[int | None, Option(help="The batch size.  [quick: 128, paper: 256]")] = None,
    task_batch_size: Annotated[int | None, Option(help="A different batch size after pretraining.")] = None,
    lr: Annotated[float | None, Option(help="Adam's learning rate.  [default: 0.001]")] = None,
    tasks: Annotated[int | None, Option(help="The number of tasks.  [default: 10]")] = None,
    classes_per_task: Annotated[
        int | None, Option(help="The number of classes in a task. By default all classes are shared out equally.")
    ] = None,
    images_per_class: Annotated[int | None, Option(help="The most training images to use of each class.")] = None,
    validation: Annotated[bool, Option(help="Score on held-out training images, not on test images.")] = False,
    transfer: Annotated[bool, Option(help="Record every task from the start, to measure feature transfer.")] = True,
    scenario: Annotated[
        str,
        Option(help="Give task for one head per task, or class for class-incremental learning with a growing head."),
    ] = "task",
    loss_over: Annotated[
        str | None, Option(help="Which classes a growing head's loss covers: all, or current.  [default: all]")
    ] = None,
    strategy: Annotated[str, Option(help="The continual learning method: none, ewc, si, lwf or replay.")] = "none",
    strength: Annotated[float | None, Option(help="The weight of the strategy's term in the loss.")] = None,
    memory: Annotated[int | None, Option(help="How many images replay stores for each class.  [default: 20]")] = None,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
    device: Annotated[
        str | None, Option(help="The device. By default it is cuda if there is a GPU, and otherwise cpu.")
    ] = None,
    cache: Annotated[Path | None, folder_option("A folder in which runs share their pretraining.")] = None,
    out: Annotated[
        Path, folder_option("The folder for the recorded run and its report. Run the command again to resume.")
    ] = Path("runs/train"),
    as_json: Json = False,
) -> None:
    """Train on a sequence of image tasks, and diagnose the run.

    The network and the protocol are those of Anthes et al. (2023).
    """
    for name, choices in CHOICES.items():
        if call.params[name] is not None:
            check_choice(f"--{name.replace('_', '-')}", call.params[name], choices)
    if loss_over is not None and scenario != "class":
        raise InputError("--loss-over only applies to a growing head, so it needs --scenario class.")
    check_device_name(device)
    check_paths_exist([data, pretrain_data])
    check_output_folder(out, "diagnosis", [data, pretrain_data])
    from pentimento.papers.training.settings import PRESETS, TrainingSettings

    overrides = {field.name: call.params.get(field.name) for field in fields(TrainingSettings)}
    protocol = replace(PRESETS[preset], **{name: value for name, value in overrides.items() if value is not None})
    from pentimento.common.images.loading import CIFAR_SOURCES, read_protocol_data

    if data is None:
        raise InputError(f"Give the folder of the images with --data. {CIFAR_SOURCES}")
    from pentimento.continual.diagnose import diagnose
    from pentimento.papers.training.trainer import train

    note("Reading the images.")
    images, pretraining = read_protocol_data(data, pretrain_data, pretrain=protocol.pretrain_epochs > 0)
    keep_freed_memory()
    with progress_bar("Training") as progress:
        train(protocol, images, pretraining, out, device=device, cache=cache, progress=progress)
    with progress_bar("Diagnosing") as progress:
        result = diagnose(out, progress=progress)
    show(result, out, as_json)
