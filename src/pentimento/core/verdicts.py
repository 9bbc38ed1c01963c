"""The three verdicts on a paper's claim, as studies give them and reports count them."""

HOLDS, FAILS = "holds", "does not hold"
_IN_PART = "holds only when "


def only_when(condition: str) -> str:
    """The verdict on a claim that holds under `condition`, and not otherwise."""
    return _IN_PART + condition


def holds_in_part(verdict: str) -> bool:
    """Whether `only_when` made this verdict."""
    return verdict.startswith(_IN_PART)
