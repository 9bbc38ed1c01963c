"""The table of verdicts that every reproduction shows."""

import pandas as pd
import xarray as xr

from pentimento.core.verdicts import FAILS, HOLDS, holds_in_part
from pentimento.report.page import format_cell


def claims_table(result: xr.Dataset) -> pd.DataFrame:
    """One row per claim: the statistic, its value and interval, the verdict and a note."""
    bounds = zip(result["claim_low"].values.tolist(), result["claim_high"].values.tolist(), strict=True)
    return pd.DataFrame(
        {
            "claim": result["claim_claim"].values,
            "statistic": result["claim_statistic"].values,
            "value": result["claim_value"].values.astype(float),
            "95% interval": [
                f"{format_cell(low)} to {format_cell(high)}" if low == low else "–" for low, high in bounds
            ],
            "verdict": result["claim_verdict"].values,
            "note": result["claim_note"].values,
        }
    )


def verdict_counts(result: xr.Dataset) -> str:
    """One sentence that counts the verdicts."""
    verdicts = [str(verdict) for verdict in result["claim_verdict"].values]
    holds, fails = verdicts.count(HOLDS), verdicts.count(FAILS)
    partly = sum(map(holds_in_part, verdicts))
    rest = len(verdicts) - holds - fails - partly
    undecided = f" These runs cannot decide {rest}." if rest else ""
    return (
        f"Claims tested: {len(verdicts)}. Holding: {holds}. Holding only in part: {partly}. Failing: "
        f"{fails}.{undecided}"
    )


def claim_records(result: xr.Dataset) -> pd.DataFrame:
    """The claims with every number as a number, for CSV and JSON."""
    names = ("claim", "statistic", "value", "low", "high", "verdict", "note")
    return pd.DataFrame({name: result[f"claim_{name}"].values for name in names})
