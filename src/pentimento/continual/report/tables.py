"""Turn a diagnosis into tables, for the report and the terminal alike."""

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import format_score_columns
from pentimento.common.report.decomposition import (
    NAMES,
    format_decomposition_table,
    format_intervals,
    tabulate_decomposition,
    tabulate_with_interval,
)
from pentimento.common.terms import get_terms

CURVES = ["live", "continual", "procrustes", "diagnostic"]
SHARED_CURVES = ["live_seen", "live_within", "joint"]
PARTS = ["lost", "rigid", "deformation", "forgotten"]

# A smaller loss rounds to 0.0 points, and is reported as none.
NEGLIGIBLE_LOSS = 0.0005
_METRIC_NAMES = {
    "average_accuracy": "Average {unit}: all tasks, at the end",
    "backward_transfer": "Backward transfer: last minus onset",
    "forgetting_from_onset": "Forgetting from onset: onset minus last (as in Avalanche)",
    "forgetting_from_best": "Forgetting from best: best before the end minus last (Chaudhry et al.)",
}


def select_readout_layer(result: xr.Dataset) -> xr.Dataset:
    """Select the layer that the network's heads read."""
    return result.sel(layer=result.attrs["readout_layer"])


def describe_intervals(result: xr.Dataset) -> str:
    """Say what the intervals of this result are over."""
    runs = result.sizes["run"]
    return f"95% intervals over {runs} repetitions" if runs > 1 else "95% bootstrap intervals over examples"


def get_final_score(result: xr.Dataset, curve: str) -> float:
    """Return the earlier tasks' mean score at the last phase, in the readout layer."""
    return float(select_readout_layer(result)["final_accuracy"].sel(curve=curve))


def get_probe_scores(result: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    """Return what a probe scores on the earlier tasks, at their onset and at the end."""
    now = result["final_accuracy"].sel(curve="diagnostic", drop=True)
    return now + get_terms(result).sign * result["final_split"].sel(part="forgotten", drop=True), now


def compute_probe_edge(layer: xr.Dataset) -> float:
    """Compute the probe's lead over the earlier tasks' heads at onset. The variable `edge` counts the last task too."""
    sign = get_terms(layer).sign
    probe_at_onset, _ = get_probe_scores(layer)
    head_at_onset = layer["final_accuracy"].sel(curve="continual") + sign * layer["final_split"].sel(part="lost")
    return sign * float(probe_at_onset - head_at_onset)


def records(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate every run, layer, task and phase that was recorded."""
    curves = CURVES + SHARED_CURVES if "joint" in result else CURVES
    cells = result[[*curves, "cka", "procrustes_distance"]].assign(result["split"].to_dataset("part"))
    table = cells.to_dataframe(["run", "layer", "task", "phase"]).dropna(subset="diagnostic")
    return table.reset_index()


def main_split(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate the decomposition at the last phase and on average; under a shared head, one total in five parts."""
    layer = select_readout_layer(result)
    terms = get_terms(result)
    split = tabulate_decomposition(layer)
    names = {part: NAMES[part] for part in PARTS}
    if "shared_split" in layer:
        names = {part: NAMES[part] for part in split.index.drop("lost")}
        return format_decomposition_table(terms, names, {"at the last phase": split})
    if abs(split["value"].get("head_change", 0)) >= NEGLIGIBLE_LOSS:
        names |= {"lost": "lost under the old heads", "head_change": "also lost because the heads changed"}
    return format_decomposition_table(
        terms, names, {"at the last phase": split, "mean after onset": tabulate_with_interval(layer, "mean_split")}
    )


def metric_table(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate the field's usual summaries of the matrix of live scores."""
    terms = get_terms(result)
    names = [name.format(unit=terms.unit) for name in _METRIC_NAMES.values()]
    values = format_intervals(tabulate_with_interval(select_readout_layer(result), "metrics"), terms)
    forward_transfer = float(select_readout_layer(result).get("forward_transfer", np.nan))
    if np.isfinite(forward_transfer):
        names.append("Forward transfer: just before onset minus at the start (Lopez-Paz and Ranzato)")
        values = [*values, terms.format_difference(forward_transfer)]
    return pd.DataFrame({"metric": names, "points" if terms.percent else terms.unit: values})


def layer_table(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate each layer's decomposition at the last phase, beside what a probe scores on it."""
    table = result["final_split"].transpose("layer", "part").to_pandas()
    assert isinstance(table, pd.DataFrame)
    onset, now = get_probe_scores(result)
    table.insert(0, "probe at onset", onset.values)
    table.insert(1, "probe at the end", now.values)
    table["readout"] = ["probe" if probe else "head" for probe in result["stand_in"].max(["run", "task"]).values]
    return format_score_columns(table.reset_index(), get_terms(result), ["probe at onset", "probe at the end"], PARTS)


def task_tables(result: xr.Dataset) -> dict[str, pd.DataFrame]:
    """Tabulate, for each task of each run, its measurements by phase in the readout layer."""
    table = records(result).query("layer == @result.attrs['readout_layer']").drop(columns="layer")
    several = result.sizes["run"] > 1
    return {
        f"{task} ({run})" if several else str(task): rows.drop(columns=["run", "task"])
        for (run, task), rows in table.groupby(["run", "task"], sort=False)
    }


def last_phase_table(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate each task's score at onset, and its measurements at its last phase."""
    shown = [*CURVES[1:], *PARTS[1:], "cka", "procrustes_distance"]
    rows = [
        {"task": name, "at onset": table["continual"].dropna().iloc[0]} | table[shown].iloc[-1].to_dict()
        for name, table in task_tables(result).items()
        if table["continual"].notna().any()
    ]
    names = {"cka": "CKA", "procrustes_distance": "Procrustes distance"}
    return format_scores(pd.DataFrame(rows), result).rename(columns=names)


def format_scores(table: pd.DataFrame, result: xr.Dataset) -> pd.DataFrame:
    """Format any table of scores and parts in the result's units."""
    scores = [*CURVES, *SHARED_CURVES, "at onset", "at_onset", "at_end"]
    return format_score_columns(table, get_terms(result), scores, [*PARTS, "confusion", "head_change"])
