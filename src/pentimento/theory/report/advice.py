"""What to run after a simulation, a search for a schedule or a data-mixing run."""

import math

import xarray as xr

from pentimento.common.commands import format_option, vary_command
from pentimento.common.results import get_settings

# The paper's effect on mixed images is small, and needs about this many seeds.
_SEEDS_FOR_MIXING = 200
# The time of the sgd engine grows with the steps, and so with the input dimension.
_MAX_DIM_FOR_SGD = 10_000


def advise_on_simulation(result: xr.Dataset) -> str:
    """Suggest a second task if there is none, then replay, then EWC, and then a check by SGD."""
    settings = get_settings(result)
    if result.sizes["task"] == 1:
        advice = "Add a second task, to see how learning it affects the first"
        if settings.get("start") == "given":
            return f"{advice}. Give the start a second teacher, and set tasks=2."
        return _suggest(result, advice, "simulate", {"set": "tasks=2"}, "Experiment(tasks=2)")
    used = {name for name in ("replay_period", "ewc") if name in settings.get("sweep", {}) or settings.get(name)}
    if not used:
        advice = "See how much replay reduces the forgetting"
        python = "sweep=dict(replay_period=[1, 10, 100])"
        return _suggest(result, advice, "simulate", {"replay_period": "none,1,10,100"}, python)
    if used == {"replay_period"}:
        advice = "See how much EWC reduces the forgetting, without replay"
        python = "sweep=dict(ewc=[0, 0.1, 1]) and no replay_period"
        return _suggest(result, advice, "simulate", {"replay_period": "none", "ewc": "0,0.1,1"}, python)
    has_equal_variances = settings.get("input_similarity") == 1 and not settings.get("input_variances")
    if settings.get("engine") == "ode" and has_equal_variances and settings.get("dim", math.inf) <= _MAX_DIM_FOR_SGD:
        advice = "Check the ODE against SGD. Single seeds can differ much, so compare means over seeds"
        return _suggest(result, advice, "simulate", {"engine": "sgd"}, "engine='sgd'")
    return "To search for the best schedule of replay and learning rate, use --optimise (pentimento.optimise)."


def advise_on_schedule(result: xr.Dataset) -> str:
    """Suggest the same search with another budget."""
    budget = get_settings(result)["budget"]
    advice = "See how the result depends on the replay budget"
    other = f"{budget / 2 or 0.05:g}"
    return _suggest(result, advice, "simulate", {"budget": other}, f"budget={other}")


def advise_on_mixing(result: xr.Dataset) -> str:
    """Suggest more seeds, or with enough of them random pairing."""
    if result.sizes["seed"] < _SEEDS_FOR_MIXING:
        advice = f"The peak in forgetting at intermediate α is small, and needs about {_SEEDS_FOR_MIXING} seeds to show"
        seeds = str(_SEEDS_FOR_MIXING)
        return _suggest(result, advice, "mix", {"seeds": seeds}, f"MixingSettings(seeds={seeds})")
    if get_settings(result).get("pairing") == "random":
        return "Compare values of α within each seed, since they share the seed's initial weights and example order."
    advice = "See how the result depends on which examples are blended"
    return _suggest(result, advice, "mix", {"pairing": "random"}, "MixingSettings(pairing='random')")


def _suggest(result: xr.Dataset, advice: str, command: str, options: dict[str, str], python: str) -> str:
    """Follow `advice` with the user's own command and the changed `options`; or, for a Python call, with `python`."""
    if "arguments" not in result.attrs:
        return f"{advice}. Repeat the call with {python}."
    if "out" in result.attrs:  # The new folder is named after the change, so that it replaces nothing.
        changed_option = list(options)[-1].replace("_", "-")
        options = options | {"out": f"{result.attrs['out']}-{changed_option}"}
    changes = [format_option(name, value) for name, value in options.items()]
    return f"{advice}:\n{vary_command(command, result.attrs['arguments'], *changes)}"
