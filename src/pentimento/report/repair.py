"""The report of a repair, and the advice that closes a diagnosis."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from pentimento.core.terms import LITTLE, Terms, terms_of
from pentimento.report.diagnosis_tables import at_end
from pentimento.report.page import Page, Plot, Section
from pentimento.report.style import BLUE, GREEN, VERMILION, panels, plain, squeeze_negatives

_USELESS = "That is still worse than a constant answer."


def page(result: xr.Dataset) -> Page:
    """What one budget wins back, task by task."""
    caption = (
        f"Test {terms_of(result).unit} at the last phase. "
        "The probe, fitted on all the old training examples, is the mark to reach."
    )
    sections = [Section("Task by task", [Plot("repair", _tasks_figure(result), caption), task_table(result)])]
    return Page.about(result, "What realigning the readouts wins back", [answer(result)], sections)


def final(result: xr.Dataset) -> dict[str, float]:
    """Mean scores of the earlier tasks at the last phase."""
    return {name: float(result[name].mean()) for name in ("continual", "repaired", "diagnostic")}


def answer(result: xr.Dataset) -> str:
    """One sentence on a repair."""
    terms, (before, after, probe) = terms_of(result), final(result).values()
    sentence = (
        f"With {_budget(int(result.attrs['exemplars']), terms)}, repair takes the earlier tasks from "
        f"{terms.level(before)} to {terms.level(after)}{'' if terms.percent else f' in {terms.unit}'}, where a probe "
        f"with all the old data scores {terms.level(probe)}."
    )
    if terms.below_constant(after):
        return f"{sentence} {_USELESS}"
    if (share := terms.share_closed(before, after, probe)) is None or share < 0:
        return sentence
    return f"{sentence} That closes {share:.0%} of the {_gap(before, terms)}."


def task_table(result: xr.Dataset) -> pd.DataFrame:
    """Each earlier task's scores, and what repair keeps of it."""
    columns = ["continual", "repaired", "diagnostic", "bytes_kept", "examples_kept"]
    return result[columns].to_dataframe().reset_index()


def budget_table(result: xr.Dataset) -> pd.DataFrame:
    """What repair wins back at each budget, from a diagnosis that measured it."""
    terms, before, probe = terms_of(result), at_end(result, "continual"), at_end(result, "diagnostic")
    shares = [terms.share_closed(before, after, probe) for after in result["repaired"].values]
    return pd.DataFrame(
        {
            f"stored examples per {terms.group}": result["exemplars"].values,
            "before": before,
            "repaired": result["repaired"].values,
            "probe": probe,
            f"share of the {_gap(before, terms)} closed": ["–" if each is None else f"{each:z.0%}" for each in shares],
            "kB of statistics per task": np.ceil(result["repair_bytes"].values / 1000).astype(int),
        }
    )


def next_steps(result: xr.Dataset) -> Section:
    """Advice, from what repair achieved on this very run."""
    if "repaired" not in result:
        return Section("What to do next", [f"Repair was not measured. {result.attrs['repair_skipped']}"])
    note = (
        f"Mean test {terms_of(result).unit} of the earlier tasks at the last phase. Repair itself sees no test data, "
        "and leaves the backbone alone."
    )
    return Section("What to do next", [_advice(result), budget_table(result), note])


def _advice(result: xr.Dataset) -> str:
    terms = terms_of(result)
    gains = terms.sign * (result["repaired"].values - at_end(result, "continual"))
    if gains.max() < LITTLE:
        return f"Repair gains less than {terms.change(LITTLE)} here, so leave the readouts as they are."
    at = int(np.argmax(gains >= gains.max() - 2 * LITTLE))
    count = int(result["exemplars"][at])
    if terms.below_constant(best := float(result["repaired"][at])):
        return f"The best repair scores {terms.level(best)}. {_USELESS} Store more examples, or fit new heads."
    return (
        f"Realign the readouts with {_budget(count, terms)}: on this run that wins back {terms.change(gains[at])}, "
        f"and no larger budget adds more than {terms.amount(2 * LITTLE)}. Run “pentimento repair RUN --exemplars "
        f"{count} --out DIR” for the new heads, or use pentimento.Realigner to update them as you train."
    )


def _gap(before: float, terms: Terms) -> str:
    return "gap from a constant answer" if terms.below_constant(before) else "gap"


def _budget(exemplars: int, terms: Terms) -> str:
    return f"{exemplars} stored example{'s' * (exemplars > 1)} per {terms.group}" if exemplars else "no old examples"


def _tasks_figure(result: xr.Dataset) -> Figure:
    figure, (axis,) = panels(size=(7.5, 3.4))
    places = np.arange(result.sizes["task"])
    for offset, (name, colour) in enumerate({"continual": VERMILION, "repaired": BLUE, "diagnostic": GREEN}.items()):
        axis.bar(places + (offset - 1) * 0.27, result[name], 0.25, color=colour, label=name)
    axis.set_xticks(places, [plain(name[:30]) for name in result["task"].values], rotation=30, ha="right")
    axis.set_ylabel(f"test {terms_of(result).unit}")
    squeeze_negatives(axis, terms_of(result))
    axis.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure
