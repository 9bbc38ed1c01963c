"""Settings as people type them: in a TOML file, or as text on the command line."""

import logging
import tomllib
from collections.abc import Mapping
from itertools import permutations
from pathlib import Path
from typing import Any

from pentimento.common import InputError
from pentimento.common.errors import check_version
from pentimento.theory.experiment import SETTINGS, Experiment, check_names
from pentimento.theory.user_start import read_start

FORMAT_VERSION = 1
_CALL_OPTIONS = ("engine", "seed", "seeds", "start", "mark_diverged")
"""The names that go to `simulate` itself and not to the `Experiment`, and so cannot be swept."""
_COMMAND_OPTIONS = ("workers", "scheduler", "store", "out", "optimise", "budget", "pieces")
"""Options of the command that a settings file cannot hold."""
_ALTERNATIVES = ({"time", "steps"}, {"seed", "seeds"})
"""Pairs of names for one thing. A flag for either overrides both in the file."""
_LIST_SETTINGS = ("seed", "horizons", "order")
"""For these, several values after a flag are one list, and not a sweep."""
_DEFAULT_SIMILARITIES = [tenths / 10 for tenths in range(11)]
_MAX_RANKED_TASKS = 6
"""Up to this many tasks, every order is run. That is 720 of them."""


def read_config(path: Path) -> dict[str, Any]:
    """Read a TOML file, check its names, and find its `start` relative to the file."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from error
    if not content:
        raise InputError(f"{path} holds no settings. To run the defaults, leave the file out.")
    check_version(path, content.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    # A stored file may name a sampler for the `sgd` engine, which has only one.
    if content.pop("sampler", "box-muller") != "box-muller":
        logging.getLogger("pentimento").warning(
            "%s: sampler is ignored. Examples come from the same distribution, but a given seed now draws different "
            "ones.",
            path,
        )
    for name in _COMMAND_OPTIONS:
        if name in content:
            raise InputError(f"{path}: {name} is not a setting of the experiment. Give it as the option --{name}.")
    check_names(content, str(path), [*SETTINGS, *_CALL_OPTIONS, "sweep"])
    _check_sweep_table(content, path)
    if "start" in content:
        content["start"] = path.parent / str(content["start"])
    return content


def parse_values(name: str, text: str) -> list[Any]:
    """Parse comma-separated values: numbers, true, false, none, bare words, or [lists] as in TOML."""
    if "[" not in text:
        return [_parse_word(word.strip()) for word in text.split(",")]
    try:
        return tomllib.loads(f"values = [{text}]")["values"]
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"Cannot read {text!r} as values for {name}: {error}") from error


def build_arguments(
    config: Mapping[str, Any], flags: Mapping[str, list[Any]], rank_orders: bool = True
) -> dict[str, Any]:
    """Build the arguments of `simulate` from a file's content and the flags that override it.

    A flag with several values is swept. If nothing gives a similarity, it is swept from 0 to 1. With a matrix
    of similarities for a few tasks, every order is run unless one is given, or `rank_orders` is false.
    """
    check_names(flags, "--set", [*SETTINGS, *_CALL_OPTIONS])
    settings, sweep = _override(config, flags)
    if "seed" in settings:
        settings["seeds"] = _as_list(settings.pop("seed"))
    options = {name: settings.pop(name) for name in _CALL_OPTIONS if name in settings}

    # Beside a start, a similarity is swept even if it is one value, so that it is checked although it is the default.
    if "similarity" in settings and (isinstance(settings["similarity"], list) or "start" in options):
        sweep["similarity"] = _as_list(settings.pop("similarity"))
    if "start" in options:
        options["start"], sizes = read_start(str(options["start"]))
        for name, size in sizes.items():
            if settings.setdefault(name, size) != size:
                raise InputError(f"The start fixes {name} at {size}, so it cannot also be {settings[name]}.")

    matrix = settings.get("similarities")
    if isinstance(matrix, list):
        n_tasks = settings.setdefault("tasks", len(matrix))
        if rank_orders and "order" not in settings and 3 <= len(matrix) == n_tasks <= _MAX_RANKED_TASKS:
            sweep.setdefault("order", [list(order) for order in permutations(range(1, n_tasks + 1))])

    names_similarity = bool({"similarity", "similarities"} & {*settings, *sweep})
    starts_with_teachers = "teachers" in options.get("start", ())
    if not names_similarity and not starts_with_teachers and settings.get("tasks") != 1:
        sweep["similarity"] = _DEFAULT_SIMILARITIES

    first_values = {name: values[0] for name, values in sweep.items() if values}
    for name, values in sweep.items():
        for value in values[1:]:
            Experiment(**(settings | first_values | {name: value}))  # Refuse a bad value before an engine is loaded.
    return {"experiment": Experiment(**(settings | first_values)), "sweep": sweep, **options}


def _check_sweep_table(content: Mapping[str, Any], path: Path) -> None:
    sweep = content.get("sweep", {})
    if not isinstance(sweep, dict):
        raise InputError(f"{path}: sweep must be a table, [sweep], with a list of values for each setting.")
    for name, values in sweep.items():
        if name in _CALL_OPTIONS or (name in SETTINGS and not isinstance(values, list)):
            raise InputError(f"{path}: {name} = {values!r} cannot be swept. Move it above [sweep].")
        if name in content:
            raise InputError(f"{path}: {name} is both set and swept. Keep one.")
    check_names(sweep, f"{path}, [sweep]")


def _parse_word(word: str) -> Any:
    for number_type in (int, float):
        try:
            return number_type(word)
        except ValueError:
            continue
    return {"true": True, "false": False, "none": None}.get(word.lower(), word)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _override(config: Mapping[str, Any], flags: Mapping[str, list[Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Lay the flags over the file's content, and return the single settings and the swept ones."""
    overridden = set(flags)
    for alternatives in _ALTERNATIVES:
        if alternatives & flags.keys():
            overridden |= alternatives
    settings = {name: value for name, value in config.items() if name not in overridden}
    sweep = {name: values for name, values in settings.pop("sweep", {}).items() if name not in overridden}

    for name, values in flags.items():
        if name in _LIST_SETTINGS and not isinstance(values[0], list):
            settings[name] = values
        elif len(values) == 1:
            settings[name] = values[0]
        elif name in _CALL_OPTIONS:
            raise InputError(f"{name} takes one value, not {len(values)}. Run the command once for each.")
        else:
            sweep[name] = values
    for alternatives in _ALTERNATIVES:
        if alternatives <= {*settings, *sweep}:
            raise InputError(f"Give {' or '.join(sorted(alternatives))}, not both.")
    return settings, sweep
