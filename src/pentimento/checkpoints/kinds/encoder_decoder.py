"""Encoder-decoders, from text to text."""

from collections.abc import Callable
from dataclasses import replace

from transformers.models.auto import modeling_auto

from pentimento.checkpoints.data.corpus import Corpus, Example
from pentimento.checkpoints.data.files import Source
from pentimento.checkpoints.data.options import Preprocessing, Sampling
from pentimento.checkpoints.data.records import Records
from pentimento.checkpoints.data.translations import translations, written
from pentimento.checkpoints.kinds.base import PredictorKind
from pentimento.checkpoints.measures.texts import CHRF
from pentimento.checkpoints.models.predictor import Predictor
from pentimento.checkpoints.models.writing import text_of, written_by
from pentimento.checkpoints.work import Work

LEAST = 24


class EncoderDecoder(PredictorKind):
    name = "encoder-decoder"
    auto_class, peft_task = "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"
    architectures = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    encoder_decoder, text_score = True, CHRF
    max_tokens = repair_tokens = 32_768

    def read(self, source: Source, name: str, how: Sampling, takes: Preprocessing) -> Corpus:
        corpus = translations(Records.read(source, name, [how.text_column, how.label_column]), takes, how)
        return takes.check_tokens(corpus.check_size(LEAST, LEAST, "scored tokens"))

    def completed(
        self, corpus: Corpus, old: Callable[[], Predictor], takes: Preprocessing, how: Sampling, work: Work
    ) -> Corpus:
        if corpus.labelled:
            return corpus
        said = work.noted("texts", lambda: written_by(old(), corpus, how.longest))
        examples = [_saying(*each, takes, how) for each in zip(corpus.examples, said, strict=True)]
        return replace(corpus, examples=examples, labelled=True)


def _saying(example: Example, ids: list[int], takes: Preprocessing, how: Sampling) -> Example:
    """Its labels are those of an empty text, so these tokens go after those that set the language."""
    marks, given = example.targets.tolist(), example.form.given
    ids = ids[: how.longest - len(marks)]
    form = example.form._replace(text=text_of(ids, takes.processor))
    return written(example.inputs, marks[:given] + ids + marks[given:], example.document, form, example.extra)
