"""A command with several modes. Each has its own options and its own help, and no option is silently ignored.

The first argument may name the mode. Without it the mode is told from the inputs, so every mode's options are parsed.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature, getdoc, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from pentimento.cli.common import Json, folder_option, refuse, typed_flags
from pentimento.common import InputError


def option(name: str, kind: Any, purpose: str, default: Any = None, **settings: Any) -> Parameter:
    """`--name`, whose value goes to the mode as the keyword of that name."""
    return _parameter(name, Annotated[kind, typer.Option(help=purpose, **settings)], default)


def closing_options(seeded: str, written: str = "") -> list[Parameter]:
    """`--seed`, `--out` and `--json`."""
    out = Annotated[Path | None, folder_option(f"Folder for {written}report.html, result.nc and result.csv.")]
    return [option("seed", int, f"For {seeded}.", 0, min=0), _parameter("out", out), _parameter("as_json", Json, False)]


@dataclass(frozen=True)
class Mode:
    """`run(inputs, **options)` does the work, and its docstring is the help. `about` says what the `inputs` are."""

    name: str
    inputs: str
    about: str
    options: Sequence[Parameter]
    run: Callable[..., None]

    @property
    def keywords(self) -> list[str]:
        return [each.name for each in self.options]

    def help(self, command_path: str) -> str:
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        app.command(help=f"{getdoc(self.run)}\n\n{self.inputs}: {self.about}")(_declared(lambda: None, self.options))
        command = typer.main.get_command(app)
        return command.get_help(typer.Context(command, info_name=f"{command_path} {self.name} {self.inputs}"))


@dataclass(frozen=True)
class Modes:
    """`guess` takes the inputs, and the names of the options that were typed."""

    modes: Sequence[Mode]
    guess: Callable[[list[Path], Collection[str]], Mode]

    def command(self, function: Callable[..., None]) -> Callable[..., None]:
        """Give a command's function every mode's options, in place of its `**options`."""
        own = [each for each in signature(function).parameters.values() if each.kind is not each.VAR_KEYWORD]
        options = {each.name: each for mode in self.modes for each in mode.options}
        vars(function)["modes"] = self
        return _declared(function, [*own, *options.values()])

    def chosen(self, inputs: list[Path], typed: Collection[str]) -> tuple[Mode, list[Path]]:
        """The mode, and the inputs without its name. A run, a table or a checkpoint may be called as a mode is."""
        for mode in self.modes:
            if inputs and str(word := inputs[0]) == mode.name:
                is_input = word.is_file() or is_run(word) or (is_checkpoint(word) and len(inputs) == 2)
                if not is_input:
                    return mode, inputs[1:]
        return self.guess(inputs, typed), inputs

    def run(self, call: typer.Context, inputs: list[Path], options: dict[str, Any]) -> None:
        flags = typed_flags(call, options)
        mode, inputs = self.chosen(inputs, flags)
        if not inputs:
            raise InputError(f"Give {mode.inputs} too. See: {call.command_path} {mode.name} --help")
        foreign_flags = [flag for name, flag in flags.items() if name not in mode.keywords]
        refuse(foreign_flags, f"with {mode.name}")
        mode.run(inputs, **{name: options[name] for name in mode.keywords})


class Command(TyperCommand):
    """If its function has modes, `--help` is that of the mode which the rest of the line is in, or else lists them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        modes: Modes | None = getattr(self.callback, "modes", None)
        if modes is None or "--help" not in args:
            return super().parse_args(ctx, args)
        rest = self.make_context(ctx.info_name, [each for each in args if each != "--help"], resilient_parsing=True)
        given = (rest.params.get(each.name or "") for each in self.params if each.param_type_name == "argument")
        inputs = [Path(word) for each in given if each for word in (each if isinstance(each, list | tuple) else [each])]
        flags = typed_flags(rest, [name for mode in modes.modes for name in mode.keywords])
        typer.echo(modes.chosen(inputs, flags)[0].help(ctx.command_path) if inputs else self._overview(ctx, modes))
        raise typer.Exit

    def _overview(self, ctx: Any, modes: Modes) -> str:
        page = ctx.make_formatter()
        page.write_usage(ctx.command_path, "[MODE] INPUT... [OPTIONS]")
        self.format_help_text(ctx, page)
        with page.section("Modes"):
            page.write_dl([(f"{mode.name} {mode.inputs}", mode.about) for mode in modes.modes])
        page.write_paragraph()
        page.write_text(
            f"Without MODE, it is told from the inputs. For a mode's options: {ctx.command_path} MODE --help"
        )
        return page.getvalue().rstrip()


def is_run(path: Path) -> bool:
    return (path / "manifest.json").exists()


def is_checkpoint(path: Path) -> bool:
    """Whether a folder looks like one, so that a forgotten option can be named."""
    marks = ("config.json", "adapter_config.json", "checkpoint-*/*config.json")
    return path.is_dir() and any(any(path.glob(mark)) for mark in marks) and not is_run(path)


def _parameter(name: str, annotation: Any, default: Any = None) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _declared(function: Callable[..., None], parameters: Sequence[Parameter]) -> Callable[..., None]:
    """Typer reads a command's options from its function's signature."""
    vars(function)["__signature__"] = Signature(parameters)
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    return function
