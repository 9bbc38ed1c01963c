"""Prompts for what a model seldom asks of itself: tools, other languages, formats, earlier turns and refusals."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.chat.task import NewTask, has_instructions
from pentimento.finetuning.data.conversations import Conversation, make_alternating_turns

# Training data with this many different sets of tools teaches tool calls in general, so all of those are the task.
_MANY_TOOLSETS = 8


def list_openings(lm: LM) -> list[str]:
    """Return the first words of prompts, for the model to complete."""
    return [opening for opening in _load_seeds()["openings"] if _can_read(lm, opening)]


def list_topics(lm: LM) -> list[str]:
    """Return subjects for the model to write prompts about."""
    return [topic for topic in _load_seeds()["topics"] if _can_read(lm, topic)]


def list_small_talk(lm: LM) -> list[str]:
    """Return greetings and the like, as format strings that take a prompt."""
    return [words for words in _load_seeds()["small_talk"] if _can_read(lm, words.format(""))]


def list_conversations(lm: LM, task: NewTask) -> list[Conversation]:
    """Return whole prompts that the model can take."""
    seeds = _load_seeds()
    chats = [make_alternating_turns(turns, {}) for turns in seeds["conversations"]]
    if not _teaches_tools(task):
        for toolset in seeds["toolsets"]:
            tools = [_describe_tool(**tool) for tool in toolset["tools"]]
            chats += [make_alternating_turns([text], {"tools": tools}) for text in toolset["prompts"]]
    takes_tools = "tools" in lm.template.source
    chats = [chat for chat in chats if takes_tools or not chat.template_kwargs]
    return [chat for chat in chats if _can_read(lm, chat.messages[-1]["content"])]


@cache
def _load_seeds() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("seeds.toml").read_text(encoding="utf-8"))


def _describe_tool(name: str, description: str, parameters: dict[str, str]) -> dict[str, Any]:
    properties = {key: {"type": json_type, "description": f"The {key}."} for key, json_type in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def _teaches_tools(task: NewTask) -> bool:
    """Tell whether the task has many sets of tools. In rows that were read from tokens, those are a system prompt."""
    toolsets = set()
    for prompt in task.prompts:
        if has_instructions(prompt.chat):
            instructions = str(prompt.chat.template_kwargs.get("tools") or prompt.chat.messages[0]["content"])
            if "parameters" in instructions:
                toolsets.add(instructions)
    return len(toolsets) >= _MANY_TOOLSETS


def _can_read(lm: LM, text: str) -> bool:
    tokenizer = lm.template.tokenizer
    return tokenizer.unk_token_id not in tokenizer.encode(text, add_special_tokens=False)
