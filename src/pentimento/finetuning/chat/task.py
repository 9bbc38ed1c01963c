"""The new task, as its training conversations show it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pentimento.common import InputError
from pentimento.finetuning.config import SIMILAR_PROMPTS, SYSTEM_PROMPT
from pentimento.finetuning.data.conversations import Completion, Conversation, make_single_turn
from pentimento.finetuning.data.corpus import Corpus, Example
from pentimento.finetuning.data.template import ChatTemplate
from pentimento.finetuning.models.generation import TokenIds

_SYSTEM_ROLES = ("system", "developer")


class Prompt(NamedTuple):
    """A conversation that ends with the user's turn, `text`. `source` says who wrote it, or is a file's name."""

    text: str
    source: str
    chat: Conversation


class NewTask(NamedTuple):
    """What the model is fine-tuned on.

    Attributes:
        prompts: The training prompts, with their system prompts and tools.
        responses: The texts of the training responses.
        exchanges: The training conversations, each up to its second prompt.
        scope: What else belongs to the task. It is one of `SCOPES`.
    """

    prompts: Sequence[Prompt] = ()
    responses: Sequence[str] = ()
    exchanges: Sequence[Conversation] = ()
    scope: str = SIMILAR_PROMPTS

    @classmethod
    def from_corpus(cls, corpus: Corpus, template: ChatTemplate) -> "NewTask":
        """Read the first exchange of each conversation."""
        turns = [_first_turn(example, template) for example in corpus.examples]
        exchanges = [read_first_exchange(example, template) for example in corpus.examples]
        return cls._from_turns(turns, exchanges, corpus.name)

    @classmethod
    def from_token_ids(cls, rows: Iterable[TokenIds], template: ChatTemplate) -> "NewTask":
        """Read every turn of rows that went through the template. A packed row holds several conversations."""
        turns = []
        exchanges = []
        for token_ids in rows:
            row_turns = list(template.parse_exchanges(token_ids))
            turns += row_turns
            exchanges += [chat.with_turn("assistant", response) for chat, response in row_turns[:1]]
        return cls._from_turns(turns, exchanges, "")

    @classmethod
    def _from_turns(
        cls, turns: Sequence[tuple[Conversation, str]], exchanges: Sequence[Conversation], source: str
    ) -> "NewTask":
        prompts = [Prompt(chat.messages[-1]["content"], source, chat) for chat, _ in turns]
        responses = [response for _, response in turns if response]
        return cls([prompt for prompt in prompts if prompt.text], responses, exchanges)

    @property
    def distinct_texts(self) -> list[str]:
        """The texts of the training prompts, each once."""
        return list(dict.fromkeys(prompt.text for prompt in self.prompts))

    def with_scope(self, scope: str | None) -> "NewTask":
        """Set the task's scope. None means "system-prompt" if the data has a system prompt or tools, else "similar"."""
        is_instructed = any(has_instructions(prompt.chat) for prompt in self.prompts)
        if scope is None:
            scope = SYSTEM_PROMPT if is_instructed else SIMILAR_PROMPTS
        if scope == SYSTEM_PROMPT and not is_instructed:
            raise InputError(
                f"The scope is {SYSTEM_PROMPT}, but the new data has no conversation with a system prompt or tools. "
                "Add the system prompt to its rows, or leave out --scope (scope=)."
            )
        return self._replace(scope=scope)


def has_instructions(chat: Conversation) -> bool:
    """Tell whether a conversation has a system prompt or tools."""
    return chat.messages[0]["role"] in _SYSTEM_ROLES or bool(chat.template_kwargs.get("tools"))


def read_instructions(chat: Conversation) -> str:
    """Return a conversation's system prompt and tools as one text, by which they can be compared."""
    system = [message["content"] for message in chat.messages[:1] if message["role"] in _SYSTEM_ROLES]
    return str([system, chat.template_kwargs.get("tools") or None])


def read_first_exchange(example: Example, template: ChatTemplate) -> Conversation:
    """Return a row up to its second prompt: any system prompt, the first prompt, and all that responds to that."""
    row = example.origin
    if not isinstance(row, Conversation):
        chat, response = _first_turn(example, template)
        return chat.with_turn("assistant", response)
    prompt_positions = _find_user_turns(row)
    end = prompt_positions[1] if len(prompt_positions) > 1 else None
    return Conversation(row.messages[:end], None, row.template_kwargs)


def read_last_prompts(corpus: Corpus, template: ChatTemplate) -> list[Prompt]:
    """Cut each conversation after the user's last turn."""
    return _read_prompts(corpus, template, max)


def draw_prompts(corpus: Corpus, template: ChatTemplate, rng: np.random.Generator) -> list[Prompt]:
    """Cut each conversation after one of the user's turns, at random."""
    return _read_prompts(corpus, template, rng.choice)


def _read_prompts(corpus: Corpus, template: ChatTemplate, choose: Callable[[list[int]], int]) -> list[Prompt]:
    """Read a prompt from each row. A completion is left out, since it has not been through the chat template."""
    prompts = []
    for example in corpus.examples:
        row = example.origin
        if isinstance(row, Completion):
            continue
        if isinstance(row, Conversation) and _find_user_turns(row):
            chat = Conversation(row.messages[: choose(_find_user_turns(row)) + 1], None, row.template_kwargs)
        else:
            chat, _ = _first_turn(example, template)
        prompts.append(Prompt(chat.messages[-1]["content"], corpus.name, chat))
    return [prompt for prompt in prompts if prompt.text]


def _find_user_turns(chat: Conversation) -> list[int]:
    return [position for position, message in enumerate(chat.messages) if message["role"] == "user"]


def _first_turn(example: Example, template: ChatTemplate) -> tuple[Conversation, str]:
    """Return a row's first prompt and its response."""
    row = example.origin
    if isinstance(row, Completion):
        return make_single_turn(row.prompt.strip()), row.response
    if not isinstance(row, Conversation):  # It went through the template already, so it is read from its text.
        turns = template.parse_exchanges(example.inputs["input_ids"].tolist())
        return next(turns, (make_single_turn(""), ""))

    roles = [message["role"] for message in row.messages]
    n_prompt_messages = roles.index("user") + 1 if "user" in roles else 0
    responses = [message["content"] for message in row.messages[n_prompt_messages:] if message["role"] == "assistant"]
    chat = (
        Conversation(row.messages[:n_prompt_messages], None, row.template_kwargs)
        if n_prompt_messages
        else make_single_turn("")
    )
    return chat, responses[0] if responses else ""
