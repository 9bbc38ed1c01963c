"""A diagnosis as tables and sentences, for the report and the terminal alike."""

import pandas as pd
import xarray as xr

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
    "average_accuracy": "Average accuracy: all tasks, at the end",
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
    main = headline(result)
    lost, rigid, deformation, forgotten = (100 * float(main["final_split"].sel(part=part)) for part in PART_NAMES)
    end = 100 * float(main["final_accuracy"].sel(curve="continual"))
    kept, span = rigid + deformation, f"from {end + lost:.1f}% when just learned to {end:.1f}% at the end"
    if lost < 0.05:
        sentences = [f"Earlier tasks lost no accuracy under their own readouts: they went {span}."]
    else:
        still = (
            f"{kept:.1f} of those points ({kept / lost:.0%}) are"
            if 0 < kept < lost
            else "All of that is"
            if kept > 0
            else "None of that is"
        )
        sentences = [
            f"Earlier tasks lost {lost:.1f} points of accuracy, {span}. {still} still in the network.",
            f"Rigid misalignment accounts for {rigid:.1f} points: the features turned and shifted under the old "
            f"readouts. Deformation accounts for {deformation:.1f}: they changed shape, but a new linear readout "
            f"still finds the classes. True forgetting, which no linear readout wins back, is {forgotten:.1f}.",
        ]
        if float(main["final_split_low"].sel(part="lost")) <= 0:
            sentences.append("The loss is within the uncertainty of the measurement.")
    if "shared_split" in main:
        total, within, confusion = (
            100 * float(main["shared_split"].sel(shared_part=part)) for part in list(_SHARED_NAMES)[:3]
        )
        now, joint = (100 * float(main["final_accuracy"].sel(curve=curve)) for curve in ("live_seen", "joint"))
        sentences = [
            f"Over all classes seen so far, earlier tasks lost {total:.1f} points: {confusion:.1f} to "
            "confusion between "
            f"tasks and {within:.1f} within their own task. The shared head scores {now:.1f}% on them, where one "
            f"probe over all classes scores {joint:.1f}%.",
            "Choosing only among a task's own classes, with the head as it was at onset: " + sentences[0],
            *sentences[1:],
        ]
    return sentences


def records(result: xr.Dataset) -> pd.DataFrame:
    """One row for each run, layer, task and phase that was recorded."""
    curves = CURVES + SHARED_CURVES * ("joint" in result)
    cells = result[[*curves, "cka", "procrustes_distance"]].assign(result["split"].to_dataset("part"))
    table = cells.to_dataframe(["run", "layer", "task", "phase"]).dropna(subset="diagnostic")
    return table.reset_index()


def split_table(result: xr.Dataset) -> pd.DataFrame:
    """The split in points of accuracy, at the last phase and on average."""
    main = headline(result)
    columns = {
        "at the last phase": _points(main, "final_split"),
        "mean after onset": _points(main, "mean_split"),
    }
    return pd.DataFrame({"points of accuracy": list(PART_NAMES.values())} | columns)


def shared_table(result: xr.Dataset) -> pd.DataFrame:
    """Confusion between tasks apart from the loss within them."""
    points = _points(headline(result), "shared_split")
    return pd.DataFrame({"points of accuracy": list(_SHARED_NAMES.values()), "at the last phase": points})


def metric_table(result: xr.Dataset) -> pd.DataFrame:
    """The field's usual summaries of the accuracy matrix."""
    return pd.DataFrame({"metric": list(_METRIC_NAMES.values()), "points": _points(headline(result), "metrics")})


def layer_table(result: xr.Dataset) -> pd.DataFrame:
    """The split at the last phase in each layer, beside what a probe reads from it."""
    table = result["final_split"].transpose("layer", "part").to_pandas()
    assert isinstance(table, pd.DataFrame)
    now = result["final_accuracy"].sel(curve="diagnostic").values
    table.insert(0, "probe at onset", now + table["forgotten"])
    table.insert(1, "probe at the end", now)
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
    """One row for each task: its accuracy at onset, and the measurements at its last phase."""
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


def _points(result: xr.Dataset, name: str) -> list[str]:
    rows = zip(*(100 * result[name + end].values for end in ("", "_low", "_high")), strict=True)
    return [f"{value:z.1f} ({low:z.1f} to {high:z.1f})" for value, low, high in rows]
