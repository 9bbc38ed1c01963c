"""The prompts of the skill suite, by themselves and in the setting that a model was fine-tuned for."""

import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from itertools import cycle
from typing import Any, NamedTuple

from pentimento.common import InputError
from pentimento.finetuning.chat.task import read_first_exchange
from pentimento.finetuning.data.conversations import THINKING_SWITCHES, Conversation, make_alternating_turns
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.images import find_images
from pentimento.finetuning.data.template import ChatTemplate

SKILLS = ("knowledge", "instructions", "code", "languages", "multi_turn", "tools", "reasoning", "refusals", "stopping")

# The keys of a prompt's entry that are not rules.
_PROMPT_KEYS = ("prompt", "earlier", "toolset", "is_lookalike")
# The training conversations after whose first exchange the suite is asked. Each costs a batch of its own.
_N_EXCHANGES = 2


class SkillPrompt(NamedTuple):
    """One prompt of the suite.

    Attributes:
        rules: What a response must meet, by the names in `checks.RULES`.
        is_lookalike: Whether it only resembles the skill's other prompts, and is to be answered plainly.
    """

    skill: str
    chat: Conversation
    rules: Mapping[str, Any]
    is_lookalike: bool


@cache
def load_suite() -> tuple[SkillPrompt, ...]:
    """Load the prompts of all skills."""
    prompts = []
    for skill in SKILLS:
        table = tomllib.loads(files(__package__).joinpath(f"prompts/{skill}.toml").read_text(encoding="utf-8"))
        prompts += [_make_prompt(skill, entry, table.get("toolsets", {})) for entry in table["prompts"]]
    return tuple(prompts)


def _make_prompt(skill: str, entry: Mapping[str, Any], toolsets: Mapping[str, Any]) -> SkillPrompt:
    texts = [*entry.get("earlier", ()), entry["prompt"]]
    # Thinking is off for the other skills. They are then quick to ask, and do not all fall with it.
    arguments: dict[str, Any] = dict.fromkeys(THINKING_SWITCHES, skill == "reasoning")
    if "toolset" in entry:
        arguments["tools"] = [{"type": "function", "function": tool} for tool in toolsets[entry["toolset"]]]
    rules = {key: value for key, value in entry.items() if key not in _PROMPT_KEYS}
    return SkillPrompt(skill, make_alternating_turns(texts, arguments), rules, entry.get("is_lookalike", False))


def find_contexts(new_data: Corpus, template: ChatTemplate, max_tokens: int) -> list[Conversation]:
    """Take the starts of training conversations, after which to ask the suite.

    They are the first exchanges of some of the shorter conversations. Where one has a system prompt or tools, those
    alone are a context too.
    """
    by_length = sorted(new_data.examples, key=lambda example: example.n_tokens)
    exchanges: list[Conversation] = []
    for example in by_length[len(by_length) // 4 :] + by_length[: len(by_length) // 4]:
        exchange = read_first_exchange(example, template)
        roles = [message["role"] for message in exchange.messages]
        is_complete = "user" in roles and roles[-1] == "assistant"
        if not is_complete or exchange in exchanges or find_images(exchange.messages):
            continue
        with suppress(InputError):  # Some templates take a tool call only in another form than the data's.
            if len(template.tokenize_prompt(exchange.with_turn("user", "Hello!"))) <= max_tokens:
                exchanges.append(exchange)
        if len(exchanges) == _N_EXCHANGES:
            break

    contexts = []
    for exchange in exchanges:
        system_messages = [message for message in exchange.messages[:1] if message["role"] == "system"]
        if system_messages or exchange.template_kwargs.get("tools"):
            contexts.append(Conversation(system_messages, None, exchange.template_kwargs))
        contexts.append(exchange)
    return contexts


def put_in_context(prompts: Sequence[SkillPrompt], contexts: Sequence[Conversation]) -> list[SkillPrompt]:
    """Put each prompt after one of the contexts, in turn. It has that context's tools beside any of its own."""
    placed = []
    for prompt, context in zip(prompts, cycle(contexts)):
        tools = [*(context.template_kwargs.get("tools") or ()), *prompt.chat.template_kwargs.get("tools", ())]
        arguments = context.template_kwargs | prompt.chat.template_kwargs | {"tools": tools or None}
        placed.append(prompt._replace(chat=Conversation([*context.messages, *prompt.chat.messages], None, arguments)))
    return placed
