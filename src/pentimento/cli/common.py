"""Options and output that every command shares. Heavy imports stay inside functions, so `--help` is instant."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from pentimento.common import InputError, check_writable
from pentimento.common.output_folder import stage_output

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from rich.progress import Progress as RichProgress
    from typer.models import OptionInfo

    from pentimento.common.report.page import Page

GATE_FAILED = 3
"""The exit status where `--fail-above` is exceeded. Bad input ends with 2, as does a gate that could judge nothing."""
NOTHING_BETTER = 4
"""The exit status of a repair that found nothing better to save."""
SCOPE_HELP = (
    "Which prompts belong to a chat model's new task. With 'similar', those that resemble the fine-tuning data. With "
    "'system-prompt', also every prompt under that data's system prompt."
)
QUIET_SECONDS = 10
"""A command that ends sooner than this writes no progress lines to a log."""
_MAX_UNWRAPPED_CELL = 24
"""A column whose cells have at most this many characters is never wrapped."""
_COLUMN_GAP = 3
"""The characters that Rich puts between two columns."""
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def folder_option(purpose: str) -> "OptionInfo":
    """Declare an option that names a folder to write in, which is tried before the command starts."""

    def writable(folder: Path | None) -> Path | None:
        if folder is not None:
            check_writable(folder)
        return folder

    return typer.Option(file_okay=False, callback=writable, help=purpose)


Out = Annotated[Path | None, folder_option("The folder for report.html, result.nc and result.csv.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object, and nothing else.")]


def get_typed_flags(call: Any, names: Iterable[str]) -> dict[str, str]:
    """Return those of these options that the user typed, each with its flag."""
    flags = {param.name: "/".join(param.opts + param.secondary_opts) for param in call.command.params}
    sources = {name: getattr(call.get_parameter_source(name), "name", "") for name in names}
    return {name: flags[name] for name, source in sources.items() if source == "COMMANDLINE"}


def refuse(flags: Iterable[str], mode: str) -> None:
    """End the command if there are any `flags`, which `mode` would ignore."""
    listed = " and ".join(flags)
    if listed:
        raise InputError(f"{listed} cannot be used {mode}.")


def escape_control_characters(text: str) -> str:
    """Write control characters as escapes, so that text from a user's file cannot command the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    """Print a part of the result."""
    typer.echo(escape_control_characters(text))


def note(text: str) -> None:
    """Tell the person at the terminal something, leaving stdout to the result."""
    typer.echo(escape_control_characters(text), err=True)


def warn(warnings: Iterable[str]) -> None:
    """Print a result's warnings."""
    for warning in warnings:
        note(f"Warning: {warning}")


def print_json(content: Mapping[str, object]) -> None:
    """Print one strict JSON object, with null for undefined numbers."""

    def to_strict_json(value: object) -> object:
        if hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, dict):
            return {key: to_strict_json(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [to_strict_json(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    typer.echo(json.dumps(to_strict_json(content), allow_nan=False))


def print_table(table: "pd.DataFrame") -> None:
    """Print a short table for people."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from pentimento.common.report.cells import format_cell, is_numeric_column

    headings = [escape_control_characters(str(name)) for name in table]
    rows = [[escape_control_characters(format_cell(cell)) for cell in row] for row in table.itertuples(index=False)]
    columns = [[row[index] for row in rows] for index in range(len(headings))]
    console = Console(markup=False, emoji=False, highlight=False)
    full_width = sum(max(map(len, [heading, *cells])) for heading, cells in zip(headings, columns, strict=True))
    fits = full_width + _COLUMN_GAP * len(headings) <= console.width

    # A table that does not fit wraps its headings and its long texts, but never a number or a short name.
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    least_width = 0
    for heading, cells, (_, values) in zip(headings, columns, table.items(), strict=True):
        width = max(map(len, [*heading.split(), *cells]), default=0)
        is_short = width <= _MAX_UNWRAPPED_CELL
        justify: Literal["left", "right"] = "right" if is_numeric_column(values) else "left"
        shown.add_column(heading, justify=justify, overflow="fold", width=width if is_short and not fits else None)
        least_width += min(width, _MAX_UNWRAPPED_CELL) + _COLUMN_GAP
    for row in rows:
        shown.add_row(*row)
    console.width = max(console.width, least_width)
    console.print(shown)


def show(
    result: "xr.Dataset", out: Path | None, as_json: bool, page: "Page | None" = None, keep: Collection[str] = ()
) -> None:
    """Write a result, its tables and its report into `out`, if that is given; and print it.

    The files that the result lists as `written`, and those in `keep`, are this run's too, and stay in `out`.
    """
    from pentimento.common.report.kinds import make_report
    from pentimento.common.report.page import summarise_advice
    from pentimento.common.results import get_warnings, save_csv, save_result

    report = make_report(result)
    if out is not None:
        written = json.loads(result.attrs.get("written", "{}"))
        with stage_output(out, result.attrs["kind"], [*written.values(), *keep]) as folder:
            save_result(result, folder / "result.nc")
            tables = report.tables()
            for file, name in report.files:
                if name in tables:
                    save_csv(tables[name], folder / file)
            (page or report.page()).write(folder / "report.html")
        for label, name in (written | {"Report": "report.html"}).items():
            note(f"{label}: {out / name}")
    if as_json:
        unit = {"unit": result.attrs["unit"]} if "unit" in result.attrs else {}
        print_json(report.record() | {"warnings": get_warnings(result)} | unit)
        return
    warn(get_warnings(result))
    say("\n".join(report.answer()))
    for table in report.terminal_tables():
        print_table(table)
    say(f"Next: {summarise_advice(report.next_steps())}")


class ProgressDisplay:
    """A progress callback that draws a bar on a terminal, or writes a line per tenth of the work in a log."""

    shows_stages = True
    """Tells a computation that it may pass the name of its current stage."""

    def __init__(self, bar: "RichProgress", label: str) -> None:
        self._bar = bar
        self._label = label
        self._task_id = bar.add_task(label, total=None)
        self._stage: str | None = None
        self._tenths_logged = 0

    def __call__(self, done: int, total: int, stage: str | None = None) -> None:
        """Show that `done` of `total` steps are finished, with the name of the `stage` beside the label."""
        if stage != self._stage:
            # Each stage may count its own steps from zero.
            self._stage = stage
            self._tenths_logged = 0
        description = self._label if stage is None else f"{self._label} ({stage})"
        self._bar.update(self._task_id, completed=done, total=total, description=description)

        if self._bar.console.is_terminal:
            return
        tenths_done = 10 * done // max(total, 1)
        elapsed_seconds = self._bar.tasks[0].elapsed or 0.0
        if tenths_done > self._tenths_logged and elapsed_seconds > QUIET_SECONDS:
            self._tenths_logged = tenths_done
            note(f"{description}: {done} of {total}")


@contextmanager
def progress_bar(label: str) -> Iterator[ProgressDisplay]:
    """Yield a `progress(done, total, stage=None)` callback: a bar on a terminal, or a line per tenth in a log."""
    from rich.console import Console
    from rich.progress import Progress as RichProgress

    console = Console(stderr=True)
    with RichProgress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False) as bar:
        yield ProgressDisplay(bar, label)
