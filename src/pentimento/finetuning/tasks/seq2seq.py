"""Encoder-decoders from text to text, such as T5, BART and NLLB."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from transformers.models.auto import modeling_auto
from trl.data_utils import common_prefix_length

from pentimento.common import InputError, require
from pentimento.common.terms import Terms
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus, Example, take_within_budget
from pentimento.finetuning.data.languages import LANGUAGE_KEYS, LanguageSetter, TargetLanguage
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import (
    PROMPT_PART_COLUMNS,
    PROMPT_RESPONSE_COLUMNS,
    TEXT_COLUMNS,
    Records,
    cell_to_text,
    compute_document_id,
)
from pentimento.finetuning.data.sources import Source
from pentimento.finetuning.metrics.texts import TargetText, TextMetric
from pentimento.finetuning.models.checkpoint import Checkpoint
from pentimento.finetuning.models.generation_config import load_generation_config
from pentimento.finetuning.models.placement import Placement
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.seq2seq import decode_text, generate_texts
from pentimento.finetuning.notices import Code
from pentimento.finetuning.tasks.base import PredictorKind

# With fewer examples, a corpus cannot be split into parts to fit on and to score on.
MIN_EXAMPLES = 24

# The labels of an example for which the tokenizer gives none, as one that adds no end token does for an empty text.
# Without any target, the example would be dropped before the base model could label it.
PLACEHOLDER_LABELS = [0]

# The usual names of the source and target columns, in order of preference.
_COLUMN_PAIRS = (
    *PROMPT_RESPONSE_COLUMNS,
    ("source", "target"),
    ("input", "target"),
    ("inputs", "targets"),
    ("input_text", "target_text"),
    ("text", "summary"),
    ("document", "summary"),
    ("article", "highlights"),
    ("dialogue", "summary"),
)


class ChrF(TextMetric):
    """SacreBLEU's character n-gram F-score, on a scale from 0 to 1."""

    terms = Terms(objective="chrf", unit="chrF", group="text", loss="cross-entropy", percent=True)

    def score(self, predictions: list[str], references: list[str]) -> float:
        require("sacrebleu", "transformers")
        import sacrebleu

        return sacrebleu.corpus_chrf(predictions, [references]).score / 100


class Seq2Seq(PredictorKind):
    """An encoder-decoder from text to text. It is scored by its loss on the target, and by the chrF of its output."""

    name = "encoder-decoder"
    auto_class = "AutoModelForSeq2SeqLM"
    architectures = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    peft_task_type = "SEQ_2_SEQ_LM"
    is_encoder_decoder = True
    text_metric: TextMetric = ChrF()
    diagnosis_max_tokens = 32_768
    repair_max_tokens = 32_768

    def load(self, checkpoint: Checkpoint, pair: tuple[Checkpoint, Checkpoint], placement: Placement) -> Any:
        model = super().load(checkpoint, pair, placement)
        model.generation_config = load_generation_config(checkpoint)  # An adapter may bring its own.
        return model

    def load_processors(self, before: Checkpoint, after: Checkpoint) -> tuple[Any, Any]:
        """Load both tokenizers. Each gets its checkpoint's `generation_config`, which may set the labels' language."""
        base_tokenizer, finetuned_tokenizer = super().load_processors(before, after)
        if finetuned_tokenizer is base_tokenizer:
            finetuned_tokenizer = deepcopy(base_tokenizer)
        base_tokenizer.generation_config = load_generation_config(before)
        finetuned_tokenizer.generation_config = load_generation_config(after)
        return base_tokenizer, finetuned_tokenizer

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        require("sacrebleu", "transformers")  # The metric needs it only later, after long work.
        records = Records.read(source, name, [data_config.text_column, data_config.label_column])
        corpus = _read_text_pairs(records, preprocessing.processor, data_config)
        corpus.check_size(MIN_EXAMPLES, MIN_EXAMPLES, "scored tokens")
        preprocessing.check_tokens(corpus)
        return corpus

    def fill_labels(
        self,
        corpus: Corpus,
        load_base_model: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
    ) -> Corpus:
        """Label an unlabelled corpus with what the base model generates."""
        if corpus.has_labels:
            return corpus
        tokenizer = preprocessing.processor

        def generate() -> list[list[int]]:
            predictor = load_base_model()
            return generate_texts(predictor, corpus, tokenizer, predictor.model.generation_config)

        generations = cache.get_or_compute_json("texts", generate)
        examples = [
            _replace_labels(example, generated_ids, tokenizer, data_config.max_length)
            for example, generated_ids in zip(corpus.examples, generations, strict=True)
        ]
        return replace(corpus, examples=examples, has_labels=True)


def make_seq2seq_example(
    inputs: dict[str, Any], labels: list[int], target: TargetText, document: int, encoder_length: int
) -> Example:
    """Make an example for an encoder-decoder.

    Args:
        inputs: What the encoder reads.
        labels: The tokens that the decoder should predict.
        target: The text that those tokens stand for.
        document: The example's identity, which keeps its copies on one side of a split.
        encoder_length: How many tokens the encoder's input counts as.
    """
    targets = torch.tensor(labels)
    # The labels are among the inputs because each model makes its decoder's inputs from them in its own way.
    return Example(inputs | {"labels": targets}, targets, document, origin=target, n_encoder_tokens=encoder_length)


def make_target_text(
    text: str, labels: list[int], empty_labels: list[int], other_labels: list[int], language: TargetLanguage | None
) -> TargetText:
    """Describe a target text, given the labels that the tokenizer makes of it, of an empty text and of any other.

    The tokens with which the last two begin are the prefix that sets the language. The rest of `empty_labels` is the
    suffix.
    """
    prefix_length = common_prefix_length(empty_labels, other_labels)
    n_tokens = len(labels) if text else 0
    return TargetText(
        text, prefix_length, suffix_ids=empty_labels[prefix_length:], n_tokens=n_tokens, language=language
    )


def _replace_labels(example: Example, generated_ids: list[int], tokenizer: Any, max_length: int) -> Example:
    """Put generated tokens between an example's prefix and suffix, as its labels."""
    target: TargetText = example.origin
    if not target.text:  # A reference that the data gave is kept, since generated texts are scored against it.
        target = target._replace(text=decode_text(generated_ids, tokenizer))
    prefix_ids = example.targets[: target.prefix_length].tolist()
    generated_ids = generated_ids[: max_length - len(prefix_ids) - len(target.suffix_ids)]
    labels = [*prefix_ids, *generated_ids, *target.suffix_ids]
    return make_seq2seq_example(example.inputs, labels, target, example.document, example.n_encoder_tokens)


def _read_text_pairs(records: Records, tokenizer: Any, data_config: DataConfig) -> Corpus:
    """Read source texts, with their targets if there are any. Each side is truncated to `data_config.max_length`."""
    source_column, target_column = _find_columns(records, data_config)
    language_setter = LanguageSetter(tokenizer)
    tokenizer = language_setter.tokenizer
    max_length = data_config.max_length
    n_truncated = 0

    def iter_examples() -> Iterator[Example]:
        nonlocal n_truncated
        for location, row in records.iter_shuffled([source_column], data_config.seed):
            if target_column and target_column not in row:
                raise InputError(f"The {target_column} at {location} is empty.")
            source_text = cell_to_text(row.get(source_column), location)
            target_text = cell_to_text(row[target_column], location) if target_column else ""
            language = language_setter.set_languages(row, location)
            source_text = language_setter.mark_source(source_text, row, location)
            untruncated = tokenizer(source_text, text_target=target_text, verbose=False)
            if max(len(untruncated["input_ids"]), len(untruncated["labels"])) > max_length:
                n_truncated += 1
            yield _tokenize_pair(source_text, target_text, language, tokenizer, max_length)

    examples = take_within_budget(data_config.max_tokens, iter_examples())
    if n_truncated:
        records.add_notice(Code.CUT_SHORT, count=n_truncated, longest=max_length)
    return Corpus(records.name, examples, notices=records.notices, has_labels=target_column is not None)


def _find_columns(records: Records, data_config: DataConfig) -> tuple[str, str | None]:
    """Find the source column and the target column. The target is None if the data holds only sources."""
    usual_pair = records.find_column_pair(_COLUMN_PAIRS)
    if usual_pair:
        source_names = [usual_pair[0].casefold()]
        target_names = [usual_pair[1].casefold()]
    else:
        source_names = [*TEXT_COLUMNS, *(source_name for source_name, _ in _COLUMN_PAIRS)]
        target_names = []

    source_column = records.find_column(source_names, data_config.text_column)
    if not source_column:
        # No name is a usual one for a source, so it must be the only column beside the target.
        likely_target = records.find_column([target_name for _, target_name in _COLUMN_PAIRS], data_config.label_column)
        source_column = records.find_text_column(None, likely_target)

    input_columns = [source_column, *LANGUAGE_KEYS]
    target_column = records.find_label_column(target_names, data_config.label_column, input_columns, "the target text")
    unread_columns = set(records.columns) - {source_column, target_column}
    records.check_unread_columns(unread_columns, data_config.ignore_columns, PROMPT_PART_COLUMNS)
    return source_column, target_column


def _tokenize_pair(
    source_text: str, target_text: str, language: TargetLanguage | None, tokenizer: Any, max_length: int
) -> Example:
    """Make an example of a source and its target, in the languages to which the tokenizer is set."""
    encoding = tokenizer(source_text, text_target=target_text, truncation=True, max_length=max_length)
    empty_labels, other_labels = tokenizer(text_target=["", "a"])["input_ids"]
    whole_labels = tokenizer(text_target=target_text, verbose=False)["input_ids"]
    target = make_target_text(target_text, whole_labels, empty_labels, other_labels, language)
    inputs = {"input_ids": torch.tensor(encoding["input_ids"])}
    labels = encoding["labels"] or PLACEHOLDER_LABELS
    return make_seq2seq_example(inputs, labels, target, compute_document_id(source_text), len(encoding["input_ids"]))
