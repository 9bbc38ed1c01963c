"""`pentimento mix`."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from pentimento.cli.common import Json, Out, folder_option, progress_bar, show
from pentimento.cli.rerun import record_arguments
from pentimento.common import InputError
from pentimento.common.output_folder import check_output_folder


def command(
    call: Context,
    data: Annotated[Path | None, Option(help="A folder of IDX files. By default, Debian's Fashion-MNIST.")] = None,
    alpha: Annotated[str, Option(help="Weights of the first data set in the blend.")] = "0,0.2,0.4,0.6,0.8,1",
    pairing: Annotated[
        str, Option(help="Blend images with the same 'label', or 'random' ones. For images, 'auto' means 'label'.")
    ] = "auto",
    whiten: Annotated[bool, Option(help="Whiten each task by its own PCA.")] = False,
    whiten_only: Annotated[str | None, Option(metavar="first|second", help="Whiten only this task.")] = None,
    redraw_signs: Annotated[bool, Option(help="With whitening, redraw the PCA axes' signs for each seed.")] = False,
    first_classes: Annotated[str, Option(help="The two classes of the first data set.")] = "0,5",
    second_classes: Annotated[str, Option(help="The two classes of the second data set.")] = "2,7",
    image_size: Annotated[int, Option(help="Resize images to this width and height.")] = 32,
    hidden: Annotated[int, Option(help="Number of sigmoid hidden units.")] = 8,
    lr: Annotated[float, Option(help="Learning rate of both layers.")] = 0.001,
    epochs: Annotated[int, Option(help="Epochs per task.")] = 50,
    validation: Annotated[float, Option(help="Share held out for early stopping; 0 turns it off.")] = 0.1,
    seeds: Annotated[int, Option(help="How many networks to train.")] = 4,
    seed: Annotated[int, Option(help="The first network's seed.")] = 0,
    store: Annotated[Path | None, folder_option("Keep finished runs here, so that the command can resume.")] = None,
    workers: Annotated[int | None, Option(help="Local processes. By default, one per core.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Measure forgetting against task similarity on images.

    A network learns one pair of classes, and then a blend of that task with another pair. The first task's weight in
    the blend, alpha, sets the similarity.

    Fashion-MNIST's classes are 0 T-shirt, 1 trouser, 2 pullover, 3 dress, 4 coat, 5 sandal, 6 shirt, 7 sneaker, 8 bag
    and 9 ankle boot.
    """
    from pentimento.theory.mixing import MixingSettings

    values = {field.name: call.params[field.name] for field in fields(MixingSettings)}
    for name, number_type in (("alpha", float), ("first_classes", int), ("second_classes", int)):
        values[name] = _parse_numbers(f"--{name.replace('_', '-')}", values[name], number_type)
    values["whiten"] = whiten_only or whiten
    settings = MixingSettings(**values)
    check_output_folder(out, "mixing", [data])
    if data is not None and not data.is_dir():
        raise InputError(f"--data must be a folder of IDX files, and {data} is not a folder.")
    from pentimento.theory.mixing import mix

    with progress_bar("Training") as progress:
        result = mix(data, settings, store=store, workers=workers, scheduler=scheduler, progress=progress)
    result.attrs |= record_arguments(call)
    show(result, out, as_json)


def _parse_numbers(option: str, text: str, number_type: Callable[[str], Any]) -> list[Any]:
    try:
        return [number_type(item) for item in text.replace(",", " ").split()]
    except ValueError:
        what = "whole numbers" if number_type is int else "numbers"
        raise InputError(f"{option} takes {what} separated by commas, not {text!r}.") from None
