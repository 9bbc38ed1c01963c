"""A model split in two: a backbone that computes hidden states, and a linear head that turns them into logits."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pentimento.common import InputError
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.hooks import capture_arguments

# An output of the head that is so small that soft-capping leaves it unchanged, and so reveals the scale.
_TINY_OUTPUT = 2.0**-12

# An output of the head that is so large that soft-capping saturates, and so reveals the cap.
_HUGE_OUTPUT = 2.0**30

# Saving loads one shard of an offloaded model into memory at a time, so its shards are small.
_OFFLOADED_SHARD_SIZE = "200MB"


@dataclass(frozen=True)
class Predictor:
    """A Transformers model whose logits are known to be a `LinearHead` applied to its final hidden states."""

    model: Any
    # The model's last linear layer, such as `lm_head`. Its input is what is meant by the final hidden states.
    head_layer: Any
    # The factor by which the model multiplies that layer's output.
    scale: float = 1.0
    # The value at which the model soft-caps its logits, or 0 if it does not.
    softcap: float = 0.0
    # A tensor that the model adds to that layer's output, such as BART's `final_logits_bias`.
    offset: Tensor | None = None

    @classmethod
    @torch.no_grad()
    def from_model(cls, model: Any, example: Batch, name: str) -> "Predictor":
        """Find a model's head, and check that it reproduces the model's own logits.

        Args:
            model: A Transformers model.
            example: A batch of one example, without padding.
            name: The model's name, for error messages.
        """
        model_logits, head_layer = _trace_last_linear_layer(model, example)
        if not model_logits.isfinite().all():
            raise InputError(f"{name} gives logits that are NaN or infinite. Its training may have diverged.")
        if head_layer is not None:
            scale, cap, offset = _infer_logit_transform(model, head_layer, example)
            predictor = cls(model, head_layer, scale, cap, offset)
            if predictor._reproduces_logits(example, model_logits):
                return predictor
        raise InputError(f"The logits of {name} do not come from its last linear layer in a supported way.")

    def _reproduces_logits(self, batch: Batch, model_logits: Tensor) -> bool:
        """Return whether the head, applied to the hidden states, gives the model's logits up to rounding."""
        head = self.head
        actual = head.logits(self.hidden_states(batch))
        expected = select_scored_positions(model_logits, batch)
        if actual.shape != expected.shape:
            return False
        epsilon = max(torch.finfo(self.model.dtype).eps, torch.finfo(head.weight.dtype).eps, 1e-5)
        tolerance = 8 * epsilon * (1 + expected.abs().max())
        return bool((actual - expected).abs().max() <= tolerance)

    @property
    def head(self) -> LinearHead:
        """The head. It shares its weight with the model, unless an unmerged adapter acts on that layer."""
        bias: Tensor | None
        if isinstance(self.head_layer, nn.Linear):
            weight: Tensor = self.head_layer.weight
            bias = self.head_layer.bias
        else:
            weight, bias = self._adapted_weight_and_bias
        if not weight.is_floating_point():
            raise InputError("The model's head is quantised. Name it in llm_int8_skip_modules.")
        if self.offset is not None:
            offset = self.offset.ravel()
            bias = offset if bias is None else bias + offset
        return LinearHead(weight, bias, self.scale, self.softcap)

    @cached_property
    @torch.no_grad()
    def _adapted_weight_and_bias(self) -> tuple[Tensor, Tensor]:
        """The effective weight and bias of a head that PEFT wraps, from its outputs for zero and the unit vectors."""
        base_weight = self.head_layer.get_base_layer().weight
        hidden_size = base_weight.shape[1]
        unit_vectors = torch.eye(hidden_size, dtype=base_weight.dtype, device=base_weight.device)
        bias = self.head_layer(unit_vectors.new_zeros(1, hidden_size))[0]
        weight = (self.head_layer(unit_vectors) - bias).T.contiguous()
        return weight, bias

    @cached_property
    def blocks(self) -> dict[str, nn.Module]:
        """The model's transformer blocks, by name."""
        return find_blocks(self.model)

    def run(self, batch: Batch) -> Any:
        """Run the model's forward pass, and return its output."""
        return run_model(self.model, batch)

    def hidden_states(self, batch: Batch) -> Tensor:
        """Compute the head's input for each target, of shape (n_targets, hidden_size), without running the head."""
        args, _ = capture_arguments(self.head_layer, lambda: self.run(batch))
        return select_scored_positions(args[0], batch)

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Compute float32 logits by calling the model's own layer, so that any adapter on it receives gradients."""
        outputs = self.head_layer(hidden_states)
        if self.offset is not None:
            outputs = outputs + self.offset.ravel()
        # Only the scale and the cap are needed. `self.head` would compute an adapted layer's whole weight.
        head = LinearHead(self.head_layer.weight, None, self.scale, self.softcap)
        return head.scale_and_softcap(outputs.float())

    def losses(self, batch: Batch) -> Tensor:
        """Compute the cross-entropy of each target, of shape (n_targets,)."""
        hidden_states = self.hidden_states(batch)
        return self.head.losses(hidden_states, batch.targets.to(hidden_states.device))

    def save(self, folder: Path) -> None:
        """Save the model with `save_pretrained`."""
        options = {"max_shard_size": _OFFLOADED_SHARD_SIZE} if is_offloaded(self.model) else {}
        with warnings.catch_warnings(action="ignore"):
            self.model.save_pretrained(folder, **options)


@dataclass(frozen=True, kw_only=True)
class GraftedPredictor(Predictor):
    """A model that was fine-tuned with a new type of head, and that uses the base model's head for the old task."""

    # The base model's head on the fine-tuned backbone, which `share_backbone` makes.
    old_task_predictor: Predictor
    # The value of `Batch.task` that marks a batch of the old task.
    old_task: str

    def hidden_states(self, batch: Batch) -> Tensor:
        """Compute the input of whichever head serves the batch's task."""
        if batch.task == self.old_task:
            return self.old_task_predictor.hidden_states(batch)
        return super().hidden_states(batch)


def share_backbone(base: Any, finetuned: Any) -> Any:
    """Make `base` share each part of the backbone that `finetuned` also has, and return it. It keeps its own head."""
    # In Transformers, `base_model` is the backbone of a model that has a head.
    for name, module in finetuned.base_model.named_children():
        if getattr(base.base_model, name, None) is not None:
            setattr(base.base_model, name, module)
    return base


def find_blocks(model: Any) -> dict[str, nn.Module]:
    """Find a model's transformer blocks by name, as the members of its `ModuleList` with the most parameters.

    An encoder-decoder's encoder blocks come before its decoder blocks. Any other tower, for images or sound, is
    left out.
    """
    stacks = [model.get_decoder() if model.can_generate() else model]
    if model.config.is_encoder_decoder:
        stacks.insert(0, model.get_encoder())
    module_lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    if not module_lists:
        return {}

    blocks = {}
    for stack in stacks:
        list_name = _find_largest_list(module_lists, stack)
        for index, block in enumerate(module_lists[list_name]):
            blocks[f"{list_name}.{index}"] = block
    return blocks


def _find_largest_list(module_lists: dict[str, nn.ModuleList], stack: nn.Module) -> str:
    """Return the name of the list with the most parameters, among those inside `stack` if there are any."""
    stack_modules = set(stack.modules())
    names_in_stack = [name for name, module_list in module_lists.items() if module_list in stack_modules]

    def count_parameters(name: str) -> int:
        return sum(parameter.numel() for parameter in module_lists[name].parameters())

    return max(names_in_stack or module_lists, key=count_parameters)


def is_offloaded(model: Any) -> bool:
    """Return whether Accelerate keeps any of the model's weights off its device."""
    return any(parameter.is_meta for parameter in model.parameters())


def to_model_device(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Move inputs to the model's device, and cast those that are floating-point to its dtype."""
    moved_inputs = {}
    for key, tensor in inputs.items():
        dtype = model.dtype if tensor.is_floating_point() else tensor.dtype
        moved_inputs[key] = tensor.to(model.device, dtype)
    return moved_inputs


def run_model(model: Any, batch: Batch, wrapper: Any = None) -> Any:
    """Run a forward pass without a key-value cache. If a `wrapper` of the model is given, that is called instead."""
    inputs: dict[str, Any] = to_model_device(model, batch.inputs)
    if model.can_generate() or "use_cache" in signature(type(model).forward).parameters:
        inputs["use_cache"] = False
    module = model if wrapper is None else wrapper
    return module(**inputs)


def select_scored_positions(values: Tensor, batch: Batch) -> Tensor:
    """Select one row for each target, from values of shape (batch_size, seq_len, size) or (batch_size, size)."""
    if values.ndim == 3:
        return values[batch.loss_mask.to(values.device)]
    return values


def _trace_last_linear_layer(model: Any, example: Batch) -> tuple[Tensor, nn.Module | None]:
    """Run the model, and return its logits and the last linear layer that finished, if any did."""
    finished_layers: list[nn.Module] = []

    def record(layer: nn.Module, _args: object, _output: object) -> None:
        finished_layers.append(layer)

    with ExitStack() as hooks:
        for module in model.modules():
            # A PEFT wrapper finishes after the layers inside it, so an adapted head is found as a whole.
            if isinstance(module, nn.Linear) or hasattr(module, "get_base_layer"):
                hooks.enter_context(module.register_forward_hook(record))
        logits = run_model(model, example).logits.float()
    last_layer = finished_layers[-1] if finished_layers else None
    return logits, last_layer


def _infer_logit_transform(model: Any, head_layer: nn.Module, example: Batch) -> tuple[float, float, Tensor | None]:
    """Infer the scale, the cap and the offset that a model applies to its head's output.

    Each architecture has its own config fields for these. So they are measured instead, by replacing the head's output
    with a huge value for label 1 and a tiny value for all other labels.
    """

    def replace_output(_layer: nn.Module, _args: object, output: Tensor) -> Tensor:
        labels = torch.arange(output.shape[-1], device=output.device)
        return torch.where(labels == 1, _HUGE_OUTPUT, _TINY_OUTPUT).expand(output.shape)

    with head_layer.register_forward_hook(replace_output):
        all_logits = run_model(model, example).logits
    logits = all_logits.flatten(0, -2)[0].float()  # (n_labels,), at the first position

    offset = _find_logit_offset(model, logits)
    if offset is not None:
        return 1.0, 0.0, offset

    scale = logits[0].item() / _TINY_OUTPUT
    huge_logit = logits[1].item() if len(logits) > 1 else torch.inf
    is_capped = huge_logit < scale * _HUGE_OUTPUT / 2
    cap = huge_logit if is_capped else 0.0
    return _round_to_six_digits(scale), _round_to_six_digits(cap), None


def _find_logit_offset(model: Any, logits: Tensor) -> Tensor | None:
    """Find the tensor that the model added to `_TINY_OUTPUT` to give `logits`, judging by the labels from 2 on."""
    n_labels = len(logits)
    if n_labels <= 2:
        return None
    for tensor in (*model.buffers(), *model.parameters()):
        if tensor.numel() != n_labels or tensor.is_meta or not tensor.is_floating_point() or not tensor.any():
            continue
        expected = tensor.ravel()[2:].to(logits) + _TINY_OUTPUT
        if torch.allclose(expected, logits[2:], atol=_TINY_OUTPUT / 4):
            return tensor
    return None


def _round_to_six_digits(value: float) -> float:
    """Round to six significant digits, which removes float32's error from a constant such as 0.3."""
    return float(f"{value:.6g}")
