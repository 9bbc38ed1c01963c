"""A checkpoint and its fine-tuned descendant, checked to be the same network."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pentimento.checkpoints.data.corpus import Corpus
from pentimento.checkpoints.data.files import Source
from pentimento.checkpoints.data.options import Preprocessing, Sampling
from pentimento.checkpoints.kinds import kind_of
from pentimento.checkpoints.kinds.base import Kind
from pentimento.checkpoints.models.embedding import cross_encoder, pair_encoder
from pentimento.checkpoints.models.folders import Checkpoint, find_checkpoint, saved_steps
from pentimento.checkpoints.models.loading import load_model, quietly, stored_dtypes, vocabulary
from pentimento.checkpoints.weights.store import TensorStore
from pentimento.checkpoints.work import Work
from pentimento.core import InputError, Notice, PathLike, Progress
from pentimento.deep.reading.device import usable

SIDES = ("before", "after")
_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_sizes")


@dataclass(frozen=True)
class Pair:
    """Both sides are computed in one `dtype`, so that rounding does not pass for forgetting."""

    before: Checkpoint
    after: Checkpoint
    kind: Kind
    device: str
    dtype: torch.dtype

    @classmethod
    def find(cls, before: PathLike, after: PathLike, device: str | None) -> "Pair":
        device = usable(device)
        with quietly():
            first = find_checkpoint(before)
            second = find_checkpoint(after, fallback=first)
        if (kind := kind_of(first)) is not (other := kind_of(second)):
            raise InputError(
                f"{first.name} is a {kind.name}, and {second.name} is a {other.name}. Both must be of one kind, "
                "so that there is an old task on which to compare them."
            )
        wider = torch.promote_types(stored_dtypes(first)[0], stored_dtypes(second)[0])
        pair = cls(first, second, kind, device, torch.float32 if torch.device(device).type == "cpu" else wider)
        for key in _SHAPE:
            old, new = (getattr(config.get_text_config(), key, None) for config in pair.configs)
            if old != new:
                raise InputError(f"The models do not match: {key} is {old} in {first.name} and {new} in {second.name}.")
        old_rows, new_rows = map(vocabulary, pair.configs)
        if new_rows < old_rows and new_rows < len(pair.takes["before"].processor):  # Unused rows may be cut off.
            raise InputError(f"The models do not match: {second.name} has fewer tokens. Is it the earlier of the two?")
        return pair

    @cached_property
    def configs(self) -> tuple[Any, Any]:
        return self.kind.config(self.before), self.kind.config(self.after)

    @cached_property
    def takes(self) -> dict[str, Preprocessing]:
        """By side. Both models read the old data, and only the fine-tuned one's tokens need fit the new."""
        processors, rows = self.kind.processors(self.before, self.after), [*map(vocabulary, self.configs)]
        encoders = (pair_encoder(cross_encoder(each)) if each.is_cross_encoder else None for each in self.checkpoints)
        takes = map(Preprocessing, processors, self.configs, (min(rows), rows[1]), encoders)
        return dict(zip(SIDES, takes, strict=True))

    @property
    def checkpoints(self) -> tuple[Checkpoint, Checkpoint]:
        return self.before, self.after

    def steps(self) -> dict[int, "Pair"]:
        """The old model with each checkpoint of the run whose folder `after` was given as."""
        if not (saved := saved_steps(Path(self.after.name).expanduser())):
            raise InputError(f"{self.after.name} has no folders checkpoint-N. Give a Trainer's output folder.")
        own = self.after.folders[0]
        return {n: self if each == own else Pair.find(self.before.name, each, self.device) for n, each in saved.items()}

    def read(self, side: str, data: Mapping[str, Source], how: Sampling) -> list[Corpus]:
        """Old data is read as "before" takes it, and new data as "after" does."""
        return self.kind.corpora(data, how, self.takes[side])

    def load(self, side: str) -> Any:
        checkpoint, kind = getattr(self, side), self.kind
        config = kind.config(checkpoint)  # Its own, since a model changes it.
        model = load_model(checkpoint, kind.loader(*self.checkpoints), config, self.dtype, kind.unused_weights)
        return model.to(self.device)

    def store(self, work: Work) -> TensorStore:
        return TensorStore(work, {"before": self.before.folder, "after": self.after.folder})

    def notices(self) -> list[Notice]:
        return [*self.before.notices, *self.after.notices, *self.kind.notices(*self.configs, self.after)]

    def files(self) -> list[Path]:
        return self.before.files() + self.after.files()


class Job(NamedTuple):
    """What a diagnosis or a repair is given. `new` has one corpus, or none."""

    pair: Pair
    old: list[Corpus]
    new: list[Corpus]
    how: Sampling
    work: Work
    progress: Progress | None
