"""`pentimento.diagnose`."""

from collections.abc import Sequence

import xarray as xr

from pentimento.core import InputError, Progress, notice
from pentimento.diagnosis.repetitions import diagnose_runs
from pentimento.diagnosis.settings import Settings
from pentimento.objectives.base import Objective
from pentimento.repair.budget import Budget
from pentimento.repair.method import Current
from pentimento.repair.score import try_budgets
from pentimento.runs.notices import Code
from pentimento.runs.run import Run
from pentimento.runs.selection import common_objective, readout_layer, rescored
from pentimento.runs.sources import Source, open_runs


def diagnose(
    runs: Source | Sequence[Source],
    *,
    scaling: str = "least-squares",
    shared_head: bool | None = None,
    objective: str | None = None,
    repair: bool = True,
    resamples: int = 1000,
    seed: int = 0,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Split what earlier tasks lost into rigid misalignment, deformation and true forgetting.

    Nothing is fitted or tuned on test examples.

    Args:
        runs: A `Recorder`'s folder, an `.npz` file, or a dictionary with the same keys. A list of these
            holds repetitions of one experiment.
        scaling: The Procrustes scale: `"least-squares"`, or `"variance"` to match the total variance.
        shared_head: Whether one head serves all tasks' classes, so that confusion between tasks is
            reported apart from the loss within them. None follows what the recorder found.
        objective: Which tasks to report on, if the earlier ones have different objectives. Scores in
            different units are never averaged. `"balanced"` scores tasks with classes by balanced accuracy.
        repair: Also measure what `realign` wins back at each budget, where the run allows it.
        resamples: Bootstrap resamples of the test examples, for the intervals of a single run.
        seed: For the probe's held-out examples, and the bootstrap.
        progress: Called with `(done, total)`.

    Returns:
        A dataset with the scores `live`, `continual`, `procrustes` and `diagnostic` by (run, layer, task,
        phase), and the headline `final_split` by (layer, part). Its attribute `unit` names the score.
    """
    settings = Settings(scaling=scaling, shared_head=shared_head, resamples=resamples, seed=seed)
    result, mains, chosen = diagnosed(open_runs(runs), objective, settings, progress)
    if not repair:
        return result.assign_attrs(repair_skipped=str(notice(Code.REPAIR_NOT_ASKED)))
    return with_repair(result, mains, chosen, settings.seed)


def diagnosed(
    runs: Sequence[Sequence[Run]], objective: str | None, settings: Settings, progress: Progress | None = None
) -> tuple[xr.Dataset, list[Run], Objective]:
    """The diagnosis, each repetition's headline layer, and the objective that it is in."""
    opened = [[rescored(run, objective) for run in layers] for layers in runs]
    mains = [readout_layer(layers) for layers in opened]
    chosen = common_objective(mains, objective)
    return diagnose_runs(opened, chosen, settings, progress), mains, chosen


def with_repair(
    result: xr.Dataset, runs: Sequence[Run], objective: Objective, seed: int, current: Current | None = None
) -> xr.Dataset:
    """Add what repair wins back, or the reason why these runs cannot be repaired."""
    try:
        repaired = try_budgets([Budget(run, seed, current) for run in runs], objective, "shared_split" in result)
    except InputError as error:
        return result.assign_attrs(repair_skipped=str(error))
    return result.assign(repaired)
