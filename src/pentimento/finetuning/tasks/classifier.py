"""Classifiers of texts, of their words, and of images. One of texts may give scores instead, as a reranker does."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.auto import modeling_auto

from pentimento.common import InputError
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.files import Source, folder_of
from pentimento.finetuning.data.labelled import labelled_images, labelled_texts
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.rankings import CANDIDATES, ranked_texts
from pentimento.finetuning.data.records import Records
from pentimento.finetuning.data.scores import SCORES, scored_texts
from pentimento.finetuning.data.words import TAGS, WORDS, tagged_words
from pentimento.finetuning.models.adapters import adapter_shapes
from pentimento.finetuning.models.folders import Checkpoint, read_json
from pentimento.finetuning.models.processors import image_processors
from pentimento.finetuning.tasks.base import PredictorKind

_HEADS = ("classifier", "score", "classifier.out_proj")
_CHOOSING = (None, "single_label_classification")
_LEAST = 40


class Classifier(PredictorKind):
    """Classes are matched by their names, where both models have some."""

    options: tuple[str, ...] = (*PredictorKind.options, "labels")

    def config(self, checkpoint: Checkpoint) -> Any:
        """An adapter may bring a head whose classes the base's config does not know."""
        config, shapes = super().config(checkpoint), adapter_shapes(checkpoint.adapter)
        if names := _adapters_classes(checkpoint):
            config.id2label, config.label2id = dict(enumerate(names)), {name: at for at, name in enumerate(names)}
        elif checkpoint.same_classes is False and checkpoint.adapter:  # The base's names are not its own.
            config.id2label = {row: f"LABEL_{row}" for row in range(config.num_labels)}
            config.label2id = {name: row for row, name in config.id2label.items()}
        for head in _HEADS:
            if (shape := shapes.get(f"{head}.weight")) and shape[0] != config.num_labels:
                config.num_labels = shape[0]
        return config

    def old_rows(self, before: Any, after: Any) -> Tensor | None:
        old, new = class_names(before), class_names(after)
        if not _chooses(before):  # Scores are not picked out of a wider head.
            same = len(old) == len(new) and (old == new or _are_unnamed(old) or _are_unnamed(new))
            return torch.arange(len(old)) if same else None
        if _are_unnamed(old) or _are_unnamed(new):
            return torch.arange(len(old)) if len(old) == len(new) else None
        return torch.tensor([new.index(name) for name in old]) if set(old) <= set(new) else None

    def relabelled(self, before: Any, after: Any) -> bool:
        rows = self.old_rows(before, after)
        return rows is None or rows.tolist() != [*range(after.num_labels)]

    def check_pair(self, before: Checkpoint, after: Checkpoint) -> None:
        """Ask whether a head of the old size has the old classes, unless both checkpoints name them or neither does."""
        old, new = class_names(self.config(before)), class_names(self.config(after))
        if after.same_classes and len(old) != len(new):
            raise InputError(f"{before.name} has {len(old)} classes, and {after.name} has {len(new)}, so they differ.")
        if after.same_classes is not None or len(old) != len(new) or len(old) == 1:
            return
        if _has_nameless_head(after) or _are_unnamed(old) != _are_unnamed(new):
            raise InputError(
                f"It is not clear whether the head of {after.name} is for the same {len(old)} classes as that of "
                f"{before.name}, since one of them does not name its classes. Give --same-classes or "
                "--no-same-classes (same_classes=), or save a config.json with id2label beside its weights."
            )


class TextClassifier(Classifier):
    name = "sequence classifier"
    auto_class, peft_task = "AutoModelForSequenceClassification", "SEQ_CLS"
    architectures = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    takes_heads = True

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        names, columns = class_names(preprocessing.config), [data_config.text_column, data_config.label_column]
        if _chooses(preprocessing.config):
            corpus = labelled_texts(Records.read(source, name, columns), names, preprocessing, data_config)
        else:
            records = Records.read(source, name, [*columns, *SCORES, *CANDIDATES, *names])
            ranked = ranked_texts(records, preprocessing, data_config) if len(names) == 1 else None
            corpus = scored_texts(records, names, preprocessing, data_config) if ranked is None else ranked
        return preprocessing.check_tokens(corpus).check_size(_LEAST, _LEAST, "examples")


class TokenClassifier(Classifier):
    name = "token classifier"
    auto_class, peft_task = "AutoModelForTokenClassification", "TOKEN_CLS"
    architectures = modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES
    max_tokens = repair_tokens = 32_768
    takes_heads = True

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        records = Records.read(source, name, [data_config.text_column, data_config.label_column, *WORDS, *TAGS])
        corpus = tagged_words(records, class_names(preprocessing.config), preprocessing, data_config)
        return preprocessing.check_tokens(corpus).check_size(_LEAST, _LEAST, "words")


class ImageClassifier(Classifier):
    name = "image classifier"
    auto_class = "AutoModelForImageClassification"
    architectures = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    options = ("label_column", "labels")

    def processors(self, before: Checkpoint, after: Checkpoint) -> tuple[Any, Any]:
        return image_processors(before, after)

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        if not _chooses(preprocessing.config):
            raise InputError(
                "Of images, only heads that choose one class are read. See diagnose_finetuning for others."
            )
        records = Records.read(source, name, [data_config.label_column])
        corpus = labelled_images(
            records, class_names(preprocessing.config), folder_of(source), preprocessing.processor, data_config
        )
        return corpus.check_size(_LEAST, _LEAST, "examples")


def class_names(config: Any) -> list[str]:
    """The name of each row of the head."""
    return [str(config.id2label[row]) for row in range(config.num_labels)]


def _chooses(config: Any) -> bool:
    """Whether the head answers with one class."""
    return config.num_labels > 1 and config.problem_type in _CHOOSING


def _adapters_classes(checkpoint: Checkpoint) -> list[str]:
    """From a config that was saved beside an adapter."""
    if checkpoint.adapter is None or not (checkpoint.adapter / "config.json").exists():
        return []
    names = read_json(checkpoint.adapter / "config.json").get("id2label") or {}
    return [names[row] for row in sorted(names, key=int)]


def _has_nameless_head(checkpoint: Checkpoint) -> bool:
    """PEFT saves a classifier's head with its adapter, and no config that would name the classes."""
    shapes = adapter_shapes(checkpoint.adapter)
    return any(f"{head}.weight" in shapes for head in _HEADS) and not _adapters_classes(checkpoint)


def _are_unnamed(names: list[str]) -> bool:
    return all(name == f"LABEL_{row}" for row, name in enumerate(names))
