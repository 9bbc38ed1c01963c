"""Encoder-decoders from speech to text, such as Whisper."""

import io
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from scipy.signal import resample_poly
from torch import Tensor
from transformers.models.auto import modeling_auto
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from pentimento.common import InputError, format_list, require
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus, Example, pad_batch, take_within_budget
from pentimento.finetuning.data.languages import LANGUAGE_KEYS, LanguageSetter, TargetLanguage
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import Records, cell_to_text, compute_document_id
from pentimento.finetuning.data.sources import Source, get_base_folder
from pentimento.finetuning.metrics.word_errors import WordErrorRate
from pentimento.finetuning.models.checkpoint import Checkpoint
from pentimento.finetuning.models.predictor import Predictor, to_model_device
from pentimento.finetuning.models.processors import make_processor_loader
from pentimento.finetuning.models.seq2seq import read_whisper_prompt
from pentimento.finetuning.tasks.seq2seq import (
    MIN_EXAMPLES,
    PLACEHOLDER_LABELS,
    Seq2Seq,
    make_seq2seq_example,
    make_target_text,
)

# The usual names of the column of audio, in order of preference.
_AUDIO_COLUMNS = ("audio", "file_name", "path", "file", "audio_filepath")

# The usual names of the column of transcripts.
_TRANSCRIPT_COLUMNS = ("text", "sentence", "transcription", "transcript")

# The usual names of the column that gives each clip's language.
_LANGUAGE_COLUMNS = ("language", "locale")

# A clip has no tokens, so it counts as this many in a budget of tokens and in a batch.
_TOKENS_PER_CLIP = 512

# A data set's language is detected from so many of its clips, since each costs a pass through the encoder.
_N_CLIPS_TO_DETECT_LANGUAGE = 9

# The size of the vocabulary of an English-only Whisper. Whisper's own code takes any larger one as multilingual.
_ENGLISH_WHISPER_VOCAB_SIZE = 51_864

WORD_ERROR_RATE = WordErrorRate()


class Speech(Seq2Seq):
    """A speech-to-text model. It is scored by its loss on the transcript, and by the word error rate of its output."""

    name = "speech-to-text model"
    auto_class = "AutoModelForSpeechSeq2Seq"
    architectures = modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
    text_metric = WORD_ERROR_RATE
    diagnosis_max_tokens = 131_072
    repair_max_tokens = 131_072

    def load_processors(self, before: Checkpoint, after: Checkpoint) -> tuple[Any, Any]:
        """Load both tokenizers, and let them share Whisper's table of spellings, which is often saved with only one."""
        tokenizers = super().load_processors(before, after)
        tables = [getattr(tokenizer, "english_spelling_normalizer", None) for tokenizer in tokenizers]
        for tokenizer in tokenizers:
            tokenizer.english_spelling_normalizer = tables[0] or tables[1]
        return tokenizers

    def get_media_loader(self, checkpoint: Checkpoint, other: Checkpoint) -> Callable[[], Any]:
        return make_processor_loader(transformers.AutoFeatureExtractor, checkpoint, other)

    def get_max_length(self, config: Any) -> int:
        return getattr(config, "max_target_positions", None) or super().get_max_length(config)

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        require("jiwer", "transformers")  # The metric needs it only later, after long work.
        if preprocessing.load_media_processor is None:
            raise InputError("Audio needs the model's feature extractor. Give its whole processor as tokenizer=.")
        records = Records.read(source, name, [*_AUDIO_COLUMNS, data_config.text_column, data_config.label_column])
        corpus = _read_clips(
            records, get_base_folder(source), preprocessing.load_media_processor(), preprocessing, data_config
        )
        corpus.check_size(MIN_EXAMPLES, MIN_EXAMPLES, "scored tokens")
        preprocessing.check_tokens(corpus)
        return corpus

    def prepare_replay_data(self, corpus: Corpus) -> Corpus:
        """Mark the corpus as unlabelled, so that a repair follows the base model's own transcripts.

        The loss on anyone else's transcripts is mostly about case and punctuation, which fine-tuning teaches.
        """
        return replace(corpus, has_labels=False)

    def fill_labels(
        self,
        corpus: Corpus,
        load_base_model: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
    ) -> Corpus:
        """Fill in Whisper's task and any missing languages, and then missing transcripts."""
        if _is_multilingual(preprocessing.config):
            corpus = _complete_whisper_prompts(corpus, load_base_model, preprocessing, data_config, cache)
        return super().fill_labels(corpus, load_base_model, preprocessing, data_config, cache)


class _ExampleBuilder:
    """A maker of examples from clips and their transcripts.

    Args:
        preprocessing: The model's tokenizer and config.
        max_length: The length at which labels are truncated.
        default_language: The language of a clip whose row names none, for Whisper.
        task: Whisper's task, "transcribe" or "translate".
    """

    def __init__(
        self,
        preprocessing: Preprocessing,
        max_length: int,
        default_language: str | None = None,
        task: str = "transcribe",
    ) -> None:
        self._config = preprocessing.config
        self._max_length = max_length
        self._default_language = default_language
        self._task = task
        self._language_setter = LanguageSetter(preprocessing.processor)
        self._tokenizer = self._language_setter.tokenizer
        if _is_multilingual(self._config):
            self._tokenizer = deepcopy(self._tokenizer)  # It will be set to each clip's language.

    def build(self, waveform: np.ndarray, transcript: str, row_language: str | None, document: int) -> Example:
        """Make an example. `row_language` is None if the row names no language."""
        language = self._set_language(row_language)
        encodings = self._tokenizer([transcript, "", "a"], truncation=True, max_length=self._max_length)
        labels, empty_labels, other_labels = encodings["input_ids"]
        if labels[:1] == [self._config.decoder_start_token_id]:  # The model puts that token first by itself.
            labels = labels[1:]
            empty_labels = empty_labels[1:]
            other_labels = other_labels[1:]

        target = make_target_text(transcript, labels, empty_labels, other_labels, language)
        target = target._replace(
            is_english=self._is_english(language.code if language else row_language),
            spellings=getattr(self._tokenizer, "english_spelling_normalizer", None),
        )
        inputs = {"clip": waveform, "language": row_language}
        return make_seq2seq_example(inputs, labels or PLACEHOLDER_LABELS, target, document, _TOKENS_PER_CLIP)

    def _set_language(self, row_language: str | None) -> TargetLanguage | None:
        """Set the tokenizer to a clip's language. Return None if that is not known, or is not marked in labels."""
        if not _is_multilingual(self._config):
            # A tokenizer with a language for each side, such as SeamlessM4T's, transcribes if both are the same.
            spoken_language = row_language or getattr(self._tokenizer, "src_lang", None)
            return self._language_setter.set_languages(dict.fromkeys(LANGUAGE_KEYS, spoken_language), "a clip")

        code = row_language or self._default_language
        if code is None:
            return None
        token = f"<|{code}|>"
        # The tokenizer would take a language that only later Whispers have, and mark it with some other token.
        token_id = self._tokenizer.convert_tokens_to_ids(token)
        if code not in TO_LANGUAGE_CODE.values() or self._tokenizer.convert_ids_to_tokens(token_id) != token:
            raise InputError(f"The model does not know the language {code!r}. Give a code, such as de.")
        self._tokenizer.set_prefix_tokens(code, self._task)
        return TargetLanguage(code, token_id, is_from_row=row_language is not None)

    def _is_english(self, language: str | None) -> bool | None:
        """Tell whether the model should write English for a clip in `language`. Return None if that is not known."""
        if self._task == "translate":
            return True
        return language.strip("_") in ("en", "eng") if language else None


def _complete_whisper_prompts(
    corpus: Corpus,
    load_base_model: Callable[[], Predictor],
    preprocessing: Preprocessing,
    data_config: DataConfig,
    cache: DiskCache,
) -> Corpus:
    """Begin each clip's labels with its language and the task.

    The language is the row's, or else the generation config's, or else the tokenizer's, or else the one that the base
    model detects.
    """
    tokenizer = preprocessing.processor
    # A tokenizer that came from a `Trainer` has no generation config, but there the model is in memory.
    generation_config = getattr(tokenizer, "generation_config", None) or load_base_model().model.generation_config
    language, task = read_whisper_prompt(generation_config)
    language = _parse_language(language or tokenizer.language or "")
    task = "translate" if "translate" in (task, tokenizer.task) else "transcribe"

    without_language = [index for index, example in enumerate(corpus.examples) if not example.inputs["language"]]
    if without_language and language is None:
        sample = corpus.select(without_language[:_N_CLIPS_TO_DETECT_LANGUAGE])
        language = cache.get_or_compute_json(
            "language", lambda: _detect_language(load_base_model().model, sample, tokenizer)
        )

    builder = _ExampleBuilder(preprocessing, data_config.max_length, language, task)
    examples = [
        builder.build(example.inputs["clip"], example.origin.text, example.inputs["language"], example.document)
        for example in corpus.examples
    ]
    return replace(corpus, examples=examples)


def _is_multilingual(config: Any) -> bool:
    """Tell whether a model is a Whisper whose labels begin with their language."""
    return bool(config.model_type == "whisper" and config.vocab_size > _ENGLISH_WHISPER_VOCAB_SIZE)


@torch.no_grad()
def _detect_language(model: Any, corpus: Corpus, tokenizer: Any) -> str:
    """Return the code of the language that Whisper detects in a corpus. Raise `InputError` if it detects several."""
    if not getattr(model.generation_config, "lang_to_id", None):
        raise InputError(f"{corpus.name} needs a column language, with a code such as de.")
    language_ids: set[int] = set()
    for batch in corpus.iter_batches():
        input_features = to_model_device(model, batch.inputs)["input_features"]
        language_ids.update(model.detect_language(input_features).tolist())

    language_tokens = tokenizer.convert_ids_to_tokens(sorted(language_ids))  # Such as "<|de|>"
    languages = [str(token.strip("<|>")) for token in language_tokens]
    if len(languages) > 1:
        raise InputError(
            f"{corpus.name} names no language, and the base model detects {format_list(languages)} in it. "
            "Add a column language, with a code such as de."
        )
    return languages[0]


def _read_clips(
    records: Records, folder: Path, feature_extractor: Any, preprocessing: Preprocessing, data_config: DataConfig
) -> Corpus:
    """Read clips, with their transcripts if there are any. Paths in the rows are relative to `folder`.

    A clip that is longer than the model takes at once is left out.
    """
    audio_column, transcript_column, language_column = _find_columns(records, data_config)
    builder = _ExampleBuilder(preprocessing, data_config.max_length)
    max_samples = getattr(feature_extractor, "n_samples", np.inf)
    n_too_long = 0

    def iter_examples() -> Iterator[Example]:
        nonlocal n_too_long
        for location, row in records.iter_shuffled([audio_column], data_config.seed):
            waveform = _load_waveform(row[audio_column], folder, feature_extractor.sampling_rate, location)
            if len(waveform) > max_samples:
                n_too_long += 1
                continue
            language = _parse_language(row.get(language_column, "")) if language_column else None
            transcript = cell_to_text(row.get(transcript_column), location) if transcript_column else ""
            yield builder.build(waveform, transcript, language, compute_document_id(waveform.tobytes()))

    examples = take_within_budget(data_config.max_tokens, iter_examples())
    if n_too_long:
        max_seconds = max_samples / feature_extractor.sampling_rate
        records.report_skipped_rows(n_too_long, f"they are longer than {max_seconds:g} seconds")
    collate = partial(_collate_clips, feature_extractor)
    return Corpus(records.name, examples, collate, notices=records.notices, has_labels=transcript_column is not None)


def _find_columns(records: Records, data_config: DataConfig) -> tuple[str, str | None, str | None]:
    """Find the columns of audio, of transcripts and of languages. The last two are None if the data lacks them."""
    audio_column = records.find_column(_AUDIO_COLUMNS)
    if audio_column is None:
        raise InputError(f"None of its columns is called {' or '.join(_AUDIO_COLUMNS)}.")
    language_column = records.find_column(_LANGUAGE_COLUMNS)
    input_columns = [audio_column, language_column] if language_column else [audio_column]
    requested_column = data_config.text_column or data_config.label_column
    transcript_column = records.find_label_column(
        _TRANSCRIPT_COLUMNS, requested_column, input_columns, "the transcript"
    )
    return audio_column, transcript_column, language_column


def _parse_language(cell: object) -> str | None:
    """Return a language's code, so that "de-CH", "de_DE", "German" and "<|de|>" become "de". An empty cell is None."""
    language, _, _ = str(cell).strip().strip("<|>").lower().replace("_", "-").partition("-")
    return TO_LANGUAGE_CODE.get(language, language) or None


def _load_waveform(cell: Any, folder: Path, sampling_rate: int, location: str) -> np.ndarray:
    """Load a clip as a mono waveform at `sampling_rate`, of shape (n_samples,).

    The cell holds an audio file's bytes or its path, or a dictionary with either, or one with samples and their rate.
    """
    require("soundfile", "transformers")
    import soundfile

    try:
        if isinstance(cell, dict) and "array" in cell:
            waveform = np.asarray(cell["array"], np.float32)
            original_rate = int(cell["sampling_rate"])
        else:
            waveform, original_rate = soundfile.read(io.BytesIO(_read_audio_bytes(cell, folder)), dtype="float32")
        if waveform.ndim > 1:
            channel_axis = int(np.argmin(waveform.shape))  # Some libraries put the channels first, and others last.
            waveform = waveform.mean(axis=channel_axis)
        if not waveform.size:
            raise ValueError("it is empty.")
        return resample_poly(waveform, sampling_rate, original_rate).astype(np.float32)
    except (OSError, ValueError, KeyError, soundfile.SoundFileError) as error:
        raise InputError(f"The audio at {location} cannot be read: {error!s:.300}") from error


def _read_audio_bytes(cell: Any, folder: Path) -> bytes:
    """Return the content of the audio file that a cell holds or names."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    return (folder / str(cell).strip()).read_bytes()


def _collate_clips(feature_extractor: Any, example_inputs: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
    """Turn the waveforms and labels of several examples into a batch of the model's inputs."""
    waveforms = [inputs["clip"] for inputs in example_inputs]
    # Whisper's extractor pads every clip to `n_samples` by default. Others must be asked to pad to the longest.
    padding_kwargs = {} if hasattr(feature_extractor, "n_samples") else {"padding": True}
    features = feature_extractor(
        waveforms, sampling_rate=feature_extractor.sampling_rate, return_tensors="pt", **padding_kwargs
    )
    labels = pad_batch([{"labels": inputs["labels"]} for inputs in example_inputs])
    return dict(features) | labels
