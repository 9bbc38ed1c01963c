"""The report on what a fine-tuned checkpoint has forgotten."""

from pathlib import Path

from pentimento.common.commands import format_command
from pentimento.common.report import Block
from pentimento.common.results import get_settings
from pentimento.finetuning.report.commands import advise, get_command_options
from pentimento.finetuning.report.old_data import NewDataPart, OldDataPart
from pentimento.finetuning.report.parts import CheckpointReport, ReportPart
from pentimento.finetuning.report.reindexing import advise_on_reindexing
from pentimento.finetuning.report.skills import SkillsPart, build_response_parts
from pentimento.finetuning.report.steps import StepsPart
from pentimento.finetuning.report.texts import TextsPart
from pentimento.finetuning.report.wording import join_words


class CheckpointDiagnosis(CheckpointReport):
    """The report on a result of `diagnose_checkpoints`."""

    title = "What the fine-tuned model forgot"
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

    def _state_verdict(self) -> str:
        worse = self._list_worse("after")
        if worse:
            return f"The fine-tuned model does worse than the base model on {join_words(worse)}."
        if self._has_worse_responses():
            return "Fine-tuning changed some of the model's responses to prompts outside the new task."
        return "The fine-tuned model shows no clear forgetting in what was measured."

    def next_steps(self) -> list[Block]:
        result = self.result
        if "recall" in result:
            advice = " ".join(advise_on_reindexing(result))
            if self._is_worse_on_old_data():
                return self._advise_repair(
                    f"{advice} A repair changes the embeddings, so index after it. To repair the model"
                )
            return [advice]

        has_lost_skills = "skills" in result and SkillsPart(result).find_lost("after")
        if has_lost_skills or ("answers" in result and self._has_worse_responses()):
            return self._advise_repair("To repair the model")

        if not self._is_worse_on_old_data():
            if "text_score" in result and TextsPart(result).is_worse_on_old_data():
                return self._advise_repair("To repair the texts that the model generates")
            if not self._has_worse_responses():
                means = "with --questions" if self._has_responses() else "by giving other files as --old-data"
                return [f"This data shows nothing to repair. Test the tasks that matter most to you {means}."]

        advice = "If you can fine-tune again, the quickest remedy is to mix in some old data."
        if self.terms.objective == "language":
            advice += " A repair lowers the loss on old data, but may not restore the model's responses."
        return self._advise_repair(f"{advice} To repair the model")

    def _advise_repair(self, purpose: str) -> list[Block]:
        settings = get_settings(self.result)
        options = get_command_options(self.result)
        missing = []
        if settings["old_data"] and "old_data" not in options:
            missing.append("--old-data with a file of your old data")
        if "new_data" not in options:
            missing.append("--new-data with a file of your fine-tuning data")

        # Each fine-tune gets its own folder, so that one repair does not replace another.
        options["out"] = [f"{Path(settings['after']).name or 'model'}-repaired"]
        return advise(purpose, format_command("repair", [settings["before"], settings["after"]], options), missing)

    def _has_responses(self) -> bool:
        """Tell whether the models were prompted or run on a harness task. Only then is there a dimension `model`."""
        return "model" in self.result

    def _has_worse_responses(self) -> bool:
        parts = build_response_parts(self.result)
        return any(change.is_old and change.loss > 0 for part in parts for change in part.changes("after"))

    def _is_worse_on_old_data(self) -> bool:
        return "final_split" in self.result and bool(OldDataPart(self.result).list_worse("after"))
