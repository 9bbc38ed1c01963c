"""Encoder-decoders, from text to text."""

from collections.abc import Callable
from dataclasses import replace

from transformers.models.auto import modeling_auto

from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus, Example
from pentimento.finetuning.data.files import Source
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import Records
from pentimento.finetuning.data.translations import translations, written
from pentimento.finetuning.metrics.texts import CHRF
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.seq2seq import decode_text, generate_texts
from pentimento.finetuning.tasks.base import PredictorKind

LEAST = 24


class Seq2Seq(PredictorKind):
    name = "encoder-decoder"
    auto_class, peft_task = "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"
    architectures = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    encoder_decoder, text_score = True, CHRF
    max_tokens = repair_tokens = 32_768

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        corpus = translations(
            Records.read(source, name, [data_config.text_column, data_config.label_column]), preprocessing, data_config
        )
        return preprocessing.check_tokens(corpus.check_size(LEAST, LEAST, "scored tokens"))

    def fill_labels(
        self,
        corpus: Corpus,
        old: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
    ) -> Corpus:
        if corpus.labelled:
            return corpus
        said = cache.get_or_compute_json("texts", lambda: generate_texts(old(), corpus, data_config.longest))
        examples = [_saying(*each, preprocessing, data_config) for each in zip(corpus.examples, said, strict=True)]
        return replace(corpus, examples=examples, labelled=True)


def _saying(example: Example, ids: list[int], preprocessing: Preprocessing, data_config: DataConfig) -> Example:
    """With these tokens as its labels. A text that was wanted stays so, for the score of what is written."""
    form, opening = example.form, example.targets[: example.form.given].tolist()
    ids = ids[: data_config.longest - len(opening) - len(form.ending)]
    form = form._replace(text=form.text or decode_text(ids, preprocessing.processor))
    return written(example.inputs, [*opening, *ids, *form.ending], example.document, form, example.extra)
