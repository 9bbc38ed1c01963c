"""`pentimento sample`."""

from pathlib import Path
from typing import Annotated

import typer

from pentimento.cli.allocator import keep_freed_memory
from pentimento.cli.common import SCOPE_HELP, note, progress_bar, warn
from pentimento.common import check_writable, merge_notices, write_bytes_atomically
from pentimento.common.checks import check_device_name
from pentimento.common.output_folder import check_output_folder


def command(
    model: Annotated[str, typer.Argument(help="A language model, as a folder or a name on the Hub.")],
    out: Annotated[Path, typer.Option(dir_okay=False, help="The JSON Lines file to write. It must not exist.")],
    new_data: Annotated[
        Path | None, typer.Option(help="The fine-tuning data. Some samples will then resemble its prompts.")
    ] = None,
    count: Annotated[
        int,
        typer.Option(
            min=32, max=100_000, help="How many samples to draw. Duplicates and cut-off responses are dropped."
        ),
    ] = 256,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=2, help="The maximum tokens in a sample. The default is 256 for a response and 128 for a text."
        ),
    ] = None,
    unfinished: Annotated[
        bool, typer.Option(help="Keep responses that were cut off. Only protect can use them.")
    ] = False,
    scope: Annotated[
        str | None, typer.Option(help=f"{SCOPE_HELP} That is the default if the data has a system prompt or tools.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The random seed.")] = 0,
    device: Annotated[
        str | None, typer.Option(help="The device, such as cpu, cuda or mps. The default is a GPU if there is one.")
    ] = None,
) -> None:
    """Generate a model's own data to replay in fine-tuning.

    A chat model writes conversations, and any other causal language model writes text. Mix the file into the training
    data of any trainer to reduce forgetting.
    """
    check_device_name(device)
    check_output_folder(out.parent, "samples", names=[out.name])
    check_writable(out.parent)
    from pentimento.finetuning.api import require_libraries
    from pentimento.finetuning.config import check_scope
    from pentimento.finetuning.data.sources import name_sources
    from pentimento.finetuning.models.arguments import check_model_location

    new = name_sources(new_data, "new data")
    if scope is not None:
        check_scope(scope)
    check_model_location(model)
    require_libraries()
    from pentimento.finetuning.distill.replay_file import to_json_lines
    from pentimento.finetuning.sample import sample_checkpoint

    keep_freed_memory()
    with progress_bar("Sampling") as progress:
        rows, notices = sample_checkpoint(
            model,
            new,
            n_samples=count,
            max_new_tokens=tokens,
            keep_unfinished=unfinished,
            scope=scope,
            seed=seed,
            device=device,
            progress=progress,
        )
    write_bytes_atomically(out, to_json_lines(rows))
    warn(map(str, merge_notices(notices)))
    note(f"Wrote {len(rows):,} samples to {out}")
