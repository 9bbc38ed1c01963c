"""The advice that closes the diagnosis of a run, from what repair achieved on that very run."""

from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import Block, Section, format_score_columns
from pentimento.common.report.decomposition import format_gap_closed, gap_name
from pentimento.common.terms import NEGLIGIBLE_DIFFERENCE, Terms, get_terms
from pentimento.continual.notices import REPAIR_NOT_REQUESTED
from pentimento.continual.report.tables import get_final_score, select_readout_layer
from pentimento.continual.runs.calls import Call

# The numbers of exemplars that are suggested where no measured number applies: first, and after all have failed.
_FIRST_EXEMPLARS = 5
_MANY_EXEMPLARS = 100


def next_steps(result: xr.Dataset) -> list[Block]:
    """Write the advice. It ends with the command that follows it, on a line of its own."""
    if "repaired" not in result:
        reason = result.attrs["repair_skipped"]
        if reason == REPAIR_NOT_REQUESTED:
            command = _format_repair_command(result, _FIRST_EXEMPLARS)
            return [f"Repair was not measured, because you turned it off. To try it, {_introduce(result)}\n{command}"]
        return [f"Repair was not measured. {reason}"]
    recommendation, n_exemplars = _recommend_budget(result)
    return [f"{recommendation}\n{_format_repair_command(result, n_exemplars)}"]


def sections(result: xr.Dataset) -> list[Section]:
    """Build the section with the table that the advice rests on, if repair was measured."""
    if "repaired" not in result:
        return []
    if "repaired_all_classes" in result:
        subject = "all tasks at the last phase, with one head over all classes seen"
    elif "shared_split" in result:
        subject = "the earlier tasks at the last phase, each among its own classes"
    else:
        subject = "the earlier tasks at the last phase"
    note = (
        f"The table gives the mean test {get_terms(result).unit} of {subject}. “Before” is the model as it is. Repair "
        "never sees the test data, and does not change the backbone."
    )
    return [Section("What repair recovers", [note, budget_table(result)])]


def budget_table(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate what repair recovers with each number of exemplars."""
    terms = get_terms(result)
    before, repaired, probe = _get_scores_by_budget(result)
    scores = {"before": before, "repaired": repaired, "probe": probe}
    table = pd.DataFrame({f"stored examples per {terms.group}": result["exemplars"].values} | scores)
    table[f"{gap_name(terms, before)} closed"] = [format_gap_closed(terms, before, score, probe) for score in repaired]
    table["kB of statistics per task"] = np.ceil(result["repair_bytes"].values / 1000).astype(int)
    table = format_score_columns(table, terms, scores)
    if "repaired_all_classes" in result:  # The other figures of a diagnosis leave out the last task.
        table = table.rename(columns={"before": "all tasks, before"})
    return table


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


def _recommend_budget(result: xr.Dataset) -> tuple[str, int]:
    """Recommend the smallest number of exemplars that gains nearly as much as any. Return the text and that number."""
    terms = get_terms(result)
    before, repaired, _ = _get_scores_by_budget(result)
    gains = terms.sign * (repaired - before)
    if gains.max() < NEGLIGIBLE_DIFFERENCE:
        negligible = terms.format_change(NEGLIGIBLE_DIFFERENCE)
        advice = f"Repair gains less than {negligible} here, so leave the heads as they are."
        return f"{advice} To check this for each task, {_introduce(result)}", _FIRST_EXEMPLARS

    sufficient_gain = max(gains.max() - 2 * NEGLIGIBLE_DIFFERENCE, NEGLIGIBLE_DIFFERENCE)
    index = int(np.argmax(gains >= sufficient_gain))
    n_exemplars = int(result["exemplars"][index])
    score = float(repaired[index])
    if terms.is_below_constant(score):
        advice = f"The best repair scores {terms.format_score(score)}, which is still worse than a constant answer."
        return f"{advice} Fit new heads, or store more examples. For the latter, {_introduce(result)}", _MANY_EXEMPLARS
    most_tried = int(result["exemplars"][-1])
    if n_exemplars == most_tried:
        outlook = "More were not tried, and may recover more."
    else:
        outlook = f"Storing up to {most_tried} adds at most {terms.format_change(2 * NEGLIGIBLE_DIFFERENCE)}."
    sentences = [
        f"Repair the heads with {describe_budget(n_exemplars, terms)}.",
        f"On this run that recovers {terms.format_change(gains[index])}.",
        outlook,
        *_describe_limits(result, n_exemplars),
        f"To get the new {'head' if 'repaired_all_classes' in result else 'heads'}, {_introduce(result)}",
    ]
    return " ".join(sentences), n_exemplars


def _describe_limits(result: xr.Dataset, n_exemplars: int) -> list[str]:
    """Say what to know about the new heads of this run, or else that they can also be made during training."""
    if "weight" in result:
        return []
    if "repaired_all_classes" not in result:
        if "shared_split" in result:
            return ["These heads must be given each example's task, so they cannot replace the shared head."]
        if select_readout_layer(result)["stand_in"].max():
            return ["Where no head was recorded, the new head replaces the linear probe that stood in for it."]
        least_gains = result.get("repair_least_gain")
        if least_gains is not None and least_gains.sel(exemplars=n_exemplars) < -2 * NEGLIGIBLE_DIFFERENCE:
            return ["Repair checks each head before saving it. That matters here, because one task would get worse."]
    return ["pentimento.Realigner can also repair during training."]


def _introduce(result: xr.Dataset) -> str:
    """End the sentence that leads to the command of `_format_repair_command`."""
    if Call.from_result(result).paths:
        return "run:" if result.sizes["run"] == 1 else "run this command for each repetition:"
    if "weight" in result:
        return "repeat your call with this number of exemplars, and pass its result to pentimento.save_heads:"
    return "pass your run to this call, and its result to pentimento.save_heads:"


def _format_repair_command(result: xr.Dataset, n_exemplars: int) -> str:
    """Write the command that repairs the first run, or the Python call if that run is not known to be a file."""
    if "weight" in result:
        return f"pentimento.diagnose_finetuning(before, after, train, test, exemplars={n_exemplars}, **options)"
    call = Call.from_result(result)
    options: dict[str, object] = {}
    if "repaired_all_classes" in result:
        options["shared_head"] = True
        if call.options.get("shared_head"):
            options["same_classes"] = True  # The diagnosis took the user's word for it, which repair does not.
    options["exemplars"] = n_exemplars
    if get_terms(result).objective == "balanced":
        options["objective"] = "balanced"

    if not call.paths:
        return call.format_python("realign", "run", **options)
    call = replace(call, paths=call.paths[:1])
    return call.format_command("repair", **options, out=call.name_output_folder("repair"))
