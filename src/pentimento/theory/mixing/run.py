"""Train on one data set, then on its blend with another, and measure what is forgotten."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pentimento.common import Code, InputError, PathLike, Progress, notice
from pentimento.common.results import stamp
from pentimento.common.sweep import stored_as, sweep
from pentimento.theory.mixing.network import Network, initial
from pentimento.theory.mixing.settings import MixingSettings
from pentimento.theory.mixing.sources import from_arrays, paired, read_images
from pentimento.theory.mixing.tasks import Task, blend

_MAX_WHITENED_INPUTS = 16_384
_SEEDS_PER_CELL = 20  # The seeds of a cell share the cost of blending and whitening.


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
        `first_importance` (seed, unit): I¹, the rise in the first error at the switch if a unit is masked.
        `second_importance` (seed, alpha, unit): I², the same for the second task at the end.
        `reuse` (seed, alpha): I¹·I².
    """
    settings = settings or MixingSettings()
    recorded = asdict(settings)
    if data is None or isinstance(data, str | os.PathLike):
        sources, fan_in = read_images(data, settings), settings.image_size**2
        recorded["data"] = "Fashion-MNIST" if data is None else os.fspath(data)
    else:
        sources = from_arrays(data)
        fan_in = sources[0].train.x.shape[1]
        recorded = {name: value for name, value in recorded.items() if not name.endswith(("classes", "size"))}
    pairs, notices = paired(*sources, settings.pairing)
    _, count, dim = pairs["x_train"].shape
    held_out = round(settings.validation * count)
    if settings.validation and held_out in (0, count):
        raise InputError(f"validation={settings.validation} holds out {held_out} of {count} training pairs.")
    if settings.whiten and dim > _MAX_WHITENED_INPUTS:
        raise InputError(f"Whitening takes up to {_MAX_WHITENED_INPUTS:,} inputs, and these have {dim:,}.")

    end, size = settings.seed + settings.seeds, min(_SEEDS_PER_CELL, -(-settings.seeds // 2))
    common = asdict(settings) | {"fan_in": fan_in}
    if not settings.redraw_signs:
        del common["redraw_signs"]  # Cells that were stored without this setting keep their keys.
    cells = [common | {"seed": seed, "seeds": min(size, end - seed)} for seed in range(settings.seed, end, size)]
    parts = sweep(
        mixing_cell, cells, arrays=pairs, store=store, workers=workers, scheduler=scheduler, progress=progress
    )
    result = xr.concat(parts, "seed")
    result["forgetting"] = result.old_error[..., -1].drop_vars("epoch") - result.old_error[..., 0].drop_vars("epoch")
    result["reuse"] = (result.first_importance * result.second_importance).sum("unit")
    if (result.old_error[:, 0, 0] >= pairs["y_test"][0].var() / 2).any():
        notices.append(notice(Code.NOTHING_LEARNED))
    return stamp(result, "mixing", recorded, notices)


@stored_as("pentimento.theory.mixing.run", "mixing_cell")
def mixing_cell(cell: dict[str, Any], **pairs: np.ndarray) -> xr.Dataset:
    """A few seeds. Each learns the first task once, and goes on from there at every α."""
    fan_in = cell["fan_in"]
    settings = MixingSettings(**{name: value for name, value in cell.items() if name != "fan_in"})
    seeds, units = range(settings.seed, settings.seed + settings.seeds), settings.hidden
    held_out = round(settings.validation * pairs["y_train"].shape[1])
    first = blend(pairs, 1.0, held_out=held_out, whiten=settings.whiten in (True, "first"))

    first_error, stopped = np.empty((len(seeds), settings.epochs + 1)), np.empty(len(seeds), int)
    learned = []
    for row, seed in enumerate(seeds):
        rng = np.random.default_rng([seed, 0])
        weight, bias = initial(rng, (units, first.train.x.shape[1]), fan_in), initial(rng, units, fan_in)
        start = Network(weight, bias, initial(rng, units + 1, units))
        lowest, best = np.inf, start
        for epoch, network in enumerate(_epochs(start, first, rng, settings)):
            first_error[row, epoch] = network.error(first.test)
            score = network.error(first.validation) if held_out else -epoch
            if score < lowest:
                lowest, best, stopped[row] = score, network, epoch
        learned.append(best)

    old_error, new_error = np.empty((2, len(seeds), len(settings.alpha), settings.epochs + 1))
    second_importance = np.empty((len(seeds), len(settings.alpha), units))
    for column, alpha in enumerate(settings.alpha):
        second = blend(pairs, alpha, held_out=held_out, whiten=settings.whiten in (True, "second"))
        for row, (seed, old) in enumerate(zip(seeds, learned, strict=True)):
            rng = np.random.default_rng([seed, 1])  # One new head and one order at every α, to compare like with like.
            signs = _signs(settings, seed, alpha, old.weight.shape[1])
            start = Network(old.weight * signs, old.bias, initial(rng, units + 1, units))
            for epoch, network in enumerate(_epochs(start, second, rng, settings)):
                under_old_head = Network(network.weight * signs, network.bias, old.head)
                old_error[row, column, epoch] = under_old_head.error(first.test)
                new_error[row, column, epoch] = network.error(second.test)
            second_importance[row, column] = network.importance(second.test)

    variables = {
        "first_error": (("seed", "epoch"), first_error),
        "stopped": ("seed", stopped),
        "old_error": (("seed", "alpha", "epoch"), old_error),
        "new_error": (("seed", "alpha", "epoch"), new_error),
        "first_importance": (("seed", "unit"), [network.importance(first.test) for network in learned]),
        "second_importance": (("seed", "alpha", "unit"), second_importance),
    }
    labels = {"seed": list(seeds), "alpha": list(settings.alpha)}
    return xr.Dataset(variables, {**labels, "epoch": np.arange(settings.epochs + 1), "unit": np.arange(units)})


def _signs(settings: MixingSettings, seed: int, alpha: float, inputs: int) -> np.ndarray:
    """The second task's axes against the first's. Flipping a weight is the same as flipping its input.

    If both tasks are whitened, then at α = 1 they have one PCA, and so the same signs.
    """
    if not settings.redraw_signs or (alpha == 1 and settings.whiten is True):
        return np.ones(inputs, np.float32)
    return np.random.default_rng([seed, 2, round(alpha * 2**32)]).choice(np.array([-1, 1], np.float32), inputs)


def _epochs(network: Network, task: Task, rng: np.random.Generator, settings: MixingSettings) -> Iterator[Network]:
    """The network as it starts, and after each pass over the task in a new order."""
    yield network
    for _ in range(settings.epochs):
        network = network.after(task.train, rng.permutation(len(task.train.y)), settings.lr)
        if not (np.isfinite(network.head).all() and np.isfinite(network.weight).all()):
            raise InputError(f"Training diverged at lr={settings.lr}. Use a smaller learning rate.")
        yield network
