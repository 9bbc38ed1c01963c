"""The user's options and the model's preprocessing, which together decide how rows become examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pentimento.common import InputError
from pentimento.finetuning.data.corpus import Corpus


@dataclass(frozen=True)
class DataConfig:
    """The options that say how much of each data set is read, from which columns, and what is scored.

    Attributes:
        max_tokens: The most tokens that are sampled from one data set.
        context: The length, in tokens, of the windows into which a text is cut.
        text_column: The column of texts, or None to find it by its name.
        label_column: The column of labels, or None to find it by its name.
        seed: The seed for sampling rows.
        max_length: The length, in tokens, at which an example that cannot be cut into windows, such as a conversation,
            is truncated.
        score: "all" to score prompts as well as responses. Otherwise only responses are scored.
        end_token: Whether to end each text with the end-of-sequence token. If None, a completion gets one and a plain
            text does not.
        labels: "names" or "numbers": what a classifier's labels are, if the names of its classes are numbers too.
        ignore_columns: Columns that may be left out although a model usually reads them.
    """

    max_tokens: int
    context: int
    text_column: str | None
    label_column: str | None
    seed: int
    max_length: int
    score: str | None = None
    end_token: bool | None = None
    labels: str | None = None
    ignore_columns: tuple[str, ...] = ()

    @property
    def settings(self) -> dict[str, object]:
        """The options to save with a result. Those that only some models take are included if they were given."""
        settings: dict[str, object] = {
            "max_tokens": self.max_tokens,
            "context": self.context,
            "text_column": self.text_column,
            "label_column": self.label_column,
            "seed": self.seed,
        }
        optional_settings = {
            "score": self.score,
            "end_token": self.end_token,
            "labels": self.labels,
            "ignore_columns": self.ignore_columns,
        }
        return settings | {name: value for name, value in optional_settings.items() if value not in (None, ())}


def parse_column_names(columns: str | Sequence[str]) -> tuple[str, ...]:
    """Parse column names that are given as a list, as one string with commas, or as a list of such strings."""
    comma_separated = columns if isinstance(columns, str) else ",".join(columns)
    return tuple(name.strip() for name in comma_separated.split(",") if name.strip())


@dataclass(frozen=True)
class Preprocessing:
    """All that is needed to turn data into the inputs of one model.

    Attributes:
        processor: The model's tokenizer or image processor.
        config: The model's configuration.
        vocab_size: The number of tokens for which every model that will read this data has an embedding.
        encode_fn: A function from one text or a pair, and a maximum length, to the model's inputs. It is set only if
            that takes more than the tokenizer.
        load_media_processor: A function that loads the processor for audio, or for the images of a conversation.
            It is None for a model that takes neither.
    """

    processor: Any
    config: Any
    vocab_size: int | None = None
    encode_fn: Callable[[Sequence[str], int], dict[str, Tensor]] | None = None
    load_media_processor: Callable[[], Any] | None = None

    @property
    def max_length(self) -> int:
        """The tokenizer's own limit on the length of a sequence."""
        return self.processor.model_max_length

    def check_tokens(self, corpus: Corpus) -> Corpus:
        """Return `corpus`, or raise an `InputError` if it has a token for which some model has no embedding."""
        max_token_id = 0
        for example in corpus.examples:
            for name in ("input_ids", "labels"):
                if name in example.inputs:
                    max_token_id = max(max_token_id, int(example.inputs[name].max()))
        if self.vocab_size and max_token_id >= self.vocab_size:
            token = self.processor.decode([max_token_id])
            raise InputError(
                f"It has the token {token!r}, with id {max_token_id:,}, but a model has only {self.vocab_size:,}. "
                "Save each checkpoint with its own tokenizer, and give the base model first."
            )
        return corpus
