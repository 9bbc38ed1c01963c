"""The verdict that opens a diagnosis, and the counts behind its accuracies."""

import math

import xarray as xr

from pentimento.common.report.decomposition import tabulate_decomposition
from pentimento.common.terms import get_terms
from pentimento.continual.report.classes import class_table
from pentimento.continual.report.headline import get_head_change, is_at_floor
from pentimento.continual.report.tables import NEGLIGIBLE_LOSS, get_final_score, get_probe_scores, select_readout_layer


def give_verdict(result: xr.Dataset) -> str:
    """Say in one sentence whether the model got worse at earlier tasks, and whether new heads would recover that."""
    layer = select_readout_layer(result)
    terms = get_terms(result)
    split = tabulate_decomposition(layer)
    is_shared = "shared_split" in layer
    loss, lowest_loss = split.loc["total" if is_shared else "lost", ["value", "low"]]
    head_change = 0.0 if is_shared else get_head_change(layer)
    if abs(head_change) >= NEGLIGIBLE_LOSS:  # It is NaN if the model no longer has the head.
        loss += head_change
        lowest_loss += float(layer.get("head_change_low", head_change))

    subject = "With its old head, the model" if math.isnan(head_change) else "The model"
    if loss < NEGLIGIBLE_LOSS:
        return f"{subject} did not get worse at its earlier tasks."
    if lowest_loss <= 0:
        return f"{subject} scores lower on its earlier tasks, but the difference may be noise."

    if is_shared:
        unrecovered = loss - (get_final_score(result, "joint") - get_final_score(result, "live_seen"))
    else:
        unrecovered = split.loc["forgotten", "value"]
    if not terms.percent and "floor" in layer:
        # R² can fall without bound, and any probe would recover most of a huge loss.
        loss = min(loss, terms.sign * float(get_probe_scores(layer)[0] - layer["floor"]))
    probe = "a new linear probe over all classes" if is_shared else "a new linear probe"
    if unrecovered >= loss / 2 or is_at_floor(layer, terms):
        return f"{subject} got worse at its earlier tasks, and most of the loss remains with {probe}."
    return f"{subject} got worse at its earlier tasks, but {probe} recovers most of the loss."


def describe_repetitions(result: xr.Dataset) -> list[str]:
    """Say that several runs were averaged. Runs without recorded settings may be of different methods."""
    n_runs = result.sizes["run"]
    if n_runs == 1:
        return []
    return [f"These are means over {n_runs} repetitions of one method. For different methods, use pentimento compare."]


def count_examples(result: xr.Dataset) -> list[str]:
    """Count the earlier tasks' test examples that are classified correctly, at onset and at the end."""
    if "class_split" not in result:
        return []
    classes = class_table(result)
    counts = classes["examples"]
    at_onset = round((counts * classes["at_onset"]).sum())
    at_end = round((counts * classes["at_end"]).sum())
    runs = f" in {result.sizes['run']} runs" if result.sizes["run"] > 1 else ""
    return [
        f"Of the earlier tasks' {counts.sum():,} test examples{runs}, {at_onset:,} were classified correctly when just "
        f"learned and {at_end:,} are at the end."
    ]
