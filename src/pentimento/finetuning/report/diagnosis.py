"""The report on what fine-tuning cost a checkpoint. It leads with the model's responses, if there are any."""

import shlex

from pentimento.common.report import Block
from pentimento.common.results import get_settings
from pentimento.finetuning.report.old_data import NewDataPart, OldDataPart
from pentimento.finetuning.report.parts import CheckpointReport, ReportPart
from pentimento.finetuning.report.reindexing import advise_on_reindexing
from pentimento.finetuning.report.skills import SkillsPart, build_response_parts
from pentimento.finetuning.report.steps import StepsPart
from pentimento.finetuning.report.texts import TextsPart


class CheckpointDiagnosis(CheckpointReport):
    """The report on a result of `diagnose_checkpoints`."""

    title = "What fine-tuning cost"
    headline = (
        "final_split",
        "score",
        "new_score",
        "gain",
        "skills",
        "answers",
        "questions",
        "still_known",
        "exact",
        "harness_score",
        "text_score",
    )

    def _build_parts(self) -> list[ReportPart]:
        result = self.result
        parts = build_response_parts(result)
        if "final_split" in result:
            parts.append(OldDataPart(result))
        if "gain" in result:
            parts.append(NewDataPart(result))
        if "text_score" in result:
            parts.append(TextsPart(result))
        if "step" in result:
            parts.append(StepsPart(result))
        return parts

    def next_steps(self) -> list[Block]:
        is_embedder = "recall" in self.result
        return [self._advise_on_embedder() if is_embedder else self._advise_on_repair()]

    def _advise_on_embedder(self) -> str:
        sentences = advise_on_reindexing(self.result)
        if self._is_worse_on_old_data():
            sentences.append("“pentimento repair” can win back what was lost.")
        return " ".join(sentences)

    def _advise_on_repair(self) -> str:
        result = self.result
        settings = get_settings(result)
        models = shlex.join([settings["before"], settings["after"]])
        has_lost_skills = "skills" in result and SkillsPart(result).find_lost("after")
        if has_lost_skills or ("answers" in result and result["lost"].any()):
            return f"Run “pentimento repair {models} --new-data FILE --out DIR” to get the old answers back."

        command = f"pentimento repair {models} --old-data FILE --new-data FILE --out DIR"
        if not self._is_worse_on_old_data():
            if "text_score" in result and TextsPart(result).is_worse_on_old_data():
                return f"Run “{command}” to mend what it writes."
            if not self._has_worse_responses():
                option = "--questions" if self._has_responses() else "--old-data"
                return f"This data shows nothing to repair. Try the tasks that matter most to you, each as {option}."

        if self.terms.objective == "language":
            aim = "lower the loss on this data. That need not restore answers"
        else:
            aim = "do better on this data"
        return f"Run “{command}” to {aim}. If you can fine-tune again, mixing in some old data is quicker."

    def _has_responses(self) -> bool:
        """Tell whether the models were prompted or run on a harness task. Only then is there a dimension `model`."""
        return "model" in self.result

    def _has_worse_responses(self) -> bool:
        return any(change.loss > 0 for part in build_response_parts(self.result) for change in part.changes("after"))

    def _is_worse_on_old_data(self) -> bool:
        """Tell whether the whole interval of the loss on the old data is above zero."""
        return "final_split" in self.result and bool(self.result["final_split_low"].sel(part="total") > 0)
