"""A diagnosis as tables, for the report and the terminal alike."""

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import in_units
from pentimento.common.report.decomposition import NAMES, bounded, split_of, split_table, with_intervals
from pentimento.common.terms import terms_of

CURVES = ["live", "continual", "procrustes", "diagnostic"]
SHARED_CURVES = ["live_seen", "live_within", "joint"]
PARTS = ["lost", "rigid", "deformation", "forgotten"]
_METRIC_NAMES = {
    "average_accuracy": "Average {unit}: all tasks, at the end",
    "backward_transfer": "Backward transfer: last minus onset",
    "forgetting_from_onset": "Forgetting from onset: onset minus last (as in Avalanche)",
    "forgetting_from_best": "Forgetting from best: best before the end minus last (Chaudhry et al.)",
}


def headline(result: xr.Dataset) -> xr.Dataset:
    """The layer that the network's heads read."""
    return result.sel(layer=result.attrs["readout_layer"])


def interval_kind(result: xr.Dataset) -> str:
    """What the intervals of this result are over."""
    runs = result.sizes["run"]
    return f"95% intervals over {runs} repetitions" if runs > 1 else "95% bootstrap intervals over examples"


def at_end(result: xr.Dataset, curve: str) -> float:
    """The earlier tasks' mean score at the last phase, in the headline layer."""
    return float(headline(result)["final_accuracy"].sel(curve=curve))


def probe_scores(result: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    """What a probe reads of the earlier tasks, at their onset and at the end."""
    now = result["final_accuracy"].sel(curve="diagnostic", drop=True)
    return now + terms_of(result).sign * result["final_split"].sel(part="forgotten", drop=True), now


def records(result: xr.Dataset) -> pd.DataFrame:
    """One row for each run, layer, task and phase that was recorded."""
    curves = CURVES + SHARED_CURVES * ("joint" in result)
    cells = result[[*curves, "cka", "procrustes_distance"]].assign(result["split"].to_dataset("part"))
    table = cells.to_dataframe(["run", "layer", "task", "phase"]).dropna(subset="diagnostic")
    return table.reset_index()


def main_split(result: xr.Dataset) -> pd.DataFrame:
    """The split at the last phase and on average. Under a shared head, one total and its five parts."""
    main, terms = headline(result), terms_of(result)
    split, names = split_of(main), {part: NAMES[part] for part in PARTS}
    if "shared_split" in main:
        names = {part: NAMES[part] for part in split.index.drop("lost")}
        return split_table(terms, names, {"at the last phase": split})
    if abs(split["value"].get("head_change", 0)) >= 0.0005:
        names |= {"lost": "lost under the old heads", "head_change": "and from the heads' change"}
    return split_table(terms, names, {"at the last phase": split, "mean after onset": bounded(main, "mean_split")})


def metric_table(result: xr.Dataset) -> pd.DataFrame:
    """The field's usual summaries of the matrix of live scores."""
    terms = terms_of(result)
    names = [name.format(unit=terms.unit) for name in _METRIC_NAMES.values()]
    values = with_intervals(bounded(headline(result), "metrics"), terms)
    if np.isfinite(forward := float(headline(result).get("forward_transfer", np.nan))):
        names.append("Forward transfer: just before onset minus at the start (Lopez-Paz and Ranzato)")
        values = [*values, terms.amount(forward)]
    return pd.DataFrame({"metric": names, "points" if terms.percent else terms.unit: values})


def layer_table(result: xr.Dataset) -> pd.DataFrame:
    """The split at the last phase in each layer, beside what a probe reads from it."""
    table = result["final_split"].transpose("layer", "part").to_pandas()
    assert isinstance(table, pd.DataFrame)
    onset, now = probe_scores(result)
    table.insert(0, "probe at onset", onset.values)
    table.insert(1, "probe at the end", now.values)
    table["readout"] = ["probe" if probe else "head" for probe in result["stand_in"].max(["run", "task"]).values]
    return in_units(table.reset_index(), terms_of(result), ["probe at onset", "probe at the end"], PARTS)


def task_tables(result: xr.Dataset) -> dict[str, pd.DataFrame]:
    """For each task of each run, its measurements by phase in the headline layer."""
    table = records(result).query("layer == @result.attrs['readout_layer']").drop(columns="layer")
    several = result.sizes["run"] > 1
    return {
        f"{task} ({run})" if several else str(task): rows.drop(columns=["run", "task"])
        for (run, task), rows in table.groupby(["run", "task"], sort=False)
    }


def last_phase_table(result: xr.Dataset) -> pd.DataFrame:
    """One row for each task: its score at onset, and the measurements at its last phase."""
    shown = [*CURVES[1:], *PARTS[1:], "cka", "procrustes_distance"]
    rows = [
        {"task": name, "at onset": table["continual"].dropna().iloc[0]} | table[shown].iloc[-1].to_dict()
        for name, table in task_tables(result).items()
        if table["continual"].notna().any()
    ]
    names = {"cka": "CKA", "procrustes_distance": "Procrustes distance"}
    return for_people(pd.DataFrame(rows), result).rename(columns=names)


def for_people(table: pd.DataFrame, result: xr.Dataset) -> pd.DataFrame:
    """Any table of scores and parts, in the result's units."""
    scores = [*CURVES, *SHARED_CURVES, "at onset", "at_onset", "at_end"]
    return in_units(table, terms_of(result), scores, [*PARTS, "confusion", "head_change"])


def pair_table(result: xr.Dataset) -> pd.DataFrame:
    """The re-use index of each pair of tasks, beside what learning the later one cost the earlier."""
    pairs = headline(result)[["reuse", "reuse_cosine", "pair_forgetting"]].drop_vars("layer")
    table = pairs.to_dataframe(["run", "task", "later_task"]).dropna(subset="reuse").reset_index()
    names = {"later_task": "later task", "reuse": "I¹·I²", "reuse_cosine": "cosine", "pair_forgetting": "forgetting"}
    table = table.drop(columns=["run"] if result.sizes["run"] == 1 else []).rename(columns=names)
    return in_units(table, terms_of(result), differences=["forgetting"])
