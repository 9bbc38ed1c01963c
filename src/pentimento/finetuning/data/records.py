"""Rows of data: finding the columns that matter, and sampling evenly."""

import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pentimento.common import InputError, Notice, listed, notice
from pentimento.common.tables import find_column
from pentimento.finetuning.data.files import Source
from pentimento.finetuning.data.formats import Row, Stream, stream_of
from pentimento.finetuning.notices import Code

TEXTS = ("text", "content", "sentence", "document", "code")
CHATS = ("messages", "conversations", "conversation")
PROMPTED = (
    ("prompt", "completion"), ("prompt", "response"), ("instruction", "output"), ("instruction", "response"),
    ("question", "answer"), ("input", "output"),
)  # fmt: skip
QUERIED = (
    ("query", "document"), ("query", "passage"), ("query", "positive"), ("anchor", "positive"), ("query", "answer"),
    ("question", "answer"),
)  # fmt: skip
COMPARED = (
    ("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "sentence"),
    ("question1", "question2"), ("text1", "text2"), ("text_a", "text_b"), *QUERIED,
)  # fmt: skip
LABELS, IMAGES = ("label", "labels"), ("image", "img", "image_path", "file_name", "path")
INPUTS = {*TEXTS, *CHATS, *(name for pair in PROMPTED + COMPARED for name in pair), "chosen", "input_ids"}
PROMPT_PARTS = {"system", "history", "tools", "context", "input", "passage", "reasoning"}
"""Columns that add to a prompt or its response. Others beside a conversation, such as `text`, only repeat it."""
INPUTS |= {*PROMPT_PARTS, "negative", "negatives", "completions"}
"""Columns that usually reach a model."""
_HELD = 2**25
"""Bytes of rows that are fetched in the first pass."""


class Records:
    """One pass notes which cells each row has filled. Further passes fetch the rows that are drawn.

    Attributes:
        notices: What was noticed in reading them. Whoever uses the rows adds to it.
    """

    def __init__(self, stream: Stream, name: str) -> None:
        self.stream = stream
        self.name = name
        self.notices: list[Notice] = []
        shapes: dict[tuple[str, ...], int] = {}
        self._shape_of = np.asarray(array("i", (shapes.setdefault((*row,), len(shapes)) for _, row in self.rows())))
        self._shapes = [*shapes]
        self.columns = [*dict.fromkeys(key for shape in shapes for key in shape)]
        if not self.columns:
            raise InputError("It has no rows.")

    def __len__(self) -> int:
        return len(self._shape_of)

    @classmethod
    def read(cls, source: Source, name: str, named: Iterable[str | None] = ()) -> "Records":
        """`named` are columns that the user has asked for."""
        return cls(stream_of(source, [*INPUTS, *LABELS, *IMAGES, *filter(None, named)]), name)

    def rows(self) -> Iterator[tuple[str, Row]]:
        """In their own order, without their empty cells."""
        for where, row in self.stream.rows():
            yield where, {str(key): cell for key, cell in row.items() if not _is_empty(cell)}

    def column(self, usual: Sequence[str], named: str | None = None) -> str | None:
        """The column that the user named, or else the first of the `usual` names that is there."""
        if named is not None:
            return find_column(named, self.columns)
        present = {name.casefold(): name for name in self.columns}
        return next((present[name] for name in usual if name in present), None)

    def pair(self, usual: Sequence[tuple[str, str]]) -> tuple[str, str] | None:
        """The first of the `usual` pairs of columns that is there."""
        found = ((self.column([one]), self.column([other])) for one, other in usual)
        return next(((one, other) for one, other in found if one and other), None)

    def text_column(self, named: str | None, besides: str | None = None) -> str:
        others = [name for name in self.columns if name != besides]
        if not others:
            raise InputError(f"It has only the column {besides!r}, and no text for the model to read.")
        if column := self.column(TEXTS, named) or (others[0] if len(others) == 1 else None):
            return column
        raise InputError(f"It is not clear which of {listed(others)} holds the text. Name it with --text-column.")

    def answer_column(self, usual: Sequence[str], named: str | None, inputs: Collection[str], what: str) -> str | None:
        """None if it has only `inputs`, and so no labels."""
        if column := self.column(usual, named):
            return column
        if others := [name for name in self.columns if name not in inputs]:
            raise InputError(
                f"It is not clear which of {listed(others)} holds {what}. Name it with --label-column; or, if the old "
                "model is to give the answers, keep only the columns of inputs."
            )
        self.note(Code.LABELLED_BY_OLD_MODEL, [self.name])
        return None

    def text_columns(self, named: str | None, label: str | None) -> list[str]:
        """One, or a pair."""
        pair = self.pair([each for each in COMPARED if str(label).casefold() not in each]) if named is None else None
        return [*(pair or [self.text_column(named, besides=label)])]

    def note(self, code: Code, about: Iterable[object] = (), **fields: object) -> None:
        if (found := notice(code, about, data=self.name, **fields)) not in self.notices:
            self.notices.append(found)

    def check_unread(self, columns: Iterable[str], ignored: Collection[str], inputs: Collection[str] = INPUTS) -> None:
        """Refuse to leave out a column that is among the usual `inputs` of a model, unless it is `ignored`."""
        settled = {name.casefold() for name in ignored}
        unread = sorted(name for name in columns if name.casefold() in inputs and name.casefold() not in settled)
        if unread:
            raise InputError(
                f"The model would not be given {listed(unread)}. Join such a column to the text or the prompt if the "
                f"model should read it, or give --ignore-columns {','.join(unread)} (ignore_columns=)."
            )

    def leave_out(self, count: int, reason: str) -> None:
        """Note that so many rows cannot be scored. The `reason` follows "since"."""
        if count:
            self.note(Code.ROWS_LEFT_OUT, count=count, reason=reason)

    def shuffled(self, columns: Collection[str], seed: int) -> Iterator[tuple[str, Row]]:
        """The rows that have any of the columns filled, in a random order."""
        used = [at for at, shape in enumerate(self._shapes) if not set(columns).isdisjoint(shape)]
        usual = {key for at in used for key in self._shapes[at]}
        strange = {at: [*set(shape) - usual] for at, shape in enumerate(self._shapes) if not usual.issuperset(shape)}
        if strange:
            count, keys = np.isin(self._shape_of, [*strange]).sum(), sorted(set().union(*strange.values()))
            raise InputError(
                f"{count:,} of its rows have none of the columns {listed(sorted(columns))}, and have {listed(keys)} "
                "instead. Give those rows the same columns, or remove them."
            )
        order = np.random.default_rng(seed).permutation(np.flatnonzero(np.isin(self._shape_of, used)))
        size = int(np.clip(_HELD * len(self._shape_of) // (self.stream.size + 1), 64, 8192))
        while len(order):
            drawn, order, size = dict.fromkeys(order[:size].tolist()), order[size:], 4 * size
            drawn.update((at, each) for at, each in enumerate(self.rows()) if at in drawn)
            yield from filter(None, drawn.values())


def as_text(cell: object, where: str, *, unix: bool = True) -> str:
    """A cell's text, by default with the line ends of Unix."""
    if not isinstance(cell, str | int | float | np.number | None):
        raise InputError(f"Text was expected at {where}, not {cell!r:.60}.")
    text = "" if cell is None else str(cell).encode(errors="replace").decode()
    return text.replace("\r\n", "\n").replace("\r", "\n") if unix else text


def identity(*parts: str | bytes) -> int:
    """The same for the same content, so that copies of a document fall on one side of every split."""
    return zlib.crc32(b"\0".join(part.encode() if isinstance(part, str) else part for part in parts))


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    is_nan = isinstance(cell, float) and cell != cell
    return cell is None or cell is pd.NA or is_nan or (isinstance(cell, list | dict) and not cell)
