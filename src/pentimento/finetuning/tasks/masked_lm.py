"""Masked language models."""

from transformers.models.auto import modeling_auto

from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.files import Source
from pentimento.finetuning.data.masked import masked_texts
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.tasks.base import PredictorKind


class MaskedLM(PredictorKind):
    name = "masked language model"
    auto_class, architectures = "AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    options = ("context", "text_column")
    takes_heads = True

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        return preprocessing.check_tokens(
            masked_texts(source, name, preprocessing, data_config).check_size(12, 200, "masked tokens")
        )
