"""The report on a repaired checkpoint."""

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.core.terms import terms_of
from pentimento.report.checkpoint_figures import candidates_figure
from pentimento.report.page import Folded, Page, Plot, Section


def page(result: xr.Dataset) -> Page:
    """What the repair won back, and every candidate that was tried."""
    unseen = f"In {terms_of(result).unit}, on documents that were used neither to fit nor to choose."
    caption = "On the documents that the choice was made on. Lower is better on both axes."
    tried = [Plot("candidates", candidates_figure(result), caption), Folded("Their losses", _candidates(result))]
    sections = [Section("Before and after", [unseen, score_table(result)]), Section("Every candidate", tried)]
    return Page.about(result, "What repair wins back", answer(result), sections)


def answer(result: xr.Dataset) -> list[str]:
    """The repair in a few sentences."""
    terms = terms_of(result)
    if not result.attrs["repaired"]:
        lines = ["Nothing beats the fine-tuned model, so the saved model has its weights."]
    else:
        old = "on text sampled from the old model" if result.attrs["sampled"] else "on the old data"
        lines = [
            f"In {terms.unit}, the repaired model {_share(result, 'old', 'wins back', f'what was lost {old}')}, and "
            f"{_share(result, 'new', 'keeps', 'the gain on the new data')}.",
            f"The method: {result.chosen}.",
        ]
    if result.attrs["sampled"]:
        lines.append(
            "Sampled text only stands in for old data. Diagnose the saved model on real text, if you have any."
        )
    if "new_head" in result:
        after, repaired = map(terms.level, result["new_head"].mean("data").sel(model=["after", "repaired"]).values)
        lines.append(
            f"With a head of its own, the old task scores {after} when fine-tuned, and {repaired} when repaired."
        )
    return lines


def summary(result: xr.Dataset) -> dict[str, object]:
    """What `--json` prints."""
    found: dict[str, object] = {
        "final": {task: result["score"].sel(task=task).to_series().to_dict() for task in ("old", "new")},
        "won_back": float(result["share"].sel(task="old")),
        "kept": float(result["share"].sel(task="new")),
        "intervals": dict(zip(("won_back", "kept"), result["share_interval"].values, strict=True)),
        "chosen": result.chosen,
        "repaired": bool(result.attrs["repaired"]),
        "sampled": bool(result.attrs["sampled"]),
        "records": score_table(result).to_dict("records"),
        "candidates": _candidates(result).to_dict("records"),
    }
    if "new_head" in result:
        found["new_head"] = result["new_head"].mean("data").to_series().dropna().to_dict()
    return found


def score_table(result: xr.Dataset) -> pd.DataFrame:
    """A row for each old data set, and one for the new."""
    rows = np.vstack([result["old_score"].values, result["score"].sel(task="new").values])
    names = {"task": ["old"] * result.sizes["data"] + ["new"], "data": [*result["data"].values, result.new_data]}
    return pd.DataFrame(names | dict(zip(result["model"].values.tolist(), rows.T, strict=True)))


def _candidates(result: xr.Dataset) -> pd.DataFrame:
    return result["tried"].to_pandas().rename_axis(columns=None).assign(allowed=result["allowed"].values).reset_index()


def _share(result: xr.Dataset, task: str, verb: str, whole: str) -> str:
    """A share is told only where there is a clear loss, or gain, for it to be a share of."""
    share, (low, high) = float(result["share"].sel(task=task)), result["share_interval"].sel(task=task).values
    if np.isfinite([share, low, high]).all():
        return f"{verb} {share:z.0%} ({low:z.0%} to {high:z.0%}) of {whole}"
    terms = terms_of(result)
    after, repaired = map(terms.level, result["score"].sel(task=task, model=["after", "repaired"]).values)
    return f"scores {repaired} on the {task} data, where the fine-tuned one scores {after}"
