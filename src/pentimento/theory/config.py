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
from pentimento.theory.given import read_start

_OF_THE_RUN = ("engine", "seed", "seeds", "start", "mark_diverged")
_EITHER = ({"time", "steps"}, {"seed", "seeds"})
_SIMILARITIES = [tenths / 10 for tenths in range(11)]
_MOST_RANKED = 6


def read_config(path: Path) -> dict[str, Any]:
    """The content of a TOML file, with its names checked and `start` found relative to the file."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from error
    if not content:
        raise InputError(f"{path} holds no settings. To run the defaults, leave the file out.")
    check_version(path, content.pop("format_version", 1), 1)
    # A stored file may name a sampler for the `sgd` engine, which has only one.
    if content.pop("sampler", "box-muller") != "box-muller":
        logging.getLogger("pentimento").warning(
            "%s: sampler is ignored. Examples come from the same distribution, but a seed gives other ones.", path
        )
    check_names(content, str(path), [*SETTINGS, *_OF_THE_RUN, "sweep"])
    if not isinstance(sweep := content.get("sweep", {}), dict):
        raise InputError(f"{path}: sweep must be a table, [sweep], with a list of values for each setting.")
    for name, values in sweep.items():
        if name in _OF_THE_RUN or (name in SETTINGS and not isinstance(values, list)):
            raise InputError(f"{path}: {name} = {values!r} cannot be swept. Move it above [sweep].")
        if name in content:
            raise InputError(f"{path}: {name} is both set and swept. Keep one.")
    check_names(sweep, f"{path}, [sweep]")
    if "start" in content:
        content["start"] = path.parent / str(content["start"])
    return content


def parse_values(name: str, text: str) -> list[Any]:
    """Comma-separated values: numbers, true, false, none, bare words, or [lists] as in TOML."""
    if "[" in text:
        try:
            return tomllib.loads(f"values = [{text}]")["values"]
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"Cannot read {text!r} as values for {name}: {error}") from error

    def value(word: str) -> Any:
        for kind in (int, float):
            try:
                return kind(word)
            except ValueError:
                continue
        return {"true": True, "false": False, "none": None}.get(word.lower(), word)

    return [value(word.strip()) for word in text.split(",")]


def arguments_of(config: Mapping[str, Any], typed: Mapping[str, list[Any]], rank_orders: bool = True) -> dict[str, Any]:
    """The arguments of `simulate` for a file's content and the flags that override it.

    A flag with several values is swept. If nothing gives a similarity, it is swept from 0 to 1. With a matrix
    of similarities for a few tasks, every order is run unless one is given.
    """
    check_names(typed, "--set", [*SETTINGS, *_OF_THE_RUN])
    replaced = set(typed).union(*(names for names in _EITHER if names & typed.keys()))
    settings = {name: value for name, value in config.items() if name not in replaced}
    sweep = {name: values for name, values in settings.pop("sweep", {}).items() if name not in replaced}
    for name, values in typed.items():
        if name in ("seed", "horizons", "order") and not isinstance(values[0], list):
            settings[name] = values
        elif len(values) == 1:
            settings[name] = values[0]
        elif name in _OF_THE_RUN:
            raise InputError(f"{name} takes one value, not {len(values)}.")
        else:
            sweep[name] = values
    for names in _EITHER:
        if names <= {*settings, *sweep}:
            raise InputError(f"Give {' or '.join(sorted(names))}, not both.")
    if "seed" in settings:
        seed = settings.pop("seed")
        settings["seeds"] = seed if isinstance(seed, list) else [seed]
    run = {name: settings.pop(name) for name in _OF_THE_RUN if name in settings}
    if isinstance(settings.get("similarity"), list) or ("similarity" in settings and "start" in run):
        similarity = settings.pop("similarity")
        sweep["similarity"] = similarity if isinstance(similarity, list) else [similarity]
    if "start" in run:
        run["start"], sizes = read_start(str(run["start"]))
        for name, size in sizes.items():
            if settings.setdefault(name, size) != size:
                raise InputError(f"The start fixes {name} at {size}, so it cannot also be {settings[name]}.")
    if isinstance(matrix := settings.get("similarities"), list):
        tasks = settings.setdefault("tasks", len(matrix))
        if rank_orders and "order" not in settings and 3 <= len(matrix) == tasks <= _MOST_RANKED:
            sweep.setdefault("order", [list(order) for order in permutations(range(1, tasks + 1))])
    fixed = {"similarity", "similarities"} & {*settings, *sweep} or "teachers" in run.get("start", ())
    if not fixed and settings.get("tasks") != 1:
        sweep["similarity"] = _SIMILARITIES
    first = {name: values[0] for name, values in sweep.items() if values}
    return {"experiment": Experiment(**(settings | first)), "sweep": sweep, **run}
