"""What decides how data becomes examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pentimento.common import InputError
from pentimento.finetuning.data.corpus import Corpus


@dataclass(frozen=True)
class DataConfig:
    """How much of each file is taken, from which columns, and what is scored.

    `context` is the length of a window of text. What cannot be parted, such as a chat, is cut short at `longest`.
    """

    max_tokens: int
    context: int
    text_column: str | None
    label_column: str | None
    seed: int
    longest: int
    score: str | None = None
    end_token: bool | None = None
    labels: str | None = None
    ignore_columns: tuple[str, ...] = ()

    @property
    def settings(self) -> dict[str, object]:
        """For a result. Those that only some models take are there if they were given."""
        usual = {name: getattr(self, name) for name in ("max_tokens", "context", "text_column", "label_column", "seed")}
        optional = {name: getattr(self, name) for name in ("score", "end_token", "labels", "ignore_columns")}
        return usual | {name: value for name, value in optional.items() if value not in (None, ())}


def column_list(given: str | Sequence[str]) -> tuple[str, ...]:
    """Read the names of columns, from a list or from text with commas."""
    joined = given if isinstance(given, str) else ",".join(given)
    return tuple(name.strip() for name in joined.split(",") if name.strip())


@dataclass(frozen=True)
class Preprocessing:
    """What one model takes. `processor` is its tokenizer or image processor.

    Attributes:
        vocabulary: The number of tokens that every model which is to read this data has an embedding for.
        encoder: From a text or a pair, and a limit on tokens, to inputs; if that takes more than the tokenizer.
        media: Gives what turns sound, or the images of a chat, into inputs.
    """

    processor: Any
    config: Any
    vocabulary: int | None = None
    encoder: Callable[[Sequence[str], int], dict[str, Tensor]] | None = None
    media: Callable[[], Any] | None = None

    @property
    def longest(self) -> int:
        """The tokenizer's own limit."""
        return self.processor.model_max_length

    def check_tokens(self, corpus: Corpus) -> Corpus:
        """Refuse a token that a model has no embedding for."""
        rows = (each.inputs[key] for each in corpus.examples for key in ("input_ids", "labels") if key in each.inputs)
        highest = max((int(each.max()) for each in rows), default=0)
        if self.vocabulary and highest >= self.vocabulary:
            raise InputError(
                f"It has the token {self.processor.decode([highest])!r}, number {highest:,}, and a model has only "
                f"{self.vocabulary:,}. Save each checkpoint with its own tokenizer, and give the earlier one first."
            )
        return corpus
