"""`pentimento.diagnose_finetuning`."""

from collections.abc import Callable, Sequence
from typing import Any

import xarray as xr

from pentimento.api.diagnose import with_repair
from pentimento.core.files import PathLike
from pentimento.deep.finetuning import two_phases
from pentimento.diagnosis.repetitions import diagnose_runs
from pentimento.diagnosis.settings import Settings
from pentimento.repair.memory import check_budget
from pentimento.repair.score import repair_run
from pentimento.report.page import write_report


def diagnose_finetuning(
    before: Any,
    after: Any,
    train: Any,
    test: Any,
    *,
    head: Any = None,
    new_data: Any = None,
    model: Any = None,
    layers: str | Sequence[str] | None = None,
    classes: Any = None,
    pool: str | Callable[..., Any] = "mean",
    forward: Callable[..., Any] | None = None,
    max_examples: int | None = 10_000,
    exemplars: int = 0,
    seed: int = 0,
    report: PathLike | None = None,
) -> xr.Dataset:
    """What fine-tuning cost an old task, layer by layer, and how much a new head wins back.

    Neither model is changed. The result is that of `diagnose`, for a run of two phases.

    Args:
        before, after: Two PyTorch models; or state dicts or safetensors files, to load into copies of `model`.
        train, test: The old task's data, in any form that `Recorder.task` takes.
        head: The old task's `nn.Linear`, or its name in `before`. Without one, a probe stands in.
        new_data: The data that was fine-tuned on, with or without labels. With it, the result also has what
            repair wins back at each budget, and for `save_heads` the new head that `exemplars` stored
            examples per class give.
        layers: Which modules to look at; by default up to eight blocks. What the head reads is always added.
        classes, pool, max_examples: As for `Recorder`.
        forward: Called as `forward(model, *inputs)` in place of `model(*inputs)`.
        report: Where to write the HTML report, if anywhere.
    """
    settings = Settings(seed=seed)
    check_budget(exemplars, seed)
    data = {"train": train, "test": test} | ({} if new_data is None else {"new": new_data})
    runs, current = two_phases(
        before,
        after,
        data,
        head=head,
        model=model,
        layers=layers,
        classes=classes,
        pool=pool,
        forward=forward,
        max_examples=max_examples,
    )
    result = diagnose_runs([runs], settings)
    if current is None:
        result.attrs["repair_skipped"] = "It needs the data that was fine-tuned on, as new_data."
    else:
        result = with_repair(result, runs[-1:], seed, current)
        if "repaired" in result:
            heads = repair_run(runs[-1], exemplars, seed, current=current)[["weight", "bias"]]
            result = result.assign(heads).assign_attrs(heads.attrs)
    if report is not None:
        write_report(result, report)
    return result
