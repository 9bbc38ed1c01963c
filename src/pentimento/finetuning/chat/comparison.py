"""Compare the responses of a pair of checkpoints, and of their repair, as the variables of a result.

Results are a stored format, and keep their own words. The models are "before", "after" and "repaired". Each prompt is a
`request` along the dimension `asked`, and `request_file` is empty for those that the base model wrote. `said` is the
response, and `right` its score, which for a prompt with no right answer is 1 if it is unchanged, and for an answer
that was cut off is NaN. `formed` means in the fine-tuning format, `endless` that it no longer stops, and `likeness` is
its similarity to the training prompts. `only_rounding` says that all of a model's losses arose at ties between tokens.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import InputError, Notice, notice
from pentimento.common.results import escape_null_characters
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.judge import PASSING_SCORE, EvalOptions, EvalResult, Judge
from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.chat.matching import measure_similarity
from pentimento.finetuning.chat.recovery import RecoveryProbe
from pentimento.finetuning.chat.task import NewTask, Prompt
from pentimento.finetuning.config import DiagnosisConfig
from pentimento.finetuning.data.conversations import Conversation
from pentimento.finetuning.data.template import ChatTemplate
from pentimento.finetuning.models.generation_config import get_eos_token_ids, load_generation_config
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.notices import Code
from pentimento.finetuning.pair import CheckpointPair, Job
from pentimento.finetuning.tasks.causal_lm import CausalLM

# The kinds of help with a lost response, as results name them.
HELP_KINDS = ("opening", "realigned")
# The most characters of a prompt or an answer that a result stores.
_MAX_STORED_CHARACTERS = 600
# Below this score of the base model, a file of questions says little about forgetting.
_MIN_USEFUL_SCORE = 0.1


def can_respond(pair: CheckpointPair, options: EvalOptions) -> bool:
    """Tell whether the models are causal language models. Questions for any other kind are refused."""
    if isinstance(pair.kind, CausalLM):
        return True
    if options.has_questions or options.max_new_tokens:
        raise InputError(
            f"Questions and tasks are put to a causal language model, and not to {pair.kind.name_with_article}."
        )
    return False


def make_lm(
    pair: CheckpointPair, side: str, load: Callable[[], Predictor], cache: DiskCache, is_chat: bool | None = None
) -> LM:
    """Wrap the model "before" or "after" in its own chat template and generation config, as its user would."""
    generation_config = load_generation_config(getattr(pair, side))
    return LM.create(load, pair.preprocessing[side], generation_config, cache, is_chat)


def check_stop_tokens(pair: CheckpointPair) -> list[Notice]:
    """Name a chat model whose generation config lacks the token that ends its turn, since that is why it runs on."""
    notices = []
    for side, preprocessing in pair.preprocessing.items():
        checkpoint = getattr(pair, side)
        token_id = ChatTemplate(preprocessing.processor).end_of_turn_token_id
        eos_ids = get_eos_token_ids(load_generation_config(checkpoint))
        if token_id is not None and token_id not in eos_ids:
            notices.append(notice(Code.NO_STOP_TOKEN, model=checkpoint.name, token_id=token_id))
    return notices


def read_new_task(job: Job) -> NewTask:
    """Read the prompts and responses of the new data. There are none unless it has conversations or completions."""
    if not job.new_data or not job.new_data[0].has_prompts:
        return NewTask()
    preprocessing = job.pair.preprocessing["after"]
    return NewTask.from_corpus(
        job.new_data[0], ChatTemplate(preprocessing.processor, preprocessing.load_media_processor)
    )


class ResponseComparison:
    """The base model's responses, and all else that is needed of it to report on other models' responses.

    Args:
        prompts: The base model's own prompts. The user's questions are in `options`.
        probe_own_prompts: Whether to ask if lost responses are still known for those prompts too, or only for the
            user's questions.
    """

    def __init__(
        self,
        job: Job,
        base_lm: LM,
        prompts: Sequence[Prompt],
        task: NewTask,
        options: EvalOptions,
        config: DiagnosisConfig,
        *,
        probe_own_prompts: bool,
    ) -> None:
        self.is_chat = base_lm.is_chat
        self.judge = Judge(base_lm, prompts, task, config.judge, options)
        items = self.judge.items
        self._n_own_prompts = len(prompts)

        self._similarities = np.full(len(items), np.nan)
        if task.prompts and items:
            self._similarities = measure_similarity([item.prompt.text for item in items], task.distinct_texts)

        self._is_probed = np.array([probe_own_prompts or item.question is not None for item in items], bool)
        self._probe = None
        if self._is_probed.any():
            base_head = LinearHead.from_cache(job.cache, lambda: base_lm.load().head, job.pair.device)
            self._probe = RecoveryProbe(self.judge, base_lm, base_head, config.hint_tokens)

    def compare(self, finetuned: LM, repaired: LM | None = None, *, probe: bool = True) -> xr.Dataset:
        """Evaluate the models beside the base model. With `probe`, also ask what the fine-tuned one still knows."""
        results = {"before": self.judge.base, "after": self.judge.evaluate(finetuned)}
        was_right = results["before"].scores >= PASSING_SCORE
        is_lost = was_right & (results["after"].scores < PASSING_SCORE)
        is_cut_off = was_right & np.isnan(results["after"].scores)
        is_known = self._probe_lost(finetuned, (is_lost | is_cut_off) & self._is_probed & probe)
        only_rounding = [True, self.judge.differs_by_rounding(finetuned, results["after"])]
        if repaired:
            results["repaired"] = self.judge.evaluate(repaired)
            only_rounding.append(self.judge.differs_by_rounding(repaired, results["repaired"]))

        summary = _summarise_harness(results)
        if not self.judge.items:
            return summary
        summary = summary.merge(self._describe_items(results, is_lost, is_known), join="exact")
        summary["only_rounding"] = ("model", only_rounding)
        if self._n_own_prompts:
            summary["answers"] = _summarise_own_prompts(summary.isel(asked=slice(self._n_own_prompts)))
        if self.judge.options.question_sets:
            summary = self._add_question_scores(summary)
        return summary

    def notices(self) -> list[Notice]:
        """Warn of files of which the base model gets so little right that they say little."""
        items = self.judge.items
        base = self.judge.base
        notices = []
        for question_set in self.judge.options.question_sets:
            name = question_set.name
            indices = [index for index, item in enumerate(items) if item.question and item.prompt.source == name]
            scores = base.scores[indices]
            if np.nan_to_num(scores).mean() < _MIN_USEFUL_SCORE:
                limit = items[indices[0]].request.max_new_tokens
                notices.append(notice(Code.FEW_RIGHT, [name], cut=float(np.isnan(scores).mean()), limit=limit))
        return notices

    def _probe_lost(self, lm: LM, to_probe: np.ndarray) -> np.ndarray:
        """Return (items, 2): whether a hint, and realignment, bring each response back. It is NaN where not probed."""
        is_known = np.full((len(to_probe), 2), np.nan)
        is_known[to_probe] = 0
        if self._probe and to_probe.any():
            lost = np.flatnonzero(to_probe).tolist()
            is_known[self._probe.recover_with_hints(lm, lost), 0] = 1
            is_known[self._probe.recover_by_realignment(lm, lost), 1] = 1
        return is_known

    def _describe_items(
        self, results: Mapping[str, EvalResult], is_lost: np.ndarray, is_known: np.ndarray
    ) -> xr.Dataset:
        items = self.judge.items
        base_stopped = self.judge.base.stopped
        by_item = {
            "request": [_shorten(item.prompt.text) for item in items],
            "conversation": [format_conversation(item.prompt.chat) for item in items],
            "request_kind": ["" if item.question else item.prompt.source for item in items],
            "request_file": [item.prompt.source if item.question else "" for item in items],
            "expected": [_shorten(" | ".join(item.question.answers)) if item.question else "" for item in items],
            "judged": [item.has_answer for item in items],
            "answer_tokens": [item.request.max_new_tokens for item in items],
            "likeness": self._similarities,
            "lost": is_lost,
        }
        by_model_and_item = {
            "said": [result.texts for result in results.values()],
            "right": [result.scores for result in results.values()],
            "formed": [result.in_format for result in results.values()],
            "endless": [np.where(base_stopped, ~result.stopped, np.nan) for result in results.values()],
        }
        variables: dict[str, Any] = {name: ("asked", values) for name, values in by_item.items()}
        variables |= {name: (("model", "asked"), values) for name, values in by_model_and_item.items()}
        variables["known"] = (("asked", "help"), is_known)
        coords = {"model": list(results), "help": list(HELP_KINDS)}
        response_format = self.judge.format
        attrs = {"form_marks": " ".join(sorted(response_format.features))} if response_format else {}
        return xr.Dataset(variables, coords, attrs)

    def _add_question_scores(self, summary: xr.Dataset) -> xr.Dataset:
        """Add each file's mean over its scored responses, by model; and the fine-tuned model's mean with help."""
        names = [question_set.name for question_set in self.judge.options.question_sets]
        in_file = [(summary["request_file"] == name).values for name in names]
        scores = summary["right"].values  # (models, items)
        was_probed = summary["known"].notnull().any("help").values
        came_back = (summary["known"] == 1).any("help").values
        scores_with_help = np.select([came_back, was_probed], [scores[0], np.nan_to_num(scores[1])], scores[1])
        summary["questions"] = (("file", "model"), [pd.DataFrame(scores[:, rows]).mean(axis=1) for rows in in_file])
        summary["still_known"] = ("file", [pd.Series(scores_with_help[rows]).mean() for rows in in_file])
        return summary.assign_coords(file=names)


def _summarise_harness(results: Mapping[str, EvalResult]) -> xr.Dataset:
    summary = xr.Dataset(coords={"model": list(results)})
    base_scores = results["before"].harness_scores
    if base_scores:
        values = [[score.value for score in result.harness_scores] for result in results.values()]
        summary["harness_score"] = (("model", "harness"), values)
        summary["harness_task"] = ("harness", [score.task for score in base_scores])
        summary["harness_metric"] = ("harness", [score.metric for score in base_scores])
        summary["harness_sign"] = ("harness", [score.sign for score in base_scores])
    return summary


def _summarise_own_prompts(rows: xr.Dataset) -> xr.DataArray:
    """Return the shares of responses that changed, are in the fine-tuning format, and no longer stop."""
    shares = {
        "changed": 1 - rows["right"].mean("asked"),
        "formed": rows["formed"].mean("asked"),
        "endless": rows["endless"].mean("asked"),
    }
    return xr.concat(list(shares.values()), "effect").assign_coords(effect=list(shares))


def format_conversation(chat: Conversation) -> str:
    """Write a conversation with one line for each message, after one that names any tools."""
    lines = []
    tools = chat.template_kwargs.get("tools")
    if tools:
        lines.append("tools: " + ", ".join(str(tool.get("function", tool).get("name")) for tool in tools))
    for message in chat.messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
        words = " ".join([message["content"], *calls]).split()
        lines.append(f"{message['role']}: {_shorten(' '.join(words))}")
    return "\n".join(lines)


def _shorten(text: str) -> str:
    if len(text) > _MAX_STORED_CHARACTERS:
        text = text[:_MAX_STORED_CHARACTERS] + "…"
    return escape_null_characters(text)
