"""A diagnosis as tables and sentences, for the report and the terminal alike."""

import pandas as pd
import xarray as xr

from pentimento.core.terms import LITTLE, Terms, terms_of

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
    return f"95% intervals over {runs} repetitions" if runs > 1 else "95% bootstrap intervals over examples"


def answer(result: xr.Dataset) -> list[str]:
    """How much was lost, and how much of that is still in the network."""
    main, terms = headline(result), terms_of(result)
    sentences = _own_readouts(main, terms)
    if "shared_split" not in main:
        return _with_head_change(main, terms, sentences)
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
        first = f"Earlier tasks lost {nothing} under their own readouts: they went {span}."
        if _head_change(main) >= 0.0005:
            first = f"The features still suit the heads as they were at onset, which go {span}."
        return [first, *_baselines(main, terms)]
    still = _share_kept(lost, rigid + deformation, terms) if terms.percent else _probe_reads(main, terms)
    if _at_floor(main, terms):
        still = "Nothing of the tasks is shown to be left in the network: a new readout does no better than a constant."
    sentences = [
        f"Earlier tasks lost {terms.quantity(lost)}, {span}. {still}",
        f"Rigid misalignment accounts for {terms.change(rigid)}: the features turned and shifted under the old "
        f"readouts. Deformation accounts for {terms.amount(deformation)}: they changed shape, but a new linear "
        f"readout still finds the {terms.subject}. True forgetting, which no linear readout wins back, is "
        f"{terms.amount(forgotten)}.",
    ]
    if float(main["final_split_low"].sel(part="lost")) <= 0:
        sentences.append("The loss is within the uncertainty of the measurement.")
    return sentences + _baselines(main, terms)


def _head_change(main: xr.Dataset) -> float:
    """Results of earlier releases have the curves, but not this summary."""
    if "head_change" in main:
        return float(main["head_change"])
    ends = main["final_accuracy"]
    return float(ends.sel(curve="continual") - ends.sel(curve="live_within" if "joint" in main else "live"))


def _with_head_change(main: xr.Dataset, terms: Terms, sentences: list[str]) -> list[str]:
    """If the heads have changed too, the model's own loss comes first."""
    if abs(change := _head_change(main)) < 0.0005:
        return sentences
    whole, end = change + float(main["final_split"].sel(part="lost")), float(main["final_accuracy"].sel(curve="live"))
    first = (
        f"The model itself went from {terms.level(end + terms.sign * whole)} to {terms.level(end)} on its earlier "
        f"tasks. The change of its heads {'cost' if change > 0 else 'won back'} {terms.quantity(abs(change))}."
    )
    return [
        first,
        sentences[0].replace("Earlier tasks", "With the heads as they were at onset, they", 1),
        *sentences[1:],
    ]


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
    share = "none is" if kept <= 0 else "all is" if kept >= added else f"{kept / added:.0%} is"
    source = "that learning added" if recorded else "above the floor at onset"
    return [f"{text} Of the {terms.change(added)} {source}, {share} kept."]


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
    table = pd.DataFrame({terms_of(result).measure: list(PART_NAMES.values())} | columns)
    if "head_change" in main and "shared_split" not in main and abs(main["head_change"]) >= 0.0005:
        table.iloc[0, 0] = "lost under the old heads"
        table.loc[len(table)] = ["and from the heads' change", *_with_intervals(main, "head_change"), "–"]
    return table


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
    rows = zip(*(result[name + end].values.ravel() for end in ("", "_low", "_high")), strict=True)
    return [f"{amount(value)} ({amount(low)} to {amount(high)})" for value, low, high in rows]
