"""The report of a repair, and the advice that closes a diagnosis."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from pentimento.report.page import Page, Plot, Section
from pentimento.report.style import BLUE, GREEN, VERMILION, panels, plain


def page(result: xr.Dataset) -> Page:
    """What one budget wins back, task by task."""
    caption = (
        "Test accuracy at the last phase. The probe, fitted on all the old training examples, is the mark to reach."
    )
    sections = [Section("Task by task", [Plot("repair", _tasks_figure(result), caption), task_table(result)])]
    return Page.about(result, "What realigning the readouts wins back", [answer(result)], sections)


def final(result: xr.Dataset) -> dict[str, float]:
    """Mean accuracies of the earlier tasks at the last phase."""
    return {name: float(result[name].mean()) for name in ("continual", "repaired", "diagnostic")}


def answer(result: xr.Dataset) -> str:
    """One sentence on a repair."""
    before, after, probe = final(result).values()
    share = f" That closes {(after - before) / (probe - before):.0%} of the gap." if probe - before > 0.005 else ""
    return (
        f"With {_budget(int(result.attrs['exemplars']))}, repair takes the earlier tasks from {before:.1%} to "
        f"{after:.1%}, where a probe with all the old data scores {probe:.1%}.{share}"
    )


def task_table(result: xr.Dataset) -> pd.DataFrame:
    """Each earlier task's accuracies, and what repair keeps of it."""
    columns = ["continual", "repaired", "diagnostic", "bytes_kept", "examples_kept"]
    return result[columns].to_dataframe().reset_index()


def budget_table(result: xr.Dataset) -> pd.DataFrame:
    """What repair wins back at each budget, from a diagnosis that measured it."""
    before, probe = (_at_end(result, curve) for curve in ("continual", "diagnostic"))
    after = result["repaired"].values
    return pd.DataFrame(
        {
            "stored examples per class": result["exemplars"].values,
            "before": before,
            "repaired": after,
            "probe": probe,
            "share of the gap closed": [
                f"{(x - before) / (probe - before):z.0%}" if probe - before > 0.005 else "–" for x in after
            ],
            "kB of statistics per task": np.ceil(result["repair_bytes"].values / 1000).astype(int),
        }
    )


def next_steps(result: xr.Dataset) -> Section:
    """Advice, from what repair achieved on this very run."""
    if "repaired" not in result:
        return Section("What to do next", [f"Repair was not measured. {result.attrs['repair_skipped']}"])
    before, after = _at_end(result, "continual"), result["repaired"].values
    if after.max() - before < 0.005:
        advice = "Repair gains less than half a point here, so leave the readouts as they are."
    else:
        at = int(np.argmax(after >= after.max() - 0.01))
        count = int(result["exemplars"][at])
        advice = (
            f"Realign the readouts with {_budget(count)}: on this run that wins back {100 * (after[at] - before):.1f} "
            "points, and no larger budget adds more than one. Run “pentimento repair RUN --exemplars "
            f"{count} --out DIR” "
            "for the new heads, or use pentimento.Realigner to update them as you train."
        )
    note = (
        "Mean test accuracy of the earlier tasks at the last phase. Repair itself sees no test data, and "
        "leaves the backbone alone."
    )
    return Section("What to do next", [advice, budget_table(result), note])


def _at_end(result: xr.Dataset, curve: str) -> float:
    return float(result["final_accuracy"].sel(layer=result.attrs["readout_layer"], curve=curve))


def _budget(exemplars: int) -> str:
    return f"{exemplars} stored example{'s' * (exemplars > 1)} per class" if exemplars else "no old examples"


def _tasks_figure(result: xr.Dataset) -> Figure:
    figure, (axis,) = panels(size=(7.5, 3.4))
    places = np.arange(result.sizes["task"])
    for offset, (name, colour) in enumerate({"continual": VERMILION, "repaired": BLUE, "diagnostic": GREEN}.items()):
        axis.bar(places + (offset - 1) * 0.27, result[name], 0.25, color=colour, label=name)
    axis.set_xticks(places, [plain(name[:30]) for name in result["task"].values], rotation=30, ha="right")
    axis.set_ylabel("test accuracy")
    axis.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure
