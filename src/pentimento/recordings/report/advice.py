"""What to do after a diagnosis or a repair of recordings, as a command with the user's own paths and options."""

import json
import shlex
from pathlib import Path

import xarray as xr

from pentimento.common.results import get_settings

# Settings at these values need no option.
_DEFAULTS = {"objective": "classification", "undetected": "missing", "blocks": 5, "seed": 0, "exemplars": 0}
# These switches have a --no- form, which differs from leaving them out.
_NEGATABLE = ("scale_channels", "merge_spellings")
# These options are repeated for each value. Other lists are joined by commas.
_REPEATED = ("where", "cells_where")


def advise_on_diagnosis(result: xr.Dataset) -> str:
    """Recommend recalibration if some day is significantly misaligned."""
    if not (result["split_low"].sel(part="misalignment") > 0).any():
        return "No day shows significant misalignment, so keep using the reference decoder."
    advice = "Recalibrate the decoder for each later day, with one labelled trial per stimulus and day"
    last_days = (result.day != "").sum("session") - 1
    if (result.reference == last_days).any():
        return f"{advice}. Recalibration goes forward in time, so choose an earlier reference day for it."
    if "inputs" not in result.attrs:
        return f"{advice}. Call pentimento.repair_trials with the same table and keywords, and exemplars=1."
    return f"{advice}:\n{_format_repair_command(result, exemplars=1)}"


def advise_on_repair(result: xr.Dataset) -> str:
    """Say how to apply the decoders, or how to save them if they were not saved."""
    advice = ""
    if not get_settings(result)["exemplars"]:
        advice = "One labelled trial per stimulus and day (--exemplars 1) usually works much better than none. "
    if "inputs" not in result.attrs:
        return f"{advice}Apply the decoders to new trials with pentimento.decode_trials(result, new_trials)."
    if "out" not in result.attrs:
        return f"{advice}To save the decoders for pentimento decode, run:\n{_format_repair_command(result)}"

    out = _format_path(result.attrs["out"])
    words = ["pentimento", "decode", out, *_list_inputs(result)]
    has_decoder = result.bias.notnull().any("output")
    if (~has_decoder & (result.day != "")).any():
        words += ["--day", "latest"]
    words += ["--out", str(Path(out, "predictions"))]
    return (
        f"{advice}Apply the decoders. This decodes the same trials, so replace them with your new ones:\n"
        f"{shlex.join(words)}"
    )


def _format_repair_command(result: xr.Dataset, **changes: object) -> str:
    """Write the command that repairs the same files with the same options, and saves the decoders."""
    words = ["pentimento", "repair", "recordings", *_list_inputs(result)]
    for name, value in (get_settings(result) | changes).items():
        words += _format_option(name, value)
    out = Path(result.attrs.get("out", ""), "decoders")
    return shlex.join([*words, "--out", _format_path(str(out))])


def _format_option(name: str, value: object) -> list[str]:
    """Convert a stored setting to the words of its option."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        if value:
            return [f"--{flag}"]
        return [f"--no-{flag}"] if name in _NEGATABLE else []
    if value in (None, [], _DEFAULTS.get(name)):
        return []
    if not isinstance(value, list):
        return [f"--{flag}", str(value)]
    if name in _REPEATED:
        return [word for item in value for word in (f"--{flag}", item)]
    if name == "window":
        return [f"--{flag}", *map(str, value)]
    return [f"--{flag}", ",".join(map(str, value))]


def _list_inputs(result: xr.Dataset) -> list[str]:
    return [_format_path(path) for path in json.loads(result.attrs["inputs"])]


def _format_path(path: str) -> str:
    """Keep a path that begins with a hyphen from being read as an option."""
    return f"./{path}" if path.startswith("-") else path
