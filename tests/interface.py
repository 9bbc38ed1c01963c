"""The public interface as it is now, in the form of `promised.toml`."""

import ast
import inspect
from pathlib import Path

import typer.main

import pentimento
from pentimento.cli.main import app
from pentimento.integrations.lightning import RecorderCallback


def calls():
    """Each public call's arguments in order, as `name` or `name=default`, with `*` before those that need a keyword."""
    found = {
        name: getattr(pentimento, name) for name in pentimento.__all__ if name not in ("InputError", "__version__")
    }
    for owner in (pentimento.Recorder, pentimento.Realigner):
        found |= {f"{owner.__name__}.{name}": each for name, each in vars(owner).items() if not name.startswith("_")}
    found |= {"RecorderCallback": RecorderCallback, "RecorderCallback.set_task": RecorderCallback.set_task}
    found["RecorderPlugin"] = avalanche_constructor()
    return {name: arguments(getattr(each, "fget", each)) for name, each in found.items()}


def avalanche_constructor():
    """The plugin's `__init__` without its body, since Avalanche is too heavy to install for every test run."""
    source = Path(pentimento.__file__).parent / "integrations/avalanche.py"
    (plugin,) = [node for node in ast.parse(source.read_text()).body if getattr(node, "name", "") == "RecorderPlugin"]
    (constructor,) = [node for node in plugin.body if getattr(node, "name", "") == "__init__"]
    for node in ast.walk(constructor.args):
        node.annotation = None
    return eval(f"lambda {ast.unparse(constructor.args)}: None")


def arguments(function):
    listed = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in listed:
            listed.append("*")
        if each.name != "self":
            listed.append(each.name if each.default is each.empty else f"{each.name}={each.default!r}")
    return listed


def commands():
    """Each command's arguments and options, with every spelling and the default."""
    return {
        name: [
            "/".join(each.opts + each.secondary_opts) + ("" if each.required else f"={each.default}")
            for each in command.params
        ]
        for name, command in typer.main.get_command(app).commands.items()
    }
