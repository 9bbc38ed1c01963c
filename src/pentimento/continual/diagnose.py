"""Diagnose the forgetting in recorded runs: `pentimento.diagnose`."""

from collections.abc import Sequence

import xarray as xr

from pentimento.common import InputError, Notice, Progress, notice
from pentimento.common.objectives.base import Objective
from pentimento.common.results import add_notices
from pentimento.continual.decompose.repetitions import check_same_method, diagnose_runs
from pentimento.continual.decompose.settings import DiagnosisConfig
from pentimento.continual.heads.method import CurrentData
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.score import score_exemplar_budgets
from pentimento.continual.notices import REPAIR_NOT_REQUESTED, Code
from pentimento.continual.runs.calls import Call
from pentimento.continual.runs.options import Onsets, ReadOptions
from pentimento.continual.runs.run import Run
from pentimento.continual.runs.screening import screen_run
from pentimento.continual.runs.selection import choose_objective, get_readout_layer, override_objective
from pentimento.continual.runs.sources import Source, open_runs


def diagnose(
    runs: Source | Sequence[Source],
    *,
    scaling: str = "least-squares",
    shared_head: bool | None = None,
    objective: str | None = None,
    repair: bool = True,
    resamples: int = 1000,
    seed: int = 0,
    varying: str | Sequence[str] = (),
    onsets: Onsets = None,
    ignore_keys: str | Sequence[str] = (),
    allow_overlap: bool = False,
    check_order: bool = True,
    resize_heads: bool = False,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Decompose the loss on earlier tasks into rigid misalignment, deformation and true forgetting.

    Nothing is fitted or tuned on test examples.

    Args:
        runs: A `Recorder`'s folder, an `.npz` file, or a dictionary with the same keys. A list of these
            holds repetitions of one experiment.
        scaling: The Procrustes scale: `"least-squares"`, or `"variance"` to match the total variance.
        shared_head: Whether one head serves all tasks' classes, so that confusion between tasks is
            reported separately from the loss within them. None uses what the recorder detected.
        objective: Which tasks to report on, if the earlier ones have different objectives. Scores in
            different units are never averaged. `"balanced"` scores tasks with classes by balanced accuracy.
        repair: Also measure what `realign` recovers with 0, 1, 5 and 20 exemplars, if the run allows it.
        resamples: Bootstrap resamples of the test examples, for the intervals of a single run.
        seed: The seed for the linear probe's validation examples and for the bootstrap.
        varying: The recorded settings in which repetitions may differ, besides those with "seed" in their name.
        onsets: For tasks whose onset the run does not mark, as in a stream of snapshots: a dictionary of their
            phases, or `"best"` for the phase before the last in which each head did best on its training examples.
        ignore_keys: Keys of the run to leave out, or patterns such as `"*/3/*"`.
        allow_overlap: Score on test examples that are also training examples. By default they are left out, and a
            task is refused if they are most of its test examples.
        check_order: Refuse an `.npz` or a dictionary whose rows do not pair with their labels or across phases.
        resize_heads: Say that a layer whose width changes only gains or loses units at its end.
        progress: Called with `(done, total)`.

    Returns:
        A dataset with the scores `live`, `continual`, `procrustes` and `diagnostic` by (run, layer, task,
        phase), and the headline `final_split` by (layer, part). Its attribute `unit` names the score.
    """
    config = DiagnosisConfig(scaling=scaling, shared_head=shared_head, resamples=resamples, seed=seed)
    options = ReadOptions(
        onsets=onsets,
        ignore_keys=ignore_keys,
        allow_overlap=allow_overlap,
        check_order=check_order,
        resize_heads=resize_heads,
    )
    repetitions = open_runs(runs, options)
    first_layers = [layers[0] for layers in repetitions]
    training_settings = [(run.name, run.manifest.settings) for run in first_layers if run.manifest]
    check_same_method(training_settings, [varying] if isinstance(varying, str) else varying)
    repetitions = [screen_run(layers, options) for layers in repetitions]

    result, readout_runs, chosen_objective = diagnose_screened_runs(repetitions, objective, config, progress)
    sources = runs if isinstance(runs, list | tuple) else [runs]
    call = Call.record(sources, options, shared_head=shared_head, objective=objective, seed=seed)
    result = result.assign_attrs(call.attributes())
    if not repair:
        return result.assign_attrs(repair_skipped=REPAIR_NOT_REQUESTED)
    return add_repair_scores(result, readout_runs, chosen_objective, config.seed)


def diagnose_screened_runs(
    runs: Sequence[Sequence[Run]], objective: str | None, config: DiagnosisConfig, progress: Progress | None = None
) -> tuple[xr.Dataset, list[Run], Objective]:
    """Diagnose screened runs. Return the result, each repetition's readout layer, and the objective."""
    repetitions = [[override_objective(run, objective) for run in layers] for layers in runs]
    readout_runs = [get_readout_layer(layers) for layers in repetitions]
    chosen_objective = choose_objective(readout_runs, objective)
    return diagnose_runs(repetitions, chosen_objective, config, progress), readout_runs, chosen_objective


def add_repair_scores(
    result: xr.Dataset, runs: Sequence[Run], objective: Objective, seed: int, current: CurrentData | None = None
) -> xr.Dataset:
    """Add what repair recovers, or the reason why these runs cannot be repaired."""
    try:
        repaired = score_exemplar_budgets(
            [OnlineRun(run, seed, current) for run in runs], objective, "shared_split" in result
        )
    except InputError as error:
        return result.assign_attrs(repair_skipped=str(error))
    return add_notices(result.assign(repaired), get_stream_notices(runs))


def get_stream_notices(runs: Sequence[Run]) -> list[Notice]:
    """Say so if repair has more to go on than its budget."""
    return [notice(Code.REPAIR_IN_STREAM)] if any(run.manifest and run.manifest.is_stream for run in runs) else []
