"""Turn each example's scores into the decomposition, as the labelled variables of a result."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from pentimento.common.decomposition import PARTS, decompose_loss
from pentimento.common.resampling import pool_estimates
from pentimento.common.results import make_interval_variables
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.decompose.curves import Curves
from pentimento.finetuning.metrics.base import Metric

ALL_PARTS = ("total", "head_change", *PARTS)
"""The parts of the decomposition. total = head_change + lost, and lost = rigid + deformation + forgotten."""


def decompose_curves(curves: Curves, metric: Metric) -> list[np.ndarray]:
    """Compute each of `ALL_PARTS` for each example. They are positive where the model got worse."""
    lost = {curve: metric.terms.sign * (curves["before"] - scores) for curve, scores in curves.items()}
    # What a new probe loses even on the base model's hidden states was not forgotten.
    forgotten = lost["diagnostic"] - lost.get("probe_before", 0)
    parts = {
        "total": lost["live"],
        "head_change": lost["live"] - lost["continual"],
        **decompose_loss(lost["continual"], lost["procrustes"], forgotten),
    }
    return [parts[name] for name in ALL_PARTS]


def summarise_old_data(
    curves_by_corpus: Sequence[Curves], corpora: Sequence[Corpus], metric: Metric, seed: int
) -> xr.Dataset:
    """Summarise the decomposition on each old data set, and its mean over them.

    The sums of every document are kept too, one data set after another, so that `compare` can pair two results.
    """
    scores = []
    estimates = []
    documents = []
    for curves, corpus in zip(curves_by_corpus, corpora, strict=True):
        parts = decompose_curves(curves, metric)
        scores.append([sums.sum() / corpus.n_targets.sum() for sums in curves.values()])
        estimates.append(corpus.estimate_mean(parts, seed))
        documents.append(_sum_by_document("old", corpus, parts))

    overall = pool_estimates(estimates)
    variables = {
        "score": (("data", "curve"), scores),
        "split": (("data", "part"), [estimate.value for estimate in estimates]),
        **make_interval_variables("split", ("data", "part"), [estimate.interval() for estimate in estimates]),
        "final_split": ("part", overall.value),
        **make_interval_variables("final_split", "part", overall.interval()),
        "documents": ("data", [estimate.documents for estimate in estimates]),
        "targets": ("data", [corpus.n_targets.sum() for corpus in corpora]),
    }
    coords = {"data": [corpus.name for corpus in corpora], "curve": list(curves_by_corpus[0]), "part": list(ALL_PARTS)}
    return xr.Dataset(variables, coords).assign(xr.concat(documents, "old_document"))


def summarise_new_data(before: np.ndarray, after: np.ndarray, corpus: Corpus, metric: Metric, seed: int) -> xr.Dataset:
    """Summarise both models' scores on the new data, and the gain.

    Args:
        before: The sum of the base model's scores on each example, of shape (n_examples,).
        after: The same for the fine-tuned model.
        corpus: The new data.
        metric: The metric that the scores are in.
        seed: The seed of the bootstrap.
    """
    gains = metric.terms.sign * (after - before)
    estimate = corpus.estimate_mean([before, after, gains], seed)
    score_before, score_after, gain = estimate.value
    _, _, gain_interval = estimate.interval()
    variables = {
        "new_score": ("side", [score_before, score_after]),
        "gain": gain,
        **make_interval_variables("gain", (), gain_interval),
    }
    documents = _sum_by_document("new", corpus, [gains]).squeeze("part")
    return xr.Dataset(variables, {"side": ["before", "after"]}).assign(documents)


def _sum_by_document(task: str, corpus: Corpus, parts: list[np.ndarray]) -> xr.Dataset:
    """Give each document's checksum, its number of targets, and its sum of each part. `task` is "old" or "new"."""
    dim = f"{task}_document"
    checksums = list(dict.fromkeys(example.document for example in corpus.examples))
    variables = {
        f"{task}_key": (dim, checksums),
        f"{task}_targets": (dim, np.bincount(corpus.document_indices, corpus.n_targets)),
        f"{task}_sums": (("part", dim), [np.bincount(corpus.document_indices, part) for part in parts]),
    }
    return xr.Dataset(variables)
