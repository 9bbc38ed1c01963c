"""The part of a repair's report that compares its responses on the new task with the fine-tuned model's."""

import pandas as pd
import xarray as xr

from pentimento.common.report import Block, Section
from pentimento.finetuning.report.parts import ReportPart
from pentimento.finetuning.report.side_by_side import PAGE_TEXT_LENGTH, format_side_by_side

_MODELS = ("after", "repaired")
_KIND_LABELS = {"held out": "held-out prompts", "reworded": "reworded prompts"}


class RetentionPart(ReportPart):
    """The responses to prompts of the new task.

    Attributes:
        prompts: A row for each prompt, with both models' responses.
    """

    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(result)
        names = ("kind", "conversation", *_MODELS, "unchanged", "same_calls")
        self.prompts = pd.DataFrame({name: result[f"task_{name}"].values for name in names})
        self.changed = self.prompts[self.prompts["unchanged"] == 0]

    def answer(self) -> list[str]:
        counts = [
            f"{count['unchanged']} of {count['prompts']} {_KIND_LABELS[kind]}" for kind, count in self._count().items()
        ]
        text = f"On the new task, the repaired model matches the fine-tuned one on {' and '.join(counts)}."
        same_calls = self.prompts["same_calls"].dropna()
        if len(same_calls):
            text += (
                f" Where either model calls a tool, the names and arguments agree in {int(same_calls.sum())} of "
                f"{len(same_calls)} cases."
            )
        return [text]

    def sections(self) -> list[Section]:
        method = (
            "The base model wrote the reworded prompts. A response counts as changed if it calls other tools, passes "
            "other arguments, or differs by more than a near-tie between tokens. The fine-tuned model's response is "
            "not necessarily the better one."
        )
        blocks: list[Block] = [*self.answer(), method]
        if not self.changed.empty:
            blocks.append(format_side_by_side(self.changed, _MODELS, PAGE_TEXT_LENGTH))
        return [Section("Responses on the new task", blocks)]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"new_task": self.prompts}

    def record(self) -> dict[str, object]:
        return {"new_task": {kind.replace(" ", "_"): count for kind, count in self._count().items()}}

    def _count(self) -> dict[str, dict[str, int]]:
        return {
            str(kind): {
                "prompts": len(rows),
                "unchanged": int(rows["unchanged"].sum()),
                "tool_calls": int(rows["same_calls"].count()),
                "same_tool_calls": int(rows["same_calls"].sum()),
            }
            for kind, rows in self.prompts.groupby("kind")
        }
