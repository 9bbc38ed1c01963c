"""Advise whether to re-index after an embedder was fine-tuned, from every domain and every metric."""

import pandas as pd
import xarray as xr

from pentimento.common.terms import ACCURACY

_OLD_INDEX_OPTIONS = {"continual": "the old index with no map", "diagnostic": "the old index through the map"}
"""The ways to keep the old index, and what each is called."""


def format_serving_options(result: xr.Dataset) -> pd.DataFrame:
    """Build a table with a row for each domain and way to serve the model, and a column for each metric."""
    scores = result["search"].stack(row=("domain", "option")).T.to_pandas()
    columns = {}
    for metric, values in scores.items():
        format_score = "{:.3f}".format if metric == "MRR" else ACCURACY.format_score
        columns[metric] = values.map(format_score)
    table = pd.DataFrame(columns).rename(_OLD_INDEX_OPTIONS | {"live": "a new index"}, level="option")
    return table.reset_index(names=["data", "new queries on"])


def advise_on_reindexing(result: xr.Dataset) -> list[str]:
    """Write the advice, as sentences. It is to keep the old index only if that is nowhere clearly behind a new one."""
    if "search" not in result:  # The earliest results did not compare the options.
        return ["For advice on re-indexing, diagnose the model again with --new-data."]

    gains_by_option = {option: _get_reindexing_gains(result, option) for option in _OLD_INDEX_OPTIONS}
    safe_options = [option for option, gains in gains_by_option.items() if (gains["low"] <= 0).all()]
    candidates = safe_options or list(_OLD_INDEX_OPTIONS)
    best_option = max(candidates, key=lambda option: float(result["search"].sel(option=option).mean()))

    label = _OLD_INDEX_OPTIONS[best_option]
    gains = gains_by_option[best_option]
    losses = pd.DataFrame({"low": -gains["high"], "high": -gains["low"]})
    reindexing_loses = (losses["low"] > 0).any()

    if not safe_options:
        sentences = [f"Re-index your documents. A new index gains {_describe_clearest(gains)}, compared with {label}."]
        if reindexing_loses:
            sentences.append(f"However, it loses {_describe_clearest(losses)}.")
        return sentences

    if reindexing_loses:
        sentences = [f"Keep using {label}. It beats re-indexing by {_describe_clearest(losses)}."]
    else:
        sentences = [f"Re-indexing gains nothing clear over {label}, on any data or by any metric."]
    if "gain" not in result:
        sentences.append("Give --new-data before you decide, since a new index usually gains most on the new task.")
    return sentences


def _get_reindexing_gains(result: xr.Dataset, option: str) -> pd.DataFrame:
    """Return the interval of what a new index gains over `option`, with a row for each domain and metric."""
    low = result["reindexing_gain_low"].sel(option=option).to_series()
    high = result["reindexing_gain_high"].sel(option=option).to_series()
    return pd.DataFrame({"low": low, "high": high})


def _describe_clearest(intervals: pd.DataFrame) -> str:
    """Describe the interval whose low end is highest."""
    domain, metric = intervals["low"].idxmax()
    low, high = intervals.loc[(domain, metric)]
    if metric == "MRR":
        return f"between {low:.3f} and {high:.3f} in MRR on {domain}"
    return f"between {ACCURACY.format_difference(low)} and {ACCURACY.format_change(high)} of {metric} on {domain}"
