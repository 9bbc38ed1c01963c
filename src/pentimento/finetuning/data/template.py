"""A conversation as tokens, and which of them are the assistant's, as TRL's `SFTTrainer` has them."""

import json
from collections.abc import Callable, Iterator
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
from pentimento.finetuning.data.chat_images import expand_image_tokens, find_images
from pentimento.finetuning.data.conversations import REASONING, Conversation, Message, single_turn

_SAMPLE = [{"role": "user", "content": "Is it so?"}, {"role": "assistant", "content": "So it is."}]


class TokenizedChat(NamedTuple):
    """`scored` says of each token whether it is a target."""

    ids: list[int]
    scored: list[bool]

    @classmethod
    def after(cls, prompt: list[int], ids: list[int]) -> "TokenizedChat":
        """The answer begins where the two part, which can be a little before the prompt's end."""
        start = common_prefix_length(prompt, ids)
        return cls(ids, [at >= start for at in range(len(ids))])


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's chat template. `media` gives the processor of a model that sees images."""

    tokenizer: Any
    media: Callable[[], Any] | None = None

    @property
    def source(self) -> str:
        return str(self.tokenizer.chat_template or "")

    @cached_property
    def cue(self) -> str:
        """What comes before each turn of the assistant."""
        question, asked, answered = (self._text(_SAMPLE[:n], cued) for n, cued in ((1, False), (1, True), (2, False)))
        return asked[_alike(question, asked) : _alike(asked, answered)]

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token at which generation must stop."""
        with suppress(jinja2.TemplateError, TypeError):
            return get_chat_template_end_of_turn_token_id(self.tokenizer)
        return None

    @cached_property
    def around_request(self) -> tuple[str, str]:
        """The text that opens a user's turn, and that between its end and the answer."""
        asked, answered = (each["content"] for each in _SAMPLE)
        first, between = self._text(_SAMPLE).partition(answered)[0].split(asked)[:2]
        later = self._text([*_SAMPLE, _SAMPLE[0]]).partition(answered)[2].partition(asked)[0]
        return first[len(first) - _alike(first[::-1], later[::-1]) :], between

    def prompt(self, chat: Conversation) -> list[int]:
        """The tokens after which the assistant answers."""
        ids = self._ids(self._text(chat.messages, True, **chat.arguments))
        return self._with_images(chat, TokenizedChat(ids, [False] * len(ids)), cued=True).ids

    def begun(self, words: str) -> list[int]:
        """The tokens of a conversation, up to the first `words` of the user's turn."""
        opening = self._text(_SAMPLE[:1]).partition(_SAMPLE[0]["content"])[0]
        return self._ids(opening + words if words else opening.rstrip(" "))

    def exchanges_in(self, ids: list[int]) -> Iterator[tuple[Conversation, str]]:
        """Each request in tokens that went through the template, with any system prompt just before, and its answer."""
        opening, closing = (each.strip() or "\0" for each in self.around_request)
        end = "\0" if self.end_of_turn is None else self.tokenizer.decode([self.end_of_turn])
        for asked, answered in pairwise(self.tokenizer.decode(ids).split(closing)):
            chat = single_turn(request := asked.rpartition(opening)[2].strip())
            if system := self._system_in(asked.rstrip().removesuffix(request).rstrip()):
                chat = replace(chat, messages=[{"role": "system", "content": system}, *chat.messages])
            yield chat, answered.partition(end)[0].strip()

    def tokens(self, chat: Conversation, *, whole: bool) -> TokenizedChat:
        """With `whole` every token is scored. Some templates want the arguments of a tool's call as JSON text."""
        try:
            tokens = self._tokens(chat, whole)
        except InputError:
            with suppress(InputError):
                return self._with_images(other := _with_arguments_as_text(chat), self._tokens(other, whole))
            raise
        return self._with_images(chat, tokens)

    def left_out(self, chat: Conversation) -> Iterator[str]:
        """The parts of a conversation without which the template writes the very same."""
        messages, keys = chat.messages, {key for each in chat.messages for key in each}
        without = {}
        if chat.arguments["tools"]:
            without["tools"] = replace(chat, arguments=chat.arguments | {"tools": None})
        for key in keys & {"tool_calls", *REASONING}:
            without[key] = replace(chat, messages=[{k: v for k, v in each.items() if k != key} for each in messages])
        for role in {each["role"] for each in messages} - {"user", "assistant"}:
            without[f"{role} messages"] = replace(chat, messages=[each for each in messages if each["role"] != role])
        for part, less in sorted(without.items()):
            with suppress(InputError):
                if self._text(less.messages, **less.arguments) == self._text(messages, **chat.arguments):
                    yield part

    def _with_images(self, chat: Conversation, tokens: TokenizedChat, *, cued: bool = False) -> TokenizedChat:
        if not (images := find_images(chat.messages)):
            return tokens
        assert self.media is not None
        return TokenizedChat(
            *expand_image_tokens(self.media(), self._text(chat.messages, cued, **chat.arguments), images, *tokens)
        )

    def _system_in(self, text: str) -> str:
        """The system prompt in a text that ends where a request begins, unless it is the template's own."""
        opening, closing = self._around_system
        if not opening or not closing or not text.endswith(closing) or opening not in text.removesuffix(closing):
            return ""
        system = text.removesuffix(closing).rpartition(opening)[2].strip()
        return "" if system in self._text(_SAMPLE[:1]) else system

    @cached_property
    def _around_system(self) -> tuple[str, str]:
        """Both are empty if the template has no place for one."""
        with suppress(InputError):
            text = self._text([{"role": "system", "content": "Be brief."}, _SAMPLE[0]])
            opening, _, closing = text.partition(_SAMPLE[0]["content"])[0].partition("Be brief.")
            return opening.strip(), closing.strip()
        return "", ""

    def _tokens(self, chat: Conversation, whole: bool) -> TokenizedChat:
        messages, arguments = chat.messages, chat.arguments
        if whole or chat.prompt is not None:
            prompt = "" if whole else self._text(messages[: chat.prompt], True, **arguments)
            ids = self.tokenizer([prompt, self._text(messages, **arguments)], add_special_tokens=False, verbose=False)
            return TokenizedChat.after(*ids["input_ids"])
        if not self.tokenizer.is_fast:
            raise InputError("To find the assistant's turns, the tokenizer must be saved as tokenizer.json.")
        if self._marked is None or not all(each.get("weight", 1) for each in messages):
            return self._found(chat)
        masked = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        found = self._applied(messages, {"chat_template": self._marked} | arguments | masked)
        return TokenizedChat(found["input_ids"], [*map(bool, found["assistant_masks"])])

    @cached_property
    def _marked(self) -> str | None:
        """The template that TRL trains with, in which the assistant's turns are marked; None if it has none."""
        with suppress(ValueError, TypeError):
            marked = get_training_chat_template(self.tokenizer, require_prefix_preservation=False)
            return marked or self.tokenizer.get_chat_template()
        return None

    def _found(self, chat: Conversation) -> TokenizedChat:
        """For a template without marks: a turn is what it adds after the cue to answer, with its end marker."""
        messages, text, end, spans = chat.messages, self._text(chat.messages, **chat.arguments), 0, []
        closing = self._text(_SAMPLE).rpartition(_SAMPLE[1]["content"])[2]
        for at in (at for at, each in enumerate(messages) if each["role"] == "assistant"):
            asked = self._text(messages[:at], True, **chat.arguments) if at else ""
            answered = self._text(messages[: at + 1], **chat.arguments)
            start, earlier = _alike(asked, text), max(asked.rfind(self.cue), 0)
            # Some templates write a turn otherwise once another follows. It is then known by its cue and its end.
            if not at or start < earlier:
                start = _past(self.cue, text, end)
            end = len(answered) if text.startswith(answered) else _past(closing, text, start)
            spans += [(start, end)] if messages[at].get("weight", 1) else []
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        scored = [any(start < last <= end for start, end in spans) for _, last in tokens["offset_mapping"]]
        return TokenizedChat(tokens["input_ids"], scored)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _text(self, messages: list[Message], cued: bool = False, /, **arguments: Any) -> str:
        return self._applied(messages, arguments | {"tokenize": False, "add_generation_prompt": cued})

    def _applied(self, messages: list[Message], options: dict[str, Any]) -> Any:
        if not self.source:
            raise InputError("It holds a conversation, and neither checkpoint's tokenizer has a chat template.")
        if find_images(messages) and self.media is None:
            raise InputError("It has images, and the model reads only text.")
        try:
            given = [_in_parts(each) if self._wants_parts or "parts" in each else each for each in messages]
            return self.tokenizer.apply_chat_template(given, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The chat template refuses the messages: {error}") from error

    @cached_property
    def _wants_parts(self) -> bool:
        """Templates for models that see images may take content only as a list of parts."""
        with suppress(jinja2.TemplateError, TypeError):
            return _SAMPLE[0]["content"] not in self.tokenizer.apply_chat_template(_SAMPLE, tokenize=False)
        return True


def stop_token_ids(template: ChatTemplate, own: int | list[int] | None) -> frozenset[int]:
    """The tokens that end an answer. `own` are those of the model's generation config."""
    ends = [*(own if isinstance(own, list) else [own]), template.tokenizer.eos_token_id]
    ends += [template.end_of_turn] if template.source else []
    return frozenset(each for each in ends if each is not None)


def _alike(one: str, other: str) -> int:
    """How many characters they begin with alike."""
    return common_prefix_length([*map(ord, one)], [*map(ord, other)])


def _past(mark: str, text: str, start: int) -> int:
    if not mark or (at := text.find(mark, start)) < 0:
        raise InputError("The chat template rewrites the assistant's turn, so it cannot be found. Try --score all.")
    return at + len(mark)


def _in_parts(message: Message) -> Message:
    return message | {"content": message.get("parts") or [{"type": "text", "text": message["content"]}]}


def _with_arguments_as_text(chat: Conversation) -> Conversation:
    chat = deepcopy(chat)
    for function in (call["function"] for each in chat.messages for call in each.get("tool_calls", ())):
        function["arguments"] = json.dumps(function.get("arguments", {}), ensure_ascii=False)
    return chat
