"""Parse a response into its reasoning, its content and its tool calls, with Transformers' `parse_response`.

That call needs a response template. It is the tokenizer's own, or else the one that TRL has for this chat template.
Many checkpoints have an edited copy of a known chat template, which TRL does not recognise. They get the first of TRL's
response templates that reads back a tool call which the chat template has rendered.
"""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

from trl import chat_template_utils

from pentimento.common import InputError
from pentimento.finetuning.data.conversations import REASONING_KEYS, Conversation, Message
from pentimento.finetuning.data.template import ChatTemplate

THINK_START = "<think>"
THINK_END = "</think>"

_PROBE_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_PROBE_TOOL = {"name": "look_up", "description": "Look up a key.", "parameters": _PROBE_PARAMETERS}
_PROBE_CALL: dict[str, Any] = {"name": "look_up", "arguments": {"key": "probe"}}
_PROBE_QUESTION = {"role": "user", "content": "Is it so?"}
_PROBE_PROMPT = Conversation([_PROBE_QUESTION], None, {"tools": [{"type": "function", "function": _PROBE_TOOL}]})


class ParsedMessage(NamedTuple):
    """The parts of a response. Each tool call is a dictionary with a `name` and `arguments`."""

    content: str
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class ResponseParser:
    """A parser for the responses under one chat template.

    Attributes:
        reads_tool_calls: False if the chat template writes tool calls in a form that no response template reads.
    """

    template: ChatTemplate
    response_template: dict[str, Any]
    reads_tool_calls: bool = True

    @classmethod
    def find(cls, template: ChatTemplate) -> "ResponseParser":
        """Find the response template that fits a chat template."""
        tokenizer = copy(template.tokenizer)
        if not tokenizer.response_template:
            with suppress(ValueError):
                chat_template_utils.add_response_schema(tokenizer)
        if tokenizer.response_template:
            return cls(template, tokenizer.response_template)

        # Hermes' <tool_call> and <think> tags, which Qwen3 has, are what most other models write.
        anchor = template.assistant_prefix.partition(THINK_START)[0] or template.user_delimiters[1]
        usual = _with_anchor(chat_template_utils.qwen3_template, anchor)
        rendered_call = _render_probe_call(template)
        if _PROBE_CALL["name"] not in rendered_call:
            return cls(template, usual)
        for candidate in (usual, *_list_trl_templates(anchor)):
            parser = cls(template, candidate)
            message = parser.parse(rendered_call, _PROBE_PROMPT)
            # If the anchor is not in the prompt, the whole prompt is taken for part of the response.
            if message.tool_calls == (_PROBE_CALL,) and _PROBE_QUESTION["content"] not in message.content:
                return parser
        return cls(template, usual, reads_tool_calls=False)

    def parse(self, text: str, chat: Conversation) -> ParsedMessage:
        """Parse the text of a response to `chat`. It includes the token that ended the turn, if there is one."""
        prompt = self.template.render_prompt(chat)
        is_opened = prompt.rstrip().endswith(THINK_START) or text.lstrip().startswith(THINK_START)
        if is_opened and THINK_END not in text:  # Some response templates would take this for the content.
            return ParsedMessage("", text.strip().removeprefix(THINK_START).strip())

        tools = chat.template_kwargs.get("tools")
        try:
            message = self.template.tokenizer.parse_response(text, self.response_template, prefix=prompt, tools=tools)
        except (ValueError, TypeError):  # A malformed tool call is only text, as it is for TRL.
            return ParsedMessage(text.rpartition(THINK_END)[2].strip())
        reasoning = "".join(message.get(key) or "" for key in REASONING_KEYS)
        calls = tuple(call.get("function", call) for call in message.get("tool_calls") or ())
        return ParsedMessage((message.get("content") or "").strip(), reasoning.strip(), calls)


def _render_probe_call(template: ChatTemplate) -> str:
    """Render a turn with one tool call. It is empty if the chat template refuses that."""
    # Mistral's templates require an id of nine characters.
    call = {"type": "function", "id": "probe0001", "function": _PROBE_CALL}
    messages: list[Message] = [_PROBE_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    try:
        return template.render_last_turn(Conversation(messages, None, _PROBE_PROMPT.template_kwargs))
    except InputError:
        return ""


def _list_trl_templates(anchor: str) -> list[dict[str, Any]]:
    """List TRL's response templates as they are, and then with another anchor."""
    templates = [value for value in vars(chat_template_utils).values() if isinstance(value, dict) and "fields" in value]
    return templates + [_with_anchor(response_template, anchor) for response_template in templates]


def _with_anchor(response_template: dict[str, Any], anchor: str) -> dict[str, Any]:
    """Copy a response template, with another text after which the assistant's turn begins."""
    return {"defaults": response_template["defaults"], "fields": response_template["fields"], "start_anchor": anchor}
