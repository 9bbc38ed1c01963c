"""Examples for a model that writes down speech."""

import io
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from scipy.signal import resample_poly
from torch import Tensor

from pentimento.common import InputError
from pentimento.finetuning.data.corpus import Corpus, Example, pad_batch, take_within_budget
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import Records, as_text, identity
from pentimento.finetuning.data.translations import TargetText, written

CLIP_TOKENS = 512
"""What a clip counts as, in a budget of tokens and in a batch."""
CLIPS = ("audio", "file_name", "path", "file", "audio_filepath")
TRANSCRIPTS = ("text", "sentence", "transcription", "transcript")


class Transcriber:
    """Makes examples. Whisper's tokenizer begins their labels with the language: the row's, or else its own."""

    def __init__(self, preprocessing: Preprocessing, longest: int) -> None:
        self._takes, self._longest, self._tokenizer = preprocessing, longest, cache(self._in_language)

    def example(self, clip: np.ndarray, text: str, language: str | None, document: int) -> Example:
        language = language or getattr(self._takes.processor, "language", None)
        tokenizer, start = self._tokenizer(language), self._takes.config.decoder_start_token_id
        ids, empty, other = tokenizer([text, "", "a"], truncation=True, max_length=self._longest)["input_ids"]
        begun = int(ids[:1] == [start])  # The model puts that token first by itself.
        form = TargetText.of(text, empty[begun:], other[begun:], (language or "en").lower() in ("en", "english"))
        return written({"clip": clip, "language": language}, ids[begun:] or [0], document, form, CLIP_TOKENS)

    def _in_language(self, language: str | None) -> Any:
        tokenizer = self._takes.processor
        if language is None or not knows_languages(self._takes.config):
            return tokenizer
        try:
            (tokenizer := deepcopy(tokenizer)).set_prefix_tokens(language, tokenizer.task or "transcribe")
        except ValueError as error:
            raise InputError(f"The model does not know the language {language!r}. Give a code, such as de.") from error
        return tokenizer


def knows_languages(config: Any) -> bool:
    """Whisper tells so by the size of its vocabulary."""
    return bool(config.model_type == "whisper" and config.vocab_size > 51_864)


def transcripts(
    records: Records, folder: Path, extractor: Any, preprocessing: Preprocessing, data_config: DataConfig
) -> Corpus:
    """A clip that is longer than the model hears at once is left out."""
    if (column := records.column(CLIPS)) is None:
        raise InputError(f"None of its columns is called {' or '.join(CLIPS)}.")
    language = records.column(["language", "locale"])
    text = records.answer_column(
        TRANSCRIPTS, data_config.text_column or data_config.label_column, [column, str(language)], "what is said"
    )
    transcriber, long = Transcriber(preprocessing, data_config.longest), []

    def examples() -> Iterator[Example]:
        for where, row in records.shuffled([column], data_config.seed):
            clip = _clip(row[column], folder, extractor.sampling_rate, where)
            if len(clip) > getattr(extractor, "n_samples", np.inf):
                long.append(where)
                continue
            named = str(row.get(str(language), "")).strip().lower().partition("-")[0]
            said = as_text(row.get(str(text)), where)
            yield transcriber.example(clip, said, named or None, identity(clip.tobytes()))

    found, prepare = take_within_budget(data_config.max_tokens, examples()), partial(_features, extractor)
    if long:
        records.leave_out(len(long), f"they are longer than {extractor.n_samples / extractor.sampling_rate:g} seconds")
    return Corpus(records.name, found, prepare, notices=records.notices, labelled=text is not None)


def _features(extractor: Any, inputs: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
    """Whisper's are always of one length."""
    clips, padding = [each["clip"] for each in inputs], {} if hasattr(extractor, "n_samples") else {"padding": True}
    heard = extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="pt", **padding)
    return dict(heard) | pad_batch([{"labels": each["labels"]} for each in inputs])


def _clip(cell: Any, folder: Path, rate: int, where: str) -> np.ndarray:
    """In one channel, at the model's `rate`. A cell has a file's bytes or path, or samples and their rate."""
    try:
        if isinstance(cell, dict) and "array" in cell:
            samples, own = np.asarray(cell["array"], np.float32), int(cell["sampling_rate"])
        else:
            source = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
            content = source if isinstance(source, bytes) else (folder / str(source).strip()).read_bytes()
            samples, own = soundfile.read(io.BytesIO(content), dtype="float32")
        samples = samples.mean(int(np.argmin(samples.shape))) if samples.ndim > 1 else samples
        if not samples.size:
            raise ValueError("it is empty.")
        return resample_poly(samples, rate, own).astype(np.float32)
    except (OSError, ValueError, KeyError, soundfile.SoundFileError) as error:
        raise InputError(f"The sound at {where} cannot be read: {error!s:.300}") from error
