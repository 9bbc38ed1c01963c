"""The advice that closes the diagnosis of a run, from what repair achieved on that very run."""

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import Block, format_percent, format_score_columns
from pentimento.common.report.decomposition import gap_name
from pentimento.common.terms import NEGLIGIBLE_DIFFERENCE, Terms, get_terms
from pentimento.continual.report.tables import get_final_score, select_readout_layer


def next_steps(result: xr.Dataset) -> list[Block]:
    """Write the advice, with the table that it rests on."""
    if "repaired" not in result:
        return [f"Repair was not measured. {result.attrs['repair_skipped']}"]
    if "repaired_all_classes" in result:
        subject = "all tasks at the last phase, with one head over all classes seen"
    elif "shared_split" in result:
        subject = "the earlier tasks at the last phase, each among its own classes"
    else:
        subject = "the earlier tasks at the last phase"
    note = (
        f"Mean test {get_terms(result).unit} of {subject}. “Before” is the model as it is. Repair itself sees no test "
        "data, and leaves the backbone alone."
    )
    return [_recommend_budget(result), budget_table(result), note]


def budget_table(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate what repair recovers with each number of exemplars."""
    terms = get_terms(result)
    before, repaired, probe = _get_scores_by_budget(result)
    scores = {"before": before, "repaired": repaired, "probe": probe}
    table = pd.DataFrame({f"stored examples per {terms.group}": result["exemplars"].values} | scores)
    table[f"{gap_name(terms, before)} closed"] = [
        format_percent(terms.fraction_closed(before, score, probe)) for score in repaired
    ]
    table["kB of statistics per task"] = np.ceil(result["repair_bytes"].values / 1000).astype(int)
    return format_score_columns(table, terms, scores)


def describe_budget(exemplars: int, terms: Terms) -> str:
    """Put a number of exemplars in words."""
    if not exemplars:
        return "no old examples"
    noun = "example" if exemplars == 1 else "examples"
    return f"{exemplars} stored {noun} per {terms.group}"


def _get_scores_by_budget(result: xr.Dataset) -> tuple[float, np.ndarray, float]:
    """Return the scores of the model as it is, of each repair, and of a probe, on the classes that repair predicts."""
    if "repaired_all_classes" in result:
        probe = float(select_readout_layer(result)["joint"].isel(phase=-1).mean())
        return float(result["live_all_classes"]), result["repaired_all_classes"].values, probe
    live = get_final_score(result, "live_within" if "shared_split" in result else "live")
    if np.isnan(live):  # Fine-tuning removed the head.
        live = get_final_score(result, "continual")
    return live, result["repaired"].values, get_final_score(result, "diagnostic")


def _recommend_budget(result: xr.Dataset) -> str:
    """Recommend the smallest number of exemplars that gains nearly as much as any."""
    terms = get_terms(result)
    before, repaired, _ = _get_scores_by_budget(result)
    gains = terms.sign * (repaired - before)
    if gains.max() < NEGLIGIBLE_DIFFERENCE:
        negligible = terms.format_change(NEGLIGIBLE_DIFFERENCE)
        return f"Repair gains less than {negligible} here, so leave the readouts as they are."

    sufficient_gain = max(gains.max() - 2 * NEGLIGIBLE_DIFFERENCE, NEGLIGIBLE_DIFFERENCE)
    index = int(np.argmax(gains >= sufficient_gain))
    n_exemplars = int(result["exemplars"][index])
    score = float(repaired[index])
    if terms.is_below_constant(score):
        return (
            f"The best repair scores {terms.format_score(score)}. That is still worse than a constant answer. "
            "Store more examples, or fit new heads."
        )
    return (
        f"Realign the readouts with {describe_budget(n_exemplars, terms)}: on this run that wins back "
        f"{terms.format_change(gains[index])}, and no larger budget adds more than "
        f"{terms.format_difference(2 * NEGLIGIBLE_DIFFERENCE)}. "
        f"{_explain_how_to_repair(result, n_exemplars)}"
    )


def _explain_how_to_repair(result: xr.Dataset, count: int) -> str:
    """Name the ways to get that repair which this run allows."""
    if "weight" in result:
        return f"Give diagnose_finetuning exemplars={count}, and its result to pentimento.save_heads."
    balanced = " --objective balanced" if get_terms(result).objective == "balanced" else ""
    if "repaired_all_classes" in result:
        return (
            f"Run “pentimento repair RUN --shared-head --exemplars {count}{balanced} --out DIR” for the new head, or "
            "use pentimento.Realigner to update it as you train."
        )
    run = f"Run “pentimento repair RUN --exemplars {count}{balanced} --out DIR” for the new heads"
    if "shared_split" in result:
        return f"{run}. They need to be told each example's task, so they cannot replace the shared head."
    if select_readout_layer(result)["stand_in"].max():
        return f"{run}. Where no head was recorded, they replace the probe that stood in for it."
    if "repair_least_gain" in result and result["repair_least_gain"].sel(exemplars=count) < -2 * NEGLIGIBLE_DIFFERENCE:
        return f"{run}. It checks each one, which matters here: unchecked, some task would get worse."
    return f"{run}, or use pentimento.Realigner to update them as you train."
