"""What to do after a diagnosis or a repair of recordings, as a command with the user's own paths and options."""

import json
import shlex
from pathlib import Path

import xarray as xr

from pentimento.common.commands import format_command, format_option, format_path
from pentimento.common.results import get_settings
from pentimento.recordings.notices import TRIALS_TO_VALIDATE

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
    if (result.way != "").any() and result.way.isin(["old", ""]).all():
        return _advise_without_new_decoder(result)
    advice = ""
    if not get_settings(result)["exemplars"] and result.scored_trials.median() >= TRIALS_TO_VALIDATE:
        advice = "One labelled trial per stimulus and day (--exemplars 1) usually works much better than none. "
    if "inputs" not in result.attrs:
        return f"{advice}Apply the decoders to new trials with pentimento.decode_trials(result, new_trials)."
    if "out" not in result.attrs:
        return f"{advice}To save the decoders for pentimento decode, run:\n{_format_repair_command(result)}"

    out = Path(result.attrs["out"])
    options = {}
    has_decoder = result.bias.notnull().any("output")
    if (~has_decoder & (result.day != "")).any():
        options["day"] = "latest"
    options["out"] = str(out / "predictions")
    command = format_command("decode", [out, *_list_inputs(result)], options)
    return f"{advice}Apply the decoders. This decodes the same trials, so replace them with your new ones:\n{command}"


def _advise_without_new_decoder(result: xr.Dataset) -> str:
    """Say what to try when every day has kept the reference decoder."""
    settings = get_settings(result)
    if result.scored_trials.median() < TRIALS_TO_VALIDATE and not settings.get("allow_unchecked"):
        advice = (
            f"Label about {TRIALS_TO_VALIDATE} more trials a day, so that new decoders can be validated. Or save them "
            "without validation, at the risk that they are worse"
        )
        keyword = "allow_unchecked"
        value: bool | int = True
    else:
        advice = "Keep using the reference decoder, or try more labelled trials for calibration"
        keyword = "exemplars"
        value = max(2 * settings["exemplars"], 1)
    if "inputs" not in result.attrs:
        return f"{advice}. To do so, repeat the call with {keyword}={value}."
    return f"{advice}:\n{_format_repair_command(result, **{keyword: value})}"


def _format_repair_command(result: xr.Dataset, **changes: object) -> str:
    """Write the command that repairs the same files with the same options, and saves the decoders."""
    words = ["pentimento", "repair", "recordings", *_list_inputs(result)]
    for name, value in (get_settings(result) | changes).items():
        words += _format_setting(name, value)
    out = Path(result.attrs.get("out", ""), "decoders")
    return shlex.join([*words, "--out", format_path(out)])


def _format_setting(name: str, value: object) -> list[str]:
    """Convert a stored setting to the words of its option, or to none if it has its default value."""
    if value is False and name not in _NEGATABLE:
        return []
    if value in (None, [], _DEFAULTS.get(name)):
        return []
    if isinstance(value, list) and name == "window":
        return ["--window", *map(str, value)]
    if isinstance(value, list) and name not in _REPEATED:
        value = ",".join(map(str, value))
    return format_option(name, value)


def _list_inputs(result: xr.Dataset) -> list[str]:
    return [format_path(path) for path in json.loads(result.attrs["inputs"])]
