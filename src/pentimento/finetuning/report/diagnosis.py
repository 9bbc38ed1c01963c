"""The report on what fine-tuning cost a checkpoint. It leads with the answers, where there are any."""

import shlex

from pentimento.common.report import Block
from pentimento.common.results import settings_of
from pentimento.finetuning.report.old_data import Gain, OnOldData
from pentimento.finetuning.report.parts import InParts, Part
from pentimento.finetuning.report.reindexing import advice
from pentimento.finetuning.report.responses import Answers
from pentimento.finetuning.report.steps import OverTheRun
from pentimento.finetuning.report.texts import Texts


class CheckpointDiagnosis(InParts):
    title = "What fine-tuning cost"
    headline = (
        "final_split",
        "score",
        "new_score",
        "gain",
        "answers",
        "questions",
        "still_known",
        "exact",
        "harness_score",
        "text_score",
    )

    def _parts(self) -> list[Part]:
        needs = {Answers: "model", OnOldData: "final_split", Gain: "gain", Texts: "text_score", OverTheRun: "step"}
        return [part(self.result) for part, name in needs.items() if name in self.result]

    def next_steps(self) -> list[Block]:
        result = self.result
        if "recall" in result:
            lost = bool(result["final_split_low"].sel(part="total") > 0)
            return [" ".join([*advice(result), *["“pentimento repair” can win back what was lost."] * lost])]
        models = shlex.join(settings_of(result)[side] for side in ("before", "after"))
        if "answers" in result and result["lost"].any():
            return [f"Run “pentimento repair {models} --new-data FILE --out DIR” to get the old answers back."]
        worse = "final_split" in result and result["final_split_low"].sel(part="total") > 0
        if not worse and "text_score" in result and Texts(result).is_worse():
            return [
                f"Run “pentimento repair {models} --old-data FILE --new-data FILE --out DIR” to mend what it writes."
            ]
        if not worse and not ("model" in result and any(change.loss > 0 for change in self.parts[0].changes("after"))):
            more = "--questions" if "model" in result else "--old-data"
            return [f"This data shows nothing to repair. Try the tasks that matter most to you, each as {more}."]
        in_nats = self.terms.objective == "language"
        aim = "lower the loss on this data. That need not restore answers" if in_nats else "do better on this data"
        command = f"pentimento repair {models} --old-data FILE --new-data FILE --out DIR"
        return [f"Run “{command}” to {aim}. If you can fine-tune again, mixing in some old data is quicker."]
