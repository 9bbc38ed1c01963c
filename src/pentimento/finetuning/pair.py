"""A base checkpoint and its fine-tuned checkpoint, validated to have the same architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pentimento.common import InputError, Notice, PathLike, Progress, merge_notices, notice
from pentimento.common.pytorch.device import resolve_device
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Batch, Corpus
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.sources import Source
from pentimento.finetuning.models.arguments import validate_quantise
from pentimento.finetuning.models.checkpoint import (
    Checkpoint,
    UnknownBaseError,
    find_checkpoint,
    find_step_checkpoints,
    is_checkpoint,
    read_quantisation_config,
)
from pentimento.finetuning.models.embedders import load_cross_encoder, make_pair_encoder
from pentimento.finetuning.models.loading import get_vocab_size, read_stored_dtypes, silence_libraries
from pentimento.finetuning.models.placement import Placement, parse_max_memory
from pentimento.finetuning.models.predictor import GraftedPredictor, Predictor, share_backbone
from pentimento.finetuning.models.tensor_files import find_diverged_weight, have_same_weights
from pentimento.finetuning.models.weights import TensorStore
from pentimento.finetuning.notices import Code
from pentimento.finetuning.tasks import detect_kind
from pentimento.finetuning.tasks.base import ModelKind

# The values of a `side` argument: the base model, and the fine-tuned model. Results use the same labels.
SIDES = ("before", "after")

# Fine-tuning changes none of these config fields, so a difference means that the models are unrelated.
_ARCHITECTURE_FIELDS = (
    "model_type",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "hidden_sizes",
)


@dataclass(frozen=True)
class CheckpointPair:
    """A base checkpoint and its fine-tuned checkpoint, with what is needed to load either.

    Attributes:
        before: The base model's checkpoint.
        after: The fine-tuned model's checkpoint.
        kind: The base model's kind, such as a causal language model or a text classifier.
        finetuned_kind: The fine-tuned model's kind, which differs if it was trained with another type of head.
        placement: How both are loaded. They share one dtype, so that rounding is not mistaken for forgetting.
    """

    before: Checkpoint
    after: Checkpoint
    kind: ModelKind
    finetuned_kind: ModelKind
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
        """Locate both checkpoints and validate that they can be compared, without loading either model.

        The arguments are the user's, as documented for `diagnose_checkpoints`.
        """
        device = resolve_device(device)
        memory_limits = parse_max_memory(max_memory, device)
        quantise = validate_quantise(quantise)

        base, finetuned = _find_checkpoints(before, after, adapter_base)
        finetuned = replace(finetuned, same_classes=same_classes)
        _check_weights_are_finite(base)
        _check_weights_are_finite(finetuned)
        base_kind, finetuned_kind = _detect_kinds(base, finetuned)
        placement = _choose_placement(base, finetuned, device, memory_limits, quantise)

        pair = cls(base, finetuned, base_kind, finetuned_kind, placement)
        pair._check_architectures_match()
        pair._check_no_tokens_were_removed()
        if not pair.head_type_changed:
            base_kind.check_pair(base, finetuned)
        return pair

    def _check_architectures_match(self) -> None:
        base_config, finetuned_config = self.configs
        for key in _ARCHITECTURE_FIELDS:
            base_value = getattr(base_config.get_text_config(), key, None)
            finetuned_value = getattr(finetuned_config.get_text_config(), key, None)
            if base_value != finetuned_value:
                raise InputError(
                    f"The models do not match: {key} is {base_value} in {self.before.name} "
                    f"and {finetuned_value} in {self.after.name}."
                )

    def _check_no_tokens_were_removed(self) -> None:
        base_config, finetuned_config = self.configs
        finetuned_vocab_size = get_vocab_size(finetuned_config)
        if finetuned_vocab_size >= get_vocab_size(base_config):
            return
        # Embeddings are often padded beyond the tokenizer's size, and fine-tuning may cut those unused rows off.
        base_tokenizer = self.preprocessing["before"].processor
        if finetuned_vocab_size < len(base_tokenizer):
            raise InputError(f"The models do not match: {self.after.name} has fewer tokens. Give the base model first.")

    @property
    def checkpoints(self) -> tuple[Checkpoint, Checkpoint]:
        """The base checkpoint and the fine-tuned checkpoint."""
        return self.before, self.after

    @cached_property
    def configs(self) -> tuple[Any, Any]:
        """The Transformers configs of the base model and the fine-tuned model."""
        return self.kind.load_config(self.before), self.finetuned_kind.load_config(self.after)

    @property
    def device(self) -> str:
        return self.placement.device

    @property
    def dtype(self) -> torch.dtype:
        return self.placement.dtype

    @property
    def head_type_changed(self) -> bool:
        """Whether fine-tuning replaced the head with another type, as when a masked LM becomes a classifier."""
        return self.kind.name != self.finetuned_kind.name

    @property
    def labels_changed(self) -> bool:
        """Whether the rows of the fine-tuned head stand for other labels than the rows of the base head."""
        if self.head_type_changed or self.after.same_classes is False:
            return True
        return self.kind.as_predictor_kind().is_relabelled(*self.configs)

    @property
    def base_label_rows(self) -> torch.Tensor | None:
        """The row of the fine-tuned head for each of the base model's labels, or None if any label has no row."""
        if self.head_type_changed or self.after.same_classes is False:
            return None
        return self.kind.as_predictor_kind().find_base_label_rows(*self.configs)

    @cached_property
    def preprocessing(self) -> dict[str, Preprocessing]:
        """The tokenizer or processor, and its limits, for each side."""
        base_processor, finetuned_processor = self.kind.load_processors(self.before, self.after)
        base_config, finetuned_config = self.configs
        # Both models read the old data, so its tokens must fit both vocabularies. The new data's need not.
        shared_vocab_size = min(get_vocab_size(base_config), get_vocab_size(finetuned_config))
        return {
            "before": Preprocessing(
                base_processor,
                base_config,
                shared_vocab_size,
                _load_text_pair_encoder(self.before),
                self.kind.get_media_loader(self.before, self.after),
            ),
            "after": Preprocessing(
                finetuned_processor,
                finetuned_config,
                get_vocab_size(finetuned_config),
                _load_text_pair_encoder(self.after),
                self.kind.get_media_loader(self.after, self.before),
            ),
        }

    @property
    def settings(self) -> dict[str, object]:
        """The loading options that are recorded in a result."""
        settings: dict[str, object] = {"device": self.device, "dtype": str(self.dtype).removeprefix("torch.")}
        if self.placement.quantise:
            settings["quantise"] = self.placement.quantise
        if self.placement.max_memory:
            settings["max_memory"] = str(self.placement.max_memory)
        if self.after.same_classes is not None:
            settings["same_classes"] = self.after.same_classes
        for side, checkpoint in zip(SIDES, self.checkpoints, strict=True):
            # If the user named a `Trainer`'s output folder, record which of its checkpoints was selected.
            selected_folder = checkpoint.folders[0]
            if selected_folder.parent == Path(checkpoint.name).expanduser():
                settings[f"{side}_checkpoint"] = selected_folder.name
        return settings

    def check_max_rank(self) -> None:
        """Reject `max_rank` unless the repair is saved as an adapter whose update is relative to the base model."""
        if self.after.adapter is None:
            raise InputError(f"--max-rank (max_rank=) is for a saved adapter, and {self.after.name} is not an adapter.")
        is_adapters_base = not self.before.adapter and have_same_weights(self.before.folder, self.after.folder)
        if not is_adapters_base and not self.placement.keep_lora_unmerged:
            raise InputError(f"--max-rank (max_rank=) needs {self.before.name} to be the base of the adapter.")

    def with_repair_kind(self) -> "CheckpointPair":
        """Return the pair with the kind that a repair uses, which for an embedder is not the diagnosed kind."""
        repair_kind = self.kind.as_predictor_kind()
        if repair_kind is self.kind:
            return self
        return replace(self, kind=repair_kind, finetuned_kind=repair_kind)

    def get_kind(self, side: str) -> ModelKind:
        """Return the kind of the model on one side."""
        return self.kind if side == "before" else self.finetuned_kind

    def read_data(self, side: str, data: Mapping[str, Source], data_config: DataConfig) -> list[Corpus]:
        """Read data sets with one side's preprocessing: "before" for old data, and "after" for new data."""
        corpora = self.get_kind(side).read_all(data, data_config, self.preprocessing[side])
        if side == "after":
            for corpus in corpora:
                if not corpus.has_labels:
                    raise InputError(f"{corpus.name} has no labels. New data needs them, to show what was learned.")
        return corpora

    def load_model(self, side: str) -> Any:
        """Load the model on one side."""
        checkpoint = getattr(self, side)
        return self.get_kind(side).load(checkpoint, self.checkpoints, self.placement)

    def load_predictor(self, side: str, probe: Batch) -> Predictor:
        """Load the model on one side as a `Predictor`, validated on `probe`, which is a batch of the old data."""
        checkpoint = getattr(self, side)
        kind = self.get_kind(side).as_predictor_kind()
        predictor = kind.make_predictor(self.load_model(side), probe, checkpoint.name)
        if side == "before" or not self.head_type_changed:
            return predictor

        # The fine-tuned model has no head for the old task, so the base model's head is put on its backbone.
        old_task_model = share_backbone(self.load_model("before"), predictor.model)
        old_task_predictor = Predictor.from_model(old_task_model, probe, self.before.name)
        return GraftedPredictor(
            predictor.model,
            predictor.head_layer,
            predictor.scale,
            predictor.softcap,
            predictor.offset,
            old_task_predictor=old_task_predictor,
            old_task=probe.task,
        )

    def make_store(self, cache: DiskCache) -> TensorStore:
        """Create a store of weights that reads from both checkpoints, and writes to `cache`."""
        return TensorStore(cache, {"before": self.before.folder, "after": self.after.folder})

    def get_notices(self) -> list[Notice]:
        """Return the warnings that follow from the two checkpoints alone."""
        if self.labels_changed and self.base_label_rows is None:
            return [notice(Code.NEW_HEAD)]
        return []

    def list_files(self) -> list[Path]:
        """List the files of both checkpoints."""
        return self.before.list_files() + self.after.list_files()


def find_pairs_in_run(
    before: PathLike, run: PathLike, **options: Any
) -> tuple[CheckpointPair, dict[int, CheckpointPair | None]]:
    """Pair the base model with each checkpoint in a `Trainer`'s output folder.

    Args:
        before: The base model.
        run: The output folder, which has subfolders `checkpoint-N`.
        options: Passed to `CheckpointPair.find`.

    Returns:
        The pair to diagnose in full, and the pair for each training step, which is None if its weights diverged. The
        first has the final model in the folder itself, or else the last checkpoint that did not diverge.
    """
    run_folder = Path(run).expanduser()
    step_folders = find_step_checkpoints(run_folder)
    if not step_folders:
        raise InputError(f"{run} has no folders checkpoint-N. Give a Trainer's output folder.")

    finite_pairs = {}
    for step, folder in step_folders.items():
        if not find_diverged_weight(folder):
            finite_pairs[step] = CheckpointPair.find(before, folder, **options)
    if not finite_pairs:
        raise InputError(f"Every checkpoint in {run} has weights that are NaN or infinite. Its training has diverged.")
    pairs_by_step = {step: finite_pairs.get(step) for step in step_folders}

    if is_checkpoint(run_folder) and not find_diverged_weight(run_folder):
        return CheckpointPair.find(before, run, **options), pairs_by_step

    # The last checkpoint stands for the whole run, so it takes the name that the user gave.
    last_step = max(finite_pairs)
    last_pair = finite_pairs[last_step]
    last_pair = replace(last_pair, after=replace(last_pair.after, name=str(run)))
    pairs_by_step[last_step] = last_pair
    return last_pair, pairs_by_step


class Job(NamedTuple):
    """The inputs of a diagnosis or a repair.

    Attributes:
        pair: The two checkpoints.
        old_data: The data sets on which forgetting is measured.
        new_data: The fine-tuning data: one data set, or none.
        data_config: How the data sets were read.
        cache: Where intermediate results are kept.
        progress: The user's progress callback.
    """

    pair: CheckpointPair
    old_data: list[Corpus]
    new_data: list[Corpus]
    data_config: DataConfig
    cache: DiskCache
    progress: Progress | None

    def fill_labels(self, load_base: Callable[[], Predictor], *, repairing: bool = False) -> tuple["Job", list[Notice]]:
        """Use the base model's predictions wherever the data has no labels or responses.

        Args:
            load_base: Returns the base model. It is called only if something is missing and is not cached.
            repairing: Whether the old data is to be prepared as replay data.

        Returns:
            The job with the completed data, and the warnings that arose in completing it.
        """
        kind = self.pair.kind.as_predictor_kind()
        n_old = len(self.old_data)
        completed_corpora = []
        notices: list[Notice] = []
        for index, corpus in enumerate([*self.old_data, *self.new_data]):
            is_old = index < n_old
            n_earlier_notices = len(corpus.notices)
            if repairing and is_old:
                corpus = kind.prepare_replay_data(corpus)
            preprocessing = self.pair.preprocessing["before" if is_old else "after"]
            cache = self.cache / f"completed {index}"
            completed = kind.fill_labels(corpus, load_base, preprocessing, self.data_config, cache)
            completed_corpora.append(completed)
            notices.extend(completed.notices[n_earlier_notices:])
        job = self._replace(old_data=completed_corpora[:n_old], new_data=completed_corpora[n_old:])
        return job, merge_notices(notices)


def _find_checkpoints(
    before: PathLike, after: PathLike, adapter_base: PathLike | None
) -> tuple[Checkpoint, Checkpoint]:
    """Locate the base checkpoint and the fine-tuned checkpoint."""
    with silence_libraries():
        try:
            base = find_checkpoint(before)
        except UnknownBaseError:
            # `adapter_base` is meant for the fine-tuned adapter. It applies to `before` only as a fallback.
            if adapter_base is None:
                raise
            base = find_checkpoint(before, adapter_base)
        finetuned = find_checkpoint(after, adapter_base, base)
    if adapter_base is not None and not base.adapter and not finetuned.adapter:
        raise InputError("--adapter-base (adapter_base=) is for adapters, and neither checkpoint is one.")
    return base, finetuned


def _check_weights_are_finite(checkpoint: Checkpoint) -> None:
    for folder in checkpoint.folders:
        tensor_name = find_diverged_weight(folder)
        if tensor_name:
            raise InputError(
                f"{checkpoint.name} has NaN or infinite weights, in {tensor_name}. Its training may have diverged."
            )


def _detect_kinds(base: Checkpoint, finetuned: Checkpoint) -> tuple[ModelKind, ModelKind]:
    """Detect the kinds of both models, which may differ only if their heads fit the same backbone."""
    base_kind = detect_kind(base)
    finetuned_kind = detect_kind(finetuned)
    can_swap_heads = base_kind.can_swap_heads and finetuned_kind.can_swap_heads
    if base_kind is not finetuned_kind and not can_swap_heads:
        raise InputError(
            f"{base.name} is {base_kind.name_with_article}, and {finetuned.name} is "
            f"{finetuned_kind.name_with_article}. Both must be of one "
            "kind, so that they can be compared on the old task."
        )
    return base_kind, finetuned_kind


def _load_text_pair_encoder(checkpoint: Checkpoint) -> Callable[..., dict[str, torch.Tensor]] | None:
    """Load a cross-encoder's own way to tokenize a pair of texts. Return None for any other model."""
    if not checkpoint.is_cross_encoder:
        return None
    return make_pair_encoder(load_cross_encoder(checkpoint))


def _choose_placement(
    base: Checkpoint,
    finetuned: Checkpoint,
    device: str,
    max_memory: Mapping[int | str, int] | None,
    quantise: str | None,
) -> Placement:
    """Decide how both models are loaded, and reject the combinations of options that are not supported."""
    saved_quantised = [checkpoint for checkpoint in (base, finetuned) if read_quantisation_config(checkpoint.folder)]
    if saved_quantised and quantise:
        raise InputError(f"{saved_quantised[0].name} is quantised already, so leave out --quantise (quantise=).")

    is_quantised = bool(saved_quantised or quantise)
    is_offloaded = bool(max_memory)
    if is_quantised and finetuned.adapter is None and finetuned.folder != base.folder:
        raise InputError(f"{finetuned.name} is not an adapter. Only adapters can be loaded on a quantised base.")
    if is_quantised and is_offloaded:
        raise InputError("A quantised model cannot be offloaded, so leave out --max-memory (max_memory=).")
    if is_offloaded and base.adapter and not finetuned.adapter:
        raise InputError(f"{base.name} is an adapter, which cannot be merged into offloaded weights. Merge it first.")
    keep_lora_unmerged = is_quantised or (is_offloaded and finetuned.adapter is not None)

    base_dtype, _ = read_stored_dtypes(base)
    finetuned_dtype, _ = read_stored_dtypes(finetuned)
    is_cpu = torch.device(device).type == "cpu"
    dtype = torch.float32 if is_cpu else torch.promote_types(base_dtype, finetuned_dtype)
    return Placement(device, dtype, max_memory, quantise, keep_lora_unmerged)
