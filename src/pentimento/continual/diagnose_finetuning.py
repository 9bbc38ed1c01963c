"""Diagnose what fine-tuning cost one old task of a PyTorch model: `pentimento.diagnose_finetuning`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import xarray as xr

from pentimento.common import PathLike, check_writable
from pentimento.common.checks import check_integer
from pentimento.common.objectives import get_objective
from pentimento.common.report.kinds import write_report
from pentimento.continual.decompose.repetitions import diagnose_runs
from pentimento.continual.decompose.settings import DiagnosisConfig
from pentimento.continual.diagnose import add_repair_scores
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.score import repair_run
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.pytorch.reading.examples import Data
from pentimento.continual.pytorch.reading.features import Pool
from pentimento.continual.pytorch.reading.forward import Forward
from pentimento.continual.pytorch.reading.heads import Classes, Head
from pentimento.continual.pytorch.reading.weights import Weights
from pentimento.continual.pytorch.recording.finetuning import FinetuningRecorder, load_models
from pentimento.continual.runs.options import ReadOptions
from pentimento.continual.runs.screening import screen_run

if TYPE_CHECKING:
    from torch import nn


def diagnose_finetuning(
    before: Weights,
    after: Weights,
    train: Data,
    test: Data,
    *,
    head: Head | None = None,
    new_data: Data | None = None,
    model: "nn.Module | None" = None,
    objective: str = "classification",
    layers: str | Sequence[str] | None = None,
    classes: Classes | None = None,
    pool: Pool = "mean",
    forward: Forward | None = None,
    max_examples: int | None = 10_000,
    exemplars: int = 0,
    seed: int = 0,
    allow_overlap: bool = False,
    resize_heads: bool = False,
    report: PathLike | None = None,
) -> xr.Dataset:
    """Measure what fine-tuning cost an old task, layer by layer, and how much of it a new head recovers.

    Neither model is changed. The result is that of `diagnose`, for a run of two phases.

    Args:
        before, after: Two PyTorch models; or state dicts, safetensors files or `save_pretrained` folders, to load
            into copies of `model`.
        train, test: The old task's data, in any form that `Recorder.task` takes.
        head: The old task's linear or cosine module, or its name. It is looked up in both models, and what its
            own change cost is `head_change`. If `after` has no head of that name and shape, it has no score of its
            own, and `live` and `head_change` are NaN. Without any head, a probe stands in.
        new_data: The data that was fine-tuned on, with or without labels. With it, the result also has what
            repair recovers at each budget, and for `save_heads` the head that `realign` would save under the
            budget `exemplars`: `saved_head` says which it is, and `saved` what it scores.
        objective: The old task's: `"classification"`, `"balanced"`, `"regression"` or `"multilabel"`.
        layers: Which modules to look at; by default up to eight blocks. What the head reads is always added.
        classes, pool, max_examples: As for `Recorder`.
        allow_overlap, resize_heads: As for `diagnose`.
        forward: Called as `forward(model, *inputs)` in place of `model(*inputs)`.
        report: Where to write the HTML report, if anywhere.
    """
    config = DiagnosisConfig(seed=seed)
    exemplars = check_integer("exemplars", exemplars)
    task_objective = get_objective(objective)
    data = {"train": train, "test": test}
    if new_data is not None:
        data["new"] = new_data
    if report is not None:
        check_writable(Path(report).parent)

    models = load_models(before, after, model, head, forward)
    runs, new_features = FinetuningRecorder(models, task_objective, pool).record(data, layers, classes, max_examples)
    runs = screen_run(runs, ReadOptions(allow_overlap=allow_overlap, check_order=False, resize_heads=resize_heads))
    result = diagnose_runs([runs], task_objective, config)

    readout_run = runs[-1]
    if new_features is None:
        result.attrs["repair_skipped"] = "To measure it, pass the fine-tuning data as new_data."
    else:
        result = add_repair_scores(result, [readout_run], task_objective, seed, new_features)
    if "repaired" in result:
        online_run = OnlineRun(readout_run, seed, new_features)
        heads = repair_run(online_run, online_run.follow(Tracker(exemplars)), task_objective, seed)
        result = result.assign(heads[["weight", "bias"]]).assign_attrs(heads.attrs)
        result = result.assign(heads[["saved", "saved_head"]].isel(task=0, drop=True))
    if report is not None:
        write_report(result, report)
    return result
