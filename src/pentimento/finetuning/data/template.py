"""Tokenizing a conversation with a chat template, and marking the tokens that TRL's `SFTTrainer` would score."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import jinja2
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id, get_training_chat_template
from trl.data_utils import common_prefix_length

from pentimento.common import InputError
from pentimento.finetuning.data.conversations import REASONING_KEYS, Conversation, Message, make_single_turn
from pentimento.finetuning.data.images import expand_image_tokens, find_images

# A template's markers are inferred by rendering these messages and looking at what surrounds their texts.
_PROBE_SYSTEM = {"role": "system", "content": "Be brief."}
_PROBE_USER = {"role": "user", "content": "Is it so?"}
_PROBE_ASSISTANT = {"role": "assistant", "content": "So it is."}

# This stands in for a marker that a template lacks, since `str.split` and `str.partition` refuse an empty separator.
_ABSENT_MARKER = "\0"


class TokenizedChat(NamedTuple):
    """The tokens of a prompt with its response, or of a whole conversation.

    Attributes:
        input_ids: The token ids.
        loss_mask: For each token, whether it is scored.
    """

    input_ids: list[int]
    loss_mask: list[bool]

    @classmethod
    def from_prompt(cls, prompt_ids: list[int], input_ids: list[int]) -> "TokenizedChat":
        """Score the tokens of `input_ids` that follow the prompt.

        The response begins where the two lists first differ. That can be a little before the end of `prompt_ids`, for
        example if one token spans the boundary.
        """
        response_start = common_prefix_length(prompt_ids, input_ids)
        return cls(input_ids, [position >= response_start for position in range(len(input_ids))])


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's chat template, and what can be inferred about its format.

    The examples in the docstrings are for ChatML.

    Attributes:
        tokenizer: The tokenizer.
        load_media_processor: A function that loads the model's processor, or None if the model reads only text.
    """

    tokenizer: Any
    load_media_processor: Callable[[], Any] | None = None

    # The template's markers

    @property
    def source(self) -> str:
        """The Jinja source of the template, or "" if the tokenizer has none."""
        return str(self.tokenizer.chat_template or "")

    @cached_property
    def assistant_prefix(self) -> str:
        r"""The text that comes before every turn of the assistant, such as "<|im_start|>assistant\n"."""
        user_turn = self._render([_PROBE_USER])
        prompt = self._render([_PROBE_USER], add_generation_prompt=True)
        exchange = self._render([_PROBE_USER, _PROBE_ASSISTANT])
        # A generation prompt may go on, say with an empty block of reasoning, where a finished turn does not.
        start = _count_common_prefix(user_turn, prompt)
        end = _count_common_prefix(prompt, exchange)
        return prompt[start:end]

    @cached_property
    def end_of_turn_token_id(self) -> int | None:
        """The id of the token that ends the assistant's turn, at which generation must stop, or None if unknown."""
        try:
            return get_chat_template_end_of_turn_token_id(self.tokenizer)
        except (jinja2.TemplateError, TypeError):
            return None

    @cached_property
    def user_delimiters(self) -> tuple[str, str]:
        """The text that opens a user's turn, and the text between the end of the user's words and the response."""
        prompt = _PROBE_USER["content"]
        response = _PROBE_ASSISTANT["content"]
        one_exchange = self._render([_PROBE_USER, _PROBE_ASSISTANT])
        before_response = one_exchange.partition(response)[0]
        before_first_prompt, after_prompt = before_response.split(prompt)[:2]

        # The first turn may follow a default system prompt. The opening is what it has in common with a later turn.
        with_second_prompt = self._render([_PROBE_USER, _PROBE_ASSISTANT, _PROBE_USER])
        after_response = with_second_prompt.partition(response)[2]
        before_second_prompt = after_response.partition(prompt)[0]
        opening_length = _count_common_prefix(before_first_prompt[::-1], before_second_prompt[::-1])
        opening = before_first_prompt[len(before_first_prompt) - opening_length :]
        return opening, after_prompt

    @cached_property
    def _system_delimiters(self) -> tuple[str, str]:
        """The text before a system prompt, and that between it and the user's words. Both are "" if it takes none."""
        try:
            text = self._render([_PROBE_SYSTEM, _PROBE_USER])
        except InputError:
            return "", ""
        before_prompt = text.partition(_PROBE_USER["content"])[0]
        opening, _, closing = before_prompt.partition(_PROBE_SYSTEM["content"])
        return opening.strip(), closing.strip()

    # From messages to tokens

    def render_prompt(self, conversation: Conversation) -> str:
        """Render a conversation with the generation prompt, as text."""
        return self._render(conversation.messages, conversation.template_kwargs, add_generation_prompt=True)

    def render_last_turn(self, conversation: Conversation) -> str:
        """Render what the assistant's last turn adds to its prompt."""
        prompt = self.render_prompt(replace(conversation, messages=conversation.messages[:-1]))
        whole = self._render(conversation.messages, conversation.template_kwargs)
        return whole[_count_common_prefix(prompt, whole) :]

    def tokenize_prompt(self, conversation: Conversation) -> list[int]:
        """Tokenize a conversation with the generation prompt, after which the assistant responds."""
        input_ids = self._encode(self.render_prompt(conversation))
        tokenized = TokenizedChat(input_ids, [False] * len(input_ids))
        return self._expand_images(conversation, tokenized, add_generation_prompt=True).input_ids

    def tokenize_prompt_start(self, words: str) -> list[int]:
        """Tokenize the start of a conversation, up to the first `words` of the user, for a model to continue."""
        before_prompt = self._render([_PROBE_USER]).partition(_PROBE_USER["content"])[0]
        if not words:
            # Most tokenizers join a space to the word after it, so the model must be the one to write it.
            return self._encode(before_prompt.rstrip(" "))
        return self._encode(before_prompt + words)

    def tokenize(self, conversation: Conversation, *, score_all: bool) -> TokenizedChat:
        """Tokenize a conversation, and mark its responses as scored, or with `score_all` every token."""
        try:
            tokenized = self._tokenize_text(conversation, score_all)
        except InputError:
            # Some templates take the arguments of a tool call only as JSON text. If that fails too, the first error is
            # the one to report.
            with suppress(InputError):
                converted = _serialize_tool_arguments(conversation)
                return self._expand_images(converted, self._tokenize_text(converted, score_all))
            raise
        return self._expand_images(conversation, tokenized)

    def find_ignored_parts(self, conversation: Conversation) -> Iterator[str]:
        """Yield the names of the parts of a conversation without which the template renders the very same text."""
        ablations = _make_ablations(conversation)
        for name in sorted(ablations):
            ablated = ablations[name]
            try:
                ablated_text = self._render(ablated.messages, ablated.template_kwargs)
                full_text = self._render(conversation.messages, conversation.template_kwargs)
            except InputError:  # A template that fails without a part does not ignore it.
                continue
            if ablated_text == full_text:
                yield name

    def _tokenize_text(self, conversation: Conversation, score_all: bool) -> TokenizedChat:
        """Tokenize a conversation and mark what is scored. Each image is still a placeholder."""
        messages = conversation.messages
        arguments = conversation.template_kwargs
        if score_all:
            input_ids = self._encode(self._render(messages, arguments))
            return TokenizedChat(input_ids, [True] * len(input_ids))
        if conversation.n_prompt_messages is not None:
            prompt_text = self._render(
                messages[: conversation.n_prompt_messages], arguments, add_generation_prompt=True
            )
            full_text = self._render(messages, arguments)
            return TokenizedChat.from_prompt(self._encode(prompt_text), self._encode(full_text))

        # Both ways to find the assistant's turns need the character offsets of tokens.
        if not self.tokenizer.is_fast:
            raise InputError("To find the assistant's turns, the tokenizer must be saved as tokenizer.json.")
        if self._training_template is None or not all(_has_weight(message) for message in messages):
            return self._tokenize_by_spans(conversation)
        return self._tokenize_with_training_template(conversation)

    @cached_property
    def _training_template(self) -> str | None:
        """The template that TRL trains with, whose `{% generation %}` tags mark the assistant's turns, if any."""
        try:
            patched_template = get_training_chat_template(self.tokenizer, require_prefix_preservation=False)
            # TRL returns None if the tokenizer's own template has the tags.
            return patched_template or self.tokenizer.get_chat_template()
        except (ValueError, TypeError):
            return None

    def _tokenize_with_training_template(self, conversation: Conversation) -> TokenizedChat:
        """Tokenize a conversation as `SFTTrainer` does with `assistant_only_loss=True`."""
        options = {
            "chat_template": self._training_template,
            **conversation.template_kwargs,
            "tokenize": True,
            "return_dict": True,
            "return_assistant_tokens_mask": True,
        }
        encoding = self._apply_chat_template(conversation.messages, options)
        return TokenizedChat(encoding["input_ids"], [bool(flag) for flag in encoding["assistant_masks"]])

    def _tokenize_by_spans(self, conversation: Conversation) -> TokenizedChat:
        """Tokenize a conversation without `{% generation %}` tags. A token is scored if it ends within a response."""
        text = self._render(conversation.messages, conversation.template_kwargs)
        spans = self._find_response_spans(conversation, text)
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        loss_mask = []
        for _, token_end in encoding["offset_mapping"]:
            loss_mask.append(any(start < token_end <= end for start, end in spans))
        return TokenizedChat(encoding["input_ids"], loss_mask)

    def _find_response_spans(self, conversation: Conversation, text: str) -> list[tuple[int, int]]:
        """Find the start and end, in characters, of each scored turn of the assistant in the rendered `text`.

        A turn is what its message adds after the generation prompt, including the marker that ends it. Some templates
        render a turn differently once another follows it. Such a turn is found by its two markers instead.
        """
        messages = conversation.messages
        probe_exchange = self._render([_PROBE_USER, _PROBE_ASSISTANT])
        assistant_suffix = probe_exchange.rpartition(_PROBE_ASSISTANT["content"])[2]

        spans = []
        end = 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt = ""
            if index > 0:
                prompt = self._render(messages[:index], conversation.template_kwargs, add_generation_prompt=True)
            prompt_and_response = self._render(messages[: index + 1], conversation.template_kwargs)

            start = _count_common_prefix(prompt, text)
            is_history_rewritten = start < prompt.rfind(self.assistant_prefix)
            if index == 0 or is_history_rewritten:
                start = _find_marker_end(self.assistant_prefix, text, start=end)
            if text.startswith(prompt_and_response):
                end = len(prompt_and_response)
            else:
                end = _find_marker_end(assistant_suffix, text, start=start)
            if _has_weight(message):
                spans.append((start, end))
        return spans

    def _expand_images(
        self, conversation: Conversation, tokenized: TokenizedChat, *, add_generation_prompt: bool = False
    ) -> TokenizedChat:
        """Replace the placeholders of a conversation's images, if it has any, with their tokens."""
        images = find_images(conversation.messages)
        if not images:
            return tokenized
        assert self.load_media_processor is not None  # Otherwise the conversation could not have been rendered.
        processor = self.load_media_processor()
        text = self._render(
            conversation.messages, conversation.template_kwargs, add_generation_prompt=add_generation_prompt
        )
        input_ids, loss_mask = expand_image_tokens(processor, text, images, tokenized.input_ids, tokenized.loss_mask)
        return TokenizedChat(input_ids, loss_mask)

    # From tokens back to messages

    def parse_exchanges(self, input_ids: list[int]) -> Iterator[tuple[Conversation, str]]:
        """Recover the exchanges in tokens that were rendered with this template.

        Yields:
            Each prompt, together with any system prompt that comes just before it, and the text of its response.
        """
        user_opening, user_closing = self.user_delimiters
        user_opening = user_opening.strip() or _ABSENT_MARKER
        user_closing = user_closing.strip() or _ABSENT_MARKER
        end_of_turn = (
            _ABSENT_MARKER if self.end_of_turn_token_id is None else self.tokenizer.decode([self.end_of_turn_token_id])
        )

        # At each cut, the segment before ends with a prompt, and the segment after begins with its response.
        segments = self.tokenizer.decode(input_ids).split(user_closing)
        for before, after in pairwise(segments):
            prompt = before.rpartition(user_opening)[2].strip()
            response = after.partition(end_of_turn)[0].strip()
            conversation = make_single_turn(prompt)
            before_prompt = before.rstrip().removesuffix(prompt).rstrip()
            system_prompt = self._extract_system_prompt(before_prompt)
            if system_prompt:
                conversation = Conversation([{"role": "system", "content": system_prompt}, *conversation.messages])
            yield conversation, response

    def _extract_system_prompt(self, text: str) -> str:
        """Return the system prompt at the end of `text`, or "" if there is none or it is the template's default.

        `text` is a rendered conversation that stops where the user's words begin.
        """
        opening, closing = self._system_delimiters
        if not opening or not closing or not text.endswith(closing):
            return ""
        text = text.removesuffix(closing)
        if opening not in text:
            return ""
        system_prompt = text.rpartition(opening)[2].strip()
        is_default = system_prompt in self._render([_PROBE_USER])
        return "" if is_default else system_prompt

    # Calling the tokenizer

    def _encode(self, text: str) -> list[int]:
        """Tokenize rendered text, to which the template has added the special tokens."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _render(
        self, messages: list[Message], arguments: dict[str, Any] | None = None, *, add_generation_prompt: bool = False
    ) -> str:
        """Render messages as text. `arguments` are those of their conversation."""
        options = {**(arguments or {}), "tokenize": False, "add_generation_prompt": add_generation_prompt}
        return self._apply_chat_template(messages, options)

    def _apply_chat_template(self, messages: list[Message], options: dict[str, Any]) -> Any:
        """Call the tokenizer's `apply_chat_template`, and raise an `InputError` if it cannot take the messages."""
        if not self.source:
            raise InputError("It holds a conversation, but neither checkpoint's tokenizer has a chat template.")
        if find_images(messages) and self.load_media_processor is None:
            raise InputError("It has images, but the model reads only text.")
        try:
            template_messages = []
            for message in messages:
                needs_parts = self._requires_content_parts or "parts" in message
                template_messages.append(_with_content_parts(message) if needs_parts else message)
            return self.tokenizer.apply_chat_template(template_messages, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The chat template refuses the messages: {error}") from error

    @cached_property
    def _requires_content_parts(self) -> bool:
        """Whether the template takes content only as a list of parts, as those of some vision models do."""
        try:
            text = self.tokenizer.apply_chat_template([_PROBE_USER, _PROBE_ASSISTANT], tokenize=False)
        except (jinja2.TemplateError, TypeError):
            return True
        return _PROBE_USER["content"] not in text


def collect_stop_token_ids(template: ChatTemplate, eos_token_ids: Collection[int]) -> frozenset[int]:
    """Collect all tokens that end the assistant's turn. `eos_token_ids` are those of the model's generation config."""
    token_ids = [*eos_token_ids, template.tokenizer.eos_token_id]
    if template.source:
        token_ids.append(template.end_of_turn_token_id)
    return frozenset(token_id for token_id in token_ids if token_id is not None)


def _count_common_prefix(first: str, second: str) -> int:
    """Count the leading characters that two strings have in common."""
    return common_prefix_length(list(first), list(second))


def _find_marker_end(marker: str, text: str, start: int) -> int:
    """Return the index just after the first `marker` in `text` from `start` on."""
    index = text.find(marker, start)
    if not marker or index < 0:
        raise InputError("The chat template rewrites the assistant's turn, so it cannot be found. Try --score all.")
    return index + len(marker)


def _has_weight(message: Message) -> bool:
    """Return whether a message may be scored. In OpenAI's format, a `weight` of 0 says that it is not trained on."""
    return bool(message.get("weight", 1))


def _with_content_parts(message: Message) -> Message:
    """Return a copy of a message whose content is a list of parts."""
    parts = message.get("parts") or [{"type": "text", "text": message["content"]}]
    return message | {"content": parts}


def _serialize_tool_arguments(conversation: Conversation) -> Conversation:
    """Return a copy of a conversation in which the arguments of every tool call are JSON text."""
    conversation = deepcopy(conversation)
    for message in conversation.messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = json.dumps(function.get("arguments", {}), ensure_ascii=False)
    return conversation


def _make_ablations(conversation: Conversation) -> dict[str, Conversation]:
    """Return, by the name of each part that a template might ignore, a copy of the conversation without that part."""
    messages = conversation.messages
    ablations = {}
    if conversation.template_kwargs["tools"]:
        ablations["tools"] = replace(conversation, template_kwargs=conversation.template_kwargs | {"tools": None})
    for key in ("tool_calls", *REASONING_KEYS):
        if any(key in message for message in messages):
            ablations[key] = replace(conversation, messages=[_without_key(message, key) for message in messages])
    for role in {message["role"] for message in messages} - {"user", "assistant"}:
        other_messages = [message for message in messages if message["role"] != role]
        ablations[f"{role} messages"] = replace(conversation, messages=other_messages)
    return ablations


def _without_key(message: Message, key: str) -> Message:
    """Return a copy of a message without `key`."""
    return {name: value for name, value in message.items() if name != key}
