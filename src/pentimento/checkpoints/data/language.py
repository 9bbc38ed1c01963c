"""Windows of tokens for a causal language model: from running text, documents, completions or chats."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch

from pentimento.checkpoints.data.corpus import UNSCORED, Example, up_to
from pentimento.checkpoints.data.records import CHATS, PROMPTED, Records, as_text, identity, is_running_text
from pentimento.core import InputError
from pentimento.core.tables import read_text

_SLAB, _SLABS = 250_000, 4
"""Running text is tokenised in slabs of so many characters, and so many slabs are shuffled together."""
_DOCUMENTS = 48
"""While other documents wait, none takes more than one part in so many of the tokens."""
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}

Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class Windows:
    """Cuts each document into windows of `context` tokens that do not overlap. A window's first token is not scored."""

    tokenizer: Any
    context: int
    template: str | None = None

    def read(self, path: Path, text_column: str | None, max_tokens: int, seed: int) -> list[Example]:
        """A random sample of a file, of at most `max_tokens`."""
        if is_running_text(path):
            return up_to(max_tokens, self._running(as_text(read_text(path), "the file"), seed))
        return self.sample(self._documents(Records.read(path, [text_column]), text_column, seed), max_tokens)

    def sample(self, documents: Iterable[list[Example]], max_tokens: int) -> list[Example]:
        """Windows up to `max_tokens`, from many documents rather than from a few long ones."""
        most = max(max_tokens // _DOCUMENTS // self.context, 1)

        def in_turn() -> Iterator[Example]:
            waiting: list[Example] = []
            for windows in documents:
                yield from windows[:most]
                waiting += windows[most:]
            yield from waiting

        return up_to(max_tokens, in_turn())

    def of_tokens(self, ids: torch.Tensor, document: int, scored: torch.Tensor | None = None) -> list[Example]:
        """The windows that have something to score."""
        wanted = ids if scored is None else ids.masked_fill(~scored, UNSCORED)
        return [
            Example({"input_ids": window}, torch.cat([answers[1:], torch.tensor([UNSCORED])]), document)
            for window, answers in zip(ids.split(self.context), wanted.split(self.context), strict=True)
            if (answers[1:] != UNSCORED).any()
        ]

    def are_chats(self, examples: Sequence[Example]) -> bool:
        """Whether they have prompts that are not scored, or are text that went through the chat template already."""
        if any((each.targets[:-1] == UNSCORED).any() for each in examples):
            return True
        asked = [{"role": "user", "content": "?"}]
        with suppress(InputError):
            cue = self._rendered(asked, "", prompt=True).removeprefix(self._rendered(asked, "")).strip()
            return bool(cue) and any(cue in self.tokenizer.decode(each.inputs["input_ids"]) for each in examples)
        return False

    def _rendered(self, messages: list[dict[str, Any]], where: str, prompt: bool = False) -> str:
        if self.template is None:
            raise InputError("It holds chat messages, and neither checkpoint's tokenizer has a chat template.")
        options = {"chat_template": self.template, "tokenize": False, "add_generation_prompt": prompt}
        try:
            return self.tokenizer.apply_chat_template(messages, **options) if messages else ""
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The chat template refuses the messages at {where}: {error}") from error

    def _running(self, text: str, seed: int) -> Iterator[Example]:
        """Each window is a document."""
        random = np.random.default_rng(seed)
        starts = random.permutation(range(0, len(text), _SLAB))
        for first in range(0, len(starts), _SLABS):
            windows = [each for at in starts[first : first + _SLABS] for each in self._plain(text[at : at + _SLAB])]
            for at in random.permutation(len(windows)):
                yield windows[at]._replace(document=identity(windows[at].inputs["input_ids"].numpy().tobytes()))

    def _documents(self, records: Records, named: str | None, seed: int) -> Iterator[list[Example]]:
        if chat := records.column(CHATS, named) if named is None or named.casefold() in CHATS else None:
            for where, (cell,) in records.shuffled([chat], seed):
                yield self._chat(_messages(cell, where), where)
        elif named is None and (pair := records.pair(PROMPTED)):
            extra = records.column(["input", "context"]) if pair[0].casefold() == "instruction" else None
            for where, cells in records.shuffled([*pair, *filter(None, [extra])], seed):
                yield self._prompted(cells, where)
        else:
            for where, (cell,) in records.shuffled([records.text_column(named)], seed):
                yield self._plain(as_text(cell, where))

    def _plain(self, text: str) -> list[Example]:
        ids = torch.tensor(self.tokenizer(text, verbose=False)["input_ids"], dtype=torch.long)
        return self.of_tokens(ids, identity(text))

    def _prompted(self, cells: list[Any], where: str) -> list[Example]:
        """The completion follows the prompt with nothing between, as trainers join them."""
        if isinstance(cells[0], list | np.ndarray):
            prompt = _messages(cells[0], where)
            return self._chat(prompt + _messages(cells[1], where), where, len(prompt))
        start = "\n".join(as_text(cell, where) for cell in (cells[0], *cells[2:]) if cell is not None)
        text = start + as_text(cells[1], where)
        return self._marked(text, [(len(start), len(text))], special=True)

    def _chat(self, messages: list[dict[str, Any]], where: str, first: int = 0) -> list[Example]:
        """An assistant's turn is what the template adds for it after the prompt to answer, with its end marker."""
        text, spans = self._rendered(messages, where), [(0, 0)]
        for turn in (at for at in range(first, len(messages)) if messages[at]["role"] == "assistant"):
            asked = self._rendered(messages[:turn], where, prompt=True)
            answered = self._rendered(messages[: turn + 1], where)
            if turn and text.startswith(answered) and answered.startswith(asked):
                spans.append((len(asked), len(answered)))
                continue
            # Some templates write a turn differently once another follows. Its own words are then what is scored.
            content, earlier = messages[turn]["content"].strip(), messages[turn - 1]["content"].strip() * (turn > 0)
            start = text.find(content, max(text.find(earlier, spans[-1][1]) + len(earlier), spans[-1][1]))
            if start < 0:
                raise InputError(f"The chat template rewrites the assistant's turn at {where}, so it cannot be found.")
            spans.append((start, start + len(content)))
        return self._marked(text, spans, special=False)

    def _marked(self, text: str, spans: Spans, *, special: bool) -> list[Example]:
        """Only the tokens that end inside a span are scored."""
        if not self.tokenizer.is_fast:
            raise InputError("Chats and completions need a tokenizer that is saved as tokenizer.json.")
        tokens = self.tokenizer(text, add_special_tokens=special, return_offsets_mapping=True, verbose=False)
        scored = [any(start < end <= stop for start, stop in spans) for _, end in tokens["offset_mapping"]]
        ids = torch.tensor(tokens["input_ids"], dtype=torch.long)
        return self.of_tokens(ids, identity(text), torch.tensor(scored, dtype=torch.bool))


def _messages(cell: Any, where: str) -> list[dict[str, Any]]:
    """Messages as `role` and `content`, or in ShareGPT's `from` and `value`. In CSV they are JSON text."""

    def message(given: dict[str, Any]) -> dict[str, Any]:
        role = given.get("role") or given["from"]
        content = given.get("content", given.get("value"))
        if isinstance(content, list | np.ndarray):
            content = "".join(part["text"] for part in content)
        rest = {key: value for key, value in given.items() if value is not None}
        return rest | {"role": _ROLES.get(role.lower(), role.lower()), "content": as_text(content, where)}

    try:
        return [message(each) for each in (json.loads(cell) if isinstance(cell, str) else cell)]
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise InputError(f"At {where} there must be a list of messages, each with a role and text content.") from error
