"""Whether to re-index after an embedder was fine-tuned, weighed on every domain and by every metric."""

from collections.abc import Iterator

import pandas as pd
import xarray as xr

from pentimento.common.terms import ACCURACY

_OPTIONS = {"continual": "the old index with no map", "diagnostic": "the old index through the map"}


def options_table(result: xr.Dataset) -> pd.DataFrame:
    table = result["search"].stack(row=("domain", "option")).T.to_pandas()
    cells = {name: each.map("{:.3f}".format if name == "MRR" else ACCURACY.level) for name, each in table.items()}
    table = pd.DataFrame(cells).rename(_OPTIONS | {"live": "a new index"}, level="option")
    return table.reset_index(names=["data", "new queries on"])


def advice(result: xr.Dataset) -> Iterator[str]:
    """The old index is advised only if it is clearly behind a new one nowhere."""
    if "search" not in result:
        yield "Diagnose it again, with --new-data, for advice on re-indexing that weighs the new domain too."
        return
    ends = xr.Dataset({"low": result["reindexing_gain_low"], "high": result["reindexing_gain_high"]})
    gains = {each: ends.sel(option=each, drop=True).to_dataframe().sort_index() for each in _OPTIONS}
    safe = [each for each, gain in gains.items() if (gain["low"] <= 0).all()]
    best = max(safe or gains, key=lambda each: float(result["search"].sel(option=each).mean()))
    kept, gain = _OPTIONS[best], gains[best]
    loss = -gain.rename(columns={"low": "high", "high": "low"})
    behind = (loss["low"] > 0).any()
    if not safe:
        yield f"Re-index: that gains {_most(gain)}, over {kept}."
        if behind:
            yield f"But it loses {_most(loss)}."
    elif behind:
        yield f"Keep {kept}: that beats re-indexing by {_most(loss)}."
    else:
        yield f"Re-indexing gains nothing clear over {kept}, on any data or by any metric."
    if safe and "gain" not in result:
        yield "Give --new-data before you decide: a new index usually gains most on what was tuned on."


def _most(gain: pd.DataFrame) -> str:
    """The clearest of some gains, as its 95% interval."""
    domain, metric = place = gain["low"].idxmax()
    low, high = gain.loc[place, "low"], gain.loc[place, "high"]
    if metric == "MRR":
        return f"{low:.3f} to {high:.3f} in MRR on {domain}"
    return f"{ACCURACY.amount(low)} to {ACCURACY.change(high)} of {metric} on {domain}"
