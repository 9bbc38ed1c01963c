"""A repair as labelled variables, and whether its test rows show any harm."""

import numpy as np
import xarray as xr

from pentimento.common.resampling import independent_mean
from pentimento.finetuning.choice.scoring import AFTER, EXACT, HeldOut, Scores, is_clearly_positive, is_exact, share_of
from pentimento.finetuning.choice.search import Candidate, Search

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
        "tried_kept": ("candidate", [search.kept(each) for each in tried]),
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
    about |= {"new_data": report.new.name, "kept_exact": int(kept_exact), "kept_on_validation": search.kept(chosen)}
    return xr.Dataset(variables, coords, about | measures[0].terms.attributes(new=measures[-1].terms))


def worse_answers(result: xr.Dataset, keep: float) -> list[str]:
    """Name the sets of prompts on which the repair answers clearly worse than the fine-tuned model.

    Questions on which fine-tuning gained belong to the new task, so they may lose what `keep` allows.
    """
    if "right" not in result:
        return []
    worse = []
    for name, right in result["right"].groupby(result["request_file"]):
        before, after, repaired = right.transpose("model", ...).values
        allowed = (1 - keep) * max((after - before).mean(), 0)
        if is_clearly_positive(independent_mean(after - repaired - allowed)):
            worse.append(str(name) or "the base model's own prompts")
    return worse
