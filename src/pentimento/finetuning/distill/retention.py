"""Keep the new task in wordings that training did not have, and judge it by generated responses.

The base model has reworded the task's prompts. The fine-tuned model's responses to most of them are trained on. The
others are held out, beside prompts from held-out rows of the new data, and a candidate should respond to them as the
fine-tuned model does.

Along `task_prompt`, a result has each test prompt's `task_kind` and `task_conversation`; the responses `task_after` and
`task_repaired`; whether the second is `task_unchanged`; and `task_same_calls`, which is NaN where neither calls a tool.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from pentimento.finetuning.chat.comparison import format_conversation
from pentimento.finetuning.chat.judge import EvalOptions, Judge
from pentimento.finetuning.chat.lm import LM, make_response_corpus
from pentimento.finetuning.chat.prompts import VARIANT, add_small_talk
from pentimento.finetuning.chat.task import NewTask, Prompt, draw_prompts
from pentimento.finetuning.chat.thinking import ThinkingOff
from pentimento.finetuning.config import RepairConfig
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.distill.margins import MarginCheck
from pentimento.finetuning.distill.scoring import Splits

HELD_OUT = "held out"
# At most one reworded prompt in this many goes to each held-out split.
_HELD_OUT_EVERY = 4


@dataclass(frozen=True)
class TaskRetention:
    """The fine-tuned model's responses on the new task.

    Attributes:
        train: Its responses to reworded and borderline prompts, and to training prompts with small talk.
        validation, test_judge: Compare another model's responses to held-out prompts with its own.
    """

    train: Corpus
    validation: MarginCheck
    test_judge: Judge

    @classmethod
    def generate(
        cls,
        finetuned: LM,
        reworded: Sequence[Prompt],
        borderline: Sequence[Prompt],
        splits: Splits,
        thinking_off: ThinkingOff | None,
        max_new_tokens: int | None,
        config: RepairConfig,
        seed: int,
    ) -> "TaskRetention":
        """Have the fine-tuned model respond.

        Args:
            borderline: Prompts that may belong to the task. They are all trained on, since they are no fair test.
            splits: Has the new data's held-out rows.
        """
        chat_config = config.chat
        rng = np.random.default_rng(seed)
        reworded = [prompt._replace(source=VARIANT) for prompt in reworded]
        n_validation = min(chat_config.n_task_validation, len(reworded) // _HELD_OUT_EVERY)
        n_held_out = n_validation + min(chat_config.n_task_test, len(reworded) // _HELD_OUT_EVERY)

        def draw_from_rows(corpus: Corpus, size: int) -> list[Prompt]:
            return [prompt._replace(source=HELD_OUT) for prompt in draw_prompts(corpus, finetuned.template, rng)[:size]]

        def as_served(prompts: list[Prompt]) -> list[Prompt]:
            return list(map(thinking_off.apply_to_prompt, prompts)) if thinking_off else prompts

        padded = add_small_talk(draw_from_rows(splits.train.new, chat_config.n_small_talk), finetuned, rng)
        train = as_served([*reworded[n_held_out:], *borderline, *padded])
        validation = draw_from_rows(splits.validation.new, chat_config.n_task_validation) + reworded[:n_validation]
        validation = as_served(validation)
        test = as_served(draw_from_rows(splits.test.new, chat_config.n_task_test) + reworded[n_validation:n_held_out])

        encoded = [finetuned.encode_prompt(prompt.chat) for prompt in train + validation]
        responses = finetuned.generate(encoded, chat_config.variant_tokens)
        return cls(
            make_response_corpus(VARIANT, encoded[: len(train)], responses[: len(train)]),
            MarginCheck.create(finetuned, validation, responses[len(train) :], chat_config.validation_odds_drop),
            Judge(finetuned, test, NewTask(), config.judge, EvalOptions(max_new_tokens=max_new_tokens)),
        )

    def share_changed(self, candidate: LM) -> float:
        """Return the share of the validation prompts to which a candidate would respond otherwise."""
        is_changed = self.validation.find_changed(candidate)
        return float(is_changed.mean()) if len(is_changed) else 0.0

    def summarise(self, repaired: LM) -> xr.Dataset:
        """Compare a repair's responses to the test prompts with the fine-tuned model's."""
        judge = self.test_judge
        if not judge.items:
            return xr.Dataset()
        result = judge.evaluate(repaired, check_stopping=False)
        same_calls = [
            float(response.tool_calls == expected.tool_calls) if response.tool_calls or expected.tool_calls else np.nan
            for response, expected in zip(result.responses, judge.base.responses, strict=True)
        ]
        columns = {
            "task_kind": [item.prompt.source for item in judge.items],
            "task_conversation": [format_conversation(item.prompt.chat) for item in judge.items],
            "task_after": judge.base.texts,
            "task_repaired": result.texts,
            "task_unchanged": result.scores,
            "task_same_calls": same_calls,
        }
        return xr.Dataset({name: ("task_prompt", values) for name, values in columns.items()})
