"""The teacher-student runs behind the figures and claims of Lee et al."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pentimento.common.sweep import stored_as, sweep
from pentimento.theory.experiment import Experiment
from pentimento.theory.simulate import simulate

FIRST_SEED = 10_000
"""Tests were designed on lower seeds, so verdicts come from these."""
SOON = 10_000  # The steps after the switch at which the paper takes Fig. 1b.
_BASE = Experiment(horizons=(SOON,))
# Each name completes the sentence "It holds only when…".
SETUPS = {
    "set up as stated": _BASE,
    "set up as in the authors' code": replace(_BASE, init_variance=1e-6, steps=250_000, fisher="empirical"),
    "started unequally": replace(_BASE, spare_scale=0.01),
}
# The last two are the λ of Figs. 7a and 5. The authors' penalty has no ½, so in their set-up ours is twice theirs.
STRENGTHS = {"model": [0.01, 0.1, 1, 10, 1e3, 1e4], "empirical": [0.2, 2, 20, 200, 2e3, 2e4]}
FIG_7A, FIG_5 = -2, -1
PERIODS = [1000, 100, 10, 1]
WIDTHS = [(2, 1), (4, 1), (4, 2), (8, 2)]  # Student and teacher units, for Appendix B.
_SIMILARITIES = [tenths / 10 for tenths in range(11)]
_DRAWN_STRENGTHS = [1, 3, 4, 5]
_SEEDS_PER_CELL = 8
_ACTIVATED = 0.9  # Fig. 3e is read when, at V = 0, the spare unit has made this share of its growth.
# Each task's head as the authors' code draws it from its default seed. The first two are in the ratio 1 to 38.
_DEFAULT_HEADS = [[1.419e-5, 5.360e-4], [9.401e-4, 1.925e-3]]


class Seeds(NamedTuple):
    """How many seeds each kind of run gets."""

    plain: int  # The ODE with no remedy, which is cheap, and from which deciles are taken.
    remedies: int  # The ODE with EWC or replay, and the SGD runs of Appendix B.
    marks: int  # SGD with no remedy, to lay over the ODE.


PRESETS = {"paper": Seeds(plain=100, remedies=32, marks=8), "quick": Seeds(plain=16, remedies=4, marks=2)}


def run(seeds: Seeds, **where: Any) -> xr.Dataset:
    """Every run, reduced to what the figures and claims need.

    `plain`, `marks`, `ewc`, `replay` and `restart` hold each `measure` by set-up, similarity and seed. The
    same names with `_curves` hold each `curve` of seed 0 over time, from both engines. `concentration` holds
    Appendix B. `slowing_default` and `slowing_drawn` hold replay with and without a restart, from the heads of the
    authors' default seed and from any.
    """
    cells: list[dict[str, Any]] = []

    def add(name: str, setup: str, experiment: Experiment, engine: str, count: int, **swept: Any) -> None:
        every_seed = range(FIRST_SEED, FIRST_SEED + count)
        for first in range(0, count, _SEEDS_PER_CELL):
            chosen = list(every_seed[first : first + _SEEDS_PER_CELL])
            options = {"engine": engine, "seeds": chosen, "sweep": swept}
            options |= {"start": {"heads": _DEFAULT_HEADS}} if name == "slowing_default" else {}
            cells.append({"name": name, "setup": setup, "experiment": asdict(experiment), "options": options})

    for setup, base in SETUPS.items():
        strengths, restart = STRENGTHS[base.fisher], replace(base, replay_period=1, reinitialise=True)
        every, some = {"similarity": _SIMILARITIES}, {"similarity": _SIMILARITIES[::2]}
        add("marks", setup, base, "sgd", seeds.marks, **every)
        add("plain", setup, base, "ode", seeds.plain, **every)
        add("ewc", setup, replace(base, points=1), "ode", seeds.remedies, ewc=strengths, **every)
        add("replay", setup, replace(base, points=1), "ode", seeds.remedies, replay_period=PERIODS, **every)
        add("restart", setup, replace(restart, points=1), "ode", seeds.remedies, **every)
        for engine in ("ode", "sgd"):
            add("plain_curves", setup, base, engine, 1, **some)
            add("ewc_curves", setup, base, engine, 1, ewc=[strengths[i] for i in _DRAWN_STRENGTHS], **some)
            add("replay_curves", setup, base, engine, 1, replay_period=PERIODS, **some)
            add("restart_curves", setup, restart, engine, 1, **some)
    stated, theirs, *_ = SETUPS
    # The paper gives no length for Fig. 7b. In its code's 250,000 steps a new network has hardly begun to learn.
    replaying = replace(SETUPS[theirs], replay_period=1, points=1, steps=SETUPS[stated].count_steps(0), time=None)
    for name in ("slowing_default", "slowing_drawn"):
        add(name, theirs, replaying, "ode", seeds.remedies, reinitialise=[False, True], similarity=_SIMILARITIES)
    for (student, teacher), activation in product(WIDTHS, ("erf", "relu", "linear")):
        one = replace(SETUPS[stated], tasks=1, student=student, teacher=teacher, activation=activation, points=1)
        add("concentration", stated, one, "sgd", seeds.remedies, noise=[0, 0.3])

    parts = sweep(_cell, cells, **where)
    names = dict.fromkeys(cell["name"] for cell in cells)
    by_name = [_combined([part for part in parts if name in part]) for name in names]
    result = xr.merge(by_name, join="outer", compat="equals")
    strength = np.array([STRENGTHS[base.fisher] for base in SETUPS.values()])
    return result.sel(setup=list(SETUPS)).assign(
        strength=(("setup", "level"), strength),
        compared_level=FIG_7A,
        drawn_strength=(("setup", "drawn_level"), strength[:, _DRAWN_STRENGTHS]),
    )


def _combined(parts: list[xr.Dataset]) -> Any:
    """Set-ups differ in length, so curves are NaN at the steps that only another one has."""
    if "setup" not in parts[0].dims:
        return xr.combine_by_coords(parts)
    own: list[Any] = [xr.combine_by_coords([part for part in parts if part.setup.item() == name]) for name in SETUPS]
    return xr.concat(own, "setup", join="outer")


@stored_as("pentimento.studies.lee2022.runs", "_cell", revision="0.2.0")
def _cell(cell: Mapping[str, Any]) -> xr.Dataset:
    name, experiment = cell["name"], Experiment(**cell["experiment"])
    result = simulate(experiment, workers=1, **cell["options"])
    if name == "concentration":
        importance = result.importance.isel(task=0, time=-1, similarity=0).reset_coords(drop=True)
        width = f"{experiment.student}:{experiment.teacher}"
        values = _share(importance, experiment.teacher).expand_dims(width=[width], activation=[experiment.activation])
        return values.rename(seed="remedy_seed").to_dataset(name=name)
    if name.startswith("slowing"):
        return _measures(result).rename(seed="remedy_seed").to_dataset(name=name)
    if name.endswith("_curves"):
        values = _curves(result.isel(seed=0, drop=True)).expand_dims(engine=[cell["options"]["engine"]])
    else:
        seed = {"plain": "seed", "marks": "marked_seed"}.get(name, "remedy_seed")
        values = _measures(result).rename(seed=seed)
    if "ewc" in values.dims:  # Strengths differ between set-ups, so the axis counts them.
        values = values.drop_vars("ewc").rename(ewc="drawn_level" if "curve" in values.dims else "level")
    return values.expand_dims(setup=[cell["setup"]]).to_dataset(name=name)


def _measures(result: xr.Dataset) -> xr.DataArray:
    over_time, switch = result.swap_dims(time="step"), result.end_step.values[0]
    soon, end = over_time.sel(step=switch + SOON), over_time.isel(step=-1)
    growth = result.spare_movement.sel(similarity=0, drop=True)
    activated = (abs(growth) >= _ACTIVATED * abs(growth.isel(time=-1))).argmax(["time"])
    measures = {
        "spare activation": result.spare_movement.isel(activated),
        "forgetting soon": soon.forgetting.sel(task=1),
        "transfer soon": soon.transfer.sel(task=2),
        "specialised movement soon": abs(soon.specialised_movement),
        "spare movement soon": abs(soon.spare_movement),
        "spare growth": end.spare_movement,
        "forgetting": end.forgetting.sel(task=1),
        "misalignment": end.misalignment.sel(task=1),
        "true_loss": end.true_loss.sel(task=1),
        "transfer": end.transfer.sel(task=2),
        "first error": end.error.sel(task=1),
        "second error": end.error.sel(task=2),
        "reuse cost": result.reuse_cost,
        "importance overlap": result.importance_overlap,
        "concentration": _share(over_time.importance.sel(task=1, step=switch), 1),
    }
    return _along("measure", measures)


def _curves(result: xr.Dataset) -> xr.DataArray:
    result = result.swap_dims(time="step").isel(teacher_unit=0)
    curves = {"first error": result.error.sel(task=1), "second error": result.error.sel(task=2)}
    for role in ("specialised", "spare"):
        unit = result[f"{role}_unit"].reset_coords(drop=True)
        curves[f"Q {role}"] = result.Q.isel(unit=unit, unit2=unit)
        curves |= {f"{name} {role}": result[name].isel(unit=unit) for name in "RU"}
    return _along("curve", curves).rename(similarity="drawn_similarity").astype(np.float32)


def _along(axis: str, arrays: Mapping[str, xr.DataArray]) -> xr.DataArray:
    return xr.Dataset({name: array.reset_coords(drop=True) for name, array in arrays.items()}).to_dataarray(axis)


def _share(importance: xr.DataArray, units: int) -> xr.DataArray:
    """The share of all positive importance that the most important `units` hold."""
    positive = importance.clip(min=1e-300)
    largest = positive.reduce(lambda values, axis: np.sort(values, axis)[..., -units:].sum(axis), "unit")
    return largest / positive.sum("unit")
