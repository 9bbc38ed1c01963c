"""`pentimento.diagnose`."""

from collections.abc import Callable, Sequence

import xarray as xr

from pentimento.core.errors import InputError
from pentimento.diagnosis.repetitions import diagnose_runs
from pentimento.diagnosis.run import Run
from pentimento.diagnosis.settings import Settings
from pentimento.diagnosis.sources import Source, open_runs, readout_layer
from pentimento.repair.drift import Current
from pentimento.repair.score import try_budgets


def diagnose(
    runs: Source | Sequence[Source],
    *,
    scaling: str = "least-squares",
    shared_head: bool | None = None,
    repair: bool = True,
    resamples: int = 1000,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> xr.Dataset:
    """Split the accuracy that earlier tasks lost into rigid misalignment, deformation and true forgetting.

    Nothing is fitted or tuned on test examples.

    Args:
        runs: A `Recorder`'s folder, an `.npz` file, or a dictionary with the same keys. A list of these
            holds repetitions of one experiment.
        scaling: The Procrustes scale: `"least-squares"`, or `"variance"` to match the total variance.
        shared_head: Whether one head serves all tasks' classes, so that confusion between tasks is
            reported apart from the loss within them. None follows what the recorder found.
        repair: Also measure what `realign` wins back at each budget, where the run allows it.
        resamples: Bootstrap resamples of the test examples, for the intervals of a single run.
        seed: For the probe's held-out examples, and the bootstrap.
        progress: Called with `(done, total)`.

    Returns:
        A dataset with the accuracies `live`, `continual`, `procrustes` and `diagnostic` by (run, layer,
        task, phase), and the headline `final_split` by (layer, part). The manual lists the rest.
    """
    settings = Settings(scaling=scaling, shared_head=shared_head, resamples=resamples, seed=seed)
    opened = open_runs(runs)
    result = diagnose_runs(opened, settings, progress)
    if not repair:
        return result.assign_attrs(repair_skipped="It was not asked for.")
    return with_repair(result, [readout_layer(layers) for layers in opened], seed)


def with_repair(result: xr.Dataset, runs: Sequence[Run], seed: int, current: Current | None = None) -> xr.Dataset:
    """Add what repair wins back, or the reason why these runs cannot be repaired."""
    try:
        repaired = try_budgets(runs, seed, current)
    except InputError as error:
        return result.assign_attrs(repair_skipped=str(error))
    return result.assign(repaired)
