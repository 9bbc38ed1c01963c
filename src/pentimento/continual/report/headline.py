"""A diagnosis in a few sentences, for the report and the terminal alike."""

import math
from collections.abc import Sequence

import pandas as pd
import xarray as xr

from pentimento.common.report import share
from pentimento.common.report.decomposition import accounted_for, split_of, still_there
from pentimento.common.terms import LITTLE, Terms, terms_of
from pentimento.continual.report.tables import PARTS, headline, probe_scores


def answer(result: xr.Dataset) -> list[str]:
    """How much was lost, and how much of that is still in the network."""
    main, terms = headline(result), terms_of(result)
    if "shared_split" in main:
        return _all_classes(main, terms)
    return _with_head_change(main, terms, _own_readouts(main, terms)) + _baselines(main, terms)


def _own_readouts(main: xr.Dataset, terms: Terms) -> list[str]:
    split = split_of(main)
    lost, end = split.loc["lost", "value"], float(main["final_accuracy"].sel(curve="continual"))
    span = f"from {terms.level(end + terms.sign * lost)} when just learned to {terms.level(end)} at the end"
    if lost < 0.0005:
        if _head_change(main) >= 0.0005:
            return [f"The features still suit the heads as they were at onset, which go {span}."]
        nothing = f"no {terms.unit}" if terms.percent else f"nothing in {terms.unit}"
        return [f"Earlier tasks lost {nothing} under their own readouts: they went {span}."]
    still = still_there(terms, lost, split.loc["forgotten", "value"]) if terms.percent else _probe_reads(main, terms)
    if _at_floor(main, terms):
        still = "Nothing of the tasks is shown to be left in the network: a new readout does no better than a constant."
    first = f"Earlier tasks lost {terms.quantity(lost)}, {span}. {still}"
    return [first, *_parts(split, "lost", PARTS[1:], terms)]


def _parts(split: pd.DataFrame, whole: str, parts: Sequence[str], terms: Terms) -> list[str]:
    doubts = ["The loss is within the uncertainty of the measurement."] if split.loc[whole, "low"] <= 0 else []
    return [accounted_for(terms, split, parts), *doubts]


def _head_change(main: xr.Dataset) -> float:
    """Results of earlier releases have the curves, but not this summary."""
    if "head_change" in main:
        return float(main["head_change"])
    ends = main["final_accuracy"]
    return float(ends.sel(curve="continual") - ends.sel(curve="live_within" if "joint" in main else "live"))


def _with_head_change(main: xr.Dataset, terms: Terms, sentences: list[str]) -> list[str]:
    """If the heads have changed too, the model's own loss comes first."""
    change = _head_change(main)
    if math.isnan(change):
        return [*sentences, "The model no longer has this head, so these are the old head's scores and not its own."]
    if abs(change) < 0.0005:
        return sentences
    whole, end = change + float(main["final_split"].sel(part="lost")), float(main["final_accuracy"].sel(curve="live"))
    first = (
        f"The model itself went from {terms.level(end + terms.sign * whole)} to {terms.level(end)} on its earlier "
        f"tasks. The change of its heads {'cost' if change > 0 else 'won back'} {terms.quantity(abs(change))}."
    )
    second = sentences[0].replace("Earlier tasks", "With the heads as they were at onset, they", 1)
    return [first, second, *sentences[1:]]


def _at_floor(main: xr.Dataset, terms: Terms) -> bool:
    """Whether the last probe is within a twentieth of its way up from the floor, or below it."""
    if "floor" not in main:
        return False
    onset, now = (terms.sign * float(score - main["floor"]) for score in probe_scores(main))
    return now <= max(0.05 * onset, 0)


def _baselines(main: xr.Dataset, terms: Terms) -> list[str]:
    """What a probe would score without any learning, and how much of what learning added is kept."""
    if "floor" not in main:
        return []
    onset, now = (terms.level(float(score)) for score in probe_scores(main))
    before, added, kept = (float(main[name]) for name in ("probe_before", "learning_added", "learning_kept"))
    constant = "chance, or the commonest class," if terms.percent else "a constant answer"
    text = f"The floor: {constant} scores {terms.level(float(main['floor']))}. A new probe scores "
    if recorded := before == before:
        text += f"{terms.level(before)} just before a task is learned, "
    text += f"{onset} at onset and {now} at the end."
    if added < 2 * LITTLE or float(main["learning_added_low"]) <= 0:
        cause = "was there before learning, which added nothing clear" if recorded else "is not clearly above the floor"
        return [f"{text} So what it finds {cause}."]
    amount = "none" if kept <= 0 else "all" if kept >= added else share(kept / added)
    source = "that learning added" if recorded else "above the floor at onset"
    return [f"{text} Of the {terms.change(added)} {source}, {amount} is kept."]


def _probe_reads(main: xr.Dataset, terms: Terms) -> str:
    """A share of the loss would flatter a score that can fall without bound, so the probe's own scores are given."""
    onset, now = (terms.level(float(score)) for score in probe_scores(main))
    return f"What is still in the network gives a new readout {now}, against {onset} at onset."


def _all_classes(main: xr.Dataset, terms: Terms) -> list[str]:
    """One total, over all classes seen. Every other figure is a part of it."""
    split = split_of(main)
    lost = split.loc["total", "value"]
    now, joint = (float(main["final_accuracy"].sel(curve=curve)) for curve in ("live_seen", "joint"))
    amount = terms.quantity(lost) if lost >= 0.0005 else f"no {terms.unit}"
    sentences = [
        f"Over all classes seen so far, earlier tasks lost {amount}, from {terms.level(now + lost)} when just learned "
        f"to {terms.level(now)} at the end. One new probe over all classes scores {terms.level(joint)} on them."
    ]
    if lost >= 0.0005:
        sentences += _parts(split, "total", ["confusion", "head_change", *PARTS[1:]], terms)
    return sentences + [text.replace(":", ", among a task's own classes:", 1) for text in _baselines(main, terms)]
