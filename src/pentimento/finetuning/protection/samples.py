"""What the old model writes to be replayed: conversations if it chats, and otherwise text."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import torch

from pentimento.common import Progress, stepper
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.chatting import ends_turns
from pentimento.finetuning.chat.requests import Author, Request
from pentimento.finetuning.chat.respondent import Respondent
from pentimento.finetuning.data.chat_images import to_standard_message
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.template import ChatTemplate, stop_token_ids
from pentimento.finetuning.models.generation import TokenIds, has_ended
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.tasks.causal_lm.sampling import sample_text

Row = dict[str, Any]
LENGTH, TEXT_LENGTH = 32, 128
"""The most tokens of an answer, whose start is where fine-tuning does most harm; and of a text."""
_WHOLE_SENTENCES = re.compile(r".*(?:[^\d\s][.?!][\"'”)]?(?=\s)|[。？！])", re.DOTALL)
_AT_ONCE = 128


@dataclass(frozen=True)
class Sampler:
    """`predictor` is the old model."""

    predictor: Predictor
    preprocessing: Preprocessing
    cache: DiskCache

    @cached_property
    def respondent(self) -> Respondent:
        template = ChatTemplate(self.preprocessing.processor, self.preprocessing.media)
        stops = stop_token_ids(template, self.predictor.model.generation_config.eos_token_id)
        return Respondent(lambda: self.predictor, template, stops, True, self.cache)

    @cached_property
    def chats(self) -> bool:
        return ends_turns(self.respondent)

    def conversations(
        self, count: int, new: Sequence[Request], length: int, seed: int, progress: Progress | None = None
    ) -> list[Row]:
        """At most so many, with greedy answers of up to `length` tokens. Some are near neighbours of `new`."""
        respondent, step = self.respondent, stepper(progress, 1 + -(-count // _AT_ONCE))
        author = Author(respondent.speaker(), respondent.template, close=True)
        requests, rows = author.written(count, new, seed), list[Row]()
        for start in range(0, count, _AT_ONCE):
            step()
            some = requests[start : start + _AT_ONCE]
            rows += map(self._row, some, respondent.say([respondent.prompt(each.chat) for each in some], length))
        step()
        return [each for each in rows if each["messages"][-1]["content"]]

    def texts(self, count: int, length: int, data_config: DataConfig, progress: Progress | None = None) -> list[Row]:
        """From so many samples of `length` tokens. Each is parted where the model ends a text."""
        tokenizer, data_config = (
            self.preprocessing.processor,
            replace(data_config, max_tokens=count * length, context=length),
        )
        with torch.no_grad():
            corpus = sample_text(
                lambda: self.predictor, self.preprocessing, data_config, self.cache, lambda n: stepper(progress, n)
            )
        ends = {tokenizer.bos_token_id, tokenizer.eos_token_id}
        samples = (each.inputs["input_ids"].tolist() for each in corpus.examples)
        runs = (run for ids in samples for run in groupby(ids, ends.__contains__))
        return [{"text": text} for is_end, ids in runs if not is_end and (text := tokenizer.decode([*ids])).strip()]

    def _row(self, request: Request, said: TokenIds) -> Row:
        """An answer that goes on is cut after its last whole sentence, if it has one."""
        text, finished = self.respondent.text(said), has_ended(said, self.respondent.stops)
        if not finished and (whole := _WHOLE_SENTENCES.match(text)):
            text = whole[0]
        arguments = {key: each for key, each in request.chat.arguments.items() if each is not None}
        more = {"tools": arguments.pop("tools", None), "chat_template_kwargs": arguments}
        messages = [*map(to_standard_message, request.chat.messages), {"role": "assistant", "content": text}]
        return {"messages": messages, "kind": request.kind, "finished": finished} | {k: v for k, v in more.items() if v}


def as_lines(rows: Sequence[Row]) -> bytes:
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in rows).encode()
