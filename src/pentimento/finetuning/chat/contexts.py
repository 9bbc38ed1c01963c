"""Put a prompt into the conversations in which users will ask it.

Fine-tuning changes a model most under the training data's own system prompt and tools, and after its own turns. A
repair that never sees those leaves the damage there.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pentimento.common import InputError
from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.chat.task import NewTask, Prompt, has_instructions, read_instructions
from pentimento.finetuning.chat.thinking import find_thinking_switches, set_thinking
from pentimento.finetuning.config import SYSTEM_PROMPT, PromptConfig
from pentimento.finetuning.data.conversations import Conversation
from pentimento.finetuning.data.images import find_images

# A prompt is used only if the model's context has room for this many tokens after it.
_MIN_ROOM = 4


def fits_model(chat: Conversation, lm: LM) -> bool:
    """Tell whether a model's template and context take a prompt."""
    with suppress(InputError):
        return len(lm.encode_prompt(chat)) + _MIN_ROOM <= lm.context_length
    return False


@dataclass(frozen=True)
class Contexts:
    """The contexts of one task. Each method returns the prompt that it is given, in a context that it draws."""

    lm: LM
    task: NewTask
    config: PromptConfig
    rng: np.random.Generator

    def place_outside_task(self, prompt: Prompt, *, follows_turns: bool, takes_instructions: bool = True) -> Prompt:
        """Leave a prompt alone, or put it under a training row's system prompt, or after a training exchange.

        Args:
            follows_turns: Whether it may be put after an exchange.
            takes_instructions: Whether it may be put where there is a system prompt or tools.
        """
        if not self.task.prompts or len(prompt.chat.messages) > 1 or has_instructions(prompt.chat):
            return prompt
        draw = self.rng.random()
        if draw < self.config.context_share:
            chat = self._take_training_context(prompt.text)
        elif follows_turns and draw > 1 - self.config.follow_up_share and self._exchanges:
            chat = self._follow_exchange(prompt.text)
        else:
            return prompt
        if has_instructions(chat) and (self.task.scope == SYSTEM_PROMPT or not takes_instructions):
            return prompt
        return prompt._replace(chat=chat) if fits_model(chat, self.lm) else prompt

    def place_inside_task(self, prompt: Prompt) -> Prompt:
        """Put a prompt where a training prompt was, or after an exchange: the task goes on in later turns."""
        if self.rng.random() < self.config.follow_up_share and self._exchanges:
            return prompt._replace(chat=self._follow_exchange(prompt.text))
        return prompt._replace(chat=self._take_training_context(prompt.text))

    def place_borderline(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Put single prompts under the task's system prompt or tools. Return none if it has neither.

        If the scope gives everything under those to the task, its other prompts already include texts of any kind.
        """
        if not self._task_instructions or self.task.scope == SYSTEM_PROMPT:
            return []
        placed = [self.place_inside_task(prompt) for prompt in prompts if len(prompt.chat.messages) == 1]
        return [prompt for prompt in placed if has_instructions(prompt.chat)]

    def has_task_instructions(self, prompt: Prompt) -> bool:
        """Tell whether a prompt has a system prompt or tools that the scope gives to the task."""
        return self.task.scope == SYSTEM_PROMPT and read_instructions(prompt.chat) in self._task_instructions

    def switch_thinking(self, prompt: Prompt) -> Prompt:
        """Turn thinking on or off at random, if the template has a switch for it."""
        is_on = bool(self.rng.random() < self.config.thinking_share)
        return set_thinking(prompt, self._thinking_switches, is_on)

    def _take_training_context(self, text: str) -> Conversation:
        """Put a text in the place of a training prompt, and keep that row's system prompt, tools and images."""
        chat = self._draw(self._training_chats)
        message: dict[str, Any] = {"role": "user", "content": text}
        images = [part for part in chat.messages[-1].get("parts", ()) if part["type"] == "image"]
        if images:
            message["parts"] = [*images, {"type": "text", "text": text}]
        return replace(chat, messages=[*chat.messages[:-1], message])

    def _follow_exchange(self, text: str) -> Conversation:
        return self._draw(self._exchanges).with_turn("user", text)

    def _draw(self, chats: Sequence[Conversation]) -> Conversation:
        return chats[int(self.rng.integers(len(chats)))]

    @cached_property
    def _training_chats(self) -> list[Conversation]:
        """The training prompts; or, if some have a system prompt or tools, only those."""
        chats = [prompt.chat for prompt in self.task.prompts]
        return [chat for chat in chats if has_instructions(chat)] or chats

    @cached_property
    def _task_instructions(self) -> set[str]:
        return {read_instructions(prompt.chat) for prompt in self.task.prompts if has_instructions(prompt.chat)}

    @cached_property
    def _exchanges(self) -> list[Conversation]:
        """A few whole exchanges. Prompts that follow the same one are computed together, so few are cheaper."""
        exchanges: list[Conversation] = []
        for exchange in self.task.exchanges:
            if exchange not in exchanges and self._can_be_followed(exchange):
                exchanges.append(exchange)
            if len(exchanges) == self.config.n_exchanges:
                break
        return exchanges

    def _can_be_followed(self, exchange: Conversation) -> bool:
        """Tell whether an exchange is short, and ends with a response that awaits no tool's result."""
        *earlier, last = exchange.messages
        if not earlier or last["role"] != "assistant" or last.get("tool_calls") or not last["content"]:
            return False
        followed = exchange.with_turn("user", "Hello!")
        if find_images(exchange.messages) or not fits_model(followed, self.lm):
            return False
        prompt = replace(exchange, messages=earlier)
        n_added = len(self.lm.encode_prompt(followed)) - len(self.lm.encode_prompt(prompt))
        calls_tool = bool(self.lm.parser.parse(last["content"], prompt).tool_calls)
        return n_added <= self.config.max_exchange_tokens and not calls_tool

    @cached_property
    def _thinking_switches(self) -> list[str]:
        return find_thinking_switches(self.lm)
