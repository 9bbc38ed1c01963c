"""Train on one data set, then on its blend with another, and measure what is forgotten."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pentimento.common import Code, InputError, PathLike, Progress, notice
from pentimento.common.results import add_metadata
from pentimento.common.sweep import stored_as, sweep
from pentimento.theory.mixing.network import Network, draw_weights
from pentimento.theory.mixing.settings import MixingSettings
from pentimento.theory.mixing.sources import have_classes, pair_examples, read_arrays, read_images
from pentimento.theory.mixing.tasks import Task, blend

_MAX_WHITENED_INPUTS = 16_384  # Whitening decomposes a square matrix of this size.
_SEEDS_PER_CELL = 20  # The seeds of a cell share the cost of blending and whitening.
_IMAGE_SETTINGS = ("first_classes", "second_classes", "image_size")  # These do nothing where the data are arrays.


def mix(
    data: PathLike | Sequence[Sequence[ArrayLike]] | None = None,
    settings: MixingSettings | None = None,
    *,
    store: PathLike | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Learn a first data set, then α times it plus 1 − α times a second, with a new head for each α.

    Errors are ε = ½⟨(output − target)²⟩ on test examples. A seed gives the same numbers whatever other
    seeds and values of α run beside it.

    Args:
        data: A folder of IDX files; by default Debian's Fashion-MNIST. Or two data sets, each a tuple
            `(x_train, y_train, x_test, y_test)`. Two classes become the targets 0 and 1 in sorted order;
            floats with more values are regression targets.
        settings: The run's settings; by default `MixingSettings()`.
        store, workers, scheduler, progress: As for every sweep.

    Returns:
        A dataset in which epoch 0 is the start of a task, and with these variables.
        `first_error` (seed, epoch): the first task's error while it is learned.
        `stopped` (seed): the epoch of the first task that the second starts from.
        `old_error`, `new_error` (seed, alpha, epoch): the two tasks' errors while the second is learned.
        `forgetting` (seed, alpha): the last `old_error` minus the first.
        `early_forgetting` (seed, alpha): the same after one epoch of the second task.
        `first_importance` (seed, unit): I¹, the rise in the first error at the switch if a unit is masked.
        `second_importance` (seed, alpha, unit): I², the same for the second task at the end.
        `reuse` (seed, alpha): I¹·I².
    """
    settings = settings or MixingSettings()
    recorded_settings = asdict(settings)
    if data is None or isinstance(data, str | os.PathLike):
        first, second = read_images(data, settings)
        fan_in = settings.image_size**2  # The images may be held in fewer coordinates than they have pixels.
        recorded_settings["data"] = "Fashion-MNIST" if data is None else os.fspath(data)
    else:
        first, second = read_arrays(data)
        fan_in = first.train.x.shape[1]
        for name in _IMAGE_SETTINGS:
            del recorded_settings[name]
    if settings.pairing == "auto":
        settings = replace(settings, pairing="label" if have_classes(first, second) else "random")
        recorded_settings["pairing"] = settings.pairing
    pairs, notices = pair_examples(first, second, settings.pairing)
    _check_sizes(pairs, settings)

    cells = _plan_cells(settings, fan_in)
    cell_results = sweep(
        _run_cell, cells, arrays=pairs, store=store, workers=workers, scheduler=scheduler, progress=progress
    )
    result = xr.concat(cell_results, "seed")
    error_at_switch = result.old_error.isel(epoch=0, drop=True)
    result["forgetting"] = result.old_error.isel(epoch=-1, drop=True) - error_at_switch
    result["early_forgetting"] = result.old_error.isel(epoch=1, drop=True) - error_at_switch
    result["reuse"] = (result.first_importance * result.second_importance).sum("unit")

    error_of_predicting_mean = pairs["y_test"][0].var() / 2
    if (error_at_switch.isel(alpha=0) >= error_of_predicting_mean).any():
        notices.append(notice(Code.NOTHING_LEARNED))
    return add_metadata(result, "mixing", recorded_settings, notices)


def _check_sizes(pairs: Mapping[str, np.ndarray], settings: MixingSettings) -> None:
    _, n_pairs, dim = pairs["x_train"].shape
    n_validation = round(settings.validation * n_pairs)
    if settings.validation and n_validation in (0, n_pairs):
        raise InputError(
            f"validation={settings.validation} holds out {n_validation} of {n_pairs} training pairs. Both training and "
            "validation need at least one."
        )
    if settings.whiten and dim > _MAX_WHITENED_INPUTS:
        raise InputError(f"Whitening supports up to {_MAX_WHITENED_INPUTS:,} input features, but the data has {dim:,}.")


def _plan_cells(settings: MixingSettings, fan_in: int) -> list[dict[str, Any]]:
    """Share the seeds between cells, of which there are at least two if there are two seeds."""
    shared = asdict(settings) | {"fan_in": fan_in}
    if not settings.redraw_signs:
        del shared["redraw_signs"]  # Cells that were stored without this setting keep their keys.
    seeds_per_cell = min(_SEEDS_PER_CELL, math.ceil(settings.seeds / 2))
    end = settings.seed + settings.seeds
    return [
        shared | {"seed": first_seed, "seeds": min(seeds_per_cell, end - first_seed)}
        for first_seed in range(settings.seed, end, seeds_per_cell)
    ]


class _FirstTaskResult(NamedTuple):
    """What one seed made of the first task."""

    network: Network  # As it was at the best epoch.
    best_epoch: int
    test_errors: list[float]  # By epoch.


@stored_as("pentimento.theory.mixing.run", "mixing_cell")
def _run_cell(cell: dict[str, Any], **pairs: np.ndarray) -> xr.Dataset:
    """Run a few seeds. Each learns the first task once, and goes on from there at every α."""
    settings = MixingSettings(**{name: value for name, value in cell.items() if name != "fan_in"})
    seeds = range(settings.seed, settings.seed + settings.seeds)
    n_validation = round(settings.validation * pairs["y_train"].shape[1])

    first_task = blend(pairs, 1.0, n_validation=n_validation, whiten=settings.whiten in (True, "first"))
    first_results = [_learn_first_task(first_task, settings, seed, cell["fan_in"]) for seed in seeds]
    networks = [result.network for result in first_results]

    shape = (len(seeds), len(settings.alpha))
    old_error = np.empty((*shape, settings.epochs + 1))
    new_error = np.empty_like(old_error)
    second_importance = np.empty((*shape, settings.hidden))
    for column, alpha in enumerate(settings.alpha):
        second_task = blend(pairs, alpha, n_validation=n_validation, whiten=settings.whiten in (True, "second"))
        for row, seed in enumerate(seeds):
            outcome = _learn_second_task(networks[row], first_task, second_task, settings, seed, alpha)
            old_error[row, column], new_error[row, column], second_importance[row, column] = outcome

    variables = {
        "first_error": (("seed", "epoch"), [result.test_errors for result in first_results]),
        "stopped": ("seed", [result.best_epoch for result in first_results]),
        "old_error": (("seed", "alpha", "epoch"), old_error),
        "new_error": (("seed", "alpha", "epoch"), new_error),
        "first_importance": (("seed", "unit"), [network.compute_importance(first_task.test) for network in networks]),
        "second_importance": (("seed", "alpha", "unit"), second_importance),
    }
    coordinates = {
        "seed": list(seeds),
        "alpha": list(settings.alpha),
        "epoch": np.arange(settings.epochs + 1),
        "unit": np.arange(settings.hidden),
    }
    return xr.Dataset(variables, coordinates)


def _learn_first_task(task: Task, settings: MixingSettings, seed: int, fan_in: int) -> _FirstTaskResult:
    """Train a new network, and keep it at its lowest validation error, or else at its last epoch."""
    rng = np.random.default_rng([seed, 0])
    initial_network = Network(
        weight=draw_weights(rng, (settings.hidden, task.train.x.shape[1]), fan_in),
        bias=draw_weights(rng, settings.hidden, fan_in),
        head=draw_weights(rng, settings.hidden + 1, settings.hidden),
    )
    best_network = initial_network
    best_epoch = 0
    best_score = np.inf
    test_errors = []
    for epoch, network in enumerate(_iterate_epochs(initial_network, task, rng, settings)):
        test_errors.append(network.compute_error(task.test))
        score = network.compute_error(task.validation) if len(task.validation.y) else -epoch
        if score < best_score:
            best_network = network
            best_epoch = epoch
            best_score = score
    return _FirstTaskResult(best_network, best_epoch, test_errors)


def _learn_second_task(
    old_network: Network, first_task: Task, second_task: Task, settings: MixingSettings, seed: int, alpha: float
) -> tuple[list[float], list[float], np.ndarray]:
    """Train on with a new head. Return the two tasks' test errors by epoch, and the final importances."""
    rng = np.random.default_rng([seed, 1])  # One new head and one order at every α, to compare like with like.
    signs = _draw_axis_signs(settings, seed, alpha, old_network.weight.shape[1])
    new_head = draw_weights(rng, settings.hidden + 1, settings.hidden)
    initial_network = Network(old_network.weight * signs, old_network.bias, new_head)
    old_errors = []
    new_errors = []
    for network in _iterate_epochs(initial_network, second_task, rng, settings):
        with_old_head = Network(network.weight * signs, network.bias, old_network.head)
        old_errors.append(with_old_head.compute_error(first_task.test))
        new_errors.append(network.compute_error(second_task.test))
    return old_errors, new_errors, network.compute_importance(second_task.test)


def _draw_axis_signs(settings: MixingSettings, seed: int, alpha: float, n_inputs: int) -> np.ndarray:
    """Draw the signs of the second task's axes against the first's.

    Flipping a weight is the same as flipping its input.
    If both tasks are whitened, then at α = 1 they have one PCA, and so the same signs.
    """
    if not settings.redraw_signs or (alpha == 1 and settings.whiten is True):
        return np.ones(n_inputs, np.float32)
    rng = np.random.default_rng([seed, 2, round(alpha * 2**32)])
    return rng.choice(np.array([-1, 1], np.float32), n_inputs)


def _iterate_epochs(
    network: Network, task: Task, rng: np.random.Generator, settings: MixingSettings
) -> Iterator[Network]:
    """Yield the network as it starts, and after each pass over the task in a new order."""
    yield network
    for _ in range(settings.epochs):
        network = network.train(task.train, rng.permutation(len(task.train.y)), settings.lr)
        if not (np.isfinite(network.head).all() and np.isfinite(network.weight).all()):
            raise InputError(f"Training diverged at lr={settings.lr}. Use a smaller learning rate.")
        yield network
