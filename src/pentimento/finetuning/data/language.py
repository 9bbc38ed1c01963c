"""Examples for a causal language model. Text is cut into windows, and an answer always stays with its prompt."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pentimento.common import InputError, titled
from pentimento.common.text import TextFile
from pentimento.finetuning.data.chat_images import find_image_tokens
from pentimento.finetuning.data.conversations import ASKED, IMAGE_COLUMNS, Completion, Conversation, RowReader
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Corpus, Example, take_within_budget
from pentimento.finetuning.data.files import Source, folder_of
from pentimento.finetuning.data.formats import Row, is_running_text, pieces
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import CHATS, PROMPT_PARTS, PROMPTED, TEXTS, Records, as_text, identity
from pentimento.finetuning.data.template import ChatTemplate, TokenizedChat
from pentimento.finetuning.notices import Code

SMALL_TEXT = 1_000_000
"""Up to so many bytes, all of a text file is tokenised. Of a larger one, only the pieces that are drawn are."""
_SLAB = 250_000
_DOCUMENTS = 48
"""While other documents wait, none takes more than one part in so many of the tokens."""


@dataclass(frozen=True)
class Windows:
    """Cuts text into windows of `context` tokens that do not overlap. A window's first token is not scored."""

    tokenizer: Any
    context: int

    @cached_property
    def start(self) -> list[int]:
        """What the tokenizer puts before a text. Each window gets it, since such a model is lost without."""
        first = self.tokenizer("a")["input_ids"][:1]
        return first if first and first[0] in self.tokenizer.all_special_ids and first != self._bare("a")[:1] else []

    def of_text(self, text: str) -> list[Example]:
        ids = self.tokenizer(text, verbose=False)["input_ids"][len(self.start) :]
        size, document = self.context - len(self.start), identity(text)
        windows = (self.start + ids[at : at + size] for at in range(0, len(ids), size))
        return [make_example(each, document) for each in windows if len(each) > 1]

    def of_file(self, path: Path, name: str, data_config: DataConfig) -> Corpus:
        """Each window is a document, and all of the file is as likely to be drawn."""
        file, random = TextFile.in_unicode(path), np.random.default_rng(data_config.seed)
        if path.stat().st_size > SMALL_TEXT:
            sample = file.head[:_SLAB]
            length = max(len(sample) * (self.context - 1) // max(len(self._bare(sample)), 1), 2)
            drawn = Records(pieces(file, length), name).shuffled(["text"], data_config.seed)
            windows: Iterable[Example] = (each for _, row in drawn for each in self.of_text(row["text"]))
        else:
            text = as_text(file.head, "the file")
            slabs = (text[at : at + _SLAB] for at in random.permutation(range(0, len(text), _SLAB)))
            found = [each for slab in slabs for each in self.of_text(slab)]
            windows = (found[at] for at in random.permutation(len(found)))
            windows = (each._replace(document=identity(each.inputs["input_ids"].numpy().tobytes())) for each in windows)
        return Corpus(name, take_within_budget(data_config.max_tokens, windows))

    def _bare(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def make_example(ids: list[int], document: int, scored: Sequence[bool] | None = None) -> Example:
    """Each token's target is the next, if that is scored."""
    targets = [each if scored is None or scored[at] else IGNORE_INDEX for at, each in enumerate(ids)]
    inputs = {"input_ids": torch.tensor(ids)} | dict(zip(["pictured"], find_image_tokens(ids), strict=False))
    return Example(inputs, torch.tensor([*targets[1:], IGNORE_INDEX]), document)


def read_language_data(source: Source, name: str, preprocessing: Preprocessing, data_config: DataConfig) -> Corpus:
    """A random sample of at most `data_config.max_tokens`. If no conversation has an answer, it is not `labelled`."""
    if isinstance(source, Path) and is_running_text(source):
        return Windows(preprocessing.processor, data_config.context).of_file(source, name, data_config)
    given = ChatTemplate(preprocessing.processor, preprocessing.media), data_config, folder_of(source)
    rows = _Rows(Records.read(source, name, [data_config.text_column]), *given)
    if len(corpus := rows.corpus()) or not rows.unanswered:
        return corpus
    (records := Records.read(source, name, [data_config.text_column])).note(Code.LABELLED_BY_OLD_MODEL, [name])
    return replace(_Rows(records, *given, requests=True).corpus(), labelled=False)


@dataclass
class _Rows:
    """Each row may have its own form. `stops` gathers the tokens at which their answers end.

    If they are `requests`, each gets one token in the place of an answer.
    """

    records: Records
    template: ChatTemplate
    data_config: DataConfig
    folder: Path
    requests: bool = False
    unanswered: int = 0
    stops: set[int | None] = field(default_factory=set)
    answers: int = 0
    cut: int = 0
    unscored: int = 0

    def corpus(self) -> Corpus:
        examples, records = take_within_budget(self.data_config.max_tokens, self._in_turn()), self.records
        if self.cut:
            records.note(Code.CUT_SHORT, count=self.cut, longest=self.data_config.longest)
        records.leave_out(self.unscored, "they have no response within the context")
        chats = self.answers > 0 or self._are_rendered(examples)
        stops = sorted(each for each in self.stops if each is not None)
        return Corpus(records.name, examples, chats=chats, stops=stops, notices=records.notices)

    def _in_turn(self) -> Iterator[Example]:
        """From many documents rather than from a few long ones."""
        most, waiting = max(self.data_config.max_tokens // _DOCUMENTS // self.data_config.context, 1), []
        for where, row in self.records.shuffled(self._columns, self.data_config.seed):
            windows = self._document(where, row)
            yield from windows[:most]
            waiting += windows[most:]
        yield from waiting

    @cached_property
    def _structured(self) -> list[str]:
        """The columns that make a row more than plain text. A column that the user names leaves no others."""
        records, named = self.records, self.data_config.text_column
        if named is not None:
            return [str(records.column([], named))] if named.casefold() in CHATS else []
        paired = [name for pair in PROMPTED for name in records.pair([pair]) or ()]
        if self.template.media and records.column(IMAGE_COLUMNS) and not (paired or records.column(TEXTS)):
            paired += filter(None, [records.column(ASKED)])
        return paired + [found for name in (*CHATS, "chosen", "input_ids") if (found := records.column([name]))]

    @cached_property
    def _columns(self) -> list[str]:
        if not self._structured:
            return [self.records.text_column(self.data_config.text_column)]
        return [*self._structured, *filter(None, [self.records.column(TEXTS, self.data_config.text_column)])]

    def _document(self, where: str, row: Row) -> list[Example]:
        if row.keys().isdisjoint(self._structured):
            if self.data_config.text_column is None:
                self.records.check_unread(row.keys() - {self._columns[-1]}, self.data_config.ignore_columns)
            return self._plain(as_text(row[self._columns[-1]], where))
        if "input_ids" in row and self.data_config.text_column is None:
            return self._whole(_tokenised(row, where))
        reader = RowReader(row, where, self.template.source, self.folder)
        form = reader.read({each.casefold() for each in self.records.columns})
        if any(str(reader.left.get(key)).lower() == "false" for key in ("label", "kto_tag")):
            return []
        if (
            not self.requests
            and isinstance(form, Conversation)
            and all(e["role"] != "assistant" for e in form.messages)
        ):
            self.unanswered += 1
        with titled(where.capitalize()):
            tokens = self._chat(form) if isinstance(form, Conversation) else self._completion(form)
        said = self.template.tokenizer.decode(tokens.ids) if reader.left else ""
        unread = (key for key, cell in reader.left.items() if not (isinstance(cell, str) and cell.strip() in said))
        self.records.check_unread(unread, self.data_config.ignore_columns, PROMPT_PARTS)
        self.answers += 1
        return [each._replace(form=form) for each in self._whole(tokens)]

    def _plain(self, text: str) -> list[Example]:
        if self.data_config.end_token:
            return self._windows.of_text(self._ended(text))
        windows = self._windows.of_text(text)
        return windows[:-1] + [each._replace(last=True) for each in windows[-1:]]

    def _chat(self, chat: Conversation) -> TokenizedChat:
        if self.requests:
            return TokenizedChat.after(prompt := self.template.prompt(chat), [*prompt, 0])
        tokens = self.template.tokens(chat, whole=self.data_config.score == "all")
        for part in self.template.left_out(chat):
            self.records.note(Code.LEFT_OUT_BY_TEMPLATE, [part])
        self.stops.add(self.template.end_of_turn)
        return tokens

    def _completion(self, pair: Completion) -> TokenizedChat:
        answer = pair.answer if self.data_config.end_token is False else self._ended(pair.answer)
        prompt, ids = self.template.tokenizer([pair.prompt, pair.prompt + answer], verbose=False)["input_ids"]
        return TokenizedChat.after([] if self.data_config.score == "all" else prompt, ids)

    def _ended(self, text: str) -> str:
        tokenizer = self.template.tokenizer
        self.stops.add(tokenizer.eos_token_id)
        return text.removesuffix(tokenizer.eos_token or "") + (tokenizer.eos_token or "")

    def _whole(self, tokens: TokenizedChat) -> list[Example]:
        """One example. As in a trainer, its start is kept if it is too long."""
        ids, scored = tokens.ids[: self.data_config.longest], tokens.scored[: self.data_config.longest]
        self.cut += len(ids) < len(tokens.ids)
        marks = [*find_image_tokens(tokens.ids)]
        kept = any(scored[1:]) and not any(each in tokens.ids[len(ids) :] for each in marks)
        self.unscored += not kept
        document = identity(np.array(tokens.ids).tobytes(), *(url for each in marks for url in each.images))
        return [make_example(ids, document, scored)] if kept else []

    def _are_rendered(self, examples: Sequence[Example]) -> bool:
        """Whether plain text went through the chat template already."""
        with suppress(InputError):
            cue, decode = self.template.cue.strip(), self.template.tokenizer.decode
            if cue and any(cue in decode(each.inputs["input_ids"]) for each in examples):
                self.stops.add(self.template.end_of_turn)
                return True
        return False

    @cached_property
    def _windows(self) -> Windows:
        return Windows(self.template.tokenizer, self.data_config.context)


def _tokenised(row: Row, where: str) -> TokenizedChat:
    """A row that a trainer takes as it is, with `labels` or masks to say what is scored."""
    ids = np.asarray(row["input_ids"])
    masks = [np.asarray(row[key]) != 0 for key in ("completion_mask", "assistant_masks") if key in row]
    masks = [np.asarray(row["labels"]) != IGNORE_INDEX] if "labels" in row else masks
    real = np.asarray(row.get("attention_mask", np.ones(ids.shape))) != 0
    are_tokens = ids.ndim == 1 and ids.dtype.kind in "iu" and ids.min() >= 0
    if not are_tokens or any(each.shape != ids.shape for each in (real, *masks)):
        raise InputError(f"At {where}, input_ids must be a list of tokens' numbers, and as long as any labels or mask.")
    return TokenizedChat(ids[real].tolist(), np.all([real, *masks], 0)[real].tolist())
