"""The closing hypothesis of Anthes et al. (2023) as tests. Differences are paired by seed."""

import xarray as xr

from pentimento.common.intervals import interval
from pentimento.common.verdicts import FAILS, HOLDS, UNDECIDED, judge_above, only_when
from pentimento.papers.claims import Claim

MARGIN = 0.02
"""How far behind, in accuracy, still counts as no worse."""
_LABELS = {"ewc": "EWC", "si": "SI", "lwf": "LwF", "replay": "replay"}
_REPLAY_MEMORY = 20
"""The examples per class that replay stores. Repair is allowed as many when it is compared with replay."""


def judge(result: xr.Dataset) -> list[Claim]:
    """Judge whether repair alone undoes forgetting, matches each strategy, and spares plasticity."""
    unrestricted = result.sel(strategy="none")
    repaired = unrestricted["repaired"]
    claims = [
        _judge_no_worse("Repair alone undoes forgetting", "its accuracy at onset", repaired - unrestricted["onset"])
    ]
    for name, label in _LABELS.items():
        lead = repaired - result["end"].sel(strategy=name)
        budget = _REPLAY_MEMORY if name == "replay" else 0
        subject = "Repair with as many stored examples" if budget else "Repair alone"
        claims.append(_judge_no_worse(f"{subject} is no worse than {label}", f"that of {label}", lead, budget))
    claims.append(_judge_plasticity(result))
    return claims


def _judge_no_worse(claim: str, baseline: str, lead: xr.DataArray, budget: int = 0) -> Claim:
    """Judge repair's `lead` (seed, exemplars) at `budget`. If that falls short, say which larger budget is enough."""
    estimates = {int(count): interval(lead.sel(exemplars=count)) for count in lead["exemplars"]}
    verdicts = {
        count: judge_above(low, high, -MARGIN) for count, (_, low, high) in estimates.items() if count >= budget
    }
    verdict = verdicts[budget]
    sufficient_budgets = [count for count in verdicts if verdicts[count] == HOLDS]
    if sufficient_budgets and verdict != HOLDS:
        condition = f"examples are stored: {sufficient_budgets[0]} per class"
        verdict = only_when(condition) if verdict == FAILS else f"{UNDECIDED}; holds when {condition}"
    statistic = (
        f"final accuracy after repair with {budget} examples per class, minus {baseline}; its interval must "
        f"lie above −{MARGIN}"
    )
    leads = [
        f"{value:+.3f} ({low:+.3f} to {high:+.3f}) with {count}" for count, (value, low, high) in estimates.items()
    ]
    return Claim(claim, statistic, *estimates[budget], verdict, f"By examples per class: {', '.join(leads)}.")


def _judge_plasticity(result: xr.Dataset) -> Claim:
    cost = result["onset"].sel(strategy="none") - result["onset"].sel(strategy=["ewc", "si", "lwf"])
    value, low, high = interval(cost.mean("strategy"))
    means = ", ".join(f"{mean:.3f} for {name}" for name, mean in cost.mean("seed").to_series().items())
    statistic = "onset accuracy without a strategy minus that under EWC, SI and LwF; its interval must lie above 0"
    note = f"By strategy: {means}."
    return Claim("Restricting learning costs plasticity", statistic, value, low, high, judge_above(low, high), note)
