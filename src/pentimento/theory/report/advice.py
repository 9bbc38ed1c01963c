"""What to run after a simulation, a search for a schedule or a data-mixing run."""

import xarray as xr

from pentimento.common.commands import vary_command
from pentimento.common.results import get_settings

# The paper's effect on mixed images is small, and needs about this many seeds.
_SEEDS_FOR_MIXING = 200


def advise_on_simulation(result: xr.Dataset) -> str:
    """Suggest a second task if there is none, or else a remedy that has not been tried."""
    settings = get_settings(result)
    if result.sizes["task"] == 1:
        advice = "Add a second task, to see how learning it affects the first"
        if settings.get("start") == "given":
            return f"{advice}. Give the start a second teacher, and set tasks=2."
        return _suggest(result, advice, "simulate", ["--set", "tasks=2"], "Experiment(tasks=2)")
    swept = settings.get("sweep", {})
    for name, remedy, values in (("replay_period", "replay", [1, 10, 100]), ("ewc", "EWC", [0, 0.1, 1])):
        if name not in swept and not settings.get(name):
            option = [f"--{name.replace('_', '-')}", ",".join(map(str, values))]
            advice = f"See how much {remedy} reduces the forgetting"
            return _suggest(result, advice, "simulate", option, f"sweep=dict({name}={values})")
    return "To search for the best schedule of replay and learning rate, use --optimise (pentimento.optimise)."


def advise_on_schedule(result: xr.Dataset) -> str:
    """Suggest the same search with another budget."""
    budget = get_settings(result)["budget"]
    advice = "See how the result depends on the replay budget"
    other = f"{budget / 2 or 0.05:g}"
    return _suggest(result, advice, "simulate", ["--budget", other], f"budget={other}")


def advise_on_mixing(result: xr.Dataset) -> str:
    """Suggest more seeds, or with enough of them random pairing."""
    if result.sizes["seed"] < _SEEDS_FOR_MIXING:
        advice = f"The peak in forgetting at intermediate α is small, and needs about {_SEEDS_FOR_MIXING} seeds to show"
        seeds = str(_SEEDS_FOR_MIXING)
        return _suggest(result, advice, "mix", ["--seeds", seeds], f"MixingSettings(seeds={seeds})")
    if get_settings(result).get("pairing") == "random":
        return "Compare values of α within each seed, since they share the seed's initial weights and example order."
    advice = "See how the result depends on which examples are blended"
    return _suggest(result, advice, "mix", ["--pairing", "random"], "MixingSettings(pairing='random')")


def _suggest(result: xr.Dataset, advice: str, command: str, option: list[str], python: str) -> str:
    """Follow `advice` with the user's own command and one changed `option`; or, for a Python call, with `python`."""
    if "arguments" not in result.attrs:
        return f"{advice}. Repeat the call with {python}."
    return f"{advice}:\n{vary_command(command, result.attrs['arguments'], option)}"
