"""`pentimento.realign`."""

import xarray as xr

from pentimento.core.checks import check_seed, whole_number
from pentimento.core.errors import InputError
from pentimento.core.notices import Code, notice
from pentimento.core.progress import Progress
from pentimento.core.results import stamp
from pentimento.diagnosis.layer import stand_in_notices
from pentimento.repair.budget import Budget
from pentimento.repair.score import repair_notices, repair_run
from pentimento.runs.selection import common_objective, is_shared, looks_shared, readout_layer, rescored, scored_by
from pentimento.runs.sources import Source, open_runs


def realign(
    run: Source,
    *,
    exemplars: int = 0,
    layer: str | None = None,
    objective: str | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> xr.Dataset:
    """New readouts for the old tasks of a recorded run, fit for the network as it is at the last phase.

    The repair sees each task's training features at its own onset, the current task's before and after each
    phase, and the stored examples. Each new head is then checked on the task's training examples at the last
    phase, and the best of it, the old head and the live one is kept. Test data serves only to score the outcome.

    Args:
        run: As for `diagnose`. It needs each task's features from the phase before its onset too.
        exemplars: How many examples to store of each class, label, or quintile of a regression's targets.
        layer: The layer to read out; by default the one that the heads read.
        objective, seed, progress: As for `diagnose`.

    Returns:
        A dataset by task: the `weight` and `bias` to save (see `save_heads`), and which head that is, `saved_head`;
        the scores `live`, `continual`, `repaired` (within the budget), `saved` and `diagnostic`; the new head's
        share in the repair, `trust`; and `bytes_kept` and `examples_kept`.
    """
    exemplars, seed = whole_number("exemplars", exemplars), check_seed(seed)
    layers = [rescored(each, objective) for each in open_runs([run])[0]]
    whole = readout_layer(layers) if layer is None else next((each for each in layers if each.layer == layer), None)
    if whole is None:
        raise InputError(f"{layers[0].name} has no layer '{layer}'. Its layers are {[each.layer for each in layers]}.")
    chosen = common_objective([whole], objective)
    scored = scored_by(whole, chosen)
    shared = is_shared(scored, None) or (not scored.manifest and chosen.exclusive and looks_shared(scored))
    result = repair_run(Budget(whole, seed), chosen, exemplars, seed, shared, progress)

    notices = [*scored.notices, *repair_notices(result)]
    if shared or looks_shared(scored):
        notices.append(notice(Code.REPAIRED_WITHIN_TASKS))
    notices += stand_in_notices(scored)
    settings = {"run": whole.name, "layer": whole.layer, "exemplars": exemplars, "seed": seed}
    return stamp(result, "repair", settings, notices)
