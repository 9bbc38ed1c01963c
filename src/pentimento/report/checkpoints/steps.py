"""The part of a diagnosis that follows a run over its checkpoints."""

import pandas as pd

from pentimento.report import Plot, Section, share
from pentimento.report.checkpoints.figures import steps_figure
from pentimento.report.checkpoints.parts import Part

_COLUMNS = {"step_gain": "gain", "step_exact": "exact_match", "step_forgetting": "forgetting"}


class OverTheRun(Part):
    def answer(self) -> list[str]:
        best, last = (
            self._table().set_index("step").loc[at] for at in (self.result.best, self.result["step"][-1].item())
        )
        text = f"The best step is {self.result.best}: of those with nearly all of the run's gain, it forgets least"
        if best.name == last.name:
            return [f"{text}. It is the last, so stopping earlier would not have helped."]
        figures = f"{best['forgetting']:.3f} against {last['forgetting']:.3f} at the last"
        return [f"{text}, {figures} ({self.result.forgetting_unit})."]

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
