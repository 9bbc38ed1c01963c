"""One model in memory, into which any version of its weights, or any blend of versions, can be loaded.

A *version* is a named set of weights on disk. "before" is the base model, "after" is the fine-tuned model, and each
repair method adds versions of its own. A *blend* maps versions to coefficients, and stands for the weights

    before + Σ coefficient · (version − before).
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pentimento.common import InputError, format_list
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.checkpoint import Checkpoint
from pentimento.finetuning.models.loading import read_stored_dtypes, untie_embeddings
from pentimento.finetuning.models.low_rank import FACTORS_SUFFIX, LowRankUpdate, truncate_rank
from pentimento.finetuning.models.placement import is_float_weight, materialise_tensor, set_offloaded_source
from pentimento.finetuning.models.predictor import GraftedPredictor, Predictor
from pentimento.finetuning.models.tensor_files import LazyStateDict, strip_model_prefix

# Tensors are processed this many elements at a time, because the embeddings alone can be half of a small model.
CHUNK_SIZE = 2**22


@dataclass(frozen=True)
class TensorStore:
    """Tensors on disk, addressed by the name of a version of the model and the name of the tensor.

    Attributes:
        cache: Holds every tensor that was written. It takes precedence over the checkpoints.
        folders: The checkpoint folders of the versions "before" and "after".
    """

    cache: DiskCache
    folders: Mapping[str, Path]

    def get(self, version: str, name: str) -> Tensor:
        """Read a tensor onto the CPU, in the dtype in which it is stored."""
        if self.is_cached(version, name):
            return self.cache.get(f"{version}/{name}")["weights"]
        tensor = self._read_from_checkpoint(version, name)
        assert tensor is not None, f"{version} has no {name}."
        return tensor

    def put(self, version: str, name: str, tensor: Tensor) -> None:
        """Write a tensor to the cache."""
        self.cache.put(f"{version}/{name}", {"weights": tensor})

    def put_if_missing(self, version: str, name: str, tensor: Tensor) -> None:
        """Write a tensor to the cache, unless it is cached already or the version's checkpoint has the same values.

        A matching name is not enough, because loading may rename or fuse tensors, or merge an adapter into them.
        """
        if not self.is_cached(version, name) and not self._checkpoint_has_values(version, name, tensor):
            self.put(version, name, tensor)

    def is_cached(self, version: str, name: str) -> bool:
        """Return whether a tensor has been written to the cache."""
        return self.cache.has(f"{version}/{name}")

    def _checkpoint_has_values(self, version: str, name: str, tensor: Tensor) -> bool:
        stored = self._read_from_checkpoint(version, name)
        if stored is None or stored.shape != tensor.shape:
            return False
        chunk_pairs = zip(stored.ravel().split(CHUNK_SIZE), tensor.ravel().split(CHUNK_SIZE), strict=True)
        return all(torch.equal(stored_chunk.float(), chunk.float().cpu()) for stored_chunk, chunk in chunk_pairs)

    def _read_from_checkpoint(self, version: str, name: str) -> Tensor | None:
        state_dict = self._state_dicts.get(version, {})
        for key in (name, strip_model_prefix(name)):
            if key in state_dict:
                return state_dict[key]
        return None

    @cached_property
    def _state_dicts(self) -> dict[str, Mapping[str, Tensor]]:
        return {version: LazyStateDict(folder) for version, folder in self.folders.items()}


# The coefficient of each version. See the module's docstring.
Blend: TypeAlias = Mapping[str, float]

# The dtype in which each tensor is saved, by the tensor's name.
SaveDtypes: TypeAlias = Mapping[str, torch.dtype]

# The blend that gives the base model's weights.
BASE: Blend = {}

# The blend that gives the fine-tuned model's weights.
FINETUNED: Blend = {"after": 1.0}

# The cache entry that describes the base model once it has been freed. It has each tensor's shape under the tensor's
# name, and two keys that no tensor can have: "/tied" for tied embeddings, and "/states" for the probe's hidden states.
_BASE_INFO_ENTRY = "before/about"


class MismatchError(InputError):
    """An error for a fine-tuned model that does not become the base model when it is given the base weights."""


def store_base_weights(load_base: Callable[[], Predictor], probe: Batch, store: TensorStore) -> None:
    """Store the base weights as the version "before", with what `WeightVersions` needs to validate them later.

    `load_base` is not called if an interrupted run has stored them already.
    """
    if store.cache.has(_BASE_INFO_ENTRY):
        return
    base = load_base()
    for name, tensor in get_float_tensors(base.model).items():
        store.put_if_missing("before", name, materialise_tensor(base.model, name, tensor))

    base_info = {}
    for name, entry in base.model.state_dict().items():
        if isinstance(entry, Tensor):
            base_info[name] = torch.tensor(entry.shape)
    is_tied = base.head_layer.weight is _get_embedding_weight(base.model)
    base_info["/tied"] = torch.tensor(is_tied)
    base_info["/states"] = base.hidden_states(probe)
    store.cache.put(_BASE_INFO_ENTRY, base_info)


@dataclass
class WeightVersions:
    """The only model in memory, together with the versions of its weights on disk.

    If fine-tuning added rows for new tokens, or a new head, the version "before" has the fine-tuned values for those.

    Attributes:
        predictor: The model, which has the fine-tuned checkpoint's architecture.
        store: Holds each version's values of the `changed` tensors.
        max_rank: If set, a blend that is prepared for saving has the update of each linear layer in the blocks
            truncated to this rank.
        changed: The names of the tensors that differ between versions. No other tensor is ever loaded or blended.
    """

    predictor: Predictor
    store: TensorStore
    max_rank: int | None = None
    changed: list[str] = field(default_factory=list)
    # The (version, name) in the store of each base tensor that is not stored under ("before", its own name).
    _base_locations: dict[str, tuple[str, str]] = field(default_factory=dict)
    # The tensors that fine-tuning left unchanged, and that were added to `changed` later.
    _added_names: set[str] = field(default_factory=set)

    # Comparing the fine-tuned model with the base model

    @classmethod
    def from_finetuned(
        cls, finetuned: Predictor, probe: Batch, store: TensorStore, *, new_head: bool
    ) -> "WeightVersions":
        """Find and store the tensors that fine-tuning changed, and leave the model with the base weights loaded.

        Args:
            finetuned: The fine-tuned model.
            probe: The batch that was passed to `store_base_weights`.
            store: The store that was passed to `store_base_weights`.
            new_head: Whether the fine-tuned head has other labels, so that the base head cannot take its place.

        Raises:
            MismatchError: If the two models differ in more than the values of their weights.
        """
        base_info = store.cache.get(_BASE_INFO_ENTRY)
        weights = cls(finetuned, store)
        is_grafted = isinstance(finetuned, GraftedPredictor)
        if not is_grafted:
            weights._reconcile_tying(is_base_tied=bool(base_info["/tied"]))

        head_names: set[str] = set()
        if new_head:
            head_names.update(weights.get_name(parameter) for parameter in finetuned.head_layer.parameters())
        names_not_in_base = [name for name in weights.tensors if name not in base_info]
        if is_grafted:
            head_names.update(names_not_in_base)  # Another type of head may bring more layers, such as a pooler.
        unexpected_names = [name for name in names_not_in_base if name not in head_names]
        if unexpected_names:
            raise MismatchError(
                f"The models do not match: only the fine-tuned one has {format_list(unexpected_names, 4)}."
            )

        weights._store_finetuned_weights(head_names)
        weights.load(BASE)
        _check_reproduces_base(finetuned, probe, base_info["/states"])
        return weights

    def _reconcile_tying(self, is_base_tied: bool) -> None:
        """Let the model take the base weights, even if only one of the two ties its head to its embeddings.

        This must run before `tensors` is first read, because untying adds a tensor.
        """
        model = self.predictor.model
        if is_base_tied:
            head_name = self.get_name(self.predictor.head_layer.weight)
            embeddings_name = self.get_name(_get_embedding_weight(model))
            self._base_locations[head_name] = ("before", embeddings_name)
        else:
            untie_embeddings(model)

    def _store_finetuned_weights(self, new_head_names: set[str]) -> None:
        """Store a new head, and every tensor that differs from the base model's, as the version "after"."""
        for name in self.tensors:
            tensor = self.get_loaded(name)
            if name in new_head_names:
                self.store.put_if_missing("after", name, tensor)
                self._base_locations[name] = ("after", name)
            elif not torch.equal(self._resize_base_tensor(name).to(tensor), tensor):
                self.store.put_if_missing("after", name, tensor)
                self.changed.append(name)

    def _resize_base_tensor(self, name: str) -> Tensor:
        """Return a base tensor for the fine-tuned vocabulary, and store it if it had to be resized.

        Added tokens get their fine-tuned rows, and rows that fine-tuning cut off are dropped.
        """
        finetuned = self.tensors[name]
        base = self.read_stored("before", name)
        if base.shape == finetuned.shape or self.get_low_rank_update(name) is not None:
            return base

        predictor = self.predictor
        vocabulary_tensors = [
            *predictor.head_layer.parameters(),
            predictor.offset,
            _get_embedding_weight(predictor.model),
        ]
        has_row_per_token = any(finetuned is tensor for tensor in vocabulary_tensors)
        if not has_row_per_token or base.shape[1:] != finetuned.shape[1:]:
            raise MismatchError(
                f"The models do not match: {name} has the shapes {list(base.shape)} and {list(finetuned.shape)}."
            )
        shared_rows = base.to(finetuned)[: len(finetuned)]
        added_rows = finetuned[len(base) :]
        resized = torch.cat([shared_rows, added_rows])
        self.store.put_if_missing("grown", name, resized)
        self._base_locations[name] = ("grown", name)
        return resized

    # The tensors in the model

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The model's own parameters and buffers, by name. Those that are offloaded are on the meta device."""
        return get_float_tensors(self.predictor.model)

    def get_name(self, tensor: object) -> str:
        """Return the name of one of the model's tensors. A tied head has the name of the embeddings."""
        return next(name for name, candidate in self.tensors.items() if candidate is tensor)

    def get_loaded(self, name: str) -> Tensor:
        """Return the values that are loaded for a tensor, even if it is offloaded."""
        return materialise_tensor(self.predictor.model, name, self.tensors[name])

    def assign(self, name: str, values: Tensor) -> None:
        """Load values into one of the model's tensors. Those of an offloaded tensor are written to the cache."""
        tensor = self.tensors[name]
        if tensor.is_meta:
            self.store.put("loaded", name, values)
            set_offloaded_source(self.predictor.model, name, partial(self.store.get, "loaded", name))
        elif self.get_low_rank_update(name) is not None:
            tensor.data = values.to(tensor)  # The rank may change, so they cannot be copied in place.
        else:
            tensor.data.copy_(values)

    def get_low_rank_update(self, name: str) -> LowRankUpdate | None:
        """Return the `LowRankUpdate` whose factors a tensor holds, or None if it is an ordinary tensor.

        Factors are added by concatenating their columns, and not element by element.
        """
        if not name.endswith(FACTORS_SUFFIX):
            return None
        module_name = name.rpartition(".")[0]
        return self.predictor.model.get_submodule(module_name)

    # The versions on disk

    def read_stored(self, version: str, name: str) -> Tensor:
        """Read one tensor of a version onto the CPU, in the dtype in which it is stored."""
        if version == "before":
            version, name = self._base_locations.get(name, (version, name))
        elif name in self._added_names and not self.store.is_cached(version, name):
            version = "after"  # This version does not change the tensor.
        return self.store.get(version, name)

    def get(self, version: str, name: str) -> Tensor:
        """Read one tensor of a version in float32, onto the device on which the model uses it."""
        tensor = self.tensors[name]
        device = self.predictor.model.device if tensor.is_meta else tensor.device
        return self.read_stored(version, name).to(device).float()

    def put(self, version: str, name: str, values: Tensor) -> None:
        """Write one tensor of a version, in the dtype that it has in the model."""
        update = self.get_low_rank_update(name)
        if update is not None:
            values = update.compress_factors(values)
        self.store.put(version, name, values.to(self.tensors[name].dtype))

    def read_base_and_finetuned(self, name: str) -> tuple[Tensor, Tensor]:
        """Read a tensor's base and fine-tuned values, both in the shape that it has in a blend of the two."""
        base = self.read_stored("before", name)
        finetuned = self.read_stored("after", name)
        update = self.get_low_rank_update(name)
        if update is None:
            return base, finetuned
        # A blend has the columns of both versions, with those of "before" last.
        padded_base = update.sum_factors([(0, finetuned), (1, base)])
        padded_finetuned = update.sum_factors([(1, finetuned), (0, base)])
        return padded_base, padded_finetuned

    def mark_changed(self, name: str) -> None:
        """Let later versions change a tensor that fine-tuning did not. Existing versions keep its fine-tuned values."""
        if name not in self.changed:
            self.store.put_if_missing("after", name, self.get_loaded(name))
            self.changed.append(name)
            self._added_names.add(name)

    # Blending versions

    def load(self, blend: Blend, only: Iterable[str] | None = None, rounded: SaveDtypes | None = None) -> None:
        """Load a blend into the model.

        Args:
            blend: The coefficient of each version.
            only: The names of the tensors to load. By default, all the changed tensors are loaded.
            rounded: The dtypes for saving. If given, the weights are rounded to them and truncated to `max_rank`, so
                that the model computes what the saved model will.
        """
        selected_names = set(self.changed if only is None else only)
        for name in self.changed:
            if name not in selected_names:
                continue
            tensor = self.tensors[name]
            save_dtype = rounded[name] if rounded else None
            if save_dtype is not None and self._is_rank_limited(name):
                self.assign(name, self.compute_blend_for_saving(blend, name).to(save_dtype))
            elif tensor.is_meta or self.get_low_rank_update(name) is not None:
                self.assign(name, self.compute_blend(blend, name).to(save_dtype or tensor.dtype))
            else:
                _write_weighted_sum(tensor.data, self._read_terms(blend, name), save_dtype)

    def load_predictor(self, blend: Blend, rounded: SaveDtypes | None = None) -> Predictor:
        """Load a blend into the model, as `load` does, and return the model."""
        self.load(blend, rounded=rounded)
        return self.predictor

    def compute_blend(self, blend: Blend, name: str) -> Tensor:
        """Compute any one tensor of a blend, in float32 on the CPU. This works after the model's memory is freed."""
        if name not in self.tensors:
            # It is the second name of a tied weight.
            name = self.get_name(self.predictor.model.state_dict(keep_vars=True)[name])
        terms = self._read_terms(blend if name in self.changed else BASE, name)
        update = self.get_low_rank_update(name)
        if update is not None:
            return update.sum_factors(terms)
        _, first_tensor = terms[0]
        result = torch.empty(first_tensor.shape)
        _write_weighted_sum(result, terms, round_to=None)
        return result

    def _read_terms(self, blend: Blend, name: str) -> list[tuple[float, Tensor]]:
        """Read the pairs of a coefficient and a stored tensor whose weighted sum is one tensor of a blend."""
        coefficients = {**blend, "before": 1 - sum(blend.values())}
        terms = []
        for version, coefficient in coefficients.items():
            if coefficient != 0:
                terms.append((coefficient, self.read_stored(version, name)))
        return terms

    # Preparing to save

    def compute_blend_for_saving(self, blend: Blend, name: str) -> Tensor:
        """Compute one tensor of a blend, in float32 on the CPU, with its update truncated to `max_rank`."""
        tensor = self.compute_blend(blend, name)
        if not self._is_rank_limited(name):
            return tensor
        assert self.max_rank is not None
        update = self.get_low_rank_update(name)
        if update is not None:
            return update.compress_factors(tensor)[:, : self.max_rank]
        base = self.read_stored("before", name).float()
        return base + truncate_rank(tensor - base, self.max_rank)

    def _is_rank_limited(self, name: str) -> bool:
        """Return whether `max_rank` applies to a tensor, as it does to the changed linear layers in the blocks."""
        if self.max_rank is None or name not in self.changed:
            return False
        block_prefixes = tuple(f"{block_name}." for block_name in self.predictor.blocks)
        if not name.startswith(block_prefixes):
            return False
        if name.endswith(FACTORS_SUFFIX):
            return True
        module_name, _, tensor_name = name.rpartition(".")
        module = self.predictor.model.get_submodule(module_name)
        return tensor_name == "weight" and type(module) in (nn.Linear, Conv1D)

    def choose_save_dtypes(self, checkpoint: Checkpoint) -> SaveDtypes:
        """Choose the dtype in which to save each tensor, which is its dtype in the fine-tuned `checkpoint`."""
        if any(name.endswith(FACTORS_SUFFIX) for name in self.tensors):
            # A model with unmerged updates is saved only as an adapter, which rounds nothing.
            return dict.fromkeys(self.tensors, torch.float32)

        main_dtype, dtypes_by_name = read_stored_dtypes(checkpoint)
        if set(dtypes_by_name.values()) == {main_dtype}:
            return dict.fromkeys(self.tensors, main_dtype)

        # An adapter's checkpoint holds the base weights, so those are the values that show the stored dtype.
        version = "before" if checkpoint.adapter else "after"
        save_dtypes = {}
        for name in self.tensors:
            if name in dtypes_by_name:
                save_dtypes[name] = dtypes_by_name[name]
            else:
                save_dtypes[name] = self._infer_stored_dtype(version, name, main_dtype)
        return save_dtypes

    def _infer_stored_dtype(self, version: str, name: str, main_dtype: torch.dtype) -> torch.dtype:
        """Infer the dtype of a tensor that loading renamed: `main_dtype` if that loses nothing, or else float32."""
        values = self.read_stored(version, name) if name in self.changed else self.get_loaded(name)
        sample = values.ravel()[:CHUNK_SIZE].float()
        is_lossless = torch.equal(sample.to(main_dtype).float(), sample)
        return main_dtype if is_lossless else torch.float32

    def cast(self, save_dtypes: SaveDtypes) -> None:
        """Cast the model's tensors to the dtypes in which they are to be saved."""

        def fetch_offloaded(name: str) -> Tensor:
            version = "loaded" if name in self.changed else "before"
            return self.store.get(version, name).to(save_dtypes[name])

        for name, tensor in self.tensors.items():
            if tensor.is_meta:
                set_offloaded_source(self.predictor.model, name, partial(fetch_offloaded, name))
            else:
                tensor.data = tensor.data.to(save_dtypes[name])

    def free_model(self) -> None:
        """Free the model's memory. It cannot be run or loaded again, but tensors of a blend can still be computed."""
        for parameter in self.predictor.model.parameters():
            parameter.data = parameter.new_empty(0)


def get_float_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's floating-point parameters and persistent buffers by name, except for quantised weights.

    A tied weight appears once, under its first name.
    """
    tensors = {}
    seen_ids = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if is_float_weight(model, name, tensor) and id(tensor) not in seen_ids:
            seen_ids.add(id(tensor))
            tensors[name] = tensor
    return tensors


def _get_embedding_weight(model: Any) -> Tensor | None:
    """Return the weight of the token embeddings, or None if the model has no tokens."""
    if model.main_input_name != "input_ids" and not model.can_generate():
        return None
    return getattr(model.get_input_embeddings(), "weight", None)


def _check_reproduces_base(predictor: Predictor, probe: Batch, base_hidden_states: Tensor) -> None:
    """Check that the fine-tuned architecture, with the base weights loaded, computes what the base model did."""
    actual = predictor.hidden_states(probe).float().cpu()
    expected = base_hidden_states.float()
    tolerance = max(1e-3, 4 * torch.finfo(predictor.model.dtype).eps)
    if (actual - expected).norm() > tolerance * expected.norm():
        raise MismatchError(
            "The models differ in more than their weights: with the base weights, the fine-tuned model does not "
            "compute what the base model does. Compare their config.json, for example on rope_scaling."
        )


def _write_weighted_sum(output: Tensor, terms: list[tuple[float, Tensor]], round_to: torch.dtype | None) -> None:
    """Overwrite `output` with Σ coefficient · tensor, summed in float32 a few rows at a time to save memory."""
    if len(terms) == 1 and round_to is None:
        _, tensor = terms[0]  # The coefficients sum to 1.
        output.copy_(tensor)
        return

    output = torch.atleast_1d(output)
    row_size = max(output[0].numel(), 1)
    rows_per_chunk = max(CHUNK_SIZE // row_size, 1)
    for start in range(0, len(output), rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        total = torch.zeros_like(output[rows], dtype=torch.float32)
        for coefficient, tensor in terms:
            total.add_(torch.atleast_1d(tensor)[rows].to(total), alpha=coefficient)
        output[rows] = total if round_to is None else total.to(round_to)
