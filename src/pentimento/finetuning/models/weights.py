"""One model in memory, which takes any blend of the versions of its weights."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pentimento.common import InputError, listed
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.folders import Checkpoint
from pentimento.finetuning.models.loading import stored_dtypes, untie
from pentimento.finetuning.models.low_rank import FACTORS, LowRankUpdate, truncated
from pentimento.finetuning.models.placement import is_weight, redirect, value_of
from pentimento.finetuning.models.predictor import GraftedPredictor, Predictor
from pentimento.finetuning.models.store import PIECE, TensorStore

Blend: TypeAlias = Mapping[str, float]
"""The weights `before` + Σ share · (version − `before`)."""
Precision: TypeAlias = Mapping[str, torch.dtype]
"""The type in which each tensor is saved."""
BASE: Blend = {}
FINETUNED: Blend = {"after": 1.0}


class MismatchError(InputError):
    """The new model, given the old one's weights, is not the old one."""


def store_base_weights(load: Callable[[], Predictor], probe: Batch, store: TensorStore) -> None:
    """Store the old weights, with what `WeightVersions` needs to check that the new model can stand for the old."""
    if store.cache.has("before/about"):
        return
    old = load()
    for name, tensor in tensors_of(old.model).items():
        store.keep("before", name, value_of(old.model, name, tensor))
    shapes = {
        name: torch.tensor(each.shape) for name, each in old.model.state_dict().items() if isinstance(each, Tensor)
    }
    tied = old.layer.weight is _embeddings(old.model)
    store.cache.put("before/about", shapes | {"/tied": torch.tensor(tied), "/states": old.hidden_states(probe)})


@dataclass
class WeightVersions:
    """`predictor` holds the only model in memory, and `store` each version's `changed` tensors.

    Where `after` has more rows for new tokens, or a new head, `before` is taken to have had the same.
    With a `max_rank`, a blend that is rounded for saving also has the update of each block's layers cut to that rank.
    """

    predictor: Predictor
    store: TensorStore
    max_rank: int | None = None
    changed: list[str] = field(default_factory=list)
    _old_places: dict[str, tuple[str, str]] = field(default_factory=dict)  # Those not stored as ("before", name).
    _included: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, after: Predictor, probe: Batch, store: TensorStore, *, new_head: bool) -> "WeightVersions":
        """Find what changed since `store_base_weights`, and leave the model with the base weights."""
        about = store.cache.get("before/about")
        turned = isinstance(after, GraftedPredictor)
        if not about["/tied"] and not turned:
            untie(after.model)
        weights = cls(after, store)
        if about["/tied"] and not turned:
            head, embeddings = weights.name_of(after.layer.weight), weights.name_of(_embeddings(after.model))
            weights._old_places[head] = "before", embeddings
        own = {weights.name_of(each) for each in after.layer.parameters()} if new_head else set()
        own |= {name for name in weights.tensors if name not in about} if turned else set()
        if strange := [name for name in weights.tensors if name not in about and name not in own]:
            raise MismatchError(f"The models do not match: only the fine-tuned one has {listed(strange, 4)}.")
        for name in weights.tensors:
            tensor = weights.value(name)
            if name in own:
                store.keep("after", name, tensor)
                weights._old_places[name] = "after", name
            elif not torch.equal(weights._old_in_new_shape(name).to(tensor), tensor):
                store.keep("after", name, tensor)
                weights.changed.append(name)
        weights.load(BASE)
        ours, theirs = after.hidden_states(probe).float().cpu(), about["/states"].float()
        if (ours - theirs).norm() > max(1e-3, 4 * torch.finfo(after.model.dtype).eps) * theirs.norm():
            raise MismatchError(
                "The models differ in more than their weights: given the old weights, the fine-tuned model does not "
                "compute what the old one does. Compare their config.json, for example on rope_scaling."
            )
        return weights

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.predictor.model)

    def name_of(self, tensor: object) -> str:
        """For a tied head, that is the embeddings' name."""
        return next(name for name, each in self.tensors.items() if each is tensor)

    def value(self, name: str) -> Tensor:
        """What is loaded."""
        return value_of(self.predictor.model, name, self.tensors[name])

    def assign(self, name: str, tensor: Tensor) -> None:
        """Load this. If it is offloaded, it is written to the work."""
        if self.tensors[name].is_meta:
            self.store.put("loaded", name, tensor)
            redirect(self.predictor.model, name, partial(self.store.get, "loaded", name))
        elif self.update(name):
            self.tensors[name].data = tensor.to(self.tensors[name])
        else:
            self.tensors[name].data.copy_(tensor)

    def update(self, name: str) -> LowRankUpdate | None:
        """If the tensor is the factors of one. Those add up by standing side by side."""
        return self.predictor.model.get_submodule(name.rpartition(".")[0]) if name.endswith(FACTORS) else None

    def ends(self, name: str) -> tuple[Tensor, Tensor]:
        """Before and after, in the shape that it has between them."""
        old, new = self.stored("before", name), self.stored("after", name)
        if update := self.update(name):
            return update.summed([(0, new), (1, old)]), update.summed([(1, new), (0, old)])
        return old, new

    def stored(self, version: str, name: str) -> Tensor:
        """One tensor of a version, as it lies on disk."""
        place = self._old_places.get(name) if version == "before" else None
        if name in self._included and version != "before" and not self.store.cache.has(f"{version}/{name}"):
            version = "after"
        return self.store.get(*place or (version, name))

    def get(self, version: str, name: str) -> Tensor:
        """The same in float32, on the model's device."""
        place = self.tensors[name].device
        return self.stored(version, name).to(self.predictor.model.device if place.type == "meta" else place).float()

    def put(self, version: str, name: str, tensor: Tensor) -> None:
        tensor = update.reduced(tensor) if (update := self.update(name)) else tensor
        self.store.put(version, name, tensor.to(self.tensors[name].dtype))

    def include(self, name: str) -> None:
        """Let versions change a tensor that fine-tuning did not. Those that were made already leave it as it is."""
        if name not in self.changed:
            self.store.keep("after", name, self.value(name))
            self.changed.append(name)
            self._included.add(name)

    def load(self, blend: Blend, only: Iterable[str] | None = None, rounded: Precision | None = None) -> None:
        """Give the model these weights, if need be `rounded` as they would be on saving."""
        names = set(self.changed if only is None else only)
        for name in (each for each in self.changed if each in names):
            tensor, dtype = self.tensors[name], rounded[name] if rounded else None
            if dtype and self._is_capped(name):
                self.assign(name, self.as_saved(blend, name).to(dtype))
            elif tensor.is_meta or self.update(name):
                self.assign(name, self.blended(blend, name).to(dtype or tensor.dtype))
            else:
                _set_to_sum(tensor.data, self._terms(blend, name), dtype)

    def loaded(self, blend: Blend, rounded: Precision | None = None) -> Predictor:
        self.load(blend, rounded=rounded)
        return self.predictor

    def blended(self, blend: Blend, name: str) -> Tensor:
        """Any one tensor of a blend, in float32 on the CPU. It needs no model in memory."""
        name = self.name_of(self.predictor.model.state_dict(keep_vars=True)[name]) if name not in self.tensors else name
        terms = self._terms(blend if name in self.changed else BASE, name)
        if update := self.update(name):
            return update.summed(terms)
        _set_to_sum(tensor := torch.empty(terms[0][1].shape), terms, None)
        return tensor

    def as_saved(self, blend: Blend, name: str) -> Tensor:
        """Give the same tensor as `blended`, but with its update cut to `max_rank`."""
        tensor = self.blended(blend, name)
        if not self._is_capped(name):
            return tensor
        if update := self.update(name):
            return update.reduced(tensor)[:, : self.max_rank]
        assert self.max_rank is not None
        base = self.stored("before", name).float()
        return base + truncated(tensor - base, self.max_rank)

    def _is_capped(self, name: str) -> bool:
        if self.max_rank is None or name not in self.changed:
            return False
        owner, _, part = name.rpartition(".")
        is_linear = part == "weight" and type(self.predictor.model.get_submodule(owner)) in (nn.Linear, Conv1D)
        in_block = name.startswith(tuple(f"{block}." for block in self.predictor.blocks))
        return in_block and (is_linear or name.endswith(FACTORS))

    def cast(self, precision: Precision) -> None:
        """Give what is loaded the types in which it is to be saved."""

        def fetch(name: str) -> Tensor:
            return self.store.get("loaded" if name in self.changed else "before", name).to(precision[name])

        for name, tensor in self.tensors.items():
            if tensor.is_meta:
                redirect(self.predictor.model, name, partial(fetch, name))
            else:
                tensor.data = tensor.data.to(precision[name])

    def give_up(self) -> None:
        """Free the model's memory. Only `blended` and `as_saved` still work."""
        for tensor in self.predictor.model.parameters():
            tensor.data = tensor.new_empty(0)

    def _terms(self, blend: Blend, name: str) -> list[tuple[float, Tensor]]:
        shares = {**blend, "before": 1 - sum(blend.values())}
        return [(share, self.stored(version, name)) for version, share in shares.items() if share]

    def precision(self, checkpoint: Checkpoint) -> Precision:
        """As the fine-tuned checkpoint has it. One that loading renamed has the usual type, if that loses nothing.

        Updates of a low rank are saved only as an adapter, which rounds nothing.
        """
        (usual, named), version = stored_dtypes(checkpoint), "before" if checkpoint.adapter else "after"

        def inferred(name: str) -> torch.dtype:
            values = self.stored(version, name) if name in self.changed else self.value(name)
            some = values.ravel()[:PIECE].float()
            return usual if torch.equal(some.to(usual).float(), some) else torch.float32

        alike = {*named.values()} == {usual}
        found = {name: usual if alike else named.get(name) or inferred(name) for name in self.tensors}
        return dict.fromkeys(found, torch.float32) if any(map(self.update, found)) else found

    def _old_in_new_shape(self, name: str) -> Tensor:
        """The old tensor, with the new one's rows for any tokens that were added, and none that were cut off."""
        tensor = self.tensors[name]
        old = self.stored("before", name)
        if old.shape == tensor.shape or self.update(name):
            return old
        by_token = (*self.predictor.layer.parameters(), self.predictor.offset, _embeddings(self.predictor.model))
        if not any(tensor is each for each in by_token) or old.shape[1:] != tensor.shape[1:]:
            raise MismatchError(f"The models do not match: {name} has the shapes {[*old.shape]} and {[*tensor.shape]}.")
        grown = torch.cat([old.to(tensor)[: len(tensor)], tensor[len(old) :]])
        self.store.keep("grown", name, grown)
        self._old_places[name] = "grown", name
        return grown


def _set_to_sum(tensor: Tensor, terms: list[tuple[float, Tensor]], rounded: torch.dtype | None) -> None:
    """Σ share · term, added up in float32, a few rows at a time."""
    if len(terms) == 1 and rounded is None:
        tensor.copy_(terms[0][1])
        return
    tensor = torch.atleast_1d(tensor)
    size = max(PIECE // max(tensor[0].numel(), 1), 1)
    for rows in (slice(start, start + size) for start in range(0, len(tensor), size)):
        total = torch.zeros_like(tensor[rows], dtype=torch.float32)
        for share, term in terms:
            total.add_(torch.atleast_1d(term)[rows].to(total), alpha=share)
        tensor[rows] = total.to(rounded)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and running statistics, unless they are quantised. A tied weight is there once, by its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if is_weight(model, name, tensor):
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def _embeddings(model: Any) -> Tensor | None:
    has_tokens = model.main_input_name == "input_ids" or model.can_generate()
    return getattr(model.get_input_embeddings(), "weight", None) if has_tokens else None
