"""Reading the user's data files for the kind of model at hand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pentimento.checkpoints.data.corpus import Corpus, up_to
from pentimento.checkpoints.data.files import about
from pentimento.checkpoints.data.labelled import labelled_images, labelled_texts, pixels
from pentimento.checkpoints.data.language import Windows
from pentimento.checkpoints.data.records import Records
from pentimento.checkpoints.models.folders import Kind
from pentimento.checkpoints.models.pair import Pair, class_names
from pentimento.core.checks import check_seed, whole_number
from pentimento.core.errors import InputError

MAX_TOKENS = {Kind.LANGUAGE: 32_768, Kind.TEXT_CLASSES: 65_536, Kind.IMAGE_CLASSES: 65_536, Kind.EMBEDDER: 262_144}
LEAST_DOCUMENTS, LEAST_TOKENS, LEAST_EXAMPLES = 12, 500, 40
_UNUSED = {
    Kind.LANGUAGE: ["label_column"],
    Kind.IMAGE_CLASSES: ["context", "text_column"],
    Kind.EMBEDDER: ["text_column", "label_column"],
}


@dataclass(frozen=True)
class Sampling:
    """How much of each file is taken, and from which columns."""

    max_tokens: int
    context: int
    text_column: str | None
    label_column: str | None
    seed: int

    @classmethod
    def checked(cls, kind: Kind, longest: int, *, repairing: bool = False, **given: Any) -> "Sampling":
        """The user's options, where None is the default. `longest` is the most tokens that the model takes at once."""
        for name in (name for name in _UNUSED.get(kind, ()) if given[name] is not None):
            raise InputError(f"--{name.replace('_', '-')} ({name}=) does not apply to a {kind}.")
        tokens, context = given["max_tokens"], given["context"]
        usual = MAX_TOKENS[kind] // (2 if repairing and kind is Kind.LANGUAGE else 1)
        return cls(
            usual if tokens is None else whole_number("max_tokens", tokens, 1),
            min(512, longest) if context is None else whole_number("context", context, 2, longest),
            given["text_column"],
            given["label_column"],
            check_seed(given["seed"]),
        )


@dataclass(frozen=True)
class Intake:
    """What a model takes. `processor` is its tokenizer or image processor, and `template` that for chats."""

    kind: Kind
    processor: Any
    config: Any
    template: str | None = None

    @classmethod
    def of(cls, pair: Pair, side: str) -> "Intake":
        """Old data is read as `before` takes it, and new data as `after` does. Either may lend its chat template."""
        if pair.kind is Kind.IMAGE_CLASSES:
            return cls(pair.kind, pair.image_processor, pair.configs[side])
        own = pair.tokenizers[side]
        return cls(pair.kind, own, pair.configs[side], chat_template(own, *pair.tokenizers.values()))

    def read(self, path: Path, name: str, how: Sampling) -> Corpus:
        if self.kind is Kind.LANGUAGE:
            windows = Windows(self.processor, how.context, self.template)
            with about(path):
                examples = windows.read(path, how.text_column, how.max_tokens, how.seed)
            corpus = Corpus(name, examples, chats=windows.are_chats(examples))
            return self._known(corpus.check_size(LEAST_DOCUMENTS, LEAST_TOKENS, "scored tokens"))

        classes, named = class_names(self.config), (how.text_column, how.label_column)
        with about(path):
            records = Records.read(path, named)
            if self.kind is Kind.IMAGE_CLASSES:
                images = labelled_images(records, classes, path.parent, how.label_column, how.seed)
                corpus = Corpus(name, up_to(how.max_tokens, images), pixels(self.processor))
            else:
                texts = labelled_texts(records, classes, self.processor, how.context, named, how.seed)
                corpus = self._known(Corpus(name, up_to(how.max_tokens, texts)))
        return corpus.check_size(LEAST_EXAMPLES, LEAST_EXAMPLES, "examples")

    def _known(self, corpus: Corpus) -> Corpus:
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
