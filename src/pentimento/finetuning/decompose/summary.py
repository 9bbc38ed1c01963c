"""From each example's scores to the split, as labelled variables."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from pentimento.common.decomposition import PARTS, split_loss
from pentimento.common.resampling import pooled
from pentimento.common.results import make_interval_variables
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.decompose.curves import Curves
from pentimento.finetuning.metrics.base import Metric

ALL_PARTS = ("total", "head_change", *PARTS)


def split_of(curves: Curves, measure: Metric) -> list[np.ndarray]:
    """Each example's `ALL_PARTS`, positive where the model got worse."""
    lost = {curve: measure.terms.sign * (curves["before"] - each) for curve, each in curves.items()}
    forgotten = lost["diagnostic"] - lost.get("probe_before", 0)
    parts = {"total": lost["live"], "head_change": lost["live"] - lost["continual"]}
    parts |= split_loss(lost["continual"], lost["procrustes"], forgotten)
    return [parts[name] for name in ALL_PARTS]


def old_summary(curves: Sequence[Curves], corpora: Sequence[Corpus], measure: Metric, seed: int) -> xr.Dataset:
    """A row for each old data set, and their mean. Their documents follow one another, for `compare` to pair."""
    scores, splits, documents = [], [], []
    for found, corpus in zip(curves, corpora, strict=True):
        parts = split_of(found, measure)
        scores.append([each.sum() / corpus.n_targets.sum() for each in found.values()])
        splits.append(corpus.mean(parts, seed))
        documents.append(_by_document("old", corpus, parts))
    variables = {
        "score": (("data", "curve"), scores),
        "split": (("data", "part"), [each.value for each in splits]),
        **make_interval_variables("split", ("data", "part"), [each.interval() for each in splits]),
        "final_split": ("part", pooled(splits).value),
        **make_interval_variables("final_split", "part", pooled(splits).interval()),
        "documents": ("data", [each.documents for each in splits]),
        "targets": ("data", [each.n_targets.sum() for each in corpora]),
    }
    labels = {"data": [each.name for each in corpora], "curve": [*curves[0]], "part": [*ALL_PARTS]}
    return xr.Dataset(variables, labels).assign(xr.concat(documents, "old_document"))


def new_summary(before: np.ndarray, after: np.ndarray, corpus: Corpus, measure: Metric, seed: int) -> xr.Dataset:
    """Both models on the new data, and the gain, from the sums of each example's scores."""
    gains = measure.terms.sign * (after - before)
    found = corpus.mean([before, after, gains], seed)
    variables = {
        "new_score": ("side", found.value[:2]),
        "gain": found.value[2],
        **make_interval_variables("gain", (), found.interval()[2]),
    }
    result = xr.Dataset(variables, {"side": ["before", "after"]})
    return result.assign(_by_document("new", corpus, [gains]).squeeze("part"))


def _by_document(task: str, corpus: Corpus, sums: list[np.ndarray]) -> xr.Dataset:
    """Each document's checksum, its number of targets, and its sums."""
    along, keys = f"{task}_document", [*dict.fromkeys(each.document for each in corpus.examples)]
    variables = {
        f"{task}_key": (along, keys),
        f"{task}_targets": (along, np.bincount(corpus.documents, corpus.n_targets)),
        f"{task}_sums": (("part", along), [np.bincount(corpus.documents, each) for each in sums]),
    }
    return xr.Dataset(variables)
