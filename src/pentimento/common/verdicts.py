"""The verdicts on a paper's claim, as studies give them and reports count them."""

from collections.abc import Mapping

HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "undecided"


def above(low: float, high: float, bar: float = 0.0) -> str:
    """On the claim that a value is above `bar`, from its interval. One that is too wide or unknown decides nothing."""
    return HOLDS if low > bar else FAILS if high <= bar else UNDECIDED


def only_when(condition: str) -> str:
    """The verdict on a claim that holds under `condition`, and fails otherwise."""
    return f"{HOLDS} only when {condition}"


def over(conditions: Mapping[str, str], joint: str = ", or ") -> str:
    """One verdict, from that under each condition."""
    if len(found := {*conditions.values()}) == 1:
        return found.pop()
    held, open_ = (joint.join(name for name in conditions if conditions[name] == each) for each in (HOLDS, UNDECIDED))
    if not open_:
        return only_when(held)
    said = [f"{HOLDS} when {held}"] * bool(held) + [f"{UNDECIDED} when {open_}"]
    return "; ".join(said + [f"otherwise {FAILS}"] * (FAILS in found))


def holds_in_part(verdict: str) -> bool:
    """Whether it holds under some conditions."""
    return verdict.startswith(f"{HOLDS} ")
