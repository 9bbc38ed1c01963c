"""What was forgotten, class by class and example by example."""

import pandas as pd
import xarray as xr

from pentimento.common.report import Block, Folded, Section
from pentimento.continual.report.tables import for_people, headline

_EXAMPLE_COLUMNS = ("run", "task", "index", "label", "answer", "cause")
_SHOWN, _FOLDED = 10, 500


def class_table(result: xr.Dataset) -> pd.DataFrame:
    """A row for each run and earlier class: the model's own accuracy, and its loss in parts that add up."""
    main, shared = headline(result), "shared_split" in result
    curve = "live_seen" if shared else "live"
    if main["class_accuracy"].sel(curve=curve, moment="end").isnull().all():  # Fine-tuning removed the head.
        curve = "continual"
    own = main["class_accuracy"].sel(curve=curve, drop=True)
    loss = -main["class_accuracy"].diff("moment").isel(moment=0, drop=True)
    total = loss.sel(curve=curve, drop=True)
    within = loss.sel(curve="live_within", drop=True) if shared else total
    parts = main["class_split"].to_dataset("part")
    columns = {
        "label": main["class_name"],
        "examples": main["class_count"],
        **{f"at_{moment}": own.sel(moment=moment, drop=True) for moment in ("onset", "end")},
        "lost": total,
        **({"confusion": total - within} if shared else {}),
        "head_change": within - parts["lost"],
        **{part: parts[part] for part in ("rigid", "deformation", "forgotten")},
    }
    table = xr.Dataset(columns).drop_vars("layer").to_dataframe(["run", "task", "member"])
    return table[table["examples"] > 0].astype({"examples": int}).droplevel("member").reset_index()


def example_table(result: xr.Dataset) -> pd.DataFrame:
    """The test examples that the model got right at their task's onset, and gets wrong at the end."""
    columns = {name: result[f"lost_{name}"].values for name in _EXAMPLE_COLUMNS if "lost_index" in result}
    return pd.DataFrame(columns, columns=list(_EXAMPLE_COLUMNS))


def destination_table(result: xr.Dataset) -> pd.DataFrame:
    """How many lost examples of each class now get each answer, the commonest first."""
    counts = example_table(result).groupby(["run", "task", "label", "answer"], sort=False).size()
    return counts.sort_values(ascending=False, kind="stable").rename("examples").reset_index()


def tables(result: xr.Dataset) -> dict[str, pd.DataFrame]:
    """All three, if the tasks have classes."""
    if "class_split" not in result:
        return {}
    by_example = {"destinations": destination_table(result), "lost_examples": example_table(result)}
    return {"classes": class_table(result)} | by_example


def sections(result: xr.Dataset) -> list[Section]:
    """The classes that lost most, and where their examples went."""
    if not (found := tables(result)):
        return []
    alone = ["run"] if result.sizes["run"] == 1 else []
    classes, destinations, examples = (table.drop(columns=alone) for table in found.values())
    classes = classes.sort_values("lost", ascending=False, kind="stable")
    if classes["head_change"].abs().max() < 1e-9:
        classes = classes.drop(columns="head_change")
    blocks: list[Block] = [
        "The classes that lost most of the model's own accuracy. Each has few test examples, so its figures are rough.",
        *_shown(for_people(classes, result), "classes"),
    ]
    if len(examples):
        text = (
            f"{len(examples):,} test examples were right at onset and are wrong at the end. These are the answers that "
            "they now get most often. An example's index is its place in the test data that its task was given."
        )
        blocks += [text, destinations.head(_SHOWN), _folded(examples, "lost examples")]
    return [Section("What was forgotten", blocks)]


def _shown(table: pd.DataFrame, rows: str) -> list[Block]:
    table = table.rename(columns=lambda name: name.replace("_", " "))
    return [table] if len(table) <= _SHOWN else [table.head(_SHOWN), _folded(table, rows)]


def _folded(table: pd.DataFrame, rows: str) -> Folded:
    return Folded(f"All {rows}" if len(table) <= _FOLDED else f"The first {_FOLDED} {rows}", table.head(_FOLDED))
