"""One model, put to questions. All that it says is kept on disk, so it is loaded only for what is new."""

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pentimento.common import InputError
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.chat_images import find_image_tokens, find_images
from pentimento.finetuning.data.conversations import Conversation
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.language import make_example
from pentimento.finetuning.data.packing import PACKED_LENGTH, PackedCorpus
from pentimento.finetuning.data.template import ChatTemplate
from pentimento.finetuning.models.generation import (
    Speaker,
    TokenIds,
    agree_within_rounding,
    attention_span,
    has_ended,
    probe_token_ids,
)
from pentimento.finetuning.models.hidden_states import cached_hidden_states, iter_hidden_states
from pentimento.finetuning.models.hooks import MODEL_ERRORS, replace_forwards
from pentimento.finetuning.models.loading import max_positions
from pentimento.finetuning.models.precision import autocast_bf16
from pentimento.finetuning.models.predictor import Predictor

_AT_ONCE = 384
"""Prompts between two writes to disk."""
_TAKE_ANY_MASK = ("eager", "sdpa")
"""FlashAttention reads a packed row's mask out of bounds, which on CUDA ends the process. So no other is even tried."""
_PACKS: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


@dataclass(frozen=True)
class Respondent:
    """Unless it `chats`, a question is put as plain text, and its answer ends with the line.

    `readout` stands in for the model's head: it takes final states to logits.
    """

    predictor: Callable[[], Predictor]
    template: ChatTemplate
    stops: frozenset[int]
    chats: bool
    cache: DiskCache
    readout: Callable[[Tensor], Tensor] | None = None

    def speaker(self) -> Speaker:
        return Speaker(self.predictor(), self.stops)

    def through(self, name: str, readout: Callable[[Tensor], Tensor]) -> "Respondent":
        return replace(self, cache=self.cache / name, readout=readout)

    def prompt(self, chat: Conversation) -> TokenIds:
        if self.chats or find_images(chat.messages):
            return self.template.prompt(chat)
        labels = {"user": "Question: ", "assistant": "Answer: "}
        text = "".join(f"{labels.get(each['role'], '')}{each['content']}\n" for each in chat.messages)
        return self.template.tokenizer(f"{text}Answer:", verbose=False)["input_ids"]

    def say(self, prompts: Sequence[TokenIds], limits: int | Sequence[int]) -> list[TokenIds]:
        """Its greedy answers, each with the token that ended it, if any did."""
        most, said = [limits] * len(prompts) if isinstance(limits, int) else [*limits], []
        for start in range(0, len(prompts), _AT_ONCE):
            some = [*prompts[start : start + _AT_ONCE]], most[start : start + _AT_ONCE]
            said += self.cache.get_or_compute_json(f"said {key_of(some)}", partial(self._said, *some))
        return said

    def text(self, said: TokenIds) -> str:
        spoken = said[:-1] if has_ended(said, self.stops) else said
        text = self.template.tokenizer.decode(spoken).replace("\0", "␀").strip()
        return text if self.chats else text.partition("\n")[0]

    def chosen(self, prompts: Sequence[TokenIds], choices: Sequence[Sequence[str]]) -> list[int]:
        """The likeliest of each prompt's choices as its answer, by log-probability for each letter."""
        if not prompts:
            return []
        encode = partial(self.template.tokenizer, add_special_tokens=False)
        asked = [prompt for prompt, several in zip(prompts, choices, strict=True) for _ in several]
        answers = encode([each if self.chats else f" {each}" for several in choices for each in several])["input_ids"]
        losses = (loss for loss, _ in self._weighed_once(asked, answers))
        return [int(np.argmin([next(losses) / max(len(each), 1) for each in several])) for several in choices]

    def margins(self, prompts: Sequence[TokenIds], answers: Sequence[TokenIds]) -> list[np.ndarray]:
        """For each token of each answer, its logit less that of the likeliest other token."""
        return [np.array(margins) for _, margins in self._weighed_once(prompts, answers)]

    def _weighed_once(
        self, prompts: Sequence[TokenIds], answers: Sequence[TokenIds]
    ) -> list[tuple[float, list[float]]]:
        key = f"weighed {key_of([prompts, answers])}"
        return self.cache.get_or_compute_json(key, partial(self._weighed, prompts, answers)) if prompts else []

    def hidden_states(self, prompts: Sequence[TokenIds], answers: Sequence[TokenIds]) -> list[Tensor]:
        """(tokens, units) for each answer: the final states from which its tokens are predicted."""
        corpus = exchanges("", prompts, answers)
        return cached_hidden_states(self.cache, f"states {key_of([prompts, answers])}", self.predictor, corpus, packed)

    def _check_room(self, model: Any, rows: list[TokenIds]) -> None:
        if len(longest := max(rows, key=len)) > max_positions(model.config):
            raise InputError(
                f"A question takes {len(longest):,} tokens with the start of its answer, and the model takes "
                f"{max_positions(model.config):,}. It ends: {self.template.tokenizer.decode(longest[-24:-1])!r}"
            )

    def _said(self, prompts: list[TokenIds], limits: list[int]) -> list[TokenIds]:
        speaker = self.speaker()
        self._check_room(speaker.model, [[*each, 0] for each in prompts])
        with replace_forwards({speaker.predictor.layer: self.readout} if self.readout else {}):
            return speaker.continued(prompts, limits)

    @torch.no_grad()
    def _weighed(self, prompts: Sequence[TokenIds], answers: Sequence[TokenIds]) -> list[tuple[float, list[float]]]:
        """Give each answer's loss, and the margin of each of its tokens."""
        predictor = self.predictor()
        self._check_room(predictor.model, [[*one, *other] for one, other in zip(prompts, answers, strict=True)])
        head = predictor.head
        totals = np.zeros(len(prompts))
        margins: list[list[float]] = [[] for _ in prompts]
        for batch, states in iter_hidden_states(predictor, packed(exchanges("", prompts, answers), predictor)):
            with autocast_bf16(predictor.model):
                logits = head.finished(self.readout(states).float()) if self.readout else head.logits(states)
            targets = batch.targets.to(logits.device)[:, None]  # (tokens, 1)
            own = logits.gather(1, targets)[:, 0]
            np.add.at(totals, batch.examples, (logits.logsumexp(1) - own).cpu().numpy())
            best_other = logits.scatter_(1, targets, -torch.inf).amax(1)
            for place, margin in zip(batch.examples, (own - best_other).tolist(), strict=True):
                margins[place].append(margin)
        return [*zip(totals.tolist(), margins, strict=True)]


def exchanges(name: str, prompts: Sequence[TokenIds], answers: Sequence[TokenIds]) -> Corpus:
    """Each is a document, in which the answer is scored."""
    both = enumerate(zip(prompts, answers, strict=True))
    return Corpus(name, [make_example(p + a, at, [False] * len(p) + [True] * len(a)) for at, (p, a) in both])


def packed(corpus: Corpus, predictor: Predictor, row: int = PACKED_LENGTH) -> Corpus:
    """As a `PackedCorpus` corpus, if the model then gives what it gives for each example alone.

    A longer `row` than the usual one is cut to what the model can see.
    """
    fields, model = {key: getattr(corpus, key) for key in Corpus.__dataclass_fields__}, predictor.model
    if model.config.get_text_config()._attn_implementation not in _TAKE_ANY_MASK:
        return Corpus(**fields)
    if model not in _PACKS:
        _PACKS[model] = _packs(predictor)
    fits = min(corpus.longest, PACKED_LENGTH) <= attention_span(model) and not any(
        "pictured" in e.inputs for e in corpus.examples
    )
    row = max(min(row, attention_span(model), max_positions(model.config)), PACKED_LENGTH)
    return PackedCorpus(**fields, row=row) if _PACKS[model] and fits else Corpus(**fields)


@torch.no_grad()
def _packs(predictor: Predictor) -> bool:
    tokens = probe_token_ids(predictor.model)
    trial = exchanges("", [tokens[:-1], tokens[:2] + tokens[:2][::-1]], [tokens[-1:], tokens[:2]])
    try:
        together = predictor.hidden_states(PackedCorpus("", trial.examples).batch([0, 1]))[1:]
    except MODEL_ERRORS:
        return False
    return agree_within_rounding(
        together.float(), predictor.hidden_states(trial.batch([1])).float(), predictor.model.dtype
    )


def key_of(content: Sequence[Any]) -> str:
    text = "".join([json.dumps(content), *(url for each in find_image_tokens(content) for url in each.images)]).encode()
    return f"{len(text)}-{zlib.crc32(text):08x}"
