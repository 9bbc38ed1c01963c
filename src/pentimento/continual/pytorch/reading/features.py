"""Extract the features of named layers from any model, with forward hooks."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from pentimento.common import InputError
from pentimento.common.pytorch.state import inspection_mode
from pentimento.continual.pytorch.reading.axes import (
    POOLS,
    LayerAxes,
    find_axis_of_size,
    find_examples_axis,
    find_units_axis,
)
from pentimento.continual.pytorch.reading.forward import (
    Context,
    Forward,
    Inputs,
    ModelRunner,
    get_batch_size,
    iter_tensors,
    resize_batch,
)

Pool = str | Callable[[torch.Tensor], torch.Tensor]

AxesCache = dict[tuple[str, object], LayerAxes | None]
"""The axes of each layer for each kind of input, or None where they are unclear."""

OUTPUT = "output"
"""The layer name that stands for whatever the model returns."""


class ExtractedFeatures(NamedTuple):
    """Each layer's pooled features, (examples, units) in float32, and the predictions in the model's output."""

    features: dict[str, np.ndarray]
    predictions: np.ndarray | None


class ForwardTrace(NamedTuple):
    """What happened in one forward pass.

    Attributes:
        activations: Each layer's value before pooling, in the order in which the layers ran.
        output: What the model returned.
        modules: The modules with parameters, in the order in which their calls ended.
        n_modules_before: For each layer, how many of those modules preceded it.
    """

    activations: dict[str, torch.Tensor]
    output: object
    modules: list[nn.Module]
    n_modules_before: dict[str, int]


class FeatureExtractor:
    """A reader of a model's named layers. `"name"` is that module's output and `"name:input"` is its input.

    `pools` has the layers that are pooled in another way than `pool`, because a head reads them so.
    """

    def __init__(self, model: nn.Module, layers: str | Sequence[str], pool: Pool = "mean") -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        if not callable(pool) and pool not in POOLS:
            raise InputError(f"pool is {pool!r}; use a function or one of {', '.join(POOLS)}.")
        self.model = model
        self.pool = pool
        self.pools: dict[str, str] = {}
        self.context: Context = nullcontext
        self.layers = [layers] if isinstance(layers, str) else list(dict.fromkeys(layers))
        if not self.layers:
            raise InputError("Name at least one layer.")
        for layer in self.layers:
            self._get_module(layer)  # It raises for a name that the model lacks.
        self.axes_cache: AxesCache = {}

    def make_runner(self, forward: Forward | None) -> ModelRunner:
        """Make the function that runs the model, or `forward` in its place, on a batch."""
        return ModelRunner(self.model, forward, self.context)

    def extract(self, batches: Iterable[Inputs], forward: Forward | None = None) -> dict[str, np.ndarray]:
        """Extract each layer's features, (examples, units). The model is left as it was."""
        return self.extract_with_outputs(batches, forward).features

    def extract_with_outputs(
        self,
        batches: Iterable[Inputs],
        forward: Forward | None,
        read_output: Callable[[object], np.ndarray] | None = None,
    ) -> ExtractedFeatures:
        """Extract each layer's features, and what `read_output` takes from the model's output for each batch."""
        runner = self.make_runner(forward)
        feature_batches = []
        prediction_batches = []
        with inspection_mode(self.model):
            for inputs in batches:
                batch_features, output = self._extract_batch(inputs, runner)
                feature_batches.append(batch_features)
                if read_output:
                    prediction_batches.append(read_output(output))

        features = {}
        for layer in self.layers:
            features[layer] = np.concatenate([batch_features[layer] for batch_features in feature_batches])
            if not np.isfinite(features[layer]).all():
                raise InputError(f"Layer '{layer}' gives NaN or infinite features. Training may have diverged.")
        predictions = np.concatenate(prediction_batches) if prediction_batches else None
        return ExtractedFeatures(features, predictions)

    def find_usable_layers(self, inputs: Inputs, forward: Forward | None = None) -> list[str]:
        """List the layers that run and give one vector for each example, in the order in which they run."""
        runner = self.make_runner(forward)
        usable_layers = []
        with inspection_mode(self.model):
            axes_by_layer = self.infer_axes(inputs, runner)
            small_batch = self.shrink_batch(inputs, runner, 3)
            for layer, value in self.trace(small_batch, runner).activations.items():
                with suppress(InputError):
                    self.pool_layer(layer, value, axes_by_layer, small_batch, runner)
                    usable_layers.append(layer)
        return usable_layers

    def pool_layer(
        self,
        layer: str,
        value: torch.Tensor,
        axes_by_layer: dict[str, LayerAxes],
        inputs: Inputs,
        runner: ModelRunner,
        pool: Pool | None = None,
    ) -> np.ndarray:
        """Pool a layer's `value` to (examples, units), by `pool` or else in the layer's usual way."""
        pool = pool or self.pools.get(layer, self.pool)
        batch_size = get_batch_size(inputs)
        if callable(pool):
            pooled = pool(value.float())
        elif layer in axes_by_layer and max(axes_by_layer[layer]) < max(value.ndim, 2):
            pooled = axes_by_layer[layer].pool(value.float(), pool, partial(get_pooling_mask, runner, inputs, pool))
        else:
            pooled = None
        if pooled is None or pooled.ndim != 2 or len(pooled) != batch_size:
            raise InputError(
                f"Layer '{layer}' gives shape {tuple(value.shape)} for {batch_size} examples, and running the model "
                "does not show which axes hold examples and units. Set pool= to a function that returns an array of "
                "shape (examples, units)."
            )
        return pooled.float().cpu().numpy().copy()

    def trace(self, inputs: Inputs, runner: ModelRunner) -> ForwardTrace:
        """Run the model on a small batch, and keep its activations. Call this while `inspection_mode` the model."""
        activations = {}
        modules: list[nn.Module] = []
        n_modules_before = {}

        def keep_activation(layer: str, value: torch.Tensor) -> None:
            activations[layer] = value.float().clone()
            n_modules_before[layer] = len(modules)

        with ExitStack() as hooks:
            for module in self.model.modules():
                if module._parameters or "parametrizations" in module._modules:
                    hooks.enter_context(module.register_forward_hook(lambda module, *_: modules.append(module)))
            output = self._run_with_hooks(inputs, runner, keep_activation)
        return ForwardTrace(activations, output, modules, n_modules_before)

    def shrink_batch(self, inputs: Inputs, runner: ModelRunner, batch_size: int) -> Inputs:
        """Resize a batch to `batch_size` examples, unless the model takes only the size that it has."""
        try:
            resized = resize_batch(inputs, batch_size)
            runner(resized)
        except (RuntimeError, ValueError, AssertionError, IndexError):
            return inputs
        return resized

    def infer_axes(self, inputs: Inputs, runner: ModelRunner) -> dict[str, LayerAxes]:
        """Infer the axes of each layer for which they are clear. The model is tested once for each kind of input."""
        if callable(self.pool):
            return {}
        input_kind = tuple(sorted((key, value.ndim) for key, value in inputs.items()))
        untested_layers = [layer for layer in self.layers if (layer, input_kind) not in self.axes_cache]
        if untested_layers:
            for layer, layer_axes in self._test_axes(untested_layers, inputs, runner).items():
                self.axes_cache[layer, input_kind] = layer_axes

        axes_by_layer = {layer: self.axes_cache.get((layer, input_kind)) for layer in self.layers}
        return {layer: axes for layer, axes in axes_by_layer.items() if axes is not None}

    def _extract_batch(self, inputs: Inputs, runner: ModelRunner) -> tuple[dict[str, np.ndarray], object]:
        """Return each layer's features for one batch, and the model's output."""
        axes_by_layer = self.infer_axes(inputs, runner)
        features = {}

        def keep_features(layer: str, value: torch.Tensor) -> None:
            features[layer] = self.pool_layer(layer, value, axes_by_layer, inputs, runner)

        output = self._run_with_hooks(inputs, runner, keep_features)
        for layer in self.layers:
            if layer not in features:
                raise InputError(f"Layer '{layer}' did not run in the forward pass, or gave no tensor.")
        return features, output

    def _test_axes(self, layers: list[str], inputs: Inputs, runner: ModelRunner) -> dict[str, LayerAxes | None]:
        """Find the axes of those `layers` that run, or None where they are unclear."""
        # The examples' axis is the one that changes between two batch sizes.
        batches = [self.shrink_batch(inputs, runner, batch_size) for batch_size in (2, 3)]
        traces = [self.trace(batch, runner) for batch in batches]
        batch_sizes = [get_batch_size(batch) for batch in batches]

        axes_by_layer: dict[str, LayerAxes | None] = {}
        for layer in layers:
            if not all(layer in trace.activations for trace in traces):
                continue
            axes_by_layer[layer] = None
            examples_axis = find_examples_axis([trace.activations[layer].shape for trace in traces], batch_sizes)
            if examples_axis is None:
                continue
            units_axis = self._infer_units_axis(layer, examples_axis, traces[-1], batches[-1], runner)
            if units_axis is not None:
                axes_by_layer[layer] = LayerAxes(examples_axis, units_axis)
        return axes_by_layer

    def _infer_units_axis(
        self, layer: str, examples_axis: int, trace: ForwardTrace, inputs: Inputs, runner: ModelRunner
    ) -> int | None:
        """Infer which axis of a layer holds its units, by the strongest evidence that there is."""
        value = trace.activations[layer]
        other_axes = [axis for axis in range(value.ndim) if axis != examples_axis]
        if value.ndim <= 2 or self.pool == "flatten":
            return other_axes[-1] if other_axes else 1

        # The axis along which one unit's parameter acts.
        earlier_modules = trace.modules[: trace.n_modules_before[layer]]
        units_axis = find_units_axis(
            value, examples_axis, earlier_modules, lambda: self.trace(inputs, runner).activations[layer]
        )
        if units_axis is not None:
            return units_axis

        # If no parameter has made the layer, the axis of the size that the first module reads.
        if not earlier_modules and trace.modules:
            sizes = [getattr(trace.modules[0], name, 0) for name in ("in_features", "in_channels", "input_size")]
            units_axis = find_axis_of_size(value, examples_axis, sizes)
            if units_axis is not None:
                return units_axis

        # The only axis that no attention mask fits.
        if value.ndim == 3:
            unmasked_axes = [
                axis for axis in other_axes if runner.infer_attention_mask(inputs, value.shape[axis]) is None
            ]
            if len(unmasked_axes) == 1:
                return unmasked_axes[0]

        # The only axis that is longer than one.
        long_axes = [axis for axis in other_axes if value.shape[axis] > 1] or other_axes[-1:]
        return long_axes[0] if len(long_axes) == 1 else None

    def _get_module(self, layer: str) -> nn.Module:
        name = layer.removesuffix(":input")
        if name == OUTPUT and OUTPUT not in self.model._modules:
            return self.model
        return find_module(self.model, name)

    def _run_with_hooks(
        self, inputs: Inputs, runner: ModelRunner, on_layer: Callable[[str, torch.Tensor], None]
    ) -> object:
        """Run the model and return its output. `on_layer` is called with each layer's name and first tensor."""

        def report(layer: str, values: object) -> None:
            tensor = next(iter_tensors(values), None)
            if tensor is not None:
                on_layer(layer, tensor)

        def input_hook(layer: str, module: nn.Module, args: object, kwargs: object) -> None:
            report(layer, (args, kwargs))

        def output_hook(layer: str, module: nn.Module, args: object, kwargs: object, output: object) -> None:
            report(layer, output)

        with ExitStack() as hooks:
            for layer in self.layers:
                module = self._get_module(layer)
                if layer.endswith(":input"):
                    handle = module.register_forward_pre_hook(partial(input_hook, layer), with_kwargs=True)
                else:
                    handle = module.register_forward_hook(partial(output_hook, layer), with_kwargs=True)
                hooks.enter_context(handle)
            return runner(inputs)


def get_pooling_mask(runner: ModelRunner, inputs: Inputs, pool: str, n_tokens: int) -> torch.Tensor | None:
    """Return the mask of real tokens that `pool` goes by, (examples, tokens), if there is one."""
    mask = runner.infer_attention_mask(inputs, n_tokens)
    return runner.infer_mask_from_pad_token(inputs, n_tokens) if mask is None and pool == "last" else mask


def find_module(model: nn.Module, name: str) -> nn.Module:
    """Return the submodule called `name`, or raise an error that suggests the nearest names."""
    try:
        return model.get_submodule(name)
    except AttributeError:
        names = [module_name for module_name, _ in model.named_modules() if module_name]
        nearest = difflib.get_close_matches(str(name), names, n=5, cutoff=0)
        raise InputError(f"The model has no module '{name}'. The nearest names are {nearest}.") from None
