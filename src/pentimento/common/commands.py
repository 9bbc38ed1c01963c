"""Writing the shell commands with which reports end, so that they can be pasted."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence


def format_path(path: object) -> str:
    """Keep a path that begins with a hyphen from being read as an option."""
    text = str(path)
    return f"./{text}" if text.startswith("-") else text


def format_option(name: str, value: object) -> list[str]:
    """Convert a keyword argument to the words of its option. The option is repeated for each item of a collection."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    words = []
    for item in value if isinstance(value, list | tuple) else [value]:
        words += [f"--{flag}", str(item)]
    return words


def format_command(command: str, paths: Iterable[object], options: Mapping[str, object]) -> str:
    """Write `pentimento COMMAND PATH... OPTIONS`, quoted for a shell. `options` are keyword arguments."""
    words = ["pentimento", command, *map(format_path, paths)]
    for name, value in options.items():
        words += format_option(name, value)
    return shlex.join(words)


def vary_command(command: str, typed_arguments: str, *changes: Sequence[str]) -> str:
    """Write the command that the user typed, with some arguments added or replaced.

    Args:
        command: The subcommand.
        typed_arguments: The attribute `arguments` of its result, which is a JSON list with each argument's words.
        changes: The words of each new argument, such as ["--seeds", "200"].
    """
    replaced = {_name_setting(argument) for argument in changes}
    kept = [argument for argument in json.loads(typed_arguments) if _name_setting(argument) not in replaced]
    words = ["pentimento", command]
    for argument in [*kept, *changes]:
        words += argument
    return shlex.join(words)


def _name_setting(argument: Sequence[str]) -> str:
    """Name the setting that an argument gives, either by its own option or by --set."""
    name = argument[1].partition("=")[0].strip() if argument[0] == "--set" else argument[0].removeprefix("--")
    return name.replace("-", "_")
