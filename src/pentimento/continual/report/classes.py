"""Report what was forgotten, class by class and example by example."""

import pandas as pd
import xarray as xr

from pentimento.common.report import Block, CollapsedTable, Section
from pentimento.continual.report.tables import format_scores, select_readout_layer

_EXAMPLE_COLUMNS = ("run", "task", "index", "label", "answer", "cause")
# How many rows of a long table are shown at once.
_MAX_SHOWN_ROWS = 10
# How many are in its folded form. The CSV files have all.
_MAX_FOLDED_ROWS = 500


def class_table(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate, for each run and earlier class, the model's own accuracy and its loss in parts that add up."""
    layer = select_readout_layer(result)
    shared = "shared_split" in result
    curve = "live_seen" if shared else "live"
    if layer["class_accuracy"].sel(curve=curve, moment="end").isnull().all():  # Fine-tuning removed the head.
        curve = "continual"
    model_accuracy = layer["class_accuracy"].sel(curve=curve, drop=True)
    loss = -layer["class_accuracy"].diff("moment").isel(moment=0, drop=True)
    total = loss.sel(curve=curve, drop=True)
    within = loss.sel(curve="live_within", drop=True) if shared else total
    parts = layer["class_split"].to_dataset("part")
    columns = {
        "label": layer["class_name"],
        "examples": layer["class_count"],
        **{f"at_{moment}": model_accuracy.sel(moment=moment, drop=True) for moment in ("onset", "end")},
        "lost": total,
        **({"confusion": total - within} if shared else {}),
        "head_change": within - parts["lost"],
        **{part: parts[part] for part in ("rigid", "deformation", "forgotten")},
    }
    table = xr.Dataset(columns).drop_vars("layer").to_dataframe(["run", "task", "member"])
    return table[table["examples"] > 0].astype({"examples": int}).droplevel("member").reset_index()


def example_table(result: xr.Dataset) -> pd.DataFrame:
    """List the test examples that the model got right at their task's onset, and gets wrong at the end."""
    columns = {name: result[f"lost_{name}"].values for name in _EXAMPLE_COLUMNS if "lost_index" in result}
    return pd.DataFrame(columns, columns=list(_EXAMPLE_COLUMNS))


def destination_table(result: xr.Dataset) -> pd.DataFrame:
    """Count how many lost examples of each class now get each prediction, the commonest first."""
    counts = example_table(result).groupby(["run", "task", "label", "answer"], sort=False).size()
    return counts.sort_values(ascending=False, kind="stable").rename("examples").reset_index()


def tables(result: xr.Dataset) -> dict[str, pd.DataFrame]:
    """Return all three tables, if the tasks have classes."""
    if "class_split" not in result:
        return {}
    by_example = {"destinations": destination_table(result), "lost_examples": example_table(result)}
    return {"classes": class_table(result)} | by_example


def sections(result: xr.Dataset) -> list[Section]:
    """Build the section on the classes that lost most, and on where their examples went."""
    all_tables = tables(result)
    if not all_tables:
        return []
    hidden_columns = ["run"] if result.sizes["run"] == 1 else []
    classes = all_tables["classes"].drop(columns=hidden_columns)
    destinations = all_tables["destinations"].drop(columns=hidden_columns)
    examples = all_tables["lost_examples"].drop(columns=hidden_columns)
    classes = classes.sort_values("lost", ascending=False, kind="stable")
    if classes["head_change"].abs().max() < 1e-9:
        classes = classes.drop(columns="head_change")
    blocks: list[Block] = [
        "These classes lost the most accuracy. Each class has few test examples, so its figures are noisy.",
        *_show_first_rows(format_scores(classes, result), "classes"),
    ]
    if len(examples):
        text = (
            f"{len(examples):,} test examples were right at onset and are wrong at the end. The table shows the "
            "predictions that they now get most often. An example's index is its position in the test data of its "
            "task."
        )
        blocks += [text, destinations.head(_MAX_SHOWN_ROWS), _fold(examples, "lost examples")]
    return [Section("What was forgotten", blocks)]


def _show_first_rows(table: pd.DataFrame, rows: str) -> list[Block]:
    table = table.rename(columns=lambda name: name.replace("_", " "))
    return [table] if len(table) <= _MAX_SHOWN_ROWS else [table.head(_MAX_SHOWN_ROWS), _fold(table, rows)]


def _fold(table: pd.DataFrame, rows: str) -> CollapsedTable:
    return CollapsedTable(
        f"All {rows}" if len(table) <= _MAX_FOLDED_ROWS else f"The first {_MAX_FOLDED_ROWS} {rows}",
        table.head(_MAX_FOLDED_ROWS),
    )
