"""The advice that closes the diagnosis of a run, from what repair achieved on that very run."""

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import Block, in_units, share
from pentimento.common.report.decomposition import gap_name
from pentimento.common.terms import LITTLE, Terms, terms_of
from pentimento.continual.report.tables import at_end, headline


def next_steps(result: xr.Dataset) -> list[Block]:
    """The advice, and what it rests on."""
    if "repaired" not in result:
        return [f"Repair was not measured. {result.attrs['repair_skipped']}"]
    subject = "the earlier tasks at the last phase" + (
        ", each among its own classes" if "shared_split" in result else ""
    )
    if "repaired_all_classes" in result:
        subject = "all tasks at the last phase, with one head over all classes seen"
    note = (
        f"Mean test {terms_of(result).unit} of {subject}. “Before” is the model as it is. Repair itself sees no test "
        "data, and leaves the backbone alone."
    )
    return [_advice(result), budget_table(result), note]


def budget_table(result: xr.Dataset) -> pd.DataFrame:
    """What repair wins back at each budget."""
    terms, (before, repaired, probe) = terms_of(result), _by_budget(result)
    scores = {"before": before, "repaired": repaired, "probe": probe}
    table = pd.DataFrame({f"stored examples per {terms.group}": result["exemplars"].values} | scores)
    table[f"{gap_name(terms, before)} closed"] = [share(terms.share_closed(before, each, probe)) for each in repaired]
    table["kB of statistics per task"] = np.ceil(result["repair_bytes"].values / 1000).astype(int)
    return in_units(table, terms, scores)


def budget_name(exemplars: int, terms: Terms) -> str:
    return f"{exemplars} stored example{'s' * (exemplars > 1)} per {terms.group}" if exemplars else "no old examples"


def _by_budget(result: xr.Dataset) -> tuple[float, np.ndarray, float]:
    """The model as it is, after each repair, and under a probe: all on the classes that repair chooses among."""
    if "repaired_all_classes" in result:
        probe = float(headline(result)["joint"].isel(phase=-1).mean())
        return float(result["live_all_classes"]), result["repaired_all_classes"].values, probe
    live = at_end(result, "live_within" if "shared_split" in result else "live")
    if np.isnan(live):  # Fine-tuning removed the head.
        live = at_end(result, "continual")
    return live, result["repaired"].values, at_end(result, "diagnostic")


def _advice(result: xr.Dataset) -> str:
    terms, (before, repaired, _) = terms_of(result), _by_budget(result)
    gains = terms.sign * (repaired - before)
    if gains.max() < LITTLE:
        return f"Repair gains less than {terms.change(LITTLE)} here, so leave the readouts as they are."
    at = int(np.argmax(gains >= max(gains.max() - 2 * LITTLE, LITTLE)))
    count = int(result["exemplars"][at])
    if terms.below_constant(best := float(repaired[at])):
        useless = f"The best repair scores {terms.level(best)}. That is still worse than a constant answer."
        return f"{useless} Store more examples, or fit new heads."
    return (
        f"Realign the readouts with {budget_name(count, terms)}: on this run that wins back {terms.change(gains[at])}, "
        f"and no larger budget adds more than {terms.amount(2 * LITTLE)}. {_how(result, count)}"
    )


def _how(result: xr.Dataset, count: int) -> str:
    """The ways to get that repair which this run allows."""
    if "weight" in result:
        return f"Give diagnose_finetuning exemplars={count}, and its result to pentimento.save_heads."
    balanced = " --objective balanced" * (terms_of(result).objective == "balanced")
    if "repaired_all_classes" in result:
        return (
            f"Run “pentimento repair RUN --shared-head --exemplars {count}{balanced} --out DIR” for the new head, or "
            "use pentimento.Realigner to update it as you train."
        )
    run = f"Run “pentimento repair RUN --exemplars {count}{balanced} --out DIR” for the new heads"
    if "shared_split" in result:
        return f"{run}. They need to be told each example's task, so they cannot replace the shared head."
    if headline(result)["stand_in"].max():
        return f"{run}. Where no head was recorded, they replace the probe that stood in for it."
    if "repair_least_gain" in result and result["repair_least_gain"].sel(exemplars=count) < -2 * LITTLE:
        return f"{run}. It checks each one, which matters here: unchecked, some task would get worse."
    return f"{run}, or use pentimento.Realigner to update them as you train."
