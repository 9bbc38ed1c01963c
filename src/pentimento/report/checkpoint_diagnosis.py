"""The report on what fine-tuning cost a checkpoint."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.core.terms import Terms, terms_of
from pentimento.report.checkpoint_figures import blocks_figure, split_figure
from pentimento.report.page import Page, Plot, Section

_PARTS = {
    "head_change": "change of the head",
    "rigid": "rigid misalignment",
    "deformation": "deformation",
    "forgotten": "true forgetting, at most",
    "total": "whole loss",
}
_CURVES = {
    "before": "the old model",
    "live": "the fine-tuned model",
    "continual": "its states under the old head",
    "procrustes": "… after a rigid map",
    "diagnostic": "… after an affine map",
}
_PROBES = {"diagnostic": "a new probe on its states", "probe_before": "a new probe on the old states"}
_SEARCHES = {
    "before": "old queries, old index",
    "live": "new queries, new index",
    "continual": "new queries, old index",
    "procrustes": "new queries through a rigid map, old index",
    "diagnostic": "new queries through the saved map, old index",
}


def page(result: xr.Dataset) -> Page:
    """The split, where the damage is done, and what got worst."""
    caption = "The parts add up to the whole loss. Lines are 95% intervals, from resampling documents."
    split = [Plot("split", split_figure(result, _part_names(result)), caption), split_table(result)]
    sections = [Section("Why it got worse", split + [data_table(result)] * (result.sizes["data"] > 1))]
    method = "Every map is scored on other documents than it was fitted on."
    sections.append(Section("Each way to read the model", [method, _curve_table(result)]))
    if "block_damage" in result:
        caption = "Each part's share of the rise in cross-entropy, along the line from the old weights to the new."
        sections.append(Section("Where the damage is done", [Plot("blocks", blocks_figure(result), caption)]))
    if "passage" in result:
        sections += [_worst(result.sel(data=name), name) for name in result["data"].values]
    return Page.about(result, "What fine-tuning cost", answer(result), sections)


def answer(result: xr.Dataset) -> list[str]:
    """The diagnosis in a few sentences."""
    terms, scores = terms_of(result), result["score"].mean("data")
    before, after = (float(scores.sel(curve=curve)) for curve in ("before", "live"))
    low, high = result["final_interval"].sel(part="total").values
    verdict = "got worse" if low > 0 else "got better" if high < 0 else "did not clearly change"
    lines = [f"On the old data the model {verdict}: {_from_to(terms, before, after)}."]
    if "recall" in result:
        lines += _reindexing(result, terms)
    elif low > 0:
        lines.append(_cause(result, terms))
    if "gain" in result:
        low, high = result["gain_interval"].values
        verdict = "got better" if low > 0 else "got worse" if high < 0 else "did not clearly change"
        lines.append(f"On the new data it {verdict}: {_from_to(terms, *result['new_score'].values)}.")
    return lines


def summary(result: xr.Dataset) -> dict[str, object]:
    """What `--json` prints."""
    split, scores = result["final_split"].to_series().to_dict(), result["score"].mean("data")
    live = {"before": float(scores.sel(curve="before")), "after": float(scores.sel(curve="live"))}
    found = {
        "live": live,
        "total": split.pop("total"),
        "head_change": split.pop("head_change"),
        "final": split,
        "intervals": dict(zip(result["part"].values.tolist(), result["final_interval"].values, strict=True)),
        "records": records(result).to_dict("records"),
    }
    if "passage" in result:
        found["perplexity"] = {side: np.exp(loss) for side, loss in live.items()}
    if "gain" in result:
        found["new"] = result["new_score"].to_series().to_dict() | {"gain": float(result["gain"])}
    if "block_damage" in result:
        found["blocks"] = result["block_damage"].mean("data").to_series().to_dict()
    if "recall" in result:
        ways = {"old_index": "continual", "new_index": "live", "mapped": "diagnostic", "before": "before"}
        found["recall"] = {name: float(scores.sel(curve=curve)) for name, curve in ways.items()}
    return found


def records(result: xr.Dataset) -> pd.DataFrame:
    """A row for each old data set: its size, its scores and its split."""
    sizes = result[["documents", "targets"]].to_dataframe()
    table = pd.concat([sizes, result["score"].to_pandas(), result["split"].to_pandas()], axis=1)
    return table.rename_axis("data").reset_index()


def split_table(result: xr.Dataset) -> pd.DataFrame:
    """The parts and their intervals, as means over the old data sets."""
    terms, names = terms_of(result), _part_names(result)
    values, ends = (result[name].sel(part=[*names]).values for name in ("final_split", "final_interval"))
    intervals = [f"{terms.amount(low)} to {terms.amount(high)}" for low, high in ends]
    return pd.DataFrame({"part": [*names.values()], terms.measure: terms.factor * values, "95% interval": intervals})


def data_table(result: xr.Dataset) -> pd.DataFrame:
    """The part of `records` that fits a terminal."""
    names = {"live": "after", "head_change": "head", "deformation": "deformed"}
    columns = ["data", "before", "live", "head_change", "rigid", "deformation", "forgotten"]
    return records(result)[columns].rename(columns=names)


def _part_names(result: xr.Dataset) -> dict[str, str]:
    return _PARTS | ({"head_change": "change of the index"} if "recall" in result else {})


def _from_to(terms: Terms, before: float, after: float) -> str:
    if terms.higher_is_better:
        return f"{terms.unit} went from {terms.level(before)} to {terms.level(after)}"
    return f"{before:.3f} to {after:.3f} {terms.unit}, or perplexity {np.exp(before):,.1f} to {np.exp(after):,.1f}"


def _cause(result: xr.Dataset, terms: Terms) -> str:
    total, forgotten = result["final_split"].sel(part=["total", "forgotten"]).values
    low, _ = result["final_interval"].sel(part="forgotten").values
    if low <= 0:
        return "None of that is clearly forgotten: a new readout of its final states does about as well as before."
    if forgotten >= total:
        return "A new readout of its final states wins nothing back, so as much as all of that may be forgotten."
    return (
        f"Of the {terms.change(total)} lost, a new readout of its final states wins back {1 - forgotten / total:.0%}. "
        f"So at most {terms.change(forgotten)} is forgotten."
    )


def _reindexing(result: xr.Dataset, terms: Terms) -> Iterator[str]:
    for name in result["data"].values:
        one = result.sel(data=name)
        scores = one["score"].sel(curve=["continual", "diagnostic", "live"]).values
        stale, mapped, fresh = map(terms.level, scores)
        kept = "the old index through the map" if scores[1] > scores[0] else "the old index with no map"
        low, high = one["reindexing_interval"].values
        gap = f"{terms.amount(low)} to {terms.change(high)}"
        if low > 0:
            advice = f"Re-index: that gains {gap} over {kept}."
        elif high < 0:
            advice = f"Keep {kept}: that beats re-indexing."
        else:
            advice = f"Re-indexing gains nothing clear over {kept} ({gap})."
        yield f"{name}: new queries score {stale} on the old index, {mapped} through the map, {fresh} on a new one."
        yield advice


def _curve_table(result: xr.Dataset) -> pd.DataFrame:
    names = _SEARCHES if "recall" in result else _CURVES | (_PROBES if "probe_before" in result["curve"] else {})
    table = result["score"].to_dataframe(terms_of(result).unit).reset_index()
    if "passage" in result:
        table["perplexity"] = np.exp(result["score"].values.ravel())
    if "recall" in result:
        for top in result["top"].values[:-1]:
            table[f"recall@{top}"] = result["recall"].sel(top=top).values.ravel()
    return table.assign(curve=table["curve"].map(names)).rename(columns={"curve": "readout"})


def _worst(one: xr.Dataset, name: str) -> Section:
    passages = {"passage": "passage", "passage_before": "nats before", "passage_rise": "rise"}
    tokens = {"token": "token", "token_count": "times", "token_rise": "mean rise"}
    first, second = (
        pd.DataFrame({title: one[key].values for key, title in each.items()}).dropna() for each in (passages, tokens)
    )
    second = second.assign(token=second["token"].map(repr), times=second["times"].astype(int))
    lead = "Passages by their mean rise in loss, then tokens by their part of the whole rise."
    return Section(f"What got worst in {name}", [lead, first, second] if len(second) else ["Nothing got worse."])
