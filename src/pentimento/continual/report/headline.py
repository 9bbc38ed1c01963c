"""Summarise a diagnosis in a few sentences, for the report and the terminal alike."""

import math
from collections.abc import Sequence

import pandas as pd
import xarray as xr

from pentimento.common.report import format_percent
from pentimento.common.report.decomposition import describe_parts, describe_recoverable, tabulate_decomposition
from pentimento.common.terms import NEGLIGIBLE_DIFFERENCE, Terms, get_terms
from pentimento.continual.report.tables import (
    NEGLIGIBLE_LOSS,
    PARTS,
    compute_probe_edge,
    get_probe_scores,
    select_readout_layer,
)


def summarize_diagnosis(result: xr.Dataset) -> list[str]:
    """Say how much was lost, and how much of that is still in the network."""
    layer = select_readout_layer(result)
    terms = get_terms(result)
    if "shared_split" in layer:
        return _describe_shared_head(layer, terms)
    return _prepend_head_change(layer, terms, _describe_loss(layer, terms)) + _describe_baselines(layer, terms)


def _describe_loss(layer: xr.Dataset, terms: Terms) -> list[str]:
    """Say what the earlier tasks lost under the heads that they had at onset, and where that went."""
    split = tabulate_decomposition(layer)
    lost = split.loc["lost", "value"]
    end_score = float(layer["final_accuracy"].sel(curve="continual"))
    onset_score = end_score + terms.sign * lost
    span = f"from {terms.format_score(onset_score)} when just learned to {terms.format_score(end_score)} at the end"
    if lost < NEGLIGIBLE_LOSS:
        if get_head_change(layer) >= NEGLIGIBLE_LOSS:
            return [f"The features still suit the heads as they were at onset, which go {span}."]
        nothing = f"no {terms.unit}" if terms.percent else f"nothing in {terms.unit}"
        return [f"Earlier tasks lost {nothing} with their own heads. They went {span}."]

    if is_at_floor(layer, terms):
        remainder = (
            "A new linear probe does no better than a constant, so there is no sign of the tasks in the network."
        )
    elif terms.percent:
        remainder = describe_recoverable(terms, lost, split.loc["forgotten", "value"])
        remainder += f" {_describe_probe_change(layer, terms)}"
    else:
        remainder = _describe_probe(layer, terms)
    return [
        f"Earlier tasks lost {terms.format_with_metric(lost)}, {span}. {remainder}",
        *_describe_parts(split, "lost", PARTS[1:], terms),
    ]


def _describe_parts(split: pd.DataFrame, total: str, parts: Sequence[str], terms: Terms) -> list[str]:
    caveats = ["The loss is within the uncertainty of the measurement."] if split.loc[total, "low"] <= 0 else []
    return [describe_parts(terms, split, parts), *caveats]


def get_head_change(layer: xr.Dataset) -> float:
    """Return what the heads' own change cost. Results of earlier releases have only the curves for it."""
    if "head_change" in layer:
        return float(layer["head_change"])
    ends = layer["final_accuracy"]
    return float(ends.sel(curve="continual") - ends.sel(curve="live_within" if "joint" in layer else "live"))


def _prepend_head_change(layer: xr.Dataset, terms: Terms, sentences: list[str]) -> list[str]:
    """Put the model's own loss before the `sentences`, if its heads have changed too."""
    change = get_head_change(layer)
    if math.isnan(change):
        return [*sentences, "The model no longer has this head, so these are the old head's scores and not its own."]
    if abs(change) < NEGLIGIBLE_LOSS:
        return sentences
    total_loss = change + float(layer["final_split"].sel(part="lost"))
    end_score = float(layer["final_accuracy"].sel(curve="live"))
    onset_score = end_score + terms.sign * total_loss
    verb = "cost" if change > 0 else "recovered"
    first = (
        f"The model itself went from {terms.format_score(onset_score)} to {terms.format_score(end_score)} on its "
        "earlier tasks. "
        f"The change of its heads {verb} {terms.format_with_metric(abs(change))}."
    )
    second = sentences[0].replace("Earlier tasks", "With the heads as they were at onset, they", 1)
    return [first, second, *sentences[1:]]


def is_at_floor(layer: xr.Dataset, terms: Terms) -> bool:
    """Tell whether the last probe is within a twentieth of its way up from the floor, or below it."""
    if "floor" not in layer:
        return False
    onset_score, end_score = get_probe_scores(layer)
    onset_margin = terms.sign * float(onset_score - layer["floor"])
    final_margin = terms.sign * float(end_score - layer["floor"])
    return final_margin <= max(0.05 * onset_margin, 0)


def _describe_baselines(layer: xr.Dataset, terms: Terms) -> list[str]:
    """Say what a probe would score without any learning, and how much of what learning added is kept."""
    if "floor" not in layer:
        return []
    onset_score, end_score = get_probe_scores(layer)
    score_before = float(layer["probe_before"])
    has_score_before = not math.isnan(score_before)
    baseline = "the majority-class baseline" if terms.percent else "a constant prediction"
    opening = "Among a task's own classes," if "shared_split" in layer else "For comparison,"
    text = f"{opening} {baseline} scores {terms.format_score(float(layer['floor']))}. A new linear probe scores "
    if has_score_before:
        text += f"{terms.format_score(score_before)} just before a task is learned, "
    text += f"{terms.format_score(float(onset_score))} at onset and {terms.format_score(float(end_score))} at the end."

    added = float(layer["learning_added"])
    if added < 2 * NEGLIGIBLE_DIFFERENCE or float(layer["learning_added_low"]) <= 0:
        if has_score_before:
            return [f"{text} So learning the task added nothing clear to what the features already held."]
        return [f"{text} So the probe is not clearly above the baseline."]

    kept = float(layer["learning_kept"])
    if kept <= 0:
        amount = "none"
    elif kept >= added:
        amount = "all"
    else:
        amount = format_percent(kept / added)
    source = "that learning added" if has_score_before else "above the baseline at onset"
    return [f"{text} Of the {terms.format_change(added)} {source}, {amount} is retained."]


def _describe_probe_change(layer: xr.Dataset, terms: Terms) -> str:
    """Give the two scores whose difference is true forgetting. The first need not be the heads' own."""
    onset_score, end_score = (terms.format_score(float(score)) for score in get_probe_scores(layer))
    text = f"The probe itself goes from {onset_score} to {end_score}"
    edge = compute_probe_edge(layer)
    if abs(edge) < NEGLIGIBLE_LOSS:
        return f"{text}."
    return f"{text}, and at onset is {terms.format_change(abs(edge))} {'ahead of' if edge > 0 else 'behind'} the heads."


def _describe_probe(layer: xr.Dataset, terms: Terms) -> str:
    """Give the probe's own scores. A share of the loss would flatter a score that can fall without bound."""
    onset_score, end_score = get_probe_scores(layer)
    return (
        f"A new linear probe still scores {terms.format_score(float(end_score))}, "
        f"compared with {terms.format_score(float(onset_score))} at onset."
    )


def _describe_shared_head(layer: xr.Dataset, terms: Terms) -> list[str]:
    """Give one total, over all classes seen. Every other figure is a part of it."""
    split = tabulate_decomposition(layer)
    lost = split.loc["total", "value"]
    now = float(layer["final_accuracy"].sel(curve="live_seen"))
    joint = float(layer["final_accuracy"].sel(curve="joint"))
    amount = terms.format_with_metric(lost) if lost >= NEGLIGIBLE_LOSS else f"no {terms.unit}"
    sentences = [
        f"Over all classes seen so far, earlier tasks lost {amount}, from {terms.format_score(now + lost)} when "
        "just learned "
        f"to {terms.format_score(now)} at the end. One new linear probe over all classes scores "
        f"{terms.format_score(joint)} on them."
    ]
    if lost >= NEGLIGIBLE_LOSS:
        sentences += _describe_parts(split, "total", ["confusion", "head_change", *PARTS[1:]], terms)
    return sentences + _describe_baselines(layer, terms)
