"""A command with several modes. Each has its own options and its own help, and no option is silently ignored.

The first argument may name the mode. Without it the inputs decide it, so every mode's options are parsed.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature, getdoc, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from pentimento.cli.common import Json, folder_option, get_typed_flags, refuse
from pentimento.common import InputError


def option(name: str, kind: Any, purpose: str, default: Any = None, **settings: Any) -> Parameter:
    """Declare `--name`, whose value goes to the mode as the keyword of that name."""
    return _make_parameter(name, Annotated[kind, typer.Option(help=purpose, **settings)], default)


def declare_output_options(seeded: str, written: str = "") -> list[Parameter]:
    """Declare `--seed`, `--out` and `--json`. The help says what is `seeded`, and what else is `written`."""
    out = Annotated[Path | None, folder_option(f"The folder for {written}report.html, result.nc and result.csv.")]
    return [
        option("seed", int, f"The random seed for {seeded}.", 0, min=0),
        _make_parameter("out", out),
        _make_parameter("as_json", Json, False),
    ]


@dataclass(frozen=True)
class Mode:
    """One mode of a command.

    Attributes:
        name: The word that names it on the command line.
        inputs: Its arguments, as the usage line writes them.
        about: What those arguments are.
        options: Its options.
        run: Called as `run(inputs, **options)` to do the work. Its docstring is the help.
    """

    name: str
    inputs: str
    about: str
    options: Sequence[Parameter]
    run: Callable[..., None]

    @property
    def option_names(self) -> list[str]:
        """The keywords that `run` takes."""
        return [parameter.name for parameter in self.options]

    def format_help(self, command_path: str) -> str:
        """Write the help of a command that has only this mode's options."""
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        placeholder = _set_signature(lambda: None, self.options)
        app.command(help=f"{getdoc(self.run)}\n\n{self.inputs}: {self.about}")(placeholder)
        command = typer.main.get_command(app)
        return command.get_help(typer.Context(command, info_name=f"{command_path} {self.name} {self.inputs}"))


@dataclass(frozen=True)
class Modes:
    """The modes of one command. Where none is named, `guess` picks one from the inputs and the typed options' names."""

    modes: Sequence[Mode]
    guess: Callable[[list[Path], Collection[str]], Mode]

    @property
    def options(self) -> dict[str, Parameter]:
        """Every mode's options, by name."""
        return {parameter.name: parameter for mode in self.modes for parameter in mode.options}

    def command(self, function: Callable[..., None]) -> Callable[..., None]:
        """Give a command's function every mode's options, in place of its `**options`.

        The function must take its arguments as a list called `inputs`.
        """
        parameters = signature(function).parameters.values()
        own_parameters = [parameter for parameter in parameters if parameter.kind is not Parameter.VAR_KEYWORD]
        vars(function)["modes"] = self
        return _set_signature(function, [*own_parameters, *self.options.values()])

    def choose(self, inputs: list[Path], typed: Collection[str]) -> tuple[Mode, list[Path]]:
        """Return the mode, and the inputs without its name."""
        for mode in self.modes:
            if inputs and str(inputs[0]) == mode.name and not _starts_with_real_input(inputs):
                return mode, inputs[1:]
        return self.guess(inputs, typed), inputs

    def run(self, call: typer.Context, words: list[str], options: dict[str, Any]) -> None:
        """Choose the mode, refuse the options of any other, and run it."""
        for word in words:  # As a path, ./name would lose its dot, and could then be taken for a model on the Hub.
            if word.startswith("./") and not Path(word).exists():
                raise InputError(f"There is no file or folder {word}.")
        flags = get_typed_flags(call, options)
        mode, inputs = self.choose([Path(word) for word in words], flags)
        if not inputs:
            raise InputError(
                f"The inputs {mode.inputs} are missing. For help, run: {call.command_path} {mode.name} --help"
            )
        foreign_flags = [flag for name, flag in flags.items() if name not in mode.option_names]
        refuse(foreign_flags, f"with {mode.name}")
        mode.run(inputs, **{name: options[name] for name in mode.option_names})


class Command(TyperCommand):
    """A command whose `--help`, if it has modes, is that of the mode of the rest of the line, or else lists them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        modes: Modes | None = getattr(self.callback, "modes", None)
        if modes is None or "--help" not in args:
            return super().parse_args(ctx, args)
        other_args = [arg for arg in args if arg != "--help"]
        parsed = self.make_context(ctx.info_name, other_args, resilient_parsing=True)
        inputs = [Path(word) for word in parsed.params.get("inputs") or ()]
        if inputs:
            mode, _ = modes.choose(inputs, get_typed_flags(parsed, modes.options))
            typer.echo(mode.format_help(ctx.command_path))
        else:
            typer.echo(self._format_overview(ctx, modes))
        raise typer.Exit

    def _format_overview(self, ctx: Any, modes: Modes) -> str:
        page = ctx.make_formatter()
        page.write_usage(ctx.command_path, "[MODE] INPUT... [OPTIONS]")
        self.format_help_text(ctx, page)
        with page.section("Modes"):
            page.write_dl([(f"{mode.name} {mode.inputs}", mode.about) for mode in modes.modes])
        page.write_paragraph()
        page.write_text("If you leave out MODE, it is inferred from the inputs. To see the options of a mode, run:")
        for mode in modes.modes:
            page.write(f"  {ctx.command_path} {mode.name} --help\n")
        return page.getvalue().rstrip()


def _starts_with_real_input(inputs: list[Path]) -> bool:
    """Tell whether the first word is a table, a run or a checkpoint, which may be called as a mode is."""
    first = inputs[0]
    return first.is_file() or is_run(first) or (is_checkpoint(first) and len(inputs) == 2)


def is_run(path: Path) -> bool:
    """Tell whether a folder is a recorder's."""
    return (path / "manifest.json").exists()


def is_checkpoint(path: Path) -> bool:
    """Tell whether a folder looks like a checkpoint, so that a forgotten option can be named."""
    patterns = ("config.json", "adapter_config.json", "checkpoint-*/*config.json", "v*/checkpoint-*/*config.json")
    return path.is_dir() and any(any(path.glob(pattern)) for pattern in patterns) and not is_run(path)


def _make_parameter(name: str, annotation: Any, default: Any = None) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _set_signature(function: Callable[..., None], parameters: Sequence[Parameter]) -> Callable[..., None]:
    """Give a function these parameters, since Typer reads a command's options from its function's signature."""
    vars(function)["__signature__"] = Signature(parameters)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function
