"""The command with which a report ends. It has the user's own paths and options, so that it can be pasted."""

import json
from collections.abc import Sequence
from typing import TypeAlias

import xarray as xr

from pentimento.common.report import Block

Options: TypeAlias = dict[str, bool | list[str]]
"""A command's options by their Python names. A switch has a truth value, and any other option its values."""

_DATA_OPTIONS = ("old_data", "new_data", "questions")


def get_command_options(result: xr.Dataset) -> Options:
    """Return the options that the user gave, with the data first. Results of earlier releases have none."""
    stored = json.loads(result.attrs.get("command_options", "{}"))
    names = dict.fromkeys([*_DATA_OPTIONS, *stored])
    return {name: stored[name] for name in names if stored.get(name, []) != []}


def advise(purpose: str, command: str, missing: Sequence[str] = ()) -> list[Block]:
    """End a report with a command.

    Args:
        purpose: The advice, up to the words "run this command".
        command: It stands on a line of its own.
        missing: The options whose paths are not known, in words.
    """
    addition = f", adding {' and '.join(missing)}" if missing else ""
    return [f"{purpose}, run this command{addition}:\n{command}"]
