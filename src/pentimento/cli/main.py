"""The `pentimento` command. Each subcommand is the function `command` in the module of its name."""

import atexit
import gc
import io
import logging
import sys
from importlib import import_module
from typing import Annotated

import typer

from pentimento.cli.common import note
from pentimento.cli.modes import Command
from pentimento.common import InputError, MissingExtraError
from pentimento.common.errors import is_out_of_memory
from pentimento.common.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

for name in ("demo", "diagnose", "repair", "sample", "decode", "compare", "train", "simulate", "mix", "reproduce"):
    app.command(name, cls=Command)(import_module(f"pentimento.cli.{name}").command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"pentimento {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Measure, repair and prevent catastrophic forgetting in neural networks.

    To see an example, run "pentimento demo". For the options of a command, run "pentimento COMMAND --help".
    """


def main() -> None:
    """Run the command. Bad input ends with one message and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # PEFT imports bitsandbytes, which on some CPUs asks users to trust remote code for a kernel that is not needed.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    atexit.register(gc.freeze)  # This spares the last garbage collection, which takes up to a second.
    try:
        app(prog_name="pentimento")
    except Exception as error:
        if is_out_of_memory(error):
            note(f"Error: This needs more memory than there is. {error}")
        elif isinstance(error, InputError | MissingExtraError | OSError):
            note(f"Error: {error}")
        else:
            raise
        sys.exit(2)
