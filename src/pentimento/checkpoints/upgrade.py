"""Which inputs version 1 of the unfinished work was rightly computed from."""

from collections.abc import Iterable
from pathlib import Path

from pentimento.checkpoints.data.corpus import Corpus
from pentimento.checkpoints.data.formats import is_running_text
from pentimento.checkpoints.data.language import SMALL_TEXT, Windows
from pentimento.checkpoints.kinds.language import LanguageModel
from pentimento.checkpoints.models.adapters import adapter_shapes
from pentimento.checkpoints.pair import Pair


def read_as_in_version_1(pair: Pair, corpora: Iterable[Corpus], files: Iterable[Path]) -> bool:
    """That version scored other tokens of chats, of large text files, and under a tokenizer with a start token.

    It also ran Sentence Transformers' models by itself, and merged adapters on embeddings otherwise.
    """
    takes, speaks = pair.takes["before"], isinstance(pair.kind, LanguageModel)
    differences = (
        any(each.chats or each.notices for each in corpora),
        any(is_running_text(each) and each.stat().st_size > SMALL_TEXT for each in files),
        speaks and Windows(takes.processor, 2).start,
        not speaks and getattr(takes.processor, "model_max_length", 512) < 512,
        any(each.holding("modules.json") for each in pair.checkpoints),
        any("embed" in key for each in pair.checkpoints for key in adapter_shapes(each.adapter)),
    )
    return not any(differences)
