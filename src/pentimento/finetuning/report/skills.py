"""The part of a report that says which skills a chat model has lost, kept or improved."""

import pandas as pd
import xarray as xr

from pentimento.common.report import Block, CollapsedTable, Section, format_percent
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import ReportPart
from pentimento.finetuning.report.responses import ResponsesPart
from pentimento.finetuning.report.side_by_side import (
    PAGE_TEXT_LENGTH,
    TERMINAL_TEXT_LENGTH,
    format_side_by_side,
    take_in_turn,
)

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

_TERMINAL_EXAMPLES = 3
"""How many failed responses are printed in the terminal."""

_PAGE_EXAMPLES = 9
"""How many the page shows before the table of all of them."""

_METHOD = (
    "Each skill has at least 40 model-written prompts, and each response is checked by code. A cell gives the "
    "responses that passed, of those that could be scored. A skill is lost or improved if the prompts that changed "
    "lean one way more than chance allows (McNemar's exact test), so “kept” can hide a small fall."
)
_IN_CONTEXT_METHOD = "The same prompts, asked under the new data's system prompt and tools, and after its real turns."
_RECOVERY_METHOD = (
    "Failed prompts of each lost skill were asked again, with two kinds of help. A prefix is the start of the base "
    "model's response, short of the answer. Realignment maps the final hidden states back to the base model's head. "
    "What comes back was misaligned, and not erased. Other help might bring back more."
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
            row = {"skill" if setting == _ALONE else "skill, in your setting": skill}
            if setting == _ALONE and "repaired" not in self.models:
                row["what it does"] = _CHECKS[skill]
            row |= {model: _format_count(self._get_scores(setting, skill, model)) for model in self.models}
            row["verdict"] = self._format_verdict(setting, skill)
            rows.append(row)
        return pd.DataFrame(rows)

    def opening(self) -> list[pd.DataFrame]:
        return [self.format_verdicts()]

    def answer(self) -> list[str]:
        if not self.is_informative:
            return ["The base model has none of the suite's skills, other than ending its turn."]
        lines = [self._describe_verdicts(model) for model in self.models[1:]]
        for skill, row in self._count_recovered().iterrows():
            lines.append(
                f"Of {row['asked again']} failed prompts for {skill}, {row['with a prefix']} come back with a prefix, "
                f"{row['realigned']} with realigned hidden states, and {row['neither']} with neither."
            )
        n_unscored = int((self.prompts["passed_after"].isna() & self.prompts["passed_before"].notna()).sum())
        if n_unscored:
            lines.append(f"Responses that only the base model finished are not scored. There are {n_unscored}.")
        return lines

    def shown(self) -> list[pd.DataFrame]:
        tables = [self.format_verdicts(_IN_CONTEXT)] if _IN_CONTEXT in self.settings else []
        failed = self._select_failed()
        if not failed.empty:
            tables.append(self._format_failed(failed.head(_TERMINAL_EXAMPLES), TERMINAL_TEXT_LENGTH))
        return tables

    def sections(self) -> list[Section]:
        blocks: list[Block] = [self.format_verdicts(), _METHOD, *self._describe_lacking()]
        if _IN_CONTEXT in self.settings:
            blocks += [self.format_verdicts(_IN_CONTEXT), _IN_CONTEXT_METHOD]
        sections = [Section("Skills", blocks)]

        failed = self._select_failed()
        if not failed.empty:
            first = self._format_failed(failed.head(_PAGE_EXAMPLES), PAGE_TEXT_LENGTH)
            whole = CollapsedTable(f"All {len(failed):,}", self._format_failed(failed, PAGE_TEXT_LENGTH))
            sections.append(Section("Lost skills, side by side", [first, whole]))
        recovered = self._count_recovered()
        if not recovered.empty:
            sections.append(Section("How much comes back?", [recovered.reset_index(names="skill"), _RECOVERY_METHOD]))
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
                source = f"the skill {skill}" if setting == _ALONE else f"the skill {skill}, in your setting,"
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
            return str(after)
        if after == "lost":
            return {"lost": "still lost", "unclear": "lost, then unclear"}.get(repaired[0], "recovered")
        return f"{after}, then {repaired[0]}" if repaired[0] != after else str(after)

    def _describe_verdicts(self, model: str) -> str:
        subject = "The fine-tuned model" if model == "after" else "The repaired model"
        lost = self._find(_ALONE, model, "lost")
        sentences = [f"{subject} has lost {_join(lost)}." if lost else f"{subject} has lost no skill."]
        only_in_context = [skill for skill in self.find_lost(model) if skill not in lost]
        if only_in_context:
            if not lost:
                sentences = [f"{subject} has lost no skill on prompts by themselves."]
            verb = "has also lost" if lost else "has lost"
            sentences.append(f"In the setting of the new data, it {verb} {_join(only_in_context)}.")
        improved = self._find(_ALONE, model, "improved")
        if improved:
            sentences.append(f"It has improved in {_join(improved)}.")
        unclear = self._find(_ALONE, model, "unclear")
        if unclear:
            sentences.append(f"It finished too few responses to judge {_join(unclear)}.")
        return " ".join(sentences)

    def _describe_lacking(self) -> list[str]:
        reasons = self.result["skill_lacking"].sel(setting=_ALONE).to_series()
        by_reason = reasons[reasons != ""].groupby(reasons, sort=False).groups
        return [f"Not applicable, since {reason}: {', '.join(skills)}." for reason, skills in by_reason.items()]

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

    def _format_failed(self, failed: pd.DataFrame, max_length: int) -> pd.DataFrame:
        table = format_side_by_side(failed, self.models, max_length)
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


def _format_count(scores: pd.Series) -> str:
    """Format the responses that passed, of those that were scored: "31/40 78%"."""
    if not scores.count():
        return "–"
    return f"{int(scores.sum())}/{scores.count()} {format_percent(scores.mean()):>4}"


def _join(skills: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(skills[:-1]), skills[-1]]))
