"""The verdicts on a paper's claim, as studies give them and reports count them."""

from collections.abc import Mapping

HOLDS = "holds"
FAILS = "does not hold"
UNDECIDED = "undecided"


def judge_above(low: float, high: float, bar: float = 0.0) -> str:
    """Judge the claim that a value is above `bar`. An interval that is too wide, or unknown, decides nothing."""
    if low > bar:
        return HOLDS
    if high <= bar:
        return FAILS
    return UNDECIDED


def only_when(condition: str) -> str:
    """Word the verdict on a claim that holds under `condition`, and fails otherwise."""
    return f"{HOLDS} only when {condition}"


def combine_verdicts(conditions: Mapping[str, str]) -> str:
    """Combine the verdicts under several conditions into one."""
    verdicts = set(conditions.values())
    if len(verdicts) == 1:
        return verdicts.pop()
    holds_when = ", or ".join(name for name, verdict in conditions.items() if verdict == HOLDS)
    undecided_when = ", or ".join(name for name, verdict in conditions.items() if verdict == UNDECIDED)
    if not undecided_when:
        return only_when(holds_when)
    clauses = []
    if holds_when:
        clauses.append(f"{HOLDS} when {holds_when}")
    clauses.append(f"{UNDECIDED} when {undecided_when}")
    if FAILS in verdicts:
        clauses.append(f"otherwise {FAILS}")
    return "; ".join(clauses)


def holds_in_part(verdict: str) -> bool:
    """Tell whether a claim holds under some conditions only."""
    return verdict.startswith(f"{HOLDS} ")
