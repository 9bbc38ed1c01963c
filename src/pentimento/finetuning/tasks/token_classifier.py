"""Token classifiers, which tag each word of a text, as in named entity recognition."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from transformers.models.auto import modeling_auto

from pentimento.common import InputError, require
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.conversations import parse_list
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Corpus, Example, take_within_budget
from pentimento.finetuning.data.labelled import PLACEHOLDER_LABEL, LabelEncoder, normalize_label
from pentimento.finetuning.data.languages import UNSPACED_LETTER
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import LABEL_COLUMNS, TEXT_COLUMNS, Records, cell_to_text, compute_document_id
from pentimento.finetuning.data.sources import Source
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.notices import Code
from pentimento.finetuning.tasks.classifier import MIN_EXAMPLES, Classifier, get_class_names

# The usual names of a column whose text is already split into words.
_WORD_COLUMNS = ("tokens", "words")

# The usual names of the column of tags, in order of preference.
_TAG_COLUMNS = ("ner_tags", "tags", *LABEL_COLUMNS)

# The tags of the IOB and IOBES schemes, such as O and B-PER.
_ENTITY_TAG = re.compile(r"O$|[BIES]-")

# Where a tagger's training may have put spaces, if its tokenizer adds none to a list of words: between the words as in
# running text, before every word as `add_prefix_space=True` does, or nowhere. The first is the default.
_SPACINGS = ("between", "before", "nowhere")

# The spacings are compared on so many examples, since each costs a pass through the base model.
_N_EXAMPLES_TO_COMPARE = 64


class _TaggedWords(NamedTuple):
    """The `origin` of an example: its words, and the label id of each if the data has tags."""

    words: list[str]
    label_ids: list[int] | None


class TokenClassifier(Classifier):
    """A model that tags words. It is scored by entity F1 if its tags mark entities, and otherwise by accuracy."""

    name = "token classifier"
    auto_class = "AutoModelForTokenClassification"
    architectures = modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES
    peft_task_type = "TOKEN_CLS"
    can_swap_heads = True
    diagnosis_max_tokens = 32_768
    repair_max_tokens = 32_768

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        columns = [data_config.text_column, data_config.label_column, *_WORD_COLUMNS, *_TAG_COLUMNS]
        corpus = _read_tagged_words(Records.read(source, name, columns), preprocessing, data_config)
        if corpus.task == "entities":
            require("seqeval", "transformers")  # The metric needs it only later, after long work.
        preprocessing.check_tokens(corpus)
        corpus.check_size(MIN_EXAMPLES, MIN_EXAMPLES, "words")
        return corpus

    def fill_labels(
        self,
        corpus: Corpus,
        load_base_model: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
    ) -> Corpus:
        """Fill in missing tags. If there are tags, space the words in the way that the base model tags best.

        A checkpoint does not record how its words were spaced in training, unless its tokenizer adds the spaces.
        """
        if not corpus.has_labels:
            return super().fill_labels(corpus, load_base_model, preprocessing, data_config, cache)
        if not _needs_spaces(preprocessing.processor):
            return corpus
        max_length = min(data_config.max_length, preprocessing.max_length)
        spacing = cache.get_or_compute_json(
            "spacing", lambda: _infer_spacing(load_base_model(), corpus, preprocessing.processor, max_length)
        )
        return preprocessing.check_tokens(_respace(corpus, spacing, preprocessing.processor, max_length))


def _read_tagged_words(records: Records, preprocessing: Preprocessing, data_config: DataConfig) -> Corpus:
    """Read texts as lists of words, with their tags if there are any."""
    tokenizer = preprocessing.processor
    if not tokenizer.is_fast:
        raise InputError("To find each word's tokens, the tokenizer must be saved as tokenizer.json.")
    class_names = get_class_names(preprocessing.config)
    text_column, tag_column = _find_columns(records, data_config)
    label_encoder = LabelEncoder(records, tag_column, class_names, data_config) if tag_column else None
    max_length = min(data_config.max_length, preprocessing.max_length)
    # Where no tags have to line up with the words, the tokenizer may find the words of a plain text itself.
    allows_plain_text = not tag_column and text_column.casefold() not in _WORD_COLUMNS
    spacing = _SPACINGS[0] if _needs_spaces(tokenizer) else "nowhere"
    n_truncated = 0

    def iter_examples() -> Iterator[Example]:
        nonlocal n_truncated
        for location, row in records.iter_shuffled([text_column], data_config.seed):
            cell = row[text_column]
            label_ids = None
            words = []
            if allows_plain_text and isinstance(cell, str):
                text = cell_to_text(cell, location)
                document = compute_document_id(text)
                encoding = tokenizer(text, is_split_into_words=False, truncation=True, max_length=max_length)
            else:
                words = [cell_to_text(word, location) for word in _split_cell(cell)]
                document = compute_document_id(*words)
                if tag_column and label_encoder:
                    label_ids = _encode_tags(_split_cell(row.get(tag_column, [])), len(words), label_encoder, location)
                encoding = _tokenize_words(words, spacing, tokenizer, max_length)
            if encoding.encodings[0].overflowing:
                n_truncated += 1
            yield _make_example(encoding, _TaggedWords(words, label_ids), document)

    examples = take_within_budget(data_config.max_tokens, iter_examples())
    if n_truncated:
        records.add_notice(Code.CUT_SHORT, count=n_truncated, longest=max_length)
    marks_entities = all(_ENTITY_TAG.match(name) for name in class_names)
    return Corpus(
        records.name,
        examples,
        notices=records.notices,
        task="entities" if marks_entities else "tags",
        class_names=class_names,
        has_labels=tag_column is not None,
    )


def _needs_spaces(tokenizer: Any) -> bool:
    """Tell whether a tokenizer runs a list of words together, as RoBERTa's does without `add_prefix_space`."""
    split_ids = tokenizer(["a", "the"], is_split_into_words=True)["input_ids"]
    return bool(split_ids != tokenizer("a the")["input_ids"])


def _tokenize_words(words: list[str], spacing: str, tokenizer: Any, max_length: int) -> Any:
    """Tokenize a list of words, with spaces where one of `_SPACINGS` puts them."""
    spaced_words = words
    if spacing == "before":
        spaced_words = [f" {word}" for word in words]
    elif spacing == "between":
        spaced_words = words[:1]
        for previous_word, word in pairwise(words):
            has_space = not UNSPACED_LETTER.search(previous_word + word)
            spaced_words.append(f" {word}" if has_space else word)
    return tokenizer(spaced_words, is_split_into_words=True, truncation=True, max_length=max_length)


def _make_example(encoding: Any, origin: _TaggedWords, document: int) -> Example:
    inputs = {key: torch.tensor(values) for key, values in encoding.items()}
    return Example(inputs, _align_labels(encoding.word_ids(), origin.label_ids), document, origin=origin)


def _respace(corpus: Corpus, spacing: str, tokenizer: Any, max_length: int) -> Corpus:
    """Tokenize the words of a corpus again, with another spacing."""
    examples = []
    for example in corpus.examples:
        encoding = _tokenize_words(example.origin.words, spacing, tokenizer, max_length)
        examples.append(_make_example(encoding, example.origin, example.document))
    return replace(corpus, examples=examples)


@torch.no_grad()
def _infer_spacing(predictor: Predictor, corpus: Corpus, tokenizer: Any, max_length: int) -> str:
    """Find the spacing with which a model has the lowest loss. It is the default for data that it cannot score."""
    config = predictor.model.config
    sample = corpus.select(range(min(len(corpus), _N_EXAMPLES_TO_COMPARE)))
    has_added_tokens = len(tokenizer) > config.get_text_config().vocab_size
    if get_class_names(config) != list(corpus.class_names) or has_added_tokens:
        return _SPACINGS[0]

    def compute_loss(spacing: str) -> float:
        batches = _respace(sample, spacing, tokenizer, max_length).iter_batches()
        return torch.cat([predictor.losses(batch) for batch in batches]).mean().item()

    return min(_SPACINGS, key=compute_loss)


def _find_columns(records: Records, data_config: DataConfig) -> tuple[str, str | None]:
    """Find the column of words and the column of tags. The second is None if the data has no tags."""
    text_column = records.find_column((*_WORD_COLUMNS, *TEXT_COLUMNS), data_config.text_column)
    if not text_column:
        # No name is a usual one for words, so they must be in the only column beside the tags.
        likely_tag_column = records.find_column(_TAG_COLUMNS, data_config.label_column)
        text_column = records.find_text_column(None, likely_tag_column)
    tag_column = records.find_label_column(_TAG_COLUMNS, data_config.label_column, [text_column], "the tags")
    return text_column, tag_column


def _split_cell(cell: Any) -> list[Any]:
    """Return the items of a cell that holds a list, or else its text split at white space."""
    items = parse_list(cell)
    return str(cell).split() if items is None else items


def _encode_tags(tags: list[Any], n_words: int, label_encoder: LabelEncoder, location: str) -> list[int]:
    """Return the label id of each word. A tag of -100 leaves its word unscored."""
    if len(tags) != n_words:
        raise InputError(f"There are {n_words} words and {len(tags)} tags at {location}.")
    label_ids = []
    for tag in tags:
        is_ignored = normalize_label(tag) == str(IGNORE_INDEX)
        label_ids.append(IGNORE_INDEX if is_ignored else label_encoder.encode(tag, location))
    return label_ids


def _align_labels(word_ids: list[int | None], label_ids: list[int] | None) -> torch.Tensor:
    """Give each word's label to its first token, as Transformers' examples do. The other tokens are not scored.

    Args:
        word_ids: For each token, the number of its word, or None for a special token.
        label_ids: The label of each word, or None if the base model is to give them.
    """
    targets = []
    previous_word_id = None
    for word_id in word_ids:
        if word_id is None or word_id == previous_word_id:
            targets.append(IGNORE_INDEX)
        else:
            targets.append(label_ids[word_id] if label_ids else PLACEHOLDER_LABEL)
        previous_word_id = word_id
    return torch.tensor(targets)
