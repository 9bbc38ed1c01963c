"""A checkpoint and its fine-tuned descendant, checked to be the same network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pentimento.checkpoints.data.corpus import Batch, Corpus
from pentimento.checkpoints.data.files import Source
from pentimento.checkpoints.data.options import Preprocessing, Sampling
from pentimento.checkpoints.kinds import kind_of
from pentimento.checkpoints.kinds.base import Kind
from pentimento.checkpoints.models.embedding import cross_encoder, pair_encoder
from pentimento.checkpoints.models.folders import Checkpoint, find_checkpoint, quantisation, saved_steps
from pentimento.checkpoints.models.loading import quietly, stored_dtypes, vocabulary
from pentimento.checkpoints.models.placement import Placement, checked_quantise, room_in
from pentimento.checkpoints.models.predictor import Grafted, Predictor, graft
from pentimento.checkpoints.notices import Code
from pentimento.checkpoints.weights.store import TensorStore
from pentimento.checkpoints.work import Work
from pentimento.core import InputError, Notice, PathLike, Progress, notice, said_once
from pentimento.deep.reading.device import usable

SIDES = ("before", "after")
_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_sizes")


@dataclass(frozen=True)
class Pair:
    """Both sides are computed in one type, so that rounding does not pass for forgetting.

    `kind` is the old model's, and `new_kind` the fine-tuned one's.
    """

    before: Checkpoint
    after: Checkpoint
    kind: Kind
    new_kind: Kind
    placement: Placement

    @classmethod
    def find(
        cls, before: PathLike, after: PathLike, device: str | None, max_memory: Any = None, quantise: Any = None
    ) -> "Pair":
        device = usable(device)
        room, quantise = room_in(max_memory, device), checked_quantise(quantise)
        with quietly():
            first = find_checkpoint(before)
            second = find_checkpoint(after, fallback=first)
        kind, other = kind_of(first), kind_of(second)
        if kind is not other and not (kind.takes_heads and other.takes_heads):
            raise InputError(
                f"{first.name} is {kind.called}, and {second.name} is {other.called}. Both must be of one kind, "
                "so that there is an old task on which to compare them."
            )
        pair = cls(first, second, kind, other, _placement(first, second, device, room, quantise))
        for key in _SHAPE:
            old, new = (getattr(config.get_text_config(), key, None) for config in pair.configs)
            if old != new:
                raise InputError(f"The models do not match: {key} is {old} in {first.name} and {new} in {second.name}.")
        old_rows, new_rows = map(vocabulary, pair.configs)
        if new_rows < old_rows and new_rows < len(pair.takes["before"].processor):  # Unused rows may be cut off.
            raise InputError(f"The models do not match: {second.name} has fewer tokens. Is it the earlier of the two?")
        return pair

    @property
    def device(self) -> str:
        return self.placement.device

    @property
    def dtype(self) -> torch.dtype:
        return self.placement.dtype

    @property
    def turned(self) -> bool:
        """Whether it was fine-tuned under a head of another kind."""
        return self.kind.name != self.new_kind.name

    @property
    def relabelled(self) -> bool:
        """Whether the head's rows stand for other targets than they did."""
        return self.turned or self.kind.to_repair().relabelled(*self.configs)

    @cached_property
    def configs(self) -> tuple[Any, Any]:
        return self.kind.config(self.before), self.new_kind.config(self.after)

    @cached_property
    def takes(self) -> dict[str, Preprocessing]:
        """By side. Both models read the old data, and only the fine-tuned one's tokens need fit the new."""
        processors, rows = self.kind.processors(self.before, self.after), [*map(vocabulary, self.configs)]
        encoders = (pair_encoder(cross_encoder(each)) if each.is_cross_encoder else None for each in self.checkpoints)
        media = map(self.kind.media, self.checkpoints, self.checkpoints[::-1])
        takes = map(Preprocessing, processors, self.configs, (min(rows), rows[1]), encoders, media)
        return dict(zip(SIDES, takes, strict=True))

    @property
    def checkpoints(self) -> tuple[Checkpoint, Checkpoint]:
        return self.before, self.after

    def steps(self) -> dict[int, "Pair"]:
        """The old model with each checkpoint of the run whose folder `after` was given as."""
        if not (saved := saved_steps(Path(self.after.name).expanduser())):
            raise InputError(f"{self.after.name} has no folders checkpoint-N. Give a Trainer's output folder.")
        own = self.after.folders[0]
        options = self.device, self.placement.room, self.placement.quantise
        return {n: self if each == own else Pair.find(self.before.name, each, *options) for n, each in saved.items()}

    def to_repair(self) -> "Pair":
        kind = self.kind.to_repair()
        return self if kind is self.kind else replace(self, kind=kind, new_kind=kind)

    def kind_of(self, side: str) -> Kind:
        return self.kind if side == "before" else self.new_kind

    def read(self, side: str, data: Mapping[str, Source], how: Sampling) -> list[Corpus]:
        """Old data is read as "before" takes it, and new data as "after" does."""
        corpora = self.kind_of(side).corpora(data, how, self.takes[side])
        if side == "after" and (bare := [each.name for each in corpora if not each.labelled]):
            raise InputError(f"{bare[0]} has no labels. New data needs them, to show what was learned.")
        return corpora

    def load(self, side: str) -> Any:
        return self.kind_of(side).load(getattr(self, side), self.checkpoints, self.placement)

    def predictor(self, side: str, probe: Batch) -> Predictor:
        """`probe` is of the old data."""
        own = self.kind_of(side).to_repair().predictor(self.load(side), probe, getattr(self, side).name)
        if side == "before" or not self.turned:
            return own
        old = Predictor.checked(graft(self.load("before"), own.model), probe, self.before.name)
        return Grafted(own.model, own.layer, own.scale, own.cap, own.offset, old=old, task=probe.task)

    def store(self, work: Work) -> TensorStore:
        return TensorStore(work, {"before": self.before.folder, "after": self.after.folder})

    def notices(self) -> list[Notice]:
        turned = [notice(Code.OTHER_KIND, before=self.kind.name, after=self.new_kind.name)]
        own = turned if self.turned else self.kind.notices(*self.configs, self.after)
        given = (*self.before.notices, *self.after.notices)
        return [*(each for each in given if not (self.placement.quantise and each.code is Code.QUANTISED_BASE)), *own]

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

    def completed(self, before: Callable[[], Predictor], *, repairing: bool = False) -> tuple["Job", list[Notice]]:
        """With what its data left to the old model, and what was noticed in that."""
        kind, done, notices = self.pair.kind.to_repair(), [], list[Notice]()
        for at, corpus in enumerate([*self.old, *self.new]):
            takes = self.pair.takes["before" if at < len(self.old) else "after"]
            given = kind.to_follow(corpus) if repairing and at < len(self.old) else corpus
            done.append(kind.completed(given, before, takes, self.how, self.work / f"completed {at}"))
            notices += done[-1].notices[len(corpus.notices) :]
        return self._replace(old=done[: len(self.old)], new=done[len(self.old) :]), said_once(notices)


def _placement(
    before: Checkpoint, after: Checkpoint, device: str, room: Mapping[int | str, int] | None, quantise: str | None
) -> Placement:
    saved = [each for each in (before, after) if quantisation(each.folder)]
    if saved and quantise:
        raise InputError(f"{saved[0].name} is quantised already, so leave out --quantise (quantise=).")
    if quantised := bool(saved or quantise):
        if after.adapter is None and after.folder != before.folder:
            raise InputError(f"{after.name} is not an adapter. Only adapters are read on a quantised base.")
        if room:
            raise InputError("A quantised model is not offloaded, so leave out --max-memory (max_memory=).")
    wider = torch.promote_types(stored_dtypes(before)[0], stored_dtypes(after)[0])
    low_rank = quantised or bool(room and after.adapter)
    if room and before.adapter and not after.adapter:
        raise InputError(f"{before.name} is an adapter, which cannot be merged into offloaded weights. Merge it first.")
    return Placement(device, torch.float32 if torch.device(device).type == "cpu" else wider, room, quantise, low_rank)
