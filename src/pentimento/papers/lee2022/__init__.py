"""Lee et al. (2022), "Maslow's Hammer for Catastrophic Forgetting": its figures, and verdicts."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import xarray as xr

from pentimento.common import Code, InputError, Progress, notice
from pentimento.common.images.idx import WHERE
from pentimento.common.results import stamp
from pentimento.papers.claims import Claim, claims_dataset
from pentimento.papers.lee2022 import mixing, runs, theory_claims
from pentimento.theory.mixing.sources import FASHION_MNIST


def reproduce(
    *, preset: str = "paper", data: Path | None = None, progress: Progress | None = None, **where: Any
) -> xr.Dataset:
    """Run the paper's experiments and judge its claims.

    Args:
        preset: "paper", or "quick" for fewer seeds and shorter data-mixing runs.
        data: A folder with Fashion-MNIST's IDX files; by default Debian's. If there is none, only the
            teacher-student part is run, and the result carries a warning.
        where: `store`, `workers` and `scheduler`, as for `pentimento.common.sweep.sweep`.
        progress: Called with `(done, total)`, in thousandths of the whole.
    """
    if preset not in runs.PRESETS:
        raise InputError(f"preset must be 'paper' or 'quick', not {preset!r}.")
    with_images = data is not None or FASHION_MNIST.is_dir()
    switch = 800 if with_images else 0

    def between(first: int, last: int) -> Progress | None:
        return progress and (lambda done, total: progress(first + (last - first) * done // total, 1000))

    # The images come first, so that a bad folder is reported at once.
    mixed = xr.Dataset()
    mixed_claims: list[Claim] = []
    if with_images:
        mixed, mixed_claims = mixing.run(data, preset=preset, progress=between(0, switch), **where)
    theory = runs.run(runs.PRESETS[preset], progress=between(switch, 1000), **where)
    tests, claims = theory_claims.judge(theory)

    result = xr.merge([theory, tests, mixed, claims_dataset(claims + mixed_claims)], join="exact", compat="equals")
    settings: dict[str, Any] = {"preset": preset, "seeds": runs.PRESETS[preset]._asdict()}
    stated, *_ = described = [asdict(experiment) for experiment in runs.SETUPS.values()]
    for name, each in zip(runs.SETUPS, described, strict=True):
        shown = ("dim", "student", "teacher", "lr", "init_variance", "fisher", "steps")
        settings[name] = {key: value for key, value in each.items() if key in shown or value != stated[key]}
    notices = [] if with_images else [notice(Code.NO_IMAGES, source=WHERE)]
    return stamp(result, "lee2022", settings, notices)
