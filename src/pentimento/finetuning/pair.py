"""A checkpoint and its fine-tuned descendant, checked to be the same network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from pentimento.common import InputError, Notice, PathLike, Progress, notice, said_once
from pentimento.common.pytorch.device import resolve_device
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Batch, Corpus
from pentimento.finetuning.data.files import Source
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.models.embedding import cross_encoder, pair_encoder
from pentimento.finetuning.models.folders import (
    Checkpoint,
    UnknownBaseError,
    find_checkpoint,
    is_checkpoint,
    quantisation,
    saved_steps,
)
from pentimento.finetuning.models.loading import silence_libraries, stored_dtypes, vocab_size
from pentimento.finetuning.models.placement import Placement, checked_quantise, room_in
from pentimento.finetuning.models.predictor import GraftedPredictor, Predictor, graft
from pentimento.finetuning.models.shards import first_diverged, have_same_weights
from pentimento.finetuning.models.store import TensorStore
from pentimento.finetuning.notices import Code
from pentimento.finetuning.tasks import detect_kind
from pentimento.finetuning.tasks.base import ModelKind

SIDES = ("before", "after")
_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_sizes")


@dataclass(frozen=True)
class CheckpointPair:
    """Both sides are computed in one type, so that rounding does not pass for forgetting.

    `kind` is the old model's, and `new_kind` the fine-tuned one's.
    """

    before: Checkpoint
    after: Checkpoint
    kind: ModelKind
    new_kind: ModelKind
    placement: Placement

    @classmethod
    def find(
        cls,
        before: PathLike,
        after: PathLike,
        device: str | None,
        max_memory: Any = None,
        quantise: Any = None,
        adapter_base: PathLike | None = None,
        same_classes: bool | None = None,
    ) -> "CheckpointPair":
        device = resolve_device(device)
        room, quantise = room_in(max_memory, device), checked_quantise(quantise)
        with silence_libraries():
            try:
                first = find_checkpoint(before)
            except UnknownBaseError:
                if adapter_base is None:
                    raise
                first = find_checkpoint(before, adapter_base)
            second = replace(find_checkpoint(after, adapter_base, first), same_classes=same_classes)
        if adapter_base is not None and not (first.adapter or second.adapter):
            raise InputError("--adapter-base (adapter_base=) is for adapters, and neither checkpoint is one.")
        for checkpoint in (first, second):
            if tensor := next(filter(None, map(first_diverged, checkpoint.folders)), None):
                raise InputError(
                    f"{checkpoint.name} has NaN or infinite weights, in {tensor}. Its training may have diverged."
                )
        kind, other = detect_kind(first), detect_kind(second)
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
        old_rows, new_rows = map(vocab_size, pair.configs)
        if new_rows < old_rows and new_rows < len(
            pair.preprocessing["before"].processor
        ):  # Unused rows may be cut off.
            raise InputError(f"The models do not match: {second.name} has fewer tokens. Is it the earlier of the two?")
        if not pair.turned:
            kind.check_pair(first, second)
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
        return self.turned or self.after.same_classes is False or self.kind.to_repair().relabelled(*self.configs)

    @property
    def old_rows(self) -> torch.Tensor | None:
        """The fine-tuned head's row for each old target; None if it has not got them all."""
        if self.turned or self.after.same_classes is False:
            return None
        return self.kind.to_repair().old_rows(*self.configs)

    @cached_property
    def configs(self) -> tuple[Any, Any]:
        return self.kind.config(self.before), self.new_kind.config(self.after)

    @cached_property
    def preprocessing(self) -> dict[str, Preprocessing]:
        """By side. Both models read the old data, and only the fine-tuned one's tokens need fit the new."""
        processors, rows = self.kind.processors(self.before, self.after), [*map(vocab_size, self.configs)]
        encoders = (pair_encoder(cross_encoder(each)) if each.is_cross_encoder else None for each in self.checkpoints)
        media = map(self.kind.media, self.checkpoints, self.checkpoints[::-1])
        preprocessing = map(Preprocessing, processors, self.configs, (min(rows), rows[1]), encoders, media)
        return dict(zip(SIDES, preprocessing, strict=True))

    @property
    def checkpoints(self) -> tuple[Checkpoint, Checkpoint]:
        return self.before, self.after

    def check_max_rank(self) -> None:
        """Refuse a cap on the rank, unless an adapter is saved whose update is counted from the base model."""
        if self.after.adapter is None:
            raise InputError(f"--max-rank (max_rank=) is for a saved adapter, and {self.after.name} is not an adapter.")
        is_base = not self.before.adapter and have_same_weights(self.before.folder, self.after.folder)
        if not (is_base or self.placement.low_rank):
            raise InputError(f"--max-rank (max_rank=) needs {self.before.name} to be the base of the adapter.")

    def to_repair(self) -> "CheckpointPair":
        kind = self.kind.to_repair()
        return self if kind is self.kind else replace(self, kind=kind, new_kind=kind)

    def kind_of(self, side: str) -> ModelKind:
        return self.kind if side == "before" else self.new_kind

    def read(self, side: str, data: Mapping[str, Source], data_config: DataConfig) -> list[Corpus]:
        """Old data is read as "before" takes it, and new data as "after" does."""
        corpora = self.kind_of(side).read_all(data, data_config, self.preprocessing[side])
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
        old = Predictor.from_model(graft(self.load("before"), own.model), probe, self.before.name)
        return GraftedPredictor(own.model, own.layer, own.scale, own.cap, own.offset, old=old, task=probe.task)

    def store(self, cache: DiskCache) -> TensorStore:
        return TensorStore(cache, {"before": self.before.folder, "after": self.after.folder})

    @property
    def settings(self) -> dict[str, object]:
        """How the two are loaded, and which checkpoint was taken from a `Trainer`'s folder."""
        settings: dict[str, object] = {"device": self.device, "dtype": str(self.dtype).removeprefix("torch.")}
        if self.placement.quantise:
            settings["quantise"] = self.placement.quantise
        if self.placement.room:
            settings["max_memory"] = str(self.placement.room)
        if self.after.same_classes is not None:
            settings["same_classes"] = self.after.same_classes
        for side, checkpoint in zip(SIDES, self.checkpoints, strict=True):
            if checkpoint.folders[0].parent == Path(checkpoint.name).expanduser():
                settings[f"{side}_checkpoint"] = checkpoint.folders[0].name
        return settings

    def notices(self) -> list[Notice]:
        return [notice(Code.NEW_HEAD)] if self.relabelled and self.old_rows is None else []

    def files(self) -> list[Path]:
        return self.before.files() + self.after.files()


def pairs_over_run(
    before: PathLike, run: PathLike, **options: Any
) -> tuple[CheckpointPair, dict[int, CheckpointPair | None]]:
    """Pair the base model with each checkpoint in a `Trainer`'s folder. One that has diverged gets None.

    The first pair is the one to diagnose in full: the folder's own model, or else its last sound checkpoint.
    `options` are those of `Pair.find`.
    """
    folder = Path(run).expanduser()
    saved = saved_steps(folder)
    if not saved:
        raise InputError(f"{run} has no folders checkpoint-N. Give a Trainer's output folder.")
    steps = {
        step: None if first_diverged(path) else CheckpointPair.find(before, path, **options)
        for step, path in saved.items()
    }
    sound = [step for step, pair in steps.items() if pair]
    if not sound:
        raise InputError(f"Every checkpoint in {run} has weights that are NaN or infinite. Its training has diverged.")
    if is_checkpoint(folder) and not first_diverged(folder):
        return CheckpointPair.find(before, run, **options), steps
    last = cast(CheckpointPair, steps[sound[-1]])
    steps[sound[-1]] = last = replace(last, after=replace(last.after, name=str(run)))
    return last, steps


class Job(NamedTuple):
    """What a diagnosis or a repair is given. `new` has one corpus, or none."""

    pair: CheckpointPair
    old: list[Corpus]
    new: list[Corpus]
    data_config: DataConfig
    cache: DiskCache
    progress: Progress | None

    def fill_labels(self, before: Callable[[], Predictor], *, repairing: bool = False) -> tuple["Job", list[Notice]]:
        """With what its data left to the old model, and what was noticed in that."""
        kind, done, notices = self.pair.kind.to_repair(), [], list[Notice]()
        for at, corpus in enumerate([*self.old, *self.new]):
            preprocessing = self.pair.preprocessing["before" if at < len(self.old) else "after"]
            given = kind.to_follow(corpus) if repairing and at < len(self.old) else corpus
            done.append(
                kind.fill_labels(given, before, preprocessing, self.data_config, self.cache / f"completed {at}")
            )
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
