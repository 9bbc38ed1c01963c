"""The closing hypothesis of Anthes et al. (2023) as tests. Differences are paired by seed."""

import xarray as xr

from pentimento.common.intervals import interval
from pentimento.common.verdicts import FAILS, HOLDS, UNDECIDED, above, only_when
from pentimento.papers.claims import Claim

MARGIN = 0.02
"""How far behind, in accuracy, still counts as no worse."""


def judge(result: xr.Dataset) -> list[Claim]:
    """Whether repair alone undoes forgetting, matches each strategy, and spares plasticity."""
    plain = result.sel(strategy="none")
    claims = [_no_worse("Repair alone undoes forgetting", "its accuracy at onset", plain["repaired"] - plain["onset"])]
    for name, label in (("ewc", "EWC"), ("si", "SI"), ("lwf", "LwF"), ("replay", "replay")):
        lead = plain["repaired"] - result["end"].sel(strategy=name)
        budget, repair = (20, "Repair with as many stored examples") if name == "replay" else (0, "Repair alone")
        claims.append(_no_worse(f"{repair} is no worse than {label}", f"that of {label}", lead, budget))
    cost = plain["onset"] - result["onset"].sel(strategy=["ewc", "si", "lwf"])
    value, low, high = interval(cost.mean("strategy"))
    means = ", ".join(f"{mean:.3f} for {name}" for name, mean in cost.mean("seed").to_series().items())
    note, verdict = f"By strategy: {means}.", above(low, high)
    statistic = "onset accuracy without a strategy minus that under EWC, SI and LwF; its interval must lie above 0"
    return [*claims, Claim("Restricting learning costs plasticity", statistic, value, low, high, verdict, note)]


def _no_worse(claim: str, rival: str, lead: xr.DataArray, budget: int = 0) -> Claim:
    by_budget = {int(count): interval(lead.sel(exemplars=count)) for count in lead["exemplars"]}
    verdicts = {count: above(low, high, -MARGIN) for count, (_, low, high) in by_budget.items() if count >= budget}
    verdict, enough = verdicts[budget], [count for count in verdicts if verdicts[count] == HOLDS]
    if enough and verdict != HOLDS:
        stored = f"examples are stored: {enough[0]} per class"
        verdict = only_when(stored) if verdict == FAILS else f"{UNDECIDED}; holds when {stored}"
    statistic = (
        f"final accuracy after repair with {budget} examples per class, minus {rival}; its interval must "
        f"lie above −{MARGIN}"
    )
    means = ", ".join("{:+.3f} ({:+.3f} to {:+.3f}) with {}".format(*each, count) for count, each in by_budget.items())
    note = f"By examples per class: {means}."
    return Claim(claim, statistic, *by_budget[budget], verdict, note)
