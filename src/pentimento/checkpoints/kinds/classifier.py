"""Classifiers of texts and of images."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto import modeling_auto

from pentimento.checkpoints.data.corpus import Corpus, up_to
from pentimento.checkpoints.data.files import Source
from pentimento.checkpoints.data.labelled import labelled_images, labelled_texts, pixels
from pentimento.checkpoints.data.options import Preprocessing, Sampling
from pentimento.checkpoints.data.records import Records
from pentimento.checkpoints.kinds.base import PredictorKind
from pentimento.checkpoints.models.adapters import adapter_shapes
from pentimento.checkpoints.models.folders import Checkpoint, read_json
from pentimento.checkpoints.models.processors import image_processors
from pentimento.core import Code, InputError, Notice, notice

_HEADS = ("classifier", "score", "classifier.out_proj")
_LEAST = 40


class Classifier(PredictorKind):
    """Classes are matched by their names, where both models have some."""

    targets, probed = "classes", True

    def config(self, checkpoint: Checkpoint) -> Any:
        """An adapter may bring a head whose classes the base's config does not know."""
        config, shapes = super().config(checkpoint), adapter_shapes(checkpoint.adapter)
        if names := _adapters_classes(checkpoint):
            config.id2label, config.label2id = dict(enumerate(names)), {name: at for at, name in enumerate(names)}
        for head in _HEADS:
            if (shape := shapes.get(f"{head}.weight")) and shape[0] != config.num_labels:
                config.num_labels = shape[0]
        return config

    def old_rows(self, before: Any, after: Any) -> Tensor | None:
        old, new = class_names(before), class_names(after)
        if _are_unnamed(old) or _are_unnamed(new):
            return torch.arange(len(old)) if len(old) == len(new) else None
        return torch.tensor([new.index(name) for name in old]) if set(old) <= set(new) else None

    def relabelled(self, before: Any, after: Any) -> bool:
        rows = self.old_rows(before, after)
        return rows is None or rows.tolist() != [*range(after.num_labels)]

    def notices(self, before: Any, after: Any, tuned: Checkpoint) -> list[Notice]:
        if self.old_rows(before, after) is None:
            return [notice(Code.OTHER_CLASSES)]
        shapes = adapter_shapes(tuned.adapter)
        own_head = any(f"{head}.weight" in shapes for head in _HEADS)
        return [notice(Code.CLASSES_ASSUMED, name=tuned.name)] if own_head and not _adapters_classes(tuned) else []


class TextClassifier(Classifier):
    name = "sequence classifier"
    auto_class, peft_task = "AutoModelForSequenceClassification", "SEQ_CLS"
    architectures = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    def read(self, source: Source, name: str, how: Sampling, takes: Preprocessing) -> Corpus:
        classes, records = class_names(takes.config), Records.read(source, name, [how.text_column, how.label_column])
        texts = up_to(how.max_tokens, labelled_texts(records, classes, takes, how))
        return takes.check_tokens(Corpus(name, texts, notices=records.notices)).check_size(_LEAST, _LEAST, "examples")


class ImageClassifier(Classifier):
    name = "image classifier"
    auto_class = "AutoModelForImageClassification"
    architectures = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    options = ("label_column",)

    def processors(self, before: Checkpoint, after: Checkpoint) -> tuple[Any, Any]:
        return image_processors(before, after)

    def read(self, source: Source, name: str, how: Sampling, takes: Preprocessing) -> Corpus:
        classes, records = class_names(takes.config), Records.read(source, name, [how.label_column])
        folder = source.parent if isinstance(source, Path) else Path()
        images = up_to(how.max_tokens, labelled_images(records, classes, folder, how.label_column, how.seed))
        corpus = Corpus(name, images, pixels(takes.processor), notices=records.notices)
        return corpus.check_size(_LEAST, _LEAST, "examples")


def class_names(config: Any) -> list[str]:
    """The name of each row of the head."""
    if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
        raise InputError(
            "The model's head gives one score, as for regression or reranking, or several labels at once. Only heads "
            "that choose one class are read. See diagnose_finetuning for the others."
        )
    return [str(config.id2label[row]) for row in range(config.num_labels)]


def _adapters_classes(checkpoint: Checkpoint) -> list[str]:
    """From a config that was saved beside an adapter."""
    if checkpoint.adapter is None or not (checkpoint.adapter / "config.json").exists():
        return []
    names = read_json(checkpoint.adapter / "config.json").get("id2label") or {}
    return [names[row] for row in sorted(names, key=int)]


def _are_unnamed(names: list[str]) -> bool:
    return all(name == f"LABEL_{row}" for row, name in enumerate(names))
