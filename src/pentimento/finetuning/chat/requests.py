"""Requests that the old model writes itself: general ones, and near neighbours of the new data.

Given its chat template up to the start of the user's turn, a chat model writes that turn too (Magpie; Xu et al. 2024).
Given also the first words of a new request, it writes one that looks like the new data and is about something else.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor

from pentimento.finetuning.chat.wording import words
from pentimento.finetuning.data.conversations import Completion, Conversation, single_turn
from pentimento.finetuning.data.corpus import Corpus, Example
from pentimento.finetuning.data.template import ChatTemplate
from pentimento.finetuning.models.generation import Speaker, TokenIds, sample_tokens

GENERAL, NEAR = "general", "near"
_LENGTH = 20
_NEAR_SHARE = 0.6
_OPENERS, _FLATTENED = 200, 0.35
"""A general request begins with one of so many likeliest tokens, drawn by this power of its probability."""
_COOLED, _FAMILIAR, _ENDING, _SHORTEST = 0.7, 2.0, 3.5, 3
"""For close requests: the temperature; what the logits of the new data's tokens gain; and those of a sentence's end,
once so many tokens are written."""
_NEIGHBOURS, _OF_THE_TASK = 3, 0.15
"""A request is taken to belong to the new task if it is more like the new data than this share of that data is."""
_GENERAL_KEPT = 0.8
"""The least share of the general requests that is taken to lie outside the new task."""
_SENTENCE_END = re.compile(r"[.?!。？！؟\n]")


class Request(NamedTuple):
    """`text` is the user's turn in `chat`."""

    text: str
    kind: str
    chat: Conversation


class NewTask(NamedTuple):
    """The first request of each conversation, with the system prompt and tools that go with it; and the answers."""

    requests: list[Request]
    answers: list[str]

    @classmethod
    def of(cls, corpus: Corpus, template: ChatTemplate) -> "NewTask":
        return cls._of([_first_exchange(each, template) for each in corpus.examples], corpus.name)

    @classmethod
    def in_tokens(cls, rows: Sequence[TokenIds], template: ChatTemplate) -> "NewTask":
        """Of every turn in rows that went through the template, and may each hold several conversations."""
        return cls._of([each for ids in rows for each in template.exchanges_in(ids)], "")

    @classmethod
    def _of(cls, found: Sequence[tuple[Conversation, str]], name: str) -> "NewTask":
        requests = [Request(text, name, chat) for chat, _ in found if (text := chat.messages[-1]["content"])]
        return cls(requests, [answer for _, answer in found if answer])


def _first_exchange(example: Example, template: ChatTemplate) -> tuple[Conversation, str]:
    """Of a row that went through the template already, it is read from the text."""
    if isinstance(form := example.form, Completion):
        return single_turn(form.prompt.strip()), form.answer
    if isinstance(form, Conversation):
        asked = next((at + 1 for at, each in enumerate(form.messages) if each["role"] == "user"), 0)
        answer = next((each["content"] for each in form.messages[asked:] if each["role"] == "assistant"), "")
        return Conversation(form.messages[:asked], None, form.arguments) if asked else single_turn(""), answer
    return next(template.exchanges_in(example.inputs["input_ids"].tolist()), (single_turn(""), ""))


class Likeness:
    """Of a text to the new data's requests, from 0 to 1: its mean cosine with the nearest, by TF-IDF of letters.

    Only sequences of letters that the new requests have are counted.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        self._vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
        self._known = self._vectors.fit_transform([*dict.fromkeys(texts)])

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        return self._cosines(self._vectors.transform(texts))[:, :_NEIGHBOURS].mean(1)

    @property
    def of_the_task(self) -> float:
        """The likeness from which a request may well belong to the new task."""
        if self._known.shape[0] == 1:
            return 0.9
        return float(np.quantile(self._cosines(self._known)[:, 1 : _NEIGHBOURS + 1].mean(1), _OF_THE_TASK))

    def _cosines(self, vectors: Any) -> np.ndarray:
        return -np.sort(-(vectors @ self._known.T).toarray(), 1)


@dataclass(frozen=True)
class Author:
    """The old model, writing the user's turn.

    Left to itself it writes at more length than people do, and about anything, so that length and topic tell its
    requests from the new ones. If they are to be `close`, they are short, and half of the near ones favour the new
    data's words.
    """

    speaker: Speaker
    template: ChatTemplate
    close: bool = False

    def written(self, count: int, new: Sequence[Request], seed: int) -> list[Request]:
        """At most so many, all different, in a random order. None is of the new task."""
        random, near = np.random.default_rng(seed), round(_NEAR_SHARE * count) if new else 0
        models = [new[at] for at in random.integers(max(len(new), 1), size=near)]
        openings = [" ".join(each.text.split()[: random.integers(1, 3)])[:24] for each in models]
        free = near // 2 if self.close else near
        parts = [([""] * (count - near), []), (openings[:free], []), (openings[free:], new)]
        texts = [text for at, part in enumerate(parts) for text in self._finished(*part, seed + at)]
        found = {}
        for text, model in zip(texts, [None] * (count - near) + models, strict=True):
            if text:
                text = _varied(text, random) if model else text
                chat = _in_place_of(model.chat, text) if model and random.random() < 0.5 else single_turn(text)
                found[text] = Request(text, NEAR if model else GENERAL, chat)
        requests = [*found.values()]
        requests = _outside_the_task(requests, new) if new and requests else requests
        return [requests[at] for at in random.permutation(len(requests))]

    def _finished(self, openings: list[str], new: Sequence[Request], seed: int) -> list[str]:
        """Each as a first sentence. One that does not end in time is cut at a word."""
        tokenizer, random = self.template.tokenizer, torch.Generator().manual_seed(seed)
        prompts, empty = [self.template.begun(each) for each in openings], len(self.template.begun(""))
        ends, familiar = self._favoured(new) if self.close else ([], [])

        def pick(said: Tensor, scores: Tensor) -> Tensor:
            if not said.shape[1] and not any(openings):
                odds = scores.softmax(1)
                least = odds.topk(min(_OPENERS, odds.shape[1])).values[:, -1:]
                return sample_tokens(odds.where(odds >= least, 0) ** _FLATTENED, random)
            if self.close:
                scores = scores / _COOLED
                scores[:, familiar] += _FAMILIAR
                scores[:, ends] += _ENDING * (said.shape[1] >= _SHORTEST)
            return sample_tokens(scores.softmax(1), random)

        texts, special, closing = [], {*tokenizer.all_special_ids, *self.speaker.stops}, self.template.around_request[1]
        for prompt, said in zip(prompts, self.speaker.continued(prompts, _LENGTH, pick), strict=True):
            turn = [*takewhile(lambda token: token not in special, said)]
            text, closed, _ = tokenizer.decode(prompt[empty:] + turn).strip().partition(closing.strip() or "\0")
            end, whole = _SENTENCE_END.search(text, 12), closed or len(turn) < len(said)
            texts.append((text[: end.end()] if end else text if whole else text.rsplit(" ", 1)[0]).strip())
        return [each if len(each.split()) > 1 or len(each) > 5 else "" for each in texts]

    def _favoured(self, new: Sequence[Request]) -> tuple[TokenIds, TokenIds]:
        """The tokens that end a request; and those of the new ones, as typed and as names are written."""
        tokenizer = self.template.tokenizer
        marks = [token for mark, token in tokenizer.get_vocab().items() if mark in (".", "?", "!")]
        texts = (f" {text}" for each in new for text in (each.text, each.text.title()))
        familiar = {
            token for each in texts for token in tokenizer.encode(each, add_special_tokens=False, verbose=False)
        }
        return [*self.speaker.stops, *marks], sorted(familiar - {*marks})


def _outside_the_task(requests: list[Request], new: Sequence[Request]) -> list[Request]:
    """Drop the requests that may belong to the new task.

    Varied training data is so unlike itself that any request would pass for part of it. So a request is dropped only
    if it is also more like that data than most general requests are, or is one of its prompts.
    """
    likeness = Likeness([request.text for request in new])
    similarities = likeness([request.text for request in requests])
    general = similarities[[request.kind == GENERAL for request in requests]]
    usual = np.quantile(general, _GENERAL_KEPT) if len(general) else -np.inf
    is_unlike = (similarities < likeness.of_the_task) | (similarities <= usual)
    trained_on = {tuple(words(request.text)) for request in new}
    unlike = compress(requests, is_unlike)
    return [request for request in unlike if tuple(words(request.text)) not in trained_on]


def _in_place_of(chat: Conversation, text: str) -> Conversation:
    """Any images stay."""
    images = [each for each in chat.messages[-1].get("parts", ()) if each["type"] == "image"]
    parts = {"parts": [*images, {"type": "text", "text": text}]} if images else {}
    return replace(chat, messages=[*chat.messages[:-1], {"role": "user", "content": text} | parts])


def _varied(text: str, random: np.random.Generator) -> str:
    """As people type, so that neither case nor the last mark tells an old request from a new one."""
    text = (text, text.lower(), text[0].upper() + text[1:])[random.integers(3)]
    return text.rstrip(".?!") or text if random.random() < 0.4 else text
