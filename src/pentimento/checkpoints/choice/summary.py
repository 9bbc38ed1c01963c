"""A repair as labelled variables, and what to warn of in it."""

import numpy as np
import xarray as xr

from pentimento.checkpoints.choice.scoring import AFTER, EXACT, HeldOut, Scores, is_exact, share_of
from pentimento.checkpoints.choice.search import Candidate, Search
from pentimento.checkpoints.notices import Code
from pentimento.core import Notice, notice
from pentimento.core.terms import terms_of

MODELS = ("before", "after", "repaired")


def repair_summary(search: Search, chosen: Candidate, report: HeldOut, final: list[Scores]) -> xr.Dataset:
    """`final` has the scores of `MODELS` on `report`. A clear gain in exact match stands for the gain in loss."""
    measures = report.measures(0)
    means = np.array([report.means([e[m.key] for e, m in zip(scores, measures, strict=True)]) for scores in final]).T
    shares, tried = report.shares(*final), [*search.tried.values()]
    exact = [each[-1][EXACT] for each in final] if is_exact(final[1][-1]) else []
    kept = share_of(exact[2] - exact[0], exact[1] - exact[0]) if exact else [np.nan]
    if kept_exact := np.isfinite(kept[0]):
        shares[1] = kept
    variables = {
        "score": (("task", "model"), [means[:-1].mean(0), means[-1]]),
        "old_score": (("data", "model"), means[:-1]),
        "share": ("task", shares[:, 0]),
        "share_interval": (("task", "bound"), shares[:, 1:]),
        "tried": (("candidate", "task"), [search.losses(each) for each in tried]),
        "family": ("candidate", [each.family for each in tried]),
        "allowed": ("candidate", [search.allowed(each) for each in tried]),
    }
    if exact:
        variables["exact"] = "model", [each.mean() for each in exact]
    coords = {
        "task": ["old", "new"],
        "model": [*MODELS],
        "data": [each.name for each in report.old],
        "bound": ["low", "high"],
        "candidate": [each.name for each in tried],
    }
    about = {"chosen": chosen.name, "repaired": int(chosen.name != AFTER), "limit": search.limit}
    about |= {"new_data": report.new.name, "kept_exact": int(kept_exact)}
    return xr.Dataset(variables, coords, about | measures[0].terms.attributes(new=measures[-1].terms))


def repair_notices(result: xr.Dataset, keep: float, lenient: bool) -> list[Notice]:
    """The choice was made on other documents, and those of the report may disagree."""
    if not result.attrs["repaired"]:
        return [notice(Code.NOTHING_BETTER, keep=keep)]
    old, kept = terms_of(result).sign * result["old_score"], float(result["share"].sel(task="new"))
    worse = result["data"].values[(old.sel(model="repaired") < old.sel(model="after") - 1e-9).values].tolist()
    found = [notice(Code.WORSE_ON_OLD, worse)] * bool(worse)
    found += [notice(Code.KEPT_WITHIN_NOISE, keep=keep)] * lenient
    if "said" in result:
        found += _on_answers(result)
    if np.isnan(kept):
        found.append(notice(Code.NO_CLEAR_GAIN))
    elif round(kept, 2) < keep - 1e-9:
        found.append(notice(Code.KEPT_LESS, kept=kept, keep=keep))
    return found


def _on_answers(result: xr.Dataset) -> list[Notice]:
    right = result["right"].groupby(result["request_file"]).mean().transpose(..., "model").to_pandas()
    worse = [name or "the old model's requests" for name in right.index[right["repaired"] < right["after"]]]
    formed = result["formed"].sel(model=["before", "repaired"]).dropna("asked").sum("asked").values
    total = int(result["formed"].sel(model="repaired").count())
    found = [notice(Code.WORSE_ANSWERS, worse)] * bool(worse)
    return found + [notice(Code.STILL_FORMED, count=int(formed[1]), total=total)] * bool(
        formed[1] - formed[0] > 0.1 * total
    )
