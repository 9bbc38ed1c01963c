"""Parsing a row of training data into a conversation or a completion in TRL's format.

A row may be in the format of TRL, OpenAI, ShareGPT, Alpaca, LLaMA-Factory or ms-swift, and may hold a preference pair.
"""

import json
import re
from ast import literal_eval
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from trl.data_utils import extract_prompt

from pentimento.common import InputError
from pentimento.finetuning.data.images import encode_data_url, read_image_bytes
from pentimento.finetuning.data.records import CHAT_COLUMNS, PROMPT_RESPONSE_COLUMNS, cell_to_text
from pentimento.finetuning.data.sources import Row

Message: TypeAlias = dict[str, Any]
"""One turn of a conversation, with at least a `role` and a string as its `content`."""

# The usual names of a prompt that has no response column to pair with, in order of preference.
PROMPT_COLUMNS = ("prompt", "instruction", "question", "input")

# The columns that Alpaca and Dolly append to an `instruction`.
INSTRUCTION_INPUT_COLUMNS = ("input", "context")

# The columns in which TRL looks for the images of a conversation.
CHAT_IMAGE_COLUMNS = ("images", "image")

# A row with one of these is refused, since its response would be scored without what it responds to.
_UNSUPPORTED_MEDIA_COLUMNS = ("video", "videos", "audio", "audios")

# The keys under which chat templates look for an assistant's reasoning.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

# The arguments with which chat templates turn their thinking mode on and off.
THINKING_SWITCHES = ("enable_thinking", "thinking")

# A message must have one of these keys. Otherwise its text is under an unknown key, and would be read as empty.
_CONTENT_KEYS = ("content", "value", "tool_calls", "function_call", *REASONING_KEYS)

# The keys under which the part of a message may hold its own image, in order of preference.
_IMAGE_PART_KEYS = ("image", "url", "path", "image_url")

# LLaMA-Factory marks the position of an image in a message with this string.
_IMAGE_PLACEHOLDER = "<image>"

# The roles of ShareGPT and of other formats, and the names that chat templates expect for them.
_STANDARD_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "tool_call": "assistant",
    "tool_response": "tool",
}

# In these roles, of ShareGPT and of ms-swift, a message's text is a tool call in JSON.
_TOOL_CALL_ROLES = ("function_call", "tool_call")

# A prompt in one of these columns goes through the chat template, as in LLaMA-Factory and ms-swift.
_CHAT_PROMPT_COLUMNS = ("instruction", "query")

# A string in single or double quotes, a number or a boolean, as Python prints it.
_LITERAL_PATTERN = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+.\de]+|True|False"""

# A list of such literals. Python separates them with commas, and NumPy with spaces.
_LIST_PATTERN = rf"\[\s*(?:(?:{_LITERAL_PATTERN})(?:\s*,\s*|\s+|(?=\])))*\]"


@dataclass(frozen=True)
class Conversation:
    """A list of messages, with the arguments that the chat template needs to render them.

    Attributes:
        messages: The messages, in order.
        n_prompt_messages: The number of leading messages that are the prompt, if the data says so.
            All the others are then the response. If None, every turn of the assistant is a response.
        template_kwargs: Keyword arguments for the chat template: `tools`, and any others.
    """

    messages: list[Message]
    n_prompt_messages: int | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def with_turn(self, role: str, text: str) -> "Conversation":
        """Return a copy with one more message at its end."""
        return replace(self, messages=[*self.messages, {"role": role, "content": text}])


@dataclass(frozen=True)
class Completion:
    """A prompt and its response as plain text. They are joined with nothing between, and with no chat template."""

    prompt: str
    response: str


def make_single_turn(prompt: str) -> Conversation:
    """Make a conversation of one message from the user."""
    return Conversation([{"role": "user", "content": prompt}])


def make_alternating_turns(texts: Sequence[str], template_kwargs: dict[str, Any]) -> Conversation:
    """Make a conversation in which the user and the assistant take turns, and the user begins."""
    messages = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]
    return Conversation(messages, None, template_kwargs)


class RowParser:
    """A parser for one row of training data.

    Args:
        row: The row, without its empty cells.
        location: The location of the row, for error messages.
        chat_template: The source of the model's chat template, or "" if it has none.
        folder: The folder to which the paths of images are relative.

    Attributes:
        unread: The cells that have not been used, by column name in lower case. Parsing removes those that it uses.
    """

    def __init__(self, row: Row, location: str, chat_template: str, folder: Path = Path()) -> None:
        self.unread = {column.casefold(): cell for column, cell in row.items()}
        self._location = location
        self._chat_template = chat_template
        self._folder = folder

        # The row's images that have not yet been put into a message.
        self._unplaced_images: list[Any] = []
        for column in CHAT_IMAGE_COLUMNS:
            if column in self.unread:
                cell = self.unread.pop(column)
                self._unplaced_images += parse_list(cell) or [cell]

    def parse(self, dataset_columns: set[str]) -> Conversation | Completion:
        """Parse the row.

        Args:
            dataset_columns: The columns of the whole data set, in lower case. They are needed to recognize a row whose
                prompt or response is empty.
        """
        media_column = self._find_unread(_UNSUPPORTED_MEDIA_COLUMNS)
        if media_column is not None:
            raise InputError(
                f"It has {media_column} at {self._location}, but a conversation can hold only text and images."
            )

        chat_column = self._find_unread(CHAT_COLUMNS)
        chat_cell = None if chat_column is None else self.unread.pop(chat_column)
        if "chosen" in self.unread:
            return self._parse_preference(chat_cell)
        if chat_cell is not None:
            return self._build_conversation(self._parse_messages(chat_cell))

        column_pair = self._find_prompt_and_response_columns(dataset_columns)
        if column_pair is None:
            return self._parse_prompt_only()
        prompt_column, response_column = column_pair
        response = self.unread.pop(response_column, "")
        return self._parse_prompt_and_response(prompt_column, response)

    def _find_unread(self, columns: tuple[str, ...]) -> str | None:
        """Return the first of `columns` in which the row has an unread cell."""
        return next((column for column in columns if column in self.unread), None)

    def _find_prompt_and_response_columns(self, dataset_columns: set[str]) -> tuple[str, str] | None:
        """Find the first usual pair of columns of which the row fills both, or else the first of which it fills one."""
        pairs = [pair for pair in PROMPT_RESPONSE_COLUMNS if dataset_columns.issuperset(pair)]
        for prompt_column, response_column in pairs:
            if prompt_column in self.unread and response_column in self.unread:
                return prompt_column, response_column
        for prompt_column, response_column in pairs:
            if prompt_column in self.unread or response_column in self.unread:
                return prompt_column, response_column
        return None

    # The formats of a row

    def _parse_prompt_only(self) -> Conversation:
        """Parse a row without a response. Its prompt is empty if it has only images."""
        prompt = ""
        for column in PROMPT_COLUMNS:
            if self.unread.get(column):
                prompt = self.unread.pop(column)
                break
        return self._build_conversation(self._parse_text_or_messages(prompt, "user"))

    def _parse_preference(self, chat_cell: Any) -> Conversation | Completion:
        """Parse a preference pair into its prompt and its chosen response. `chat_cell` is ShareGPT's prompt, if any."""
        chosen = decode_cell(self.unread.pop("chosen"))
        rejected = decode_cell(self.unread.get("rejected"))
        if not isinstance(chosen, str):
            chosen = self._parse_messages(chosen)
            if chosen[0]["role"] != "assistant":
                return self._parse_implicit_prompt(chosen, rejected)

        if chat_cell is not None:
            self.unread["prompt"] = chat_cell
        prompt_column = self._find_unread(PROMPT_COLUMNS)
        if prompt_column is not None:
            return self._parse_prompt_and_response(prompt_column, chosen)

        if not isinstance(chosen, str) or not isinstance(rejected, str):
            raise InputError(f"The chosen response at {self._location} has no prompt.")
        # The prompt is the text with which both responses begin.
        extracted = extract_prompt({"chosen": chosen, "rejected": rejected})
        return Completion(str(extracted["prompt"]), str(extracted["chosen"]))

    def _parse_implicit_prompt(self, chosen: list[Message], rejected_cell: Any) -> Conversation:
        """Parse a preference pair of whole conversations, whose prompt is the messages that they share."""
        if rejected_cell:
            rejected = self._parse_messages(rejected_cell)
            prompt = extract_prompt({"chosen": chosen, "rejected": rejected})["prompt"]
        else:
            prompt = chosen[:-1]
        return self._build_conversation(chosen, n_prompt_messages=len(prompt))

    def _parse_prompt_and_response(self, prompt_column: str, response: Any) -> Conversation | Completion:
        """Parse a row that has its prompt and its response in separate cells."""
        prompt = self.unread.pop(prompt_column, "")
        if _holds_messages(prompt) or _holds_messages(response) or self._unplaced_images:
            prompt_messages = self._parse_text_or_messages(prompt, "user")
            response_messages = self._parse_text_or_messages(response, "assistant")
            return self._build_conversation(prompt_messages + response_messages, len(prompt_messages))

        is_alpaca = prompt_column == "instruction"
        prompt_cells = [prompt]
        if is_alpaca:
            prompt_cells += [self.unread.pop(column) for column in INSTRUCTION_INPUT_COLUMNS if column in self.unread]
        prompt_text = "\n".join(self._to_text(cell) for cell in prompt_cells if cell != "")

        is_chat = prompt_column in _CHAT_PROMPT_COLUMNS and bool(self._chat_template)
        if is_chat or "system" in self.unread or "history" in self.unread:
            return self._parse_with_history(prompt_text, response)
        return Completion(prompt_text, self._to_text(response))

    def _parse_with_history(self, prompt: str, response: Any) -> Conversation:
        """Make a conversation of the exchanges in the `history` column, if any, and then `prompt` and `response`."""
        history = decode_cell(self.unread.pop("history", []))
        if not isinstance(history, list | tuple) or not all(_is_pair(exchange) for exchange in history):
            raise InputError(f"The history at {self._location} must be a list of [prompt, response] pairs.")
        messages = []
        for user_text, assistant_text in [*history, (prompt, response)]:
            messages.append(self._parse_text_or_messages(user_text, "user")[0])
            messages.append(self._parse_text_or_messages(assistant_text, "assistant")[0])
        return self._build_conversation(messages)

    # The columns that go with any conversation

    def _build_conversation(self, messages: list[Message], n_prompt_messages: int | None = None) -> Conversation:
        """Combine `messages` with the row's remaining images, system prompt, tools and template arguments."""
        if self._unplaced_images:
            self._prepend_unplaced_images(messages)
        if "system" in self.unread and messages[0]["role"] != "system":
            messages = self._parse_text_or_messages(self.unread.pop("system"), "system") + messages
            if n_prompt_messages:
                n_prompt_messages += 1
        return Conversation(messages, n_prompt_messages, self._parse_template_arguments())

    def _prepend_unplaced_images(self, messages: list[Message]) -> None:
        """Put the images that have no placeholder at the start of the first user message, as TRL does."""
        message = next((message for message in messages if message["role"] == "user"), messages[0])
        image_parts = [self._load_image_part(image) for image in self._unplaced_images]
        self._unplaced_images = []
        other_parts = message.get("parts", [{"type": "text", "text": message["content"]}])
        message["parts"] = image_parts + other_parts

    def _parse_template_arguments(self) -> dict[str, Any]:
        """Parse the row's tools and `chat_template_kwargs` into keyword arguments for the chat template."""
        tools_cell = self.unread.pop("tools", None) or self.unread.pop("functions", None)
        tools = decode_cell(tools_cell) or []
        template_kwargs = decode_cell(self.unread.pop("chat_template_kwargs", {}))
        if not isinstance(tools, list) or not isinstance(template_kwargs, dict):
            raise InputError(f"At {self._location}, tools must be a list, and chat_template_kwargs a dictionary.")
        standard_tools = [_to_standard_tool(decode_cell(tool)) for tool in tools]
        return {"tools": standard_tools or None} | template_kwargs

    # Messages

    def _parse_text_or_messages(self, cell: Any, role: str) -> list[Message]:
        """Parse a cell that holds either messages, or the text of one message from `role`."""
        if _holds_messages(cell):
            return self._parse_messages(cell)
        return self._parse_messages({"role": role, "content": self._to_text(cell)})

    def _parse_messages(self, cell: Any) -> list[Message]:
        """Parse a cell that holds one message, or a list of at least one."""
        raw_messages = decode_cell(cell)
        if isinstance(raw_messages, dict):
            raw_messages = [raw_messages]
        try:
            messages: list[Message] = []
            for raw_message in map(decode_cell, raw_messages):
                message = self._parse_message(raw_message)
                if raw_message.get("role") == "tool_call" and _can_join_calls(messages, message):
                    messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
                else:
                    messages.append(message)
        except (KeyError, TypeError, AttributeError):  # Some value does not have the expected keys or type.
            messages = []
        if not messages:
            raise InputError(
                f"At {self._location} there must be a list of messages, each with a role and text content."
            )
        return messages

    def _parse_message(self, raw_message: dict[str, Any]) -> Message:
        """Parse a message that has `role` and `content`, or ShareGPT's `from` and `value`.

        Tool calls may be under OpenAI's `tool_calls` or its older `function_call`. Keys that are not known here are
        kept for the chat template.
        """
        message = {key: value for key, value in raw_message.items() if value is not None}
        if message.keys().isdisjoint(_CONTENT_KEYS):
            raise KeyError("content")
        role = message.pop("from", None) or message["role"]
        role = role.strip().lower()
        sharegpt_content = message.pop("value", "")
        content = message.get("content", sharegpt_content)

        if isinstance(content, str) and self._unplaced_images:
            content = _split_at_image_placeholders(content)
        if isinstance(content, list):
            parts = [self._parse_part(part) for part in content]
            content = "".join(part["text"] for part in parts if part["type"] == "text")
            if any(part["type"] == "image" for part in parts):
                message["parts"] = parts

        tool_calls = decode_cell(message.pop("tool_calls", None) or message.pop("function_call", None))
        # A call that is the JSON text of a message stays text for a template that cannot render calls.
        if role in _TOOL_CALL_ROLES and "tool_calls" in self._chat_template:
            decoded_content = decode_cell(content)
            if not isinstance(decoded_content, str):
                tool_calls = decoded_content
                content = ""
        if isinstance(tool_calls, dict):
            tool_calls = [tool_calls]

        if message.pop("loss", True) is False:  # It is ms-swift's way to say what a `weight` of 0 says for OpenAI.
            message["weight"] = 0
        message["role"] = _STANDARD_ROLES.get(role, role)
        message["content"] = self._to_text(content)
        if tool_calls:
            message["tool_calls"] = [_to_standard_tool_call(decode_cell(call)) for call in tool_calls]
        return message

    def _parse_part(self, part: Any) -> dict[str, str]:
        """Parse one part of a message's content. An image part without an image takes the next of the row's."""
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if part.get("type") not in ("image", "image_url"):
            return {"type": "text", "text": part["text"]}
        for key in _IMAGE_PART_KEYS:
            if part.get(key):
                return self._load_image_part(part[key])
        if not self._unplaced_images:
            raise InputError(f"The messages at {self._location} have more image placeholders than the row has images.")
        return self._load_image_part(self._unplaced_images.pop(0))

    def _load_image_part(self, image: Any) -> dict[str, str]:
        """Read an image, and return the part of a message that holds it as a data URL."""
        content = read_image_bytes(image, self._folder, self._location)
        return {"type": "image", "url": encode_data_url(content)}

    def _to_text(self, cell: Any) -> str:
        """Convert a cell to text. Its line ends are kept, since a trainer keeps them."""
        return cell_to_text(cell, self._location, normalize_newlines=False)


def decode_cell(cell: Any) -> Any:
    """Decode a list or a dictionary that is stored as JSON text or as an array. Return any other cell unchanged."""
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(cell)
    return cell


def parse_list(cell: Any) -> list[Any] | None:
    """Parse a cell that holds a list, or return None if it holds none.

    A CSV file holds a list as text, either in JSON or as Python or NumPy prints it.
    """
    value = decode_cell(cell)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str) and re.fullmatch(_LIST_PATTERN, value.strip()):
        with suppress(ValueError, SyntaxError):
            return [literal_eval(literal) for literal in re.findall(_LITERAL_PATTERN, value)]
    return None


def _holds_messages(cell: Any) -> bool:
    """Return whether a cell is to be parsed as messages, and not as the text of one."""
    if not isinstance(cell, str):
        return isinstance(cell, list | dict | np.ndarray)
    # Text counts only if it is a JSON list of messages, since a response may well be other JSON.
    value = decode_cell(cell)
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) and "role" in value[0] and "content" in value[0]


def _can_join_calls(earlier_messages: list[Message], message: Message) -> bool:
    """Return whether a message's tool calls continue the assistant's turn. ms-swift has one message for each call."""
    return "tool_calls" in message and bool(earlier_messages) and earlier_messages[-1]["role"] == "assistant"


def _is_pair(value: Any) -> bool:
    """Return whether a value is a list of two items."""
    return isinstance(value, list | tuple) and len(value) == 2


def _split_at_image_placeholders(text: str) -> list[dict[str, str]]:
    """Split the text of a message into text parts, and an empty image part for each placeholder."""
    parts = []
    for piece in re.split(f"({_IMAGE_PLACEHOLDER})", text):
        if piece == _IMAGE_PLACEHOLDER:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts


def _to_standard_tool(tool: Any) -> Any:
    """Wrap the bare schema of a function as a tool. Anything else is left for the chat template to take or refuse."""
    if isinstance(tool, Mapping) and "name" in tool:
        return {"type": "function", "function": tool}
    return tool


def _to_standard_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Convert a tool call to the format of Transformers, in which the arguments are a dictionary and not JSON text."""
    if "function" not in call:
        call = {"type": "function", "function": call}
    function = {**call["function"]}
    if "arguments" in function:
        function["arguments"] = decode_cell(function["arguments"])
    return call | {"function": function}
