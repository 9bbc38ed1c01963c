"""The base class of classifiers, which matches the classes of a fine-tuned head with those of the base model's."""

from typing import Any

import torch
from torch import Tensor

from pentimento.common import InputError
from pentimento.finetuning.models.adapters import read_adapter_shapes
from pentimento.finetuning.models.checkpoint import Checkpoint, read_json
from pentimento.finetuning.tasks.base import PredictorKind

# With fewer examples, a corpus cannot be split into parts to fit on and to score on.
MIN_EXAMPLES = 40

# The names that Transformers' classifiers give to the weight of their last layer.
_HEAD_WEIGHT_NAMES = ("classifier.weight", "score.weight", "classifier.out_proj.weight")


class Classifier(PredictorKind):
    """A model whose head has one row for each class. Classes are matched by name where both models name them."""

    supported_options: tuple[str, ...] = (*PredictorKind.supported_options, "labels")

    def load_config(self, checkpoint: Checkpoint) -> Any:
        """Load a checkpoint's config, with the classes of any head that its adapter brings."""
        config = super().load_config(checkpoint)
        adapter_class_names = _read_adapter_class_names(checkpoint)
        if adapter_class_names:
            _set_class_names(config, adapter_class_names)
        elif checkpoint.adapter and checkpoint.same_classes is False:
            # The user says that the names in the base model's config are not the adapter's.
            _set_class_names(config, _make_default_names(config.num_labels))
        for head_size in _read_adapter_head_sizes(checkpoint):
            if head_size != config.num_labels:
                config.num_labels = head_size  # This also resets the names to their defaults.
        return config

    def check_pair(self, before: Checkpoint, after: Checkpoint) -> None:
        """Refuse two heads of the same size if it is not clear whether they are for the same classes.

        It is clear if the user has said so, if both checkpoints name their classes, or if neither does.
        """
        before_names = get_class_names(self.load_config(before))
        after_names = get_class_names(self.load_config(after))
        is_same_size = len(before_names) == len(after_names)
        if after.same_classes and not is_same_size:
            raise InputError(
                f"{before.name} has {len(before_names)} classes, and {after.name} has {len(after_names)}, "
                "so they differ."
            )
        if after.same_classes is not None or not is_same_size or len(before_names) == 1:
            return

        # PEFT saves a classifier's head with its adapter, but no config that would name the classes.
        has_unnamed_adapter_head = bool(_read_adapter_head_sizes(after)) and not _read_adapter_class_names(after)
        if has_unnamed_adapter_head or _are_default_names(before_names) != _are_default_names(after_names):
            raise InputError(
                f"It is not clear whether the head of {after.name} is for the same {len(before_names)} classes as that "
                f"of {before.name}, since one of them does not name its classes. Give --same-classes or "
                "--no-same-classes (same_classes=), or save a config.json with id2label beside its weights."
            )

    def is_relabelled(self, before_config: Any, after_config: Any) -> bool:
        rows = self.find_base_label_rows(before_config, after_config)
        return rows is None or rows.tolist() != list(range(after_config.num_labels))

    def find_base_label_rows(self, before_config: Any, after_config: Any) -> Tensor | None:
        before_names = get_class_names(before_config)
        after_names = get_class_names(after_config)
        same_rows = torch.arange(len(before_names))
        if _are_default_names(before_names) or _are_default_names(after_names):
            return same_rows if len(before_names) == len(after_names) else None
        if not is_single_label(before_config):  # Scores are not picked out of a wider or reordered head.
            return same_rows if before_names == after_names else None
        if not set(before_names) <= set(after_names):
            return None
        return torch.tensor([after_names.index(name) for name in before_names])


def get_class_names(config: Any) -> list[str]:
    """Return the name of each row of the head."""
    return [str(config.id2label[label_id]) for label_id in range(config.num_labels)]


def is_single_label(config: Any) -> bool:
    """Tell whether the head picks one class, as opposed to giving scores or several labels."""
    return config.num_labels > 1 and config.problem_type in (None, "single_label_classification")


def _set_class_names(config: Any, class_names: list[str]) -> None:
    config.id2label = dict(enumerate(class_names))
    config.label2id = {name: label_id for label_id, name in enumerate(class_names)}


def _make_default_names(n_classes: int) -> list[str]:
    """Make the names that Transformers gives to classes which nobody has named."""
    return [f"LABEL_{label_id}" for label_id in range(n_classes)]


def _are_default_names(class_names: list[str]) -> bool:
    return class_names == _make_default_names(len(class_names))


def _read_adapter_class_names(checkpoint: Checkpoint) -> list[str]:
    """Read the class names from a config that was saved beside an adapter. There may be none."""
    if checkpoint.adapter is None or not (checkpoint.adapter / "config.json").exists():
        return []
    id2label = read_json(checkpoint.adapter / "config.json").get("id2label") or {}
    return [id2label[label_id] for label_id in sorted(id2label, key=int)]  # JSON's keys are text.


def _read_adapter_head_sizes(checkpoint: Checkpoint) -> list[int]:
    """Read the number of rows of each classification head that was saved with an adapter. There may be none."""
    shapes = read_adapter_shapes(checkpoint.adapter)
    return [shapes[name][0] for name in _HEAD_WEIGHT_NAMES if name in shapes]
