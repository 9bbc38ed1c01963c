"""What the report of every reproduction has: a verdict on each claim."""

import json

import pandas as pd
import xarray as xr

from pentimento.common.commands import format_command, vary_command
from pentimento.common.report.base import Report
from pentimento.common.report.cells import format_cell
from pentimento.common.report.page import Block
from pentimento.common.results import get_settings
from pentimento.common.verdicts import FAILS, HOLDS, holds_in_part

_COLUMNS = ("claim", "statistic", "value", "low", "high", "verdict", "note")


class Reproduction(Report):
    """The base of the reports whose results hold claims."""

    headline = ("claim_value",)

    @property
    def main(self) -> xr.Dataset:
        return self.result.rename(claim_low="claim_value_low", claim_high="claim_value_high")

    def answer(self) -> list[str]:
        verdicts = [str(verdict) for verdict in self.result["claim_verdict"].values]
        n_holding = verdicts.count(HOLDS)
        n_failing = verdicts.count(FAILS)
        n_partial = sum(map(holds_in_part, verdicts))
        n_undecided = len(verdicts) - n_holding - n_failing - n_partial
        text = f"Of the {len(verdicts)} claims that were tested, {n_holding} held, {n_partial} held only in part"
        if n_undecided:
            return [f"{text}, {n_failing} failed, and {n_undecided} could not be decided."]
        return [f"{text}, and {n_failing} failed."]

    def terminal_tables(self) -> list[pd.DataFrame]:
        return [self.verdicts().drop(columns=["statistic", "note"])]

    def next_steps(self) -> list[Block]:
        study = self.result.attrs["kind"]
        # A result from Python or from an earlier release does not have the arguments that were typed.
        typed_arguments = self.result.attrs.get("arguments", json.dumps([[study]]))
        data_folders = [words[1] for words in json.loads(typed_arguments) if words[0] == "--data"]
        addition = "" if data_folders or study == "lee2022" else ", adding --data and the folder of CIFAR"
        if get_settings(self.result)["preset"] == "quick":
            command = vary_command("reproduce", typed_arguments, ["--preset", "paper"], ["--out", f"out/{study}-paper"])
            advice = "These runs are a reduced protocol. Before you cite a verdict, run the whole study"
            return [f"{advice}{addition}:\n{command}"]

        if study == "lee2022":
            command = format_command("simulate", [], {"similarity": "0,0.25,0.5,0.75,1", "out": "out/simulation"})
        else:
            command = format_command("train", [], {"data": data_folders, "out": "runs/train"})
        advice = "Each verdict's note says where it depends on the set-up. To try your own set-up, begin with"
        return [f"{advice} this command{addition}:\n{command}"]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"records": pd.DataFrame({name: self.result[f"claim_{name}"].values for name in _COLUMNS})}

    def record(self) -> dict[str, object]:
        return {"preset": get_settings(self.result)["preset"], "claims": self.tables()["records"].to_dict("records")}

    def verdicts(self) -> pd.DataFrame:
        """Tabulate the claims for people to read, with each interval in one column."""
        table = self.tables()["records"].astype({"value": float})
        intervals = [
            "–" if pd.isna(low) else f"{format_cell(low)} to {format_cell(high)}"
            for low, high in zip(table.pop("low"), table.pop("high"), strict=True)
        ]
        table.insert(3, "95% interval", intervals)
        return table
