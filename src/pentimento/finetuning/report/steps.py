"""The part of a diagnosis that follows a run over its checkpoints."""

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import format_list
from pentimento.common.report import Plot, Section, format_percent
from pentimento.finetuning.report.figures import plot_steps
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import ReportPart
from pentimento.finetuning.report.wording import get_label

_COLUMN_NAMES = {"step_gain": "gain", "step_exact": "exact_match", "step_forgetting": "forgetting"}
"""The variables that make up the table of checkpoints, and the column of each."""


class StepsPart(ReportPart):
    """The gain and the forgetting at each checkpoint, and the best step."""

    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(result)
        self.best_step = int(result.attrs["best"])
        self.forgetting_unit = get_label(result.attrs["forgetting_unit"])
        self.diverged_steps: list[int] = []
        if "step_diverged" in result:
            self.diverged_steps = result["step"].values[result["step_diverged"].values].tolist()

    def answer(self) -> list[str]:
        forgetting = self.result["step_forgetting"].to_series().drop(self.diverged_steps)
        last_step = forgetting.index[-1]

        text = f"The best step is {self.best_step}. Among the checkpoints with nearly all of the gain, it forgets least"
        if self.best_step == last_step:
            text += ". It is the last one that was scored, so stopping earlier would not have helped."
        else:
            comparison = f"{forgetting[self.best_step]:.3f} against {forgetting[last_step]:.3f} at step {last_step}"
            text += f": {comparison} ({self.forgetting_unit})."

        lines = [text]
        if self.diverged_steps:
            steps = format_list(self.diverged_steps)
            lines.append(f"The weights are NaN or infinite at step {steps}, so those checkpoints were not scored.")
        return lines

    def shown(self) -> list[pd.DataFrame]:
        table = self._build_table()
        if "exact_match" in table:
            table["exact_match"] = table["exact_match"].map(format_percent)
        headers = {
            "gain": f"gain ({self.new_terms.unit})",
            "exact_match": "exact match",
            "forgetting": f"forgetting ({self.forgetting_unit})",
        }
        return [table.rename(columns=headers)]

    def sections(self) -> list[Section]:
        caption = "Each point is a checkpoint, labelled with its step. Better checkpoints are at the lower right."
        return [
            Section(
                "Gain and forgetting during training",
                [Plot("checkpoints", plot_steps(self.result), caption), *self.shown()],
            )
        ]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"checkpoints": self._build_table()}

    def record(self) -> dict[str, object]:
        return {
            "checkpoints": self._build_table().to_dict("records"),
            "best": self.best_step,
            "forgetting_unit": self.result.attrs["forgetting_unit"],
        }

    def changes(self, model: str) -> list[Change]:
        """Fail a run that ended in divergence. The other parts have measured only its last sound checkpoint."""
        last_step = self.result["step"][-1].item()
        if last_step in self.diverged_steps:
            return [Change(f"the weights at step {last_step}", unit="", loss=np.nan)]
        return []

    def _build_table(self) -> pd.DataFrame:
        variables = [name for name in _COLUMN_NAMES if name in self.result]
        return self.result[variables].to_dataframe().rename(columns=_COLUMN_NAMES).reset_index()
