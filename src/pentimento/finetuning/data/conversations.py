"""The forms that trainers give a row of training data, each turned into TRL's."""

import json
import re
from ast import literal_eval
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from trl.data_utils import extract_prompt

from pentimento.common import InputError
from pentimento.finetuning.data.chat_images import as_part
from pentimento.finetuning.data.images import image_in
from pentimento.finetuning.data.records import CHATS, PROMPTED, as_text

Message: TypeAlias = dict[str, Any]
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "function_call": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool"}
REASONING = ("reasoning_content", "reasoning", "thinking")
_SAID = ("content", "value", "tool_calls", "function_call", *REASONING)
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+.\de]+|True|False"""
IMAGE_COLUMNS, _OTHER_MEDIA = ("images", "image"), ("video", "videos", "audio", "audios")
ASKED = ("prompt", "instruction", "question", "input")


@dataclass(frozen=True)
class Conversation:
    """If the first `prompt` messages are marked off as the prompt, all that follows them is the answer.

    `arguments` go to the chat template: `tools`, and any others.
    """

    messages: list[Message]
    prompt: int | None = None
    arguments: dict[str, Any] = field(default_factory=dict)


def single_turn(request: str) -> Conversation:
    return Conversation([{"role": "user", "content": request}])


@dataclass(frozen=True)
class Completion:
    """Plain text, in which the `answer` follows the `prompt` with nothing between."""

    prompt: str
    answer: str


class RowReader:
    """Takes from a row what it reads, so that `left` is what it did not. `template` is the model's, or "".

    Paths of images start at `folder`.
    """

    def __init__(self, row: Mapping[str, Any], where: str, template: str, folder: Path = Path()) -> None:
        self.left = {key.casefold(): cell for key, cell in row.items()}
        self._where, self._template, self._folder = where, template, folder
        cells = [self.left.pop(key) for key in IMAGE_COLUMNS if key in self.left]
        self._images = [each for cell in cells for each in as_list(cell) or [cell]]

    def read(self, columns: set[str]) -> Conversation | Completion:
        """`columns` are all the data's, since this row may leave one of a pair empty."""
        left = self.left
        if media := [key for key in _OTHER_MEDIA if key in left]:
            raise InputError(f"It has {media[0]} at {self._where}, and only text and images can be in a chat.")
        chat = next((left.pop(key) for key in CHATS if key in left), None)
        if "chosen" in left:
            return self._preferred(chat)
        if chat is not None:
            return self._conversation(self._messages(chat), None)
        pairs = (pair for pair in PROMPTED if columns.issuperset(pair) and not left.keys().isdisjoint(pair))
        asked, answered = max(pairs, key=lambda pair: left.keys() >= {*pair}, default=("", ""))
        if not asked:
            return self._conversation(self._turns(left.pop(next(filter(left.get, ASKED), ""), ""), "user"), None)
        return self._answered(asked, left.pop(answered, ""))

    def _preferred(self, chat: Any) -> Conversation | Completion:
        """Of a preference pair, the answer that was chosen."""
        chosen, rejected = decoded(self.left.pop("chosen")), decoded(self.left.get("rejected"))
        if not isinstance(chosen, str):
            chosen = self._messages(chosen)
            if chosen[0]["role"] != "assistant":  # It holds its prompt.
                other = self._messages(rejected) if rejected else []
                shared = extract_prompt({"chosen": chosen, "rejected": other})["prompt"] if other else chosen[:-1]
                return self._conversation(chosen, len(shared))
        if chat is not None:
            self.left["prompt"] = chat
        if asked := next((key for key in ASKED if key in self.left), None):
            return self._answered(asked, chosen)
        if not isinstance(chosen, str) or not isinstance(rejected, str):
            raise InputError(f"The chosen answer at {self._where} has no prompt.")
        split = extract_prompt({"chosen": chosen, "rejected": rejected})
        return Completion(str(split["prompt"]), str(split["chosen"]))

    def _answered(self, key: str, answer: Any) -> Conversation | Completion:
        """Alpaca's `instruction` goes through a chat template if there is one, as in LLaMA-Factory."""
        asked = self.left.pop(key, "")
        if _are_messages(asked) or _are_messages(answer) or self._images:
            prompt = self._turns(asked, "user")
            return self._conversation(prompt + self._turns(answer, "assistant"), len(prompt))
        further = [self.left.pop(each) for each in ("input", "context") if key == "instruction" and each in self.left]
        asked = "\n".join(self._text(each) for each in (asked, *further) if each != "")
        if (key == "instruction" and self._template) or not self.left.keys().isdisjoint(("system", "history")):
            history = decoded(self.left.pop("history", []))
            if not all(isinstance(each, list | tuple) and len(each) == 2 for each in history):
                raise InputError(f"The history at {self._where} must be a list of [request, answer].")
            said = [text for pair in (*history, (asked, answer)) for text in pair]
            roles = ["user", "assistant"] * (len(history) + 1)
            return self._conversation([self._turns(*each)[0] for each in zip(said, roles, strict=True)], None)
        return Completion(asked, self._text(answer))

    def _conversation(self, messages: list[Message], prompt: int | None) -> Conversation:
        if self._images:  # As in TRL, those that no message has a place for come first.
            first = next((each for each in messages if each["role"] == "user"), messages[0])
            images = [self._image({}) for _ in [*self._images]]
            first["parts"] = images + first.get("parts", [{"type": "text", "text": first["content"]}])
        if "system" in self.left and messages[0]["role"] != "system":
            messages, prompt = self._turns(self.left.pop("system"), "system") + messages, prompt and prompt + 1
        tools = decoded(self.left.pop("tools", None) or self.left.pop("functions", None)) or []
        arguments = decoded(self.left.pop("chat_template_kwargs", {}))
        if not isinstance(tools, list) or not isinstance(arguments, dict):
            raise InputError(f"At {self._where}, tools must be a list, and chat_template_kwargs a dictionary.")
        tools = [{"type": "function", "function": each} if "name" in each else each for each in map(decoded, tools)]
        return Conversation(messages, prompt, {"tools": tools or None} | arguments)

    def _turns(self, cell: Any, role: str) -> list[Message]:
        return self._messages(cell if _are_messages(cell) else {"role": role, "content": self._text(cell)})

    def _messages(self, cell: Any) -> list[Message]:
        given = decoded(cell)
        try:
            messages = [self._message(decoded(each)) for each in ([given] if isinstance(given, dict) else given)]
        except (KeyError, TypeError, AttributeError):
            messages = []
        if not messages:
            raise InputError(f"At {self._where} there must be a list of messages, each with a role and text content.")
        return messages

    def _message(self, given: Message) -> Message:
        """From `role` and `content`, ShareGPT's `from` and `value`, or either of OpenAI's ways to call a tool."""
        message = {key: value for key, value in given.items() if value is not None}
        if message.keys().isdisjoint(_SAID):
            raise KeyError("content")
        role, content = (message.pop("from", None) or message["role"]).strip().lower(), message.pop("value", "")
        if isinstance(content := message.get("content", content), str) and self._images:  # As LLaMA-Factory marks them.
            content = [
                {"type": "image"} if each == "<image>" else each for each in re.split("(<image>)", content) if each
            ]
        if isinstance(content, list):
            parts = [self._part(each) for each in content]
            content = "".join(each.get("text", "") for each in parts)
            message |= {"parts": parts} if any("url" in each for each in parts) else {}
        calls = decoded(message.pop("tool_calls", None) or message.pop("function_call", None))
        if role == "function_call" and "tool_calls" in self._template and not isinstance(decoded(content), str):
            calls, content = decoded(content), ""
        message |= {"role": _ROLES.get(role, role), "content": self._text(content)}
        calls = [calls] if isinstance(calls, dict) else calls
        return message | ({"tool_calls": [_call(decoded(each)) for each in calls]} if calls else {})

    def _part(self, given: Any) -> dict[str, str]:
        if not isinstance(given, str) and given.get("type") in ("image", "image_url"):
            return self._image(given)
        return {"type": "text", "text": given if isinstance(given, str) else given["text"]}

    def _image(self, part: dict[str, Any]) -> dict[str, str]:
        """The one that it holds, or else the next of the row's."""
        own = next(filter(None, map(part.get, ("image", "url", "path", "image_url"))), None)
        if own is None and not self._images:
            raise InputError(f"The messages at {self._where} have more places for images than the row has images.")
        return as_part(image_in(self._images.pop(0) if own is None else own, self._folder, self._where))

    def _text(self, cell: Any) -> str:
        return as_text(cell, self._where, unix=False)


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """Its arguments as a mapping, which is what Transformers asks for."""
    call: Message = given if "function" in given else {"type": "function", "function": given}
    function = call["function"]
    return call | {"function": function | {key: decoded(function[key]) for key in function.keys() & {"arguments"}}}


def decoded(cell: Any) -> Any:
    """A list or a mapping, also if it is held as an array or as JSON text. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(cell)
    return cell.tolist() if isinstance(cell, np.ndarray) else cell


def as_list(cell: Any) -> list[Any] | None:
    """None unless it is one. A table holds a list as text: in JSON, or as Python or NumPy writes it."""
    given = decoded(cell)
    if isinstance(given, str) and re.fullmatch(rf"\[\s*(?:(?:{_ITEM})(?:\s*,\s*|\s+|(?=\])))*\]", given.strip()):
        with suppress(ValueError, SyntaxError):
            given = [literal_eval(each) for each in re.findall(_ITEM, given)]
    return [*given] if isinstance(given, list | tuple) else None


def _are_messages(cell: Any) -> bool:
    """Text counts only if it is a JSON list of messages, since an answer may well be other JSON."""
    if not isinstance(cell, str):
        return isinstance(cell, list | dict | np.ndarray)
    first = found[0] if isinstance(found := decoded(cell), list) and found else None
    return isinstance(first, dict) and first.keys() >= {"role", "content"}
