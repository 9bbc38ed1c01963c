"""The part of a diagnosis that follows a run over its checkpoints."""

import numpy as np
import pandas as pd

from pentimento.common import listed
from pentimento.common.report import Plot, Section, share
from pentimento.finetuning.report.figures import steps_figure
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import Part

_COLUMNS = {"step_gain": "gain", "step_exact": "exact_match", "step_forgetting": "forgetting"}


class OverTheRun(Part):
    def answer(self) -> list[str]:
        table = self._table().set_index("step").drop(self._diverged())
        best, last = table.loc[self.result.best], table.iloc[-1]
        text = f"The best step is {self.result.best}: of those with nearly all of the run's gain, it forgets least"
        if best.name == last.name:
            text += ". It is the last that was scored, so stopping earlier would not have helped."
        else:
            figures = f"{best['forgetting']:.3f} against {last['forgetting']:.3f} at step {last.name}"
            text += f", {figures} ({self.result.forgetting_unit})."
        if diverged := self._diverged():
            return [text, f"The weights are NaN or infinite at step {listed(diverged)}, so those have no scores."]
        return [text]

    def changes(self, model: str) -> list[Change]:
        last = self.result["step"][-1].item()
        return [Change(f"the weights at step {last}", "", np.nan)] if last in self._diverged() else []

    def _diverged(self) -> list[int]:
        if "step_diverged" not in self.result:
            return []
        return self.result["step"].values[self.result["step_diverged"].values].tolist()

    def shown(self) -> list[pd.DataFrame]:
        table = self._table()
        table = table.assign(exact_match=table["exact_match"].map(share)) if "exact_match" in table else table
        names = {"gain": f"gain ({self.new_terms.unit})", "forgetting": f"forgetting ({self.result.forgetting_unit})"}
        return [table.rename(columns=names | {"exact_match": "exact match"})]

    def sections(self) -> list[Section]:
        caption = "Each point is a checkpoint, with its step. The best is to the right, and low."
        return [Section("Over the run", [Plot("checkpoints", steps_figure(self.result), caption), *self.shown()])]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"checkpoints": self._table()}

    def record(self) -> dict[str, object]:
        about = {"best": int(self.result.best), "forgetting_unit": self.result.forgetting_unit}
        return {"checkpoints": self._table().to_dict("records")} | about

    def _table(self) -> pd.DataFrame:
        present = [name for name in _COLUMNS if name in self.result]
        return self.result[present].to_dataframe().rename(columns=_COLUMNS).reset_index()
