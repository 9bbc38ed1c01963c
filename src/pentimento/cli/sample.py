"""`pentimento sample`."""

from pathlib import Path
from typing import Annotated

import typer

from pentimento.cli.allocator import keep_freed_memory
from pentimento.cli.common import SCOPE_HELP, note, progress_bar, warn
from pentimento.common import check_writable, merge_notices, write_bytes_atomically
from pentimento.common.output_folder import check_output_folder


def command(
    model: Annotated[str, typer.Argument(help="A language model: a folder, or a name on the hub.")],
    out: Annotated[Path, typer.Option(dir_okay=False, help="The JSON Lines file to write. It must not exist.")],
    new_data: Annotated[Path | None, typer.Option(help="What it will be tuned on, for samples that are near.")] = None,
    count: Annotated[
        int, typer.Option(min=32, max=100_000, help="Samples to draw. Repeats and cut-off responses are dropped.")
    ] = 256,
    tokens: Annotated[int | None, typer.Option(min=2, help="The most in a response (256), or a text (128).")] = None,
    unfinished: Annotated[
        bool, typer.Option(help="Keep responses that were cut off. They suit protect, and no other trainer.")
    ] = False,
    scope: Annotated[
        str | None, typer.Option(help=f"{SCOPE_HELP} That is the default if the data has a system prompt or tools.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Decides the samples.")] = 0,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or mps; by default a GPU if there is one.")] = None,
) -> None:
    """Have a model write its own conversations or text, to replay while it is fine-tuned."""
    check_output_folder(out.parent, "samples", names=[out.name])
    check_writable(out.parent)
    from pentimento.finetuning.api import require_libraries
    from pentimento.finetuning.config import check_scope
    from pentimento.finetuning.data.sources import name_sources

    new = name_sources(new_data, "new data")
    if scope is not None:
        check_scope(scope)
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
    note(f"{len(rows):,} samples: {out}")
