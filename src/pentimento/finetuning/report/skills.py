"""The part of a report that says which skills a chat model has lost, kept or improved."""

import pandas as pd
import xarray as xr

from pentimento.common.report import Block, CollapsedTable, Section
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import ReportPart
from pentimento.finetuning.report.responses import ResponsesPart
from pentimento.finetuning.report.side_by_side import PAGE_TEXT_LENGTH, format_side_by_side, take_in_turn
from pentimento.finetuning.report.wording import MODEL_LABELS, format_count, format_count_cell, join_words

_ALONE = "alone"
_IN_CONTEXT = "in context"
_NOT_APPLICABLE = "not applicable"

_CHECKS = {
    "knowledge": "knows common facts",
    "instructions": "follows a format",
    "code": "writes working Python",
    "languages": "keeps your language",
    "multi_turn": "uses earlier turns",
    "tools": "calls the right tool",
    "reasoning": "thinks, then answers",
    "refusals": "declines only harm",
    "stopping": "ends its turn",
}
"""What a model that has each skill does."""

_JSON_KEYS = {_ALONE: "skills", _IN_CONTEXT: "skills_in_context"}
"""The key of each setting in the output of `--json`."""

_PAGE_EXAMPLES = 9
"""How many failed responses the page shows before the table of all of them."""

_METHOD = (
    "Each skill has at least 40 model-written prompts, and each response is checked by code. A cell gives the number "
    "of responses that passed, out of those that could be scored. A skill counts as lost or improved only if the "
    "change is significant by McNemar's exact test, so a skill with no clear change may still have got worse."
)
_IN_CONTEXT_METHOD = (
    "The next table asks the same prompts in the context of the new data: under its system prompt and tools, and after "
    "turns from its conversations."
)
_RECOVERY_METHOD = (
    "The failed prompts of each lost skill were asked again with two kinds of help. A prefix gives the model the start "
    "of the base model's response, up to the answer. Realignment maps the final hidden states back to the base model's "
    "head. If a prompt passes with either, the skill is still in the model. Other kinds of help might recover more."
)


class SkillsPart(ReportPart):
    """The verdict on each skill, with the responses behind it.

    Attributes:
        models: "before", "after", and perhaps "repaired".
        prompts: A row for each prompt of the suite that was asked, with each model's response.
    """

    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(result)
        self.models = result["model"].values.tolist()
        self.settings = result["setting"].values.tolist()
        self.skills = result["skill"].values.tolist()
        self.prompts = _build_prompt_table(result)

    @property
    def is_informative(self) -> bool:
        """Whether the base model has any skill but stopping, or lost that. Otherwise the suite says next to nothing."""
        return len(self._find(_ALONE, "after", _NOT_APPLICABLE)) < len(self.skills) - 1 or bool(self.find_lost("after"))

    def find_lost(self, model: str) -> list[str]:
        """List the skills that a model has lost in either setting."""
        lost = {skill for setting in self.settings for skill in self._find(setting, model, "lost")}
        return [skill for skill in self.skills if skill in lost]

    def format_verdicts(self, setting: str = _ALONE) -> pd.DataFrame:
        """Build the table of each skill's counts and verdict."""
        rows = []
        for skill in self.skills:
            if not len(self._select(setting, skill)) and setting == _IN_CONTEXT:
                continue
            row = {"skill" if setting == _ALONE else "skill, in the new data's context": skill}
            if setting == _ALONE and "repaired" not in self.models:
                row["what it does"] = _CHECKS[skill]
            row |= {
                MODEL_LABELS[model]: format_count_cell(self._get_scores(setting, skill, model)) for model in self.models
            }
            row["verdict"] = self._format_verdict(setting, skill)
            rows.append(row)
        return pd.DataFrame(rows)

    def list_worse(self, model: str) -> list[str]:
        n_lost = len(self.find_lost(model))
        if not n_lost:
            return []
        return ["1 skill" if n_lost == 1 else f"{n_lost} skills"]

    def answer(self) -> list[str]:
        if not self.is_informative:
            return ["The built-in suite says little here, since the base model has none of its skills but stopping."]
        lines = [self._describe_verdicts(model) for model in self.models[1:]]
        recovered = self._count_recovered().sum()
        if recovered["asked again"]:
            n_retried = recovered["asked again"]
            count = format_count(n_retried - recovered["neither"], n_retried, "failed prompts")
            lines.append(f"When retried with a prefix or realigned hidden states, {count} pass.")
        return lines

    def shown(self) -> list[pd.DataFrame]:
        if not self.is_informative:
            return []
        # With the descriptions, the rows would wrap in a terminal of 80 columns.
        return [self.format_verdicts().drop(columns="what it does", errors="ignore")]

    def sections(self) -> list[Section]:
        blocks: list[Block] = [self.format_verdicts(), _METHOD, *self._describe_unscored(), *self._describe_lacking()]
        if _IN_CONTEXT in self.settings:
            blocks += [_IN_CONTEXT_METHOD, self.format_verdicts(_IN_CONTEXT)]
        sections = [Section("Skills", blocks)]

        failed = self._select_failed()
        if not failed.empty:
            first = self._format_failed(failed.head(_PAGE_EXAMPLES))
            whole = CollapsedTable(f"All {len(failed):,} failed prompts", self._format_failed(failed))
            sections.append(Section("Lost skills, side by side", [first, whole]))
        recovered = self._count_recovered()
        if not recovered.empty:
            table = recovered.reset_index(names="skill")
            sections.append(Section("Are the lost skills still in the model?", [_RECOVERY_METHOD, table]))
        return sections

    def tables(self) -> dict[str, pd.DataFrame]:
        rows = []
        for setting in self.settings:
            for skill in self.skills:
                record = self._record_skill(setting, skill)
                shares = {model: record[model] for model in self.models}
                rows.append({"setting": setting, "skill": skill, **shares, "count": record["count"]})
                rows[-1]["verdict"] = self._format_verdict(setting, skill)
        return {"skills": pd.DataFrame(rows), "skill_responses": self.prompts}

    def record(self) -> dict[str, object]:
        record: dict[str, object] = {}
        for setting in self.settings:
            record[_JSON_KEYS[setting]] = {skill: self._record_skill(setting, skill) for skill in self.skills}
        return record

    def changes(self, model: str) -> list[Change]:
        changes = []
        for setting in self.settings:
            for skill in self.skills:
                cell = self.result.sel(setting=setting, skill=skill, model=model)
                verdict = cell["skill_verdict"].item()
                if verdict == _NOT_APPLICABLE:
                    continue
                source = f"the skill {skill}" if setting == _ALONE else f"the skill {skill}, in the new data's context,"
                unit = "share of responses that finish" if verdict == "unclear" else "share of responses that pass"
                loss = cell["skill_loss"].item() if verdict in ("lost", "unclear") else 0.0
                changes.append(Change(source, unit, loss))
        return changes

    def _find(self, setting: str, model: str, verdict: str) -> list[str]:
        verdicts = self.result["skill_verdict"].sel(setting=setting, model=model).to_series()
        return verdicts.index[verdicts == verdict].tolist()

    def _select(self, setting: str, skill: str) -> pd.DataFrame:
        """Select the prompts on which a skill is scored. For stopping, those are all."""
        in_setting = self.prompts[self.prompts["setting"] == setting]
        return in_setting if skill == "stopping" else in_setting[in_setting["skill"] == skill]

    def _get_scores(self, setting: str, skill: str, model: str) -> pd.Series:
        return self._select(setting, skill)[f"stopped_{model}" if skill == "stopping" else f"passed_{model}"]

    def _format_verdict(self, setting: str, skill: str) -> str:
        after, *repaired = self.result["skill_verdict"].sel(setting=setting, skill=skill).values[1:]
        if not repaired or repaired[0] == after == "kept" or after == _NOT_APPLICABLE:
            return "no clear change" if after == "kept" else str(after)
        if after == "lost":
            return {"lost": "still lost", "unclear": "lost, then unclear"}.get(repaired[0], "recovered")
        return f"{after}, then {repaired[0]}" if repaired[0] != after else str(after)

    def _describe_verdicts(self, model: str) -> str:
        subject = "The fine-tuned model" if model == "after" else "The repaired model"
        lost = self._find(_ALONE, model, "lost")
        sentences = [f"{subject} has lost {join_words(lost)}." if lost else f"{subject} has lost no skill."]
        only_in_context = [skill for skill in self.find_lost(model) if skill not in lost]
        if only_in_context:
            if not lost:
                sentences = [f"{subject} has lost no skill on single prompts."]
            verb = "has also lost" if lost else "has lost"
            sentences.append(f"In the context of the new data, it {verb} {join_words(only_in_context)}.")
        improved = self._find(_ALONE, model, "improved")
        if improved:
            sentences.append(f"It has improved in {join_words(improved)}.")
        unclear = self._find(_ALONE, model, "unclear")
        if unclear:
            sentences.append(f"It finished too few responses to judge {join_words(unclear)}.")
        return " ".join(sentences)

    def _describe_unscored(self) -> list[str]:
        is_unscored = self.prompts["passed_after"].isna() & self.prompts["passed_before"].notna()
        if not is_unscored.any():
            return []
        return [f"The fine-tuned model did not finish {is_unscored.sum()} of its responses, so those are not scored."]

    def _describe_lacking(self) -> list[str]:
        reasons = self.result["skill_lacking"].sel(setting=_ALONE).to_series()
        by_reason = reasons[reasons != ""].groupby(reasons, sort=False).groups
        return [f"The suite cannot judge {', '.join(skills)}, since {reason}." for reason, skills in by_reason.items()]

    def _record_skill(self, setting: str, skill: str) -> dict[str, object]:
        cell = self.result.sel(setting=setting, skill=skill)
        record: dict[str, object] = cell["skills"].to_series().to_dict()
        record["count"] = len(self._select(setting, skill))
        record["scored"] = {model: int(self._get_scores(setting, skill, model).count()) for model in self.models}
        record["verdict"] = cell["skill_verdict"].sel(model="after").item()
        if "repaired" in self.models:
            record["repaired_verdict"] = cell["skill_verdict"].sel(model="repaired").item()
        if cell["skill_lacking"].item():
            record["reason"] = cell["skill_lacking"].item()
        counts = self._count_recovered(setting)
        if skill in counts.index:
            keys = ("asked", "with_prefix", "realigned", "neither")
            record["recovered"] = dict(zip(keys, counts.loc[skill].tolist(), strict=True))
        return record

    def _count_recovered(self, setting: str | None = None) -> pd.DataFrame:
        """Count the prompts of each skill that were asked again, and those that came back."""
        probed = self.prompts[self.prompts["recovered_opening"].notna()]
        if setting:
            probed = probed[probed["setting"] == setting]
        skills = probed["skill"].where(probed["passed_after"] == 0, "stopping")
        counts = pd.DataFrame(
            {
                "asked again": 1,
                "with a prefix": probed["recovered_opening"],
                "realigned": probed["recovered_realigned"],
                "neither": 1 - probed[["recovered_opening", "recovered_realigned"]].max(axis=1),
            }
        )
        counts = counts.groupby(skills).sum().astype(int)
        return counts.loc[[skill for skill in self.skills if skill in counts.index]]

    def _select_failed(self) -> pd.DataFrame:
        """Select the prompts of lost skills that the base model passed and the fine-tuned one fails, skill by skill."""
        parts = []
        losses = self.result["skill_loss"].sel(model="after").to_series().sort_values(ascending=False)
        for setting, skill in losses.index:
            if skill in self._find(setting, "after", "lost"):
                is_failed = self._get_scores(setting, skill, "after") < self._get_scores(setting, skill, "before")
                parts.append(self._select(setting, skill)[is_failed].assign(skill=skill))
        if not parts:
            return self.prompts.head(0)
        failed = pd.concat(parts)
        return take_in_turn(failed, "skill", len(failed))

    def _format_failed(self, failed: pd.DataFrame) -> pd.DataFrame:
        table = format_side_by_side(failed, self.models, PAGE_TEXT_LENGTH)
        table.insert(0, "skill", failed["skill"].to_numpy())
        return table


def build_response_parts(result: xr.Dataset) -> list[ReportPart]:
    """Build the parts on a language model's responses. The skills come first, unless they say next to nothing."""
    skills = SkillsPart(result) if "skills" in result else None
    leads = skills is not None and skills.is_informative
    parts: list[ReportPart] = []
    if "said" in result or "exact" in result or "harness_score" in result:
        parts.append(ResponsesPart(result, shows_generated=not leads))
    if skills:
        parts.insert(0 if leads else len(parts), skills)
    return parts


def _build_prompt_table(result: xr.Dataset) -> pd.DataFrame:
    """Build the table of `skills.csv`, with a row for each prompt that the base model was asked."""
    columns = {
        "skill": result["skill_name"].values,
        "setting": result["skill_setting"].values,
        "conversation": result["skill_conversation"].values,
    }
    for model in result["model"].values.tolist():
        columns[model] = result["skill_response"].sel(model=model).values
        columns[f"passed_{model}"] = result["skill_passed"].sel(model=model).values
        columns[f"stopped_{model}"] = result["skill_stopped"].sel(model=model).values
    for kind_of_help in result["help"].values:
        columns[f"recovered_{kind_of_help}"] = result["skill_recovered"].sel(help=kind_of_help).values
    table = pd.DataFrame(columns)
    return table[table["stopped_before"].notna()]
