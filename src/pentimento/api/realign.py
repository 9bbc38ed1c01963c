"""`pentimento.realign`."""

from collections.abc import Callable

import xarray as xr

from pentimento.core.errors import InputError
from pentimento.core.results import stamp
from pentimento.diagnosis.shared_head import is_shared
from pentimento.diagnosis.sources import Source, open_runs, readout_layer
from pentimento.repair.memory import check_budget
from pentimento.repair.score import repair_run


def realign(
    run: Source,
    *,
    exemplars: int = 0,
    layer: str | None = None,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> xr.Dataset:
    """New readouts for the old tasks of a recorded run, fit for the network as it is at the last phase.

    The repair sees each task's training features at its own onset, the current task's before and after each
    phase, and `exemplars` stored examples per class. Test data serves only to score the outcome.

    Args:
        run: As for `diagnose`. It needs each task's features from the phase before its onset too.
        layer: The layer to read out; by default the one that the heads read.

    Returns:
        A dataset by task: the new `weight` and `bias` (see `save_heads`); the accuracies `continual`,
        `repaired` and `diagnostic`; and `bytes_kept` and `examples_kept`.
    """
    check_budget(exemplars, seed)
    (layers,) = open_runs([run])
    chosen = readout_layer(layers) if layer is None else next((each for each in layers if each.layer == layer), None)
    if chosen is None:
        raise InputError(f"{layers[0].name} has no layer '{layer}'. Its layers are {[each.layer for each in layers]}.")
    shared, warnings = is_shared(chosen, None), list(chosen.warnings)
    if shared or chosen.looks_shared():
        warnings.append(
            "The tasks share a head. Each new readout tells its own task's classes apart, not one task from another."
        )
    if not all(map(chosen.logit_rows, chosen.learned)):
        warnings.append("Where a task has no linear readout, the probe fitted at onset stands in.")
    settings = {"run": chosen.name, "layer": chosen.layer, "exemplars": int(exemplars), "seed": int(seed)}
    return stamp(repair_run(chosen, exemplars, seed, shared, progress=progress), "repair", settings, warnings)
