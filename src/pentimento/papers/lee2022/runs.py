"""The teacher-student runs behind the figures and claims of Lee et al."""

from collections.abc import Iterator, Mapping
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
FIG_7A = -2  # Indices into those lists.
FIG_5 = -1
PERIODS = [1000, 100, 10, 1]
WIDTHS = [(2, 1), (4, 1), (4, 2), (8, 2)]  # Student and teacher units, for Appendix B.
_SIMILARITIES = [tenths / 10 for tenths in range(11)]
_DRAWN_STRENGTHS = [1, 3, 4, 5]  # The indices of those whose curves are drawn.
_SEEDS_PER_CELL = 8  # Stored cells are found by their seeds, so this must stay.
_ACTIVATED_SHARE = 0.9  # Fig. 3e is read when, at V = 0, the spare unit has made this share of its growth.
# Each task's head as the authors' code draws it from its default seed. The first two are in the ratio 1 to 38.
_DEFAULT_HEADS = [[1.419e-5, 5.360e-4], [9.401e-4, 1.925e-3]]


class Seeds(NamedTuple):
    """How many seeds each kind of run gets."""

    plain: int  # The ODE with no remedy, which is cheap, and from which deciles are taken.
    remedies: int  # The ODE with EWC or replay, and the SGD runs of Appendix B.
    marks: int  # SGD with no remedy, to lay over the ODE.


PRESETS = {"paper": Seeds(plain=100, remedies=32, marks=8), "quick": Seeds(plain=16, remedies=4, marks=2)}


class _Simulation(NamedTuple):
    """The arguments of one call of `simulate`, and the variable and set-up under which its outcome is filed."""

    name: str
    setup: str
    experiment: Experiment
    engine: str
    n_seeds: int
    sweep: dict[str, list[Any]]


def run(seeds: Seeds, **sweep_options: Any) -> xr.Dataset:
    """Make every run, and reduce it to what the figures and claims need.

    `plain`, `marks`, `ewc`, `replay` and `restart` hold each `measure` by set-up, similarity and seed. The
    same names with `_curves` hold each `curve` of seed 0 over time, from both engines. `concentration` holds
    Appendix B. `slowing_default` and `slowing_drawn` hold replay with and without a restart, from the heads of the
    authors' default seed and from any.
    """
    cells = []
    for simulation in _plan_simulations(seeds):
        cells += _split_into_cells(simulation)
    cell_results = sweep(_run_cell, cells, **sweep_options)

    variables = []
    for name in dict.fromkeys(cell["name"] for cell in cells):
        variables.append(_combine_cells([part for part in cell_results if name in part]))
    result = xr.merge(variables, join="outer", compat="equals")
    strengths = np.array([STRENGTHS[base.fisher] for base in SETUPS.values()])
    return result.sel(setup=list(SETUPS)).assign(
        strength=(("setup", "level"), strengths),
        compared_level=FIG_7A,
        drawn_strength=(("setup", "drawn_level"), strengths[:, _DRAWN_STRENGTHS]),
    )


def _plan_simulations(seeds: Seeds) -> Iterator[_Simulation]:
    for setup, base in SETUPS.items():
        yield from _plan_setup(setup, base, seeds)

    stated_setup, authors_setup, *_ = SETUPS
    stated = SETUPS[stated_setup]
    # The paper gives no length for Fig. 7b. In its code's 250,000 steps a new network has hardly begun to learn.
    long_replay = replace(SETUPS[authors_setup], replay_period=1, points=1, steps=stated.count_steps(0), time=None)
    with_and_without_restart: dict[str, list[Any]] = {"reinitialise": [False, True], "similarity": _SIMILARITIES}
    for name in ("slowing_default", "slowing_drawn"):
        yield _Simulation(name, authors_setup, long_replay, "ode", seeds.remedies, with_and_without_restart)

    for (student, teacher), activation in product(WIDTHS, ("erf", "relu", "linear")):
        one_task = replace(stated, tasks=1, student=student, teacher=teacher, activation=activation, points=1)
        yield _Simulation("concentration", stated_setup, one_task, "sgd", seeds.remedies, {"noise": [0, 0.3]})


def _plan_setup(setup: str, base: Experiment, seeds: Seeds) -> Iterator[_Simulation]:
    """Yield the simulations that every set-up gets."""
    strengths = STRENGTHS[base.fisher]
    restart = replace(base, replay_period=1, reinitialise=True)

    # Many seeds at every similarity, for the claims. With a remedy, only the end and the horizon are read.
    similarities: dict[str, list[Any]] = {"similarity": _SIMILARITIES}
    end_only = replace(base, points=1)
    yield _Simulation("marks", setup, base, "sgd", seeds.marks, similarities)
    yield _Simulation("plain", setup, base, "ode", seeds.plain, similarities)
    yield _Simulation("ewc", setup, end_only, "ode", seeds.remedies, {"ewc": strengths, **similarities})
    yield _Simulation("replay", setup, end_only, "ode", seeds.remedies, {"replay_period": PERIODS, **similarities})
    yield _Simulation("restart", setup, replace(restart, points=1), "ode", seeds.remedies, similarities)

    # One seed at every other similarity, for the figures' curves.
    similarities = {"similarity": _SIMILARITIES[::2]}
    drawn_strengths = [strengths[index] for index in _DRAWN_STRENGTHS]
    for engine in ("ode", "sgd"):
        yield _Simulation("plain_curves", setup, base, engine, 1, similarities)
        yield _Simulation("ewc_curves", setup, base, engine, 1, {"ewc": drawn_strengths, **similarities})
        yield _Simulation("replay_curves", setup, base, engine, 1, {"replay_period": PERIODS, **similarities})
        yield _Simulation("restart_curves", setup, restart, engine, 1, similarities)


def _split_into_cells(simulation: _Simulation) -> list[dict[str, Any]]:
    seeds = list(range(FIRST_SEED, FIRST_SEED + simulation.n_seeds))
    shared = {"name": simulation.name, "setup": simulation.setup, "experiment": asdict(simulation.experiment)}
    options: dict[str, Any] = {"engine": simulation.engine, "sweep": simulation.sweep}
    if simulation.name == "slowing_default":
        options["start"] = {"heads": _DEFAULT_HEADS}
    return [
        shared | {"options": options | {"seeds": seeds[first : first + _SEEDS_PER_CELL]}}
        for first in range(0, len(seeds), _SEEDS_PER_CELL)
    ]


def _combine_cells(parts: list[xr.Dataset]) -> Any:
    """Join one variable's cells. Set-ups differ in length, so curves are NaN at the steps that only another one has."""
    if "setup" not in parts[0].dims:
        return xr.combine_by_coords(parts)
    by_setup: list[Any] = []
    for setup in SETUPS:
        by_setup.append(xr.combine_by_coords([part for part in parts if part.setup.item() == setup]))
    return xr.concat(by_setup, "setup", join="outer")


@stored_as("pentimento.studies.lee2022.runs", "_cell", revision="0.2.0")
def _run_cell(cell: Mapping[str, Any]) -> xr.Dataset:
    """Simulate one cell, and reduce it to its part of the variable that it names."""
    name = cell["name"]
    experiment = Experiment(**cell["experiment"])
    result = simulate(experiment, workers=1, **cell["options"])
    if name == "concentration":
        importance = result.importance.isel(task=0, time=-1, similarity=0).reset_coords(drop=True)
        width = f"{experiment.student}:{experiment.teacher}"
        values = _compute_top_share(importance, experiment.teacher).expand_dims(
            width=[width], activation=[experiment.activation]
        )
        return values.rename(seed="remedy_seed").to_dataset(name=name)
    if name.startswith("slowing"):
        return _extract_measures(result).rename(seed="remedy_seed").to_dataset(name=name)
    if name.endswith("_curves"):
        values = _extract_curves(result.isel(seed=0, drop=True)).expand_dims(engine=[cell["options"]["engine"]])
    else:
        seed_axis = {"plain": "seed", "marks": "marked_seed"}.get(name, "remedy_seed")
        values = _extract_measures(result).rename(seed=seed_axis)
    if "ewc" in values.dims:  # Strengths differ between set-ups, so the axis counts them.
        values = values.drop_vars("ewc").rename(ewc="drawn_level" if "curve" in values.dims else "level")
    return values.expand_dims(setup=[cell["setup"]]).to_dataset(name=name)


def _extract_measures(result: xr.Dataset) -> xr.DataArray:
    over_time = result.swap_dims(time="step")
    switch = result.end_step.values[0]
    soon = over_time.sel(step=switch + SOON)
    end = over_time.isel(step=-1)
    growth = result.spare_movement.sel(similarity=0, drop=True)
    activated = (abs(growth) >= _ACTIVATED_SHARE * abs(growth.isel(time=-1))).argmax(["time"])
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
        "concentration": _compute_top_share(over_time.importance.sel(task=1, step=switch), 1),
    }
    return _stack_along("measure", measures)


def _extract_curves(result: xr.Dataset) -> xr.DataArray:
    result = result.swap_dims(time="step").isel(teacher_unit=0)
    curves = {"first error": result.error.sel(task=1), "second error": result.error.sel(task=2)}
    for role in ("specialised", "spare"):
        unit = result[f"{role}_unit"].reset_coords(drop=True)
        curves[f"Q {role}"] = result.Q.isel(unit=unit, unit2=unit)
        curves |= {f"{name} {role}": result[name].isel(unit=unit) for name in "RU"}
    return _stack_along("curve", curves).rename(similarity="drawn_similarity").astype(np.float32)


def _stack_along(axis: str, arrays: Mapping[str, xr.DataArray]) -> xr.DataArray:
    return xr.Dataset({name: array.reset_coords(drop=True) for name, array in arrays.items()}).to_dataarray(axis)


def _compute_top_share(importance: xr.DataArray, n_units: int) -> xr.DataArray:
    """Compute the share of all positive importance that the most important `n_units` hold."""
    positive = importance.clip(min=1e-300)
    largest = positive.reduce(lambda values, axis: np.sort(values, axis)[..., -n_units:].sum(axis), "unit")
    return largest / positive.sum("unit")
