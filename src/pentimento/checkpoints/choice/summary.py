"""A repair as labelled variables, and what to warn of in it."""

import numpy as np
import xarray as xr

from pentimento.checkpoints.choice.scoring import AFTER, HeldOut, Scores
from pentimento.checkpoints.choice.search import Candidate, Search
from pentimento.core import Code, Notice, notice
from pentimento.core.terms import terms_of

MODELS = ("before", "after", "repaired")


def repair_summary(search: Search, chosen: Candidate, report: HeldOut, final: list[Scores]) -> xr.Dataset:
    """`final` has the scores of `MODELS` on `report`."""
    measure = report.measures[0]
    means = np.array([report.means([each[measure.key] for each in scores]) for scores in final]).T
    shares, tried = report.shares(*final), [*search.tried.values()]
    variables = {
        "score": (("task", "model"), [means[:-1].mean(0), means[-1]]),
        "old_score": (("data", "model"), means[:-1]),
        "share": ("task", shares[:, 0]),
        "share_interval": (("task", "bound"), shares[:, 1:]),
        "tried": (("candidate", "task"), [search.losses(each) for each in tried]),
        "family": ("candidate", [each.family for each in tried]),
        "allowed": ("candidate", [search.allowed(each) for each in tried]),
    }
    coords = {
        "task": ["old", "new"],
        "model": [*MODELS],
        "data": [each.name for each in report.old],
        "bound": ["low", "high"],
        "candidate": [each.name for each in tried],
    }
    about = {"chosen": chosen.name, "repaired": int(chosen.name != AFTER), "limit": search.limit}
    return xr.Dataset(variables, coords, about | {"new_data": report.new.name} | measure.terms.attributes())


def repair_notices(result: xr.Dataset, keep: float) -> list[Notice]:
    """The choice was made on other documents, and those of the report may disagree."""
    if not result.attrs["repaired"]:
        return [notice(Code.NOTHING_BETTER, keep=keep)]
    old, kept = terms_of(result).sign * result["old_score"], float(result["share"].sel(task="new"))
    worse = result["data"].values[(old.sel(model="repaired") < old.sel(model="after")).values].tolist()
    found = [notice(Code.WORSE_ON_OLD, worse)] * bool(worse)
    if np.isnan(kept):
        found.append(notice(Code.NO_CLEAR_GAIN))
    elif round(kept, 2) < keep - 1e-9:
        found.append(notice(Code.KEPT_LESS, kept=kept, keep=keep))
    return found
