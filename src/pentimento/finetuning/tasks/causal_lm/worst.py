"""The passages and the tokens on which a language model got worst."""

from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor

from pentimento.finetuning.data.corpus import Example
from pentimento.finetuning.metrics.predictions import Predictions

_SHOWN, _CHARACTERS, _SHORT = 10, 300, 16


def worst(before: Predictions, after: Predictions, tokenizer: Any) -> xr.Dataset:
    """Passages by their mean rise in loss, and tokens by their part of the whole rise. Gains are not listed."""
    corpus, targets = before.corpus, before.all("targets")
    rise = before.measure.terms.sign * (before.all("scores") - after.all("scores"))

    def words(ids: Any) -> str:
        text = tokenizer.decode(ids).replace("\0", "␀")  # NetCDF ends a text at a zero.
        return text[:_CHARACTERS] + "…" * (len(text) > _CHARACTERS)

    sums = before.by_example(rise)
    passages = _top(sums / np.maximum(corpus.n_targets, _SHORT))  # Or the shortest would lead, by chance.
    passage = {
        "passage": [words(_from_first_target(corpus.examples[at])) for at in passages],
        "passage_before": (before.totals() / corpus.n_targets)[passages],
        "passage_rise": (sums / corpus.n_targets)[passages],
    }
    totals, counts = np.bincount(targets, rise), np.bincount(targets)
    tokens = _top(totals)
    token = {
        "token": [words([at]) for at in tokens],
        "token_count": counts[tokens].astype(float),
        "token_rise": totals[tokens] / counts[tokens],
    }
    return xr.Dataset({name: ("rank", _filled(values)) for name, values in (passage | token).items()})


def _from_first_target(example: Example) -> Tensor:
    return example.inputs["input_ids"][int((example.targets >= 0).nonzero()[0]) :]


def _top(values: np.ndarray) -> np.ndarray:
    order = np.argsort(-values, kind="stable")[:_SHOWN]
    return order[values[order] > 0]


def _filled(values: list[str] | np.ndarray) -> np.ndarray:
    return np.array([*values, *[("" if isinstance(values, list) else np.nan)] * (_SHOWN - len(values))])
