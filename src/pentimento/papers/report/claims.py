"""What the report of every reproduction has: a verdict on each claim."""

import pandas as pd
import xarray as xr

from pentimento.common.report.base import Report
from pentimento.common.report.cells import format_cell
from pentimento.common.report.page import Block
from pentimento.common.results import settings_of
from pentimento.common.verdicts import FAILS, HOLDS, holds_in_part

_COLUMNS = ("claim", "statistic", "value", "low", "high", "verdict", "note")


class Reproduction(Report):
    headline = ("claim_value",)

    @property
    def main(self) -> xr.Dataset:
        return self.result.rename(claim_low="claim_value_low", claim_high="claim_value_high")

    def answer(self) -> list[str]:
        verdicts = [str(verdict) for verdict in self.result["claim_verdict"].values]
        holds, fails, partly = verdicts.count(HOLDS), verdicts.count(FAILS), sum(map(holds_in_part, verdicts))
        rest = len(verdicts) - holds - fails - partly
        counts = f"Claims tested: {len(verdicts)}. Holding: {holds}. Holding only in part: {partly}. Failing: {fails}."
        return [counts + (f" Undecided: {rest}." if rest else "")]

    def shown(self) -> list[pd.DataFrame]:
        return [self.verdicts().drop(columns=["statistic", "note"])]

    def next_steps(self) -> list[Block]:
        if settings_of(self.result)["preset"] == "quick":
            return ["These runs are a reduced protocol. Before you cite a verdict, run the study with --preset paper."]
        return ["Read each verdict with its note, which says where it depends on the set-up."]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"records": pd.DataFrame({name: self.result[f"claim_{name}"].values for name in _COLUMNS})}

    def record(self) -> dict[str, object]:
        return {"preset": settings_of(self.result)["preset"], "claims": self.tables()["records"].to_dict("records")}

    def verdicts(self) -> pd.DataFrame:
        """For people."""
        table = self.tables()["records"].astype({"value": float})
        ends = zip(table.pop("low"), table.pop("high"), strict=True)
        table.insert(3, "95% interval", [f"{format_cell(a)} to {format_cell(b)}" if a == a else "–" for a, b in ends])
        return table
