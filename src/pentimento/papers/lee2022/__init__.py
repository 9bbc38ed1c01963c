"""Lee et al. (2022), "Maslow's Hammer for Catastrophic Forgetting": its figures, and verdicts."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import xarray as xr

from pentimento.common import Code, InputError, Progress, notice
from pentimento.common.images.idx import FASHION_MNIST_SOURCES
from pentimento.common.results import add_metadata
from pentimento.papers.claims import Claim, build_claims_dataset
from pentimento.papers.lee2022 import mixing, runs, theory_claims
from pentimento.theory.mixing.sources import FASHION_MNIST

_MIXING_THOUSANDTHS = 800
"""About how much of the study's time the data-mixing runs take."""
_MAIN_SETTINGS = ("dim", "student", "teacher", "lr", "init_variance", "fisher", "steps")


def reproduce(
    *, preset: str = "paper", data: Path | None = None, progress: Progress | None = None, **sweep_options: Any
) -> xr.Dataset:
    """Run the paper's experiments and judge its claims.

    Args:
        preset: "paper", or "quick" for fewer seeds and shorter data-mixing runs.
        data: A folder with Fashion-MNIST's IDX files; by default Debian's. If there is none, only the
            teacher-student part is run, and the result carries a warning.
        sweep_options: `store`, `workers` and `scheduler`, as for `pentimento.common.sweep.sweep`.
        progress: Called with `(done, total)`, in thousandths of the whole.
    """
    if preset not in runs.PRESETS:
        raise InputError(f"preset must be 'paper' or 'quick', not {preset!r}.")
    has_images = data is not None or FASHION_MNIST.is_dir()
    mixing_end = _MIXING_THOUSANDTHS if has_images else 0

    # The images come first, so that a bad folder is reported at once.
    mixing_result = xr.Dataset()
    mixing_claims: list[Claim] = []
    if has_images:
        mixing_progress = _scale_progress(progress, 0, mixing_end)
        mixing_result, mixing_claims = mixing.run(data, preset=preset, progress=mixing_progress, **sweep_options)
    theory = runs.run(runs.PRESETS[preset], progress=_scale_progress(progress, mixing_end, 1000), **sweep_options)
    estimates, claims = theory_claims.judge(theory)
    all_claims = build_claims_dataset(claims + mixing_claims)
    result = xr.merge([theory, estimates, mixing_result, all_claims], join="exact", compat="equals")

    settings = {"preset": preset, "seeds": runs.PRESETS[preset]._asdict(), **_describe_setups()}
    notices = [] if has_images else [notice(Code.NO_IMAGES, source=FASHION_MNIST_SOURCES)]
    return add_metadata(result, "lee2022", settings, notices)


def _scale_progress(progress: Progress | None, first: int, last: int) -> Progress | None:
    """Make a callback for a part of the study, which takes the whole from `first` thousandths to `last`."""
    if progress is None:
        return None
    return lambda done, total: progress(first + (last - first) * done // total, 1000)


def _describe_setups() -> dict[str, dict[str, Any]]:
    """List each set-up's main settings, and any others in which it differs from the first."""
    settings_by_setup = {name: asdict(experiment) for name, experiment in runs.SETUPS.items()}
    stated = next(iter(settings_by_setup.values()))
    described = {}
    for name, settings in settings_by_setup.items():
        described[name] = {
            key: value for key, value in settings.items() if key in _MAIN_SETTINGS or value != stated[key]
        }
    return described
