"""Encoder-decoders, from text to text."""

from collections.abc import Callable
from dataclasses import replace

from transformers.models.auto import modeling_auto

from pentimento.finetuning.cache import Work
from pentimento.finetuning.data.corpus import Corpus, Example
from pentimento.finetuning.data.files import Source
from pentimento.finetuning.data.options import Preprocessing, Sampling
from pentimento.finetuning.data.records import Records
from pentimento.finetuning.data.translations import translations, written
from pentimento.finetuning.metrics.texts import CHRF
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.seq2seq import text_of, written_by
from pentimento.finetuning.tasks.base import PredictorKind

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
    """With these tokens as its labels. A text that was wanted stays so, for the score of what is written."""
    form, opening = example.form, example.targets[: example.form.given].tolist()
    ids = ids[: how.longest - len(opening) - len(form.ending)]
    form = form._replace(text=form.text or text_of(ids, takes.processor))
    return written(example.inputs, [*opening, *ids, *form.ending], example.document, form, example.extra)
