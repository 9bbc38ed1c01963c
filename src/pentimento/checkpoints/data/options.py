"""What decides how a data file becomes examples."""

from dataclasses import dataclass
from typing import Any

from pentimento.checkpoints.data.corpus import Corpus
from pentimento.core import InputError


@dataclass(frozen=True)
class Sampling:
    """How much of each file is taken, and from which columns."""

    max_tokens: int
    context: int
    text_column: str | None
    label_column: str | None
    seed: int


@dataclass(frozen=True)
class Preprocessing:
    """What one model takes. `processor` is its tokenizer or image processor, and `template` that for chats."""

    processor: Any
    config: Any
    template: str | None = None

    def check_tokens(self, corpus: Corpus) -> Corpus:
        """Refuse a token that the model has no embedding for."""
        highest = max((int(each.inputs["input_ids"].max()) for each in corpus.examples), default=0)
        if highest >= getattr(self.config, "vocab_size", highest + 1):
            raise InputError(
                f"{corpus.name} has the token {self.processor.decode([highest])!r}, number {highest:,}, and the model "
                f"has only {self.config.vocab_size:,}. Save each checkpoint with its own tokenizer."
            )
        return corpus


def chat_template(*tokenizers: Any) -> str | None:
    """The first that any of them has."""
    return next((each.get_chat_template() for each in tokenizers if getattr(each, "chat_template", None)), None)
