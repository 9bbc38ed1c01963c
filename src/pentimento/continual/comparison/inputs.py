"""What a comparison takes from each kind of diagnosis. A *repetition* is a run, a fine-tuned model or an animal."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import xarray as xr

from pentimento.common import InputError
from pentimento.common.decomposition import PARTS
from pentimento.common.intervals import mean_of
from pentimento.common.resampling import pooled, ratio
from pentimento.common.results import settings_of
from pentimento.common.terms import terms_of
from pentimento.continual.decompose.pairing import Identity
from pentimento.continual.decompose.summary import METRICS, Curves

_OF_RUNS = (METRICS[0], "average_incremental_accuracy", *METRICS[1:], "confusion", "head_change", *PARTS)
_CURVES = ("live", "continual", "procrustes", "diagnostic", "live_seen", "live_within", "joint")


class Repetition(NamedTuple):
    """`numbers` has its `value` by measure, and its `source`. All that are compared must have the same `subject`.

    `half_width` is that of its own intervals, if they mean something when it is a method's only repetition.
    """

    result: xr.Dataset
    numbers: xr.Dataset
    subject: str
    identity: Identity | None
    half_width: np.ndarray | None = None

    @property
    def training_settings(self) -> dict[str, object]:
        """The settings that its recorder was given."""
        settings = settings_of(self.result).items()
        return {name.removeprefix("training "): value for name, value in settings if name.startswith("training ")}

    def repeats(self, other: "Repetition") -> bool:
        """Whether both are one run: under any name, with the same features and heads. Probes may differ by seed."""
        if "importance" not in self.result:
            return self.numbers.equals(other.numbers)
        seeds = {each.identity.seed for each in (self, other) if each.identity and each.identity.seed}
        pairs = ((self.result[name].values, other.result[name].values) for name in ("live", "cka", "importance"))
        defined = ([each[~np.isnan(each)] for each in pair] for pair in pairs)
        return len(seeds) < 2 and all(a.shape == b.shape and np.allclose(a, b, 1e-5, 1e-9) for a, b in defined)


def _runs(result: xr.Dataset) -> Iterator[Repetition]:
    main = result.sel(layer=result.attrs["readout_layer"], drop=True)
    for run in (main.isel(run=at) for at in range(main.sizes["run"])):
        learned = np.flatnonzero(run["onset"].notnull().values)
        run = run.isel(task=learned[run["onset"].values[learned].argsort(kind="stable")])
        known_by = ("labels_digest", "examples_digest", "training_seed", "run")
        identity = Identity(*(str(run[name].item()) for name in known_by)) if "labels_digest" in run else None
        yield Repetition(run, _measured(run), f"{run.sizes['task']} tasks", identity)


def _measured(run: xr.Dataset) -> xr.Dataset:
    """One run's measures; the mean live score of the tasks `seen` after each; and that `aligned` to onset."""
    run, sign = run.isel(phase=run["diagnostic"].notnull().any("task").values), terms_of(run).sign
    onsets = run["phase"].values.searchsorted(run["onset"].values)
    scores = {name: run[name].transpose("task", "phase").values for name in _CURVES if name in run}
    times = np.arange(-onsets.max(), run.sizes["phase"] - onsets.min())
    tasks = [
        Curves({name: each[row] for name, each in scores.items()}, np.array(np.nan), onset, sign).summaries(times)
        for row, onset in enumerate(onsets)
    ]
    means = {name: mean_of(np.stack([task[name] for task in tasks]), 0) for name in tasks[0]}
    seen = np.array([scores["live"][onsets <= onset, onset].mean() for onset in onsets])
    values = dict(zip(METRICS, means["metrics"], strict=True)) | dict(zip(PARTS, means["final_split"], strict=True))
    values["average_incremental_accuracy"], values["head_change"] = seen.mean(), means["head_change"]
    values["confusion"] = means["shared_split"][2] if "joint" in run else 0.0
    values = {name: values[name] for name in _OF_RUNS}
    values["forward_transfer"] = run.get("forward_transfer_by_run", np.nan)
    if jointly := len(onsets) > 1 and (onsets == run.sizes["phase"] - 1).all():
        values, seen[:-1] = dict.fromkeys(values, np.nan) | {METRICS[0]: values[METRICS[0]]}, np.nan
    return _numbers(run["run"].item(), values).assign(
        jointly=float(jointly),
        seen=xr.DataArray(seen, {"tasks_learned": 1 + np.arange(len(seen))}),
        aligned=xr.DataArray(means["aligned"][0, times >= 0], {"t": times[times >= 0]}),
    )


def _finetunes(result: xr.Dataset) -> Iterator[Repetition]:
    settings, identity = settings_of(result), None
    if "final_split" not in result:
        raise InputError(f"Fine-tunes are compared on old data, and {settings['after']} was diagnosed without any.")
    if "new_terms" in result.attrs:  # A comparison has one unit.
        result = result.drop_vars(["gain", "gain_high"])
    values = result["final_split"].to_series().to_dict() | {"gain": result.get("gain", np.nan)}
    highs = np.append(result["final_split_high"], result.get("gain_high", np.nan))
    if "old_sums" in result:
        identity = Identity(_documents(result, "old"), "", "", settings["after"])
    numbers = _numbers(settings["after"], values)
    yield Repetition(result, numbers, f"a {settings['model']}", identity, highs - numbers["value"].values)


def _animals(result: xr.Dataset) -> Iterator[Repetition]:
    """Each on its last day."""
    for name in result["run"].values.tolist():
        last = result.sel(run=name).isel(session=int(result["last"].sel(run=name)))
        last = last.reindex(part=[*PARTS, "misalignment", "offset_gain", "remapping"])
        numbers, half = _numbers(name, last["split"].to_series().to_dict()), (last["split_high"] - last["split"]).values
        yield Repetition(result, numbers, "recordings", Identity(name, "", "", name), half)


REPETITIONS: dict[str, Callable[[xr.Dataset], Iterator[Repetition]]] = {
    "diagnosis": _runs,
    "checkpoint_diagnosis": _finetunes,
    "recordings": _animals,
}


def paired_by_document(one: xr.Dataset, other: xr.Dataset) -> np.ndarray:
    """Half the width of the interval for each difference of two fine-tunes that were diagnosed on the same old data.

    That of the gain is NaN unless the new data was the same too.
    """

    def half(task: str, sizes: np.ndarray) -> np.ndarray:
        sums = np.atleast_2d(other[f"{task}_sums"].values - one[f"{task}_sums"].values)
        files = np.split(np.arange(sums.shape[1]), np.cumsum(sizes)[:-1])
        found = pooled([ratio(sums[:, at], one[f"{task}_targets"].values[at], np.arange(len(at))) for at in files])
        return found.interval()[:, 1] - found.value

    same_new = "new_sums" in one and "new_sums" in other and _documents(one, "new") == _documents(other, "new")
    gain = half("new", np.array([one.sizes["new_document"]])) if same_new else np.nan
    return np.append(half("old", one["documents"].values), gain)


def _documents(result: xr.Dataset, task: str) -> str:
    """A digest of the documents that were scored, and of how many targets each had."""
    return hashlib.sha256(np.array([result[f"{task}_key"], result[f"{task}_targets"]], np.int64).tobytes()).hexdigest()


def _numbers(source: str, values: Mapping[str, object]) -> xr.Dataset:
    variables = {"value": ("measure", np.array([*values.values()], float)), "source": np.array(source, object)}
    return xr.Dataset(variables, {"measure": [*values]})
