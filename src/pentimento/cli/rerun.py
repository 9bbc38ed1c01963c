"""The arguments that a command was given, stored in its result so that the report can suggest a variation."""

import json
from pathlib import Path
from typing import Any

from pentimento.cli.common import get_typed_flags
from pentimento.common.commands import format_path

# A suggested command must not overwrite this one's output.
_OUTPUT_OPTIONS = ("out", "as_json")


def record_arguments(call: Any) -> dict[str, str]:
    """Return the attribute `arguments`: a JSON list with the words of each argument that the user typed.

    If the command has an output folder, that is the attribute `out`.
    """
    typed = get_typed_flags(call, call.params)
    arguments = []
    for parameter in call.command.params:
        if parameter.name not in typed or parameter.name in _OUTPUT_OPTIONS:
            continue
        value = call.params[parameter.name]
        if parameter.param_type_name == "argument":
            arguments.append([format_path(value)])
        elif isinstance(value, bool):
            arguments.append(parameter.opts[:1] if value else parameter.secondary_opts[:1])
        else:
            values = value if parameter.multiple else [value]
            arguments += [[parameter.opts[0], str(item)] for item in values]
    out = {"out": str(Path(call.params["out"]))} if call.params.get("out") else {}
    return {"arguments": json.dumps(arguments)} | out
