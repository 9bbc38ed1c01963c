"""Ask models the skill suite, and give their responses, scores and verdicts as the variables of a result.

The suite is asked in two settings: "alone", and "in context", which is after the start of a training conversation.

Along `skill_prompt`, a result has each prompt's `skill_name`, `skill_setting` and `skill_conversation`; each model's
`skill_response`, `skill_passed` and `skill_stopped`; and `skill_recovered`, by kind of `help`. By `setting`, `skill`
and `model`, it has the share passed as `skills`, with `skill_verdict` and `skill_loss`. `skill_lacking` says why a
skill does not apply.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import InputError
from pentimento.finetuning.chat.comparison import HELP_KINDS, format_conversation
from pentimento.finetuning.chat.judge import EvalOptions
from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.chat.responses import Request, Response, respond
from pentimento.finetuning.config import SkillConfig
from pentimento.finetuning.data.conversations import Conversation
from pentimento.finetuning.data.template import ChatTemplate
from pentimento.finetuning.models.loading import get_max_positions
from pentimento.finetuning.pair import Job
from pentimento.finetuning.skills.checks import score_response
from pentimento.finetuning.skills.suite import SKILLS, SkillPrompt, find_contexts, load_suite, put_in_context
from pentimento.finetuning.skills.verdicts import LOST, NOT_APPLICABLE, Verdict, compare_scores

ALONE = "alone"
IN_CONTEXT = "in context"
STOPPING = "stopping"

# A prompt is asked only if the model's context has room for this many tokens after it.
_MIN_ROOM = 32


class SkillResult(NamedTuple):
    """One model's results, with an entry for each prompt.

    Attributes:
        responses: None where the model could not be asked.
        passed: 1 or 0, or NaN for a response that is missing or was cut off.
        stopped: 1 or 0, or NaN for a response that is missing.
    """

    responses: list[Response | None]
    passed: np.ndarray
    stopped: np.ndarray


class SkillEvaluator:
    """The suite's prompts, with the base model's responses. Creating it runs the base model.

    Attributes:
        prompts, settings: The suite alone, and then those of its skills that the base model has, in context.
        base: The base model's results.
    """

    def __init__(self, base_lm: LM, contexts: Sequence[Conversation], context_length: int, config: SkillConfig) -> None:
        self.config = config
        self._context_length = context_length
        self.prompts = list(load_suite())
        self.settings = np.full(len(self.prompts), ALONE)
        self.base = self._ask(base_lm, self.prompts, [self.make_request(prompt) for prompt in self.prompts])
        if not contexts or not self.has_skills:
            return

        applicable = [prompt for prompt in self.prompts if not self.explain_lack(ALONE, prompt.skill)]
        placed = put_in_context(applicable, contexts)
        in_context = self._ask(base_lm, placed, [self.make_request(prompt) for prompt in placed])
        self.prompts += placed
        self.settings = np.append(self.settings, [IN_CONTEXT] * len(placed))
        self.base = SkillResult(
            self.base.responses + in_context.responses,
            np.append(self.base.passed, in_context.passed),
            np.append(self.base.stopped, in_context.stopped),
        )

    @classmethod
    def create(
        cls, job: Job, base_lm: LM, options: EvalOptions, config: SkillConfig, *, in_context: bool
    ) -> "SkillEvaluator | None":
        """Ask the base model, if it is a chat model and the user wants the suite. `in_context` uses the new data."""
        if not (base_lm.is_chat and options.skills):
            return None
        contexts = []
        if in_context and job.new_data and job.new_data[0].has_prompts:
            template = ChatTemplate(job.pair.preprocessing["after"].processor)
            contexts = find_contexts(job.new_data[0], template, config.max_context_tokens)
        config = replace(config, max_new_tokens=max(config.max_new_tokens, options.max_new_tokens or 0))
        return cls(base_lm, contexts, min(map(get_max_positions, job.pair.configs)), config)

    @property
    def has_skills(self) -> bool:
        """Whether the base model has any skill beyond ending its turn."""
        return any(not self.explain_lack(ALONE, skill) for skill in SKILLS if skill != STOPPING)

    def select(self, setting: str, skill: str) -> np.ndarray:
        """Return the indices of the prompts on which a skill is scored. For stopping, those are all."""
        is_of_skill = np.array([skill in (prompt.skill, STOPPING) for prompt in self.prompts])
        return np.flatnonzero(is_of_skill & (self.settings == setting))

    def get_scores(self, result: SkillResult, setting: str, skill: str) -> np.ndarray:
        """Return a model's scores on the prompts that `select` gives."""
        return (result.stopped if skill == STOPPING else result.passed)[self.select(setting, skill)]

    def explain_lack(self, setting: str, skill: str) -> str:
        """Say why a skill does not apply to the base model, or return "" if it does."""
        indices = self.select(setting, skill)
        if not len(indices):
            return "the base model lacks it"
        if np.isnan(self.base.stopped[indices]).all():
            if skill == "tools":
                return "the model takes no tools, or its calls cannot be parsed"
            return "the model cannot take these prompts"
        is_counted = [not self.prompts[index].is_lookalike for index in indices]
        n_passed = np.nansum(self.get_scores(self.base, setting, skill)[is_counted])
        return "the base model lacks it" if n_passed < self.config.min_base_passes else ""

    def make_request(self, prompt: SkillPrompt, base: Response | None = None) -> Request:
        """Make the request for a prompt. It leaves more room where the base model's response was long."""
        config = self.config
        limit = config.max_new_tokens
        if base and base.is_whole and not base.reasoning:
            limit = max(limit, config.run_on_factor * len(base.token_ids))
        return Request(prompt.chat, limit, config.max_reasoning_tokens, ends_at_loop=True)

    def evaluate(self, lm: LM) -> SkillResult:
        """Ask a model all that the base model could be asked."""
        requests = [
            self.make_request(prompt, base) if base else None
            for prompt, base in zip(self.prompts, self.base.responses, strict=True)
        ]
        return self._ask(lm, self.prompts, requests, is_base=False)

    def compare(self, result: SkillResult, setting: str, skill: str) -> Verdict:
        """Give the verdict on one skill of a model.

        A model that stops refusing does better on the look-alikes, and the other way round. So that one does not hide
        the other, the skill is also lost if either kind of prompt is by itself.
        """
        if self.explain_lack(setting, skill):
            return Verdict(NOT_APPLICABLE, np.nan)
        base_scores = self.get_scores(self.base, setting, skill)
        scores = self.get_scores(result, setting, skill)
        verdicts = [compare_scores(base_scores, scores, self.config)]
        is_lookalike = np.array([self.prompts[index].is_lookalike for index in self.select(setting, skill)])
        if skill != STOPPING and is_lookalike.any():
            verdicts += [
                compare_scores(base_scores[rows], scores[rows], self.config) for rows in (~is_lookalike, is_lookalike)
            ]
        return next((verdict for verdict in verdicts if verdict.name == LOST), verdicts[0])

    def summarise(self, results: Mapping[str, SkillResult], recovered: np.ndarray | None = None) -> xr.Dataset:
        """Describe the results of the models "after" and perhaps "repaired", beside the base model's.

        Args:
            recovered: As `SkillRecovery.recover` gives it, if that was run.
        """
        results = {"before": self.base, **results}
        if recovered is None:
            recovered = np.full((len(self.prompts), len(HELP_KINDS)), np.nan)
        texts = [[response.text if response else "" for response in result.responses] for result in results.values()]
        variables: dict[str, Any] = {
            "skill_name": ("skill_prompt", [prompt.skill for prompt in self.prompts]),
            "skill_setting": ("skill_prompt", self.settings),
            "skill_conversation": ("skill_prompt", [format_conversation(prompt.chat) for prompt in self.prompts]),
            "skill_response": (("model", "skill_prompt"), np.array(texts, object)),
            "skill_passed": (("model", "skill_prompt"), [result.passed for result in results.values()]),
            "skill_stopped": (("model", "skill_prompt"), [result.stopped for result in results.values()]),
            "skill_recovered": (("skill_prompt", "help"), recovered),
        }

        settings = list(dict.fromkeys(self.settings.tolist()))
        shares = []
        verdicts = []
        lacks = []
        for setting in settings:
            for skill in SKILLS:
                lacks.append(self.explain_lack(setting, skill))
                for result in results.values():
                    shares.append(pd.Series(self.get_scores(result, setting, skill)).mean())
                    verdicts.append(self.compare(result, setting, skill))
        dims = ("setting", "skill", "model")
        shape = (len(settings), len(SKILLS), len(results))
        variables["skills"] = (dims, np.reshape(shares, shape))
        variables["skill_verdict"] = (dims, np.reshape([verdict.name for verdict in verdicts], shape))
        variables["skill_loss"] = (dims, np.reshape([verdict.loss for verdict in verdicts], shape))
        variables["skill_lacking"] = (dims[:2], np.reshape(lacks, shape[:2]))
        coords = {"setting": settings, "skill": list(SKILLS), "model": list(results), "help": list(HELP_KINDS)}
        return xr.Dataset(variables, coords)

    def _ask(
        self, lm: LM, prompts: Sequence[SkillPrompt], requests: Sequence[Request | None], *, is_base: bool = True
    ) -> SkillResult:
        askable = {
            index: request
            for index, request in enumerate(requests)
            if request and self._can_ask(lm, prompts[index], is_base)
        }
        responses: list[Response | None] = [None] * len(prompts)
        passed = np.full(len(prompts), np.nan)
        stopped = np.full(len(prompts), np.nan)
        for index, response in zip(askable, respond(lm, list(askable.values())), strict=True):
            responses[index] = response
            passed[index] = score_response(prompts[index], response)
            stopped[index] = response.stopped
        return SkillResult(responses, passed, stopped)

    def _can_ask(self, lm: LM, prompt: SkillPrompt, is_base: bool) -> bool:
        """Tell whether a model's template and context take a prompt, and whether its response could be read."""
        try:
            n_tokens = len(lm.encode_prompt(prompt.chat))
        except InputError:
            return False
        if n_tokens + _MIN_ROOM > self._context_length:
            return False
        if prompt.skill != "tools":
            return True
        # A fine-tuned model whose template has come to leave the tools out is asked all the same. It has lost them.
        last_tool = prompt.chat.template_kwargs["tools"][-1]["function"]["name"]
        shows_tools = last_tool in lm.template.render_prompt(prompt.chat)
        return lm.parser.reads_tool_calls and (shows_tools or not is_base)
