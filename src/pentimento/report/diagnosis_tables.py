"""A diagnosis as tables and sentences, for the report and the terminal alike."""

import pandas as pd
import xarray as xr

from pentimento.core.terms import Terms, terms_of

CURVES = ["live", "continual", "procrustes", "diagnostic"]
SHARED_CURVES = ["live_seen", "live_within", "joint"]
PART_NAMES = {
    "lost": "lost in all",
    "rigid": "rigid misalignment",
    "deformation": "deformation",
    "forgotten": "true forgetting",
}
_SHARED_NAMES = {
    "lost": "lost over all classes seen",
    "within": "lost within the task",
    "confusion": "new confusion between tasks",
    "head_change": "of the loss within, from the head's own change",
}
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
    return f"95% intervals over {runs} repetitions" if runs > 1 else "95% bootstrap intervals over test examples"


def answer(result: xr.Dataset) -> list[str]:
    """How much was lost, and how much of that is still in the network."""
    main, terms = headline(result), terms_of(result)
    sentences = _own_readouts(main, terms)
    if "shared_split" not in main:
        return sentences
    within_task = "Choosing only among a task's own classes, with the head as it was at onset: "
    return [_all_classes(main, terms), within_task + sentences[0], *sentences[1:]]


def at_end(result: xr.Dataset, curve: str) -> float:
    """The earlier tasks' mean score at the last phase, in the headline layer."""
    return float(headline(result)["final_accuracy"].sel(curve=curve))


def probe_scores(result: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    """What a probe reads of the earlier tasks, at their onset and at the end."""
    now = result["final_accuracy"].sel(curve="diagnostic", drop=True)
    return now + terms_of(result).sign * result["final_split"].sel(part="forgotten", drop=True), now


def _own_readouts(main: xr.Dataset, terms: Terms) -> list[str]:
    lost, rigid, deformation, forgotten = (float(main["final_split"].sel(part=part)) for part in PART_NAMES)
    end = float(main["final_accuracy"].sel(curve="continual"))
    span = f"from {terms.level(end + terms.sign * lost)} when just learned to {terms.level(end)} at the end"
    if lost < 0.0005:
        nothing = f"no {terms.unit}" if terms.percent else f"nothing in {terms.unit}"
        return [f"Earlier tasks lost {nothing} under their own readouts: they went {span}."]
    still = _share_kept(lost, rigid + deformation, terms) if terms.percent else _probe_reads(main, terms)
    sentences = [
        f"Earlier tasks lost {terms.quantity(lost)}, {span}. {still}",
        f"Rigid misalignment accounts for {terms.change(rigid)}: the features turned and shifted under the old "
        f"readouts. Deformation accounts for {terms.amount(deformation)}: they changed shape, but a new linear "
        f"readout still finds the {terms.subject}. True forgetting, which no linear readout wins back, is "
        f"{terms.amount(forgotten)}.",
    ]
    if float(main["final_split_low"].sel(part="lost")) <= 0:
        sentences.append("The loss is within the uncertainty of the measurement.")
    return sentences


def _share_kept(lost: float, kept: float, terms: Terms) -> str:
    if 0 < kept < lost:
        return f"{terms.amount(kept)} of those points ({kept / lost:.0%}) are still in the network."
    return f"{'All' if kept > 0 else 'None'} of that is still in the network."


def _probe_reads(main: xr.Dataset, terms: Terms) -> str:
    """A share of the loss would flatter a score that can fall without bound, so the probe's own scores are given."""
    onset, now = (terms.level(float(score)) for score in probe_scores(main))
    return f"What is still in the network gives a new readout {now}, against {onset} at onset."


def _all_classes(main: xr.Dataset, terms: Terms) -> str:
    total, within, confusion = (float(main["shared_split"].sel(shared_part=part)) for part in list(_SHARED_NAMES)[:3])
    now, joint = (terms.level(float(main["final_accuracy"].sel(curve=curve))) for curve in ("live_seen", "joint"))
    return (
        f"Over all classes seen so far, earlier tasks lost {terms.change(total)}: {terms.amount(confusion)} to "
        f"confusion between tasks and {terms.amount(within)} within their own task. The shared head scores {now} on "
        f"them, where one probe over all classes scores {joint}."
    )


def records(result: xr.Dataset) -> pd.DataFrame:
    """One row for each run, layer, task and phase that was recorded."""
    curves = CURVES + SHARED_CURVES * ("joint" in result)
    cells = result[[*curves, "cka", "procrustes_distance"]].assign(result["split"].to_dataset("part"))
    table = cells.to_dataframe(["run", "layer", "task", "phase"]).dropna(subset="diagnostic")
    return table.reset_index()


def split_table(result: xr.Dataset) -> pd.DataFrame:
    """The split at the last phase and on average."""
    main = headline(result)
    columns = {
        "at the last phase": _with_intervals(main, "final_split"),
        "mean after onset": _with_intervals(main, "mean_split"),
    }
    return pd.DataFrame({terms_of(result).measure: list(PART_NAMES.values())} | columns)


def shared_table(result: xr.Dataset) -> pd.DataFrame:
    """Confusion between tasks apart from the loss within them."""
    points = _with_intervals(headline(result), "shared_split")
    return pd.DataFrame({terms_of(result).measure: list(_SHARED_NAMES.values()), "at the last phase": points})


def metric_table(result: xr.Dataset) -> pd.DataFrame:
    """The field's usual summaries of the matrix of live scores."""
    terms = terms_of(result)
    names = [name.format(unit=terms.unit) for name in _METRIC_NAMES.values()]
    values = _with_intervals(headline(result), "metrics")
    return pd.DataFrame({"metric": names, "points" if terms.percent else terms.unit: values})


def layer_table(result: xr.Dataset) -> pd.DataFrame:
    """The split at the last phase in each layer, beside what a probe reads from it."""
    table = result["final_split"].transpose("layer", "part").to_pandas()
    assert isinstance(table, pd.DataFrame)
    onset, now = probe_scores(result)
    table.insert(0, "probe at onset", onset.values)
    table.insert(1, "probe at the end", now.values)
    table["readout"] = ["probe" if probe else "head" for probe in result["stand_in"].max(["run", "task"]).values]
    return table.reset_index()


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
    shown = [
        "continual",
        "procrustes",
        "diagnostic",
        "rigid",
        "deformation",
        "forgotten",
        "cka",
        "procrustes_distance",
    ]
    rows = [
        {"task": name, "at onset": table["continual"].dropna().iloc[0]} | table[shown].iloc[-1].to_dict()
        for name, table in task_tables(result).items()
        if table["continual"].notna().any()
    ]
    return pd.DataFrame(rows).rename(columns={"cka": "CKA", "procrustes_distance": "Procrustes distance"})


def pair_table(result: xr.Dataset) -> pd.DataFrame:
    """The re-use index of each pair of tasks, beside what learning the later one cost the earlier."""
    pairs = headline(result)[["reuse", "reuse_cosine", "pair_forgetting"]].drop_vars("layer")
    table = pairs.to_dataframe(["run", "task", "later_task"]).dropna(subset="reuse").reset_index()
    names = {
        "later_task": "later task",
        "reuse": "I¹·I²",
        "reuse_cosine": "cosine",
        "pair_forgetting": "forgetting",
    }
    return table.drop(columns=["run"] * (result.sizes["run"] == 1)).rename(columns=names)


def _with_intervals(result: xr.Dataset, name: str) -> list[str]:
    amount = terms_of(result).amount
    rows = zip(*(result[name + end].values for end in ("", "_low", "_high")), strict=True)
    return [f"{amount(value)} ({amount(low)} to {amount(high)})" for value, low, high in rows]
