"""Image classifiers, such as ViT and ResNet."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.models.auto import modeling_auto

from pentimento.common import InputError
from pentimento.finetuning.data.corpus import Corpus, Example, take_within_budget
from pentimento.finetuning.data.images import decode_image, read_image_bytes
from pentimento.finetuning.data.labelled import LabelledRow, find_class_column, iter_labelled_rows, make_single_target
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import IMAGE_FILE_COLUMNS, Records, compute_document_id
from pentimento.finetuning.data.sources import Source, get_base_folder
from pentimento.finetuning.models.checkpoint import Checkpoint
from pentimento.finetuning.models.processors import load_image_processors
from pentimento.finetuning.tasks.classifier import MIN_EXAMPLES, Classifier, get_class_names, is_single_label

# An image has no tokens, so it counts as this many in a budget of tokens and in a batch.
_TOKENS_PER_IMAGE = 32


class ImageClassifier(Classifier):
    """A model that picks one class for each image."""

    name = "image classifier"
    auto_class = "AutoModelForImageClassification"
    architectures = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    supported_options = ("label_column", "labels")

    def load_processors(self, before: Checkpoint, after: Checkpoint) -> tuple[Any, Any]:
        return load_image_processors(before, after)

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        if not is_single_label(preprocessing.config):
            raise InputError("Only single-label image classifiers are supported. For others, use diagnose_finetuning.")
        records = Records.read(source, name, [data_config.label_column])
        image_column = records.find_column(IMAGE_FILE_COLUMNS)
        if image_column is None:
            raise InputError(f"None of its columns is called {' or '.join(IMAGE_FILE_COLUMNS)}.")
        class_names = get_class_names(preprocessing.config)
        label_column = find_class_column(records, class_names, [image_column], data_config)

        rows = iter_labelled_rows(records, [image_column], label_column, class_names, data_config)
        examples = take_within_budget(data_config.max_tokens, _iter_examples(rows, get_base_folder(source)))
        collate = partial(_collate_images, preprocessing.processor)
        corpus = Corpus(
            name, examples, collate, notices=records.notices, task="classes", has_labels=label_column is not None
        )
        corpus.check_size(MIN_EXAMPLES, MIN_EXAMPLES, "examples")
        return corpus


def _iter_examples(rows: Iterable[LabelledRow], folder: Path) -> Iterator[Example]:
    """Yield an example for each row. To save memory, its input is the image file's bytes, still encoded."""
    for row in rows:
        (image_cell,) = row.cells
        image_bytes = read_image_bytes(image_cell, folder, row.location)
        targets = make_single_target(row.label_id, position=_TOKENS_PER_IMAGE - 1, length=_TOKENS_PER_IMAGE)
        yield Example(image_bytes, targets, compute_document_id(image_bytes))


def _collate_images(image_processor: Any, encoded_images: Sequence[bytes]) -> dict[str, Tensor]:
    """Decode images, and turn them into a batch of the model's inputs."""
    images = [decode_image(image_bytes) for image_bytes in encoded_images]
    return dict(image_processor(images, return_tensors="pt"))
