"""A checkpoint and its fine-tuned descendant, checked to be the same network."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from pentimento.checkpoints.models.folders import Checkpoint, Kind, find_checkpoint
from pentimento.checkpoints.models.loading import load_config, load_model, quietly, stored_dtype
from pentimento.core.errors import InputError
from pentimento.core.files import PathLike
from pentimento.core.notices import Code, Notice, notice
from pentimento.deep.reading.device import usable

_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_sizes")


@dataclass(frozen=True)
class Pair:
    """Both sides are computed in one `dtype`, so that rounding does not pass for forgetting."""

    before: Checkpoint
    after: Checkpoint
    device: str
    dtype: torch.dtype

    @classmethod
    def find(cls, before: PathLike, after: PathLike, device: str | None) -> "Pair":
        device = usable(device)
        with quietly():
            first = find_checkpoint(before)
            second = find_checkpoint(after, fallback=first)
        if first.kind is not second.kind:
            raise InputError(
                f"{first.name} is a {first.kind}, and {second.name} is a {second.kind}. Both must be of one kind, "
                "so that there is an old task on which to compare them."
            )
        wider = torch.promote_types(stored_dtype(first), stored_dtype(second))
        pair = cls(first, second, device, torch.float32 if torch.device(device).type == "cpu" else wider)
        for key in _SHAPE:
            one, other = (getattr(pair.configs[side], key, None) for side in ("before", "after"))
            if one != other:
                raise InputError(
                    f"The models do not match: {key} is {one} in {first.name} and {other} in {second.name}."
                )
        if pair.added_tokens < 0:
            raise InputError(f"The models do not match: {second.name} has fewer tokens. Is it the earlier of the two?")
        return pair

    @property
    def kind(self) -> Kind:
        return self.before.kind

    @cached_property
    def configs(self) -> dict[str, Any]:
        return {side: load_config(getattr(self, side)) for side in ("before", "after")}

    @cached_property
    def tokenizers(self) -> dict[str, Any]:
        """A side that was saved without one has the other's. Tokens may have been added, but none may have moved."""
        folders = self._either(self.before.tokenizer_folder, self.after.tokenizer_folder, "tokenizer")
        loaded = {folder: _load(transformers.AutoTokenizer, folder) for folder in set(folders.values())}
        first, second = loaded[folders["before"]], loaded[folders["after"]]
        now, special = second.get_vocab(), first.get_added_vocab()
        moved = (token for token, at in first.get_vocab().items() if now.get(token) != at and token not in special)
        if (token := next(moved, None)) is not None:
            raise InputError(
                f"The models do not match: their tokenizers differ, for example on {token!r}. "
                "Losses on different tokens cannot be compared."
            )
        return {"before": first, "after": second}

    @cached_property
    def image_processor(self) -> Any:
        found = (each.holding("preprocessor_config.json") for each in (self.before, self.after))
        folders = self._either(next(found), next(found), "image processor")
        first, second = (_load(transformers.AutoImageProcessor, folder) for folder in folders.values())
        image = Image.radial_gradient("L").resize((96, 64)).convert("RGB")
        one, other = (each(image, return_tensors="pt")["pixel_values"] for each in (first, second))
        if one.shape != other.shape or not torch.allclose(one, other, atol=1e-3):
            raise InputError("The models do not match: their image processors give different pixels.")
        return first

    @property
    def longest(self) -> int:
        """The most tokens that both take at once."""
        return min(longest(each, self.kind) for each in self.configs.values())

    @property
    def added_tokens(self) -> int:
        first, second = (getattr(each, "vocab_size", 0) for each in self.configs.values())
        return second - first

    @cached_property
    def old_rows(self) -> np.ndarray | None:
        """For a classifier, the new head's row for each old class; None if it has not got them all."""
        old, new = (class_names(each) for each in self.configs.values())
        unnamed = [all(name == f"LABEL_{row}" for row, name in enumerate(each)) for each in (old, new)]
        if any(unnamed):
            return np.arange(len(old)) if len(old) == len(new) else None
        return np.array([new.index(name) for name in old]) if set(old) <= set(new) else None

    @property
    def new_head(self) -> bool:
        """Whether a classifier's rows stand for other classes than they did."""
        if self.kind not in (Kind.TEXT_CLASSES, Kind.IMAGE_CLASSES):
            return False
        return self.old_rows is None or self.old_rows.tolist() != [*range(self.configs["after"].num_labels)]

    def notices(self) -> list[Notice]:
        found = [*self.before.notices, *self.after.notices]
        if self.added_tokens and self.kind is Kind.LANGUAGE:
            found.append(notice(Code.VOCABULARY_GREW, count=self.added_tokens))
        if self.new_head and self.old_rows is None:
            found.append(notice(Code.OTHER_CLASSES))
        return found

    def load(self, side: str) -> Any:
        return load_model(getattr(self, side), self.dtype, self.device)

    def files(self) -> list[Path]:
        return self.before.files() + self.after.files()

    def _either(self, first: Path | None, second: Path | None, what: str) -> dict[str, Path]:
        if (some := first or second) is None:
            raise InputError(f"Neither {self.before.name} nor {self.after.name} has a {what}. Save it beside one.")
        return {"before": first or some, "after": second or some}


def class_names(config: Any) -> list[str]:
    """The name of each row of the head."""
    if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
        raise InputError(
            "The classifier is for regression or for several labels at once. See diagnose_finetuning for those."
        )
    return [str(config.id2label[row]) for row in range(config.num_labels)]


def longest(config: Any, kind: Kind) -> int:
    """The most tokens that a model takes at once. RoBERTa and its kin spend two positions on padding."""
    positions = getattr(config, "max_position_embeddings", None) or 2**20
    return positions - 2 * (kind is not Kind.LANGUAGE and positions % 64 == 2)


def _load(auto: Any, folder: Path) -> Any:
    try:
        with quietly():
            return auto.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, KeyError, TypeError, ImportError) as error:
        raise InputError(f"{auto.__name__} could not read {folder}: {error!s:.600}") from error
