"""Find, by running the model, which layer a head reads, and check that the head gives the model's own output."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import nn

from pentimento.common import InputError
from pentimento.common.linear import FORMS, Readout, find_form
from pentimento.common.objectives.base import Objective
from pentimento.common.pytorch.state import inspection_mode
from pentimento.continual.pytorch.reading.axes import OTHER_POOLS, POOLS, LayerAxes
from pentimento.continual.pytorch.reading.examples import as_array
from pentimento.continual.pytorch.reading.features import OUTPUT, FeatureExtractor, Pool, get_pooling_mask
from pentimento.continual.pytorch.reading.forward import Forward, Inputs, ModelRunner, get_batch_size, iter_tensors
from pentimento.continual.pytorch.reading.heads import (
    HeadArrays,
    LinearMap,
    check_rows,
    extract_linear_map,
    get_precision,
    tables_agree,
)
from pentimento.continual.pytorch.reading.outputs import (
    LogitTransform,
    OutputReader,
    find_output_tensors,
    fit_logit_transform,
    logits_match,
)

# Enough examples to tell an affine transform of the logits from any other.
_TRIAL_BATCH_SIZE = 13


class HeadProblem(Enum):
    """Why a head cannot be taken to give the model's answers, and what settles that."""

    READS_NO_LAYER = (
        "The head of task '{task}' does not read any of the layers {layers}. In layers=, name the module that feeds "
        "the head, or use '<head name>:input'."
    )
    UNEXPLAINED = (
        "The head of task '{task}' does not give the model's own output. Pass the module that computes the final "
        "logits, or a forward= function that returns this head's logits. To record without a head, leave out head=."
    )
    NOT_RUN = (
        "The model never calls the head of task '{task}', so Pentimento cannot check which of the layers {layers} it "
        "reads. Pass a forward= function that applies the head."
    )


@dataclass
class HeadAnalysis:
    """How a model uses a head.

    Attributes:
        module_map: What the head's module computes.
        transform: What the model then does to those logits.
        layers: The layers that the head reads.
        pool: How it pools them, if that is not the extractor's own way.
        output_reader: Reads the model's own predictions, if they depend on this head.
        problem: What could not be confirmed, if anything.
    """

    module_map: LinearMap
    transform: LogitTransform
    layers: list[str] = field(default_factory=list)
    pool: str | None = None
    output_reader: OutputReader | None = None
    problem: HeadProblem | None = None

    @property
    def effective_map(self) -> LinearMap:
        """The map from features to the model's logits."""
        module_map = self.module_map
        if not self.transform.changes_logits(len(module_map.bias)):
            return module_map
        columns, gain, offset = self.transform
        weight = module_map.weight[columns] * gain[:, None]
        bias = module_map.bias[columns] * gain + offset
        return LinearMap(weight, bias, find_form(biased=True, normalised=module_map.form.normalised))

    def raise_if_unverified(self, task: str, layers: list[str]) -> None:
        """Raise `InputError` unless the head is known to read one of the `layers`."""
        if self.problem is not None:
            raise InputError(self.problem.value.format(task=task, layers=layers))

    def resolve_classes(
        self, task: str, named_classes: np.ndarray | None, objective: Objective, targets: np.ndarray
    ) -> np.ndarray:
        """Return the class of each row of `effective_map`, and check that they cover the task's `targets`."""
        columns = self.transform.columns
        n_module_rows = len(self.module_map.bias)
        classes = np.arange(objective.count_labels(len(columns))) if named_classes is None else named_classes
        if len(columns) < n_module_rows:  # The model keeps some of the head's rows. Labels may number either.
            if named_classes is None and not np.isin(objective.labels(targets), classes).all():
                classes = columns
            elif named_classes is not None and len(named_classes) == n_module_rows:
                classes = named_classes[columns]
        check_rows(task, len(columns), classes, named_classes is not None, objective, targets)
        return classes


def analyze_head(
    extractor: FeatureExtractor,
    head: nn.Module | HeadArrays,
    objective: Objective,
    batch: Inputs,
    forward: Forward | None,
    try_other_pools: bool = False,
) -> HeadAnalysis:
    """Test a head on a batch. With `try_other_pools`, it may also read a layer that is pooled in another way."""
    with inspection_mode(extractor.model):
        tracer = _HeadTracer(extractor, head, objective, batch, extractor.make_runner(forward))
        if tracer.head_inputs:
            return tracer.analyze_called_head(try_other_pools)
        return tracer.analyze_uncalled_head()


class _HeadTracer:
    """One small batch, run through the model with hooks on the head and on the modules like it."""

    def __init__(
        self,
        extractor: FeatureExtractor,
        head: nn.Module | HeadArrays,
        objective: Objective,
        batch: Inputs,
        runner: ModelRunner,
    ) -> None:
        self.extractor = extractor
        self.head = head
        self.objective = objective
        self.runner = runner
        self.axes_by_layer = extractor.infer_axes(batch, runner)
        self.batch = extractor.shrink_batch(batch, runner, _TRIAL_BATCH_SIZE)

        self.head_inputs: list[torch.Tensor] = []
        self.head_outputs: list[torch.Tensor] = []
        self.sibling_inputs: list[torch.Tensor] = []  # Of the modules of the head's type, such as other tasks' heads.
        with ExitStack() as hooks:
            if isinstance(head, nn.Module):
                self._register_hooks(head, hooks)
            self.trace = extractor.trace(self.batch, runner)

        self.output_tensors = find_output_tensors(self.trace.output, get_batch_size(self.batch))
        self.precision = get_precision(*self.head_outputs, *self.output_tensors.values())
        self.features = self._pool_layers(None)
        input_sizes = [features.shape[1] for features in self.features.values()]
        if self.head_inputs:
            input_sizes.insert(0, self.head_inputs[-1].shape[-1])
        self.module_map = extract_linear_map(head, input_sizes)
        self.identity = LogitTransform.identity(len(self.module_map.bias))

    def analyze_called_head(self, try_other_pools: bool) -> HeadAnalysis:
        """Find what the model does to the head's logits, and then the layers from which the head gives them."""
        analysis = self._trace_logits()
        if analysis.problem:
            return analysis
        model_logits = analysis.output_reader.read_logits(self.trace.output) if analysis.output_reader else None

        pools: list[str | None] = [None]
        if try_other_pools and self.axes_by_layer:
            pools += [*POOLS, *OTHER_POOLS]
        for pool in pools:
            for module_map in (self.module_map, self._with_normalized_inputs(self.module_map)):
                candidate = replace(analysis, module_map=module_map, layers=[], pool=pool)
                for layer, features in self._filter_by_width(self._pool_layers(pool)).items():
                    if self._reproduces_output(candidate, layer, features, model_logits):
                        candidate.layers.append(layer)
                if candidate.layers:
                    return candidate
        return replace(analysis, problem=HeadProblem.READS_NO_LAYER)

    def analyze_uncalled_head(self) -> HeadAnalysis:
        """Find the layer of a head that did not run.

        The model may use the head's weights without calling it, or give the layer to another task's head, or return it.
        """
        features_by_layer = self._filter_by_width(self.features)
        if not features_by_layer:
            widths = {layer: features.shape[1] for layer, features in self.features.items()}
            raise InputError(
                f"The head takes {self.module_map.weight.shape[1]} features, but the layers have {widths}."
            )
        analysis = self._match_weights_to_output(features_by_layer)
        if analysis is not None:
            return analysis

        likely_layers = [layer for layer in features_by_layer if layer == OUTPUT or self._is_passed_on(layer)]
        if not likely_layers:
            return HeadAnalysis(self.module_map, self.identity, problem=HeadProblem.NOT_RUN)
        return HeadAnalysis(self.module_map, self.identity, layers=likely_layers[-1:])

    def _register_hooks(self, head: nn.Module, hooks: ExitStack) -> None:
        def keep_output(module: nn.Module, inputs: object, output: object) -> None:
            _append_first_tensor(self.head_outputs, module, output)

        head_type = nn.Linear if isinstance(head, nn.Linear) else type(head)
        siblings = [module for module in self.extractor.model.modules() if isinstance(module, head_type)]
        for module in {head, *siblings}:
            inputs = self.head_inputs if module is head else self.sibling_inputs
            keep_input = partial(_append_first_tensor, inputs)
            hooks.enter_context(module.register_forward_pre_hook(keep_input, with_kwargs=True))
        hooks.enter_context(head.register_forward_hook(keep_output))

    def _match_weights_to_output(self, features_by_layer: dict[str, np.ndarray]) -> HeadAnalysis | None:
        """Search for a form of the head, and a layer, with which the head's weights give one of the model's outputs."""
        weight, bias, _ = self.module_map
        linear_maps = [self.module_map]
        if self.objective.exclusive:
            forms = [form for form in FORMS.values() if form.biased or not bias.any()]
            linear_maps += [LinearMap(form.weight(weight), bias, form) for form in forms]

        for linear_map, index, layer in product(linear_maps, self.output_tensors, reversed(features_by_layer)):
            for reader in self._make_output_readers(index):
                model_logits = reader.read_logits(self.trace.output)
                if not model_logits.std(0).any():  # A constant output shows nothing.
                    continue
                if logits_match(linear_map(features_by_layer[layer]), model_logits, self.objective, self.precision):
                    return HeadAnalysis(linear_map, self.identity, layers=[layer], output_reader=reader)
        return None

    def _is_passed_on(self, layer: str) -> bool:
        """Tell whether the model returns a layer, or gives it to a module like the head: pooled, or token by token."""
        layer_values = [self.features[layer], as_array(self.trace.activations[layer])]
        passed_on = [as_array(tensor.float()) for tensor in (*self.sibling_inputs, *self.output_tensors.values())]
        return any(tables_agree(value, other, self.precision) for value, other in product(layer_values, passed_on))

    def _trace_logits(self) -> HeadAnalysis:
        """Replace the head's logits by random ones, to find which output depends on them, and by what transform."""
        output, random_logits = self._run_with_random_logits()
        n_rows = len(self.module_map.bias)
        unexplained_reader = None
        for index, tensor in find_output_tensors(output, get_batch_size(self.batch)).items():
            width = tensor[0].numel()
            if width > n_rows or torch.equal(tensor, self.output_tensors.get(index, tensor)):
                continue  # It is too wide to be made of the logits, or it does not depend on them.
            for logits in self._iter_pooled_logits(random_logits):
                for reader in self._make_output_readers(index):
                    transform = fit_logit_transform(logits, reader.read_logits(output), self.objective, self.precision)
                    if transform is not None:
                        return HeadAnalysis(self.module_map, transform, output_reader=reader)
            if width == n_rows and unexplained_reader is None:
                unexplained_reader = OutputReader(index, self.objective)

        problem = None if unexplained_reader is None else HeadProblem.UNEXPLAINED
        return HeadAnalysis(self.module_map, self.identity, output_reader=unexplained_reader, problem=problem)

    def _run_with_random_logits(self) -> tuple[object, torch.Tensor]:
        """Return the model's output, and the random logits that the head's last call was made to give."""
        assert isinstance(self.head, nn.Module)
        random_logits: list[torch.Tensor] = []

        def overwrite_logits(module: nn.Module, inputs: object, output: object) -> None:
            logits = next(iter_tensors(output))
            logits.copy_(torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)))
            random_logits.append(logits.clone())

        with self.head.register_forward_hook(overwrite_logits):
            output = self.runner(self.batch)
        return output, random_logits[-1].float()

    def _make_output_readers(self, index: int) -> list[OutputReader]:
        """Make the two readers of an output tensor: as logits, and as what may be probabilities."""
        return [OutputReader(index, self.objective, are_logits=True), OutputReader(index, self.objective)]

    def _iter_pooled_logits(self, logits: torch.Tensor) -> Iterator[np.ndarray]:
        """Yield every way to get (examples, rows) from the logits of a head, which may have run on every token."""
        batch_size = get_batch_size(self.batch)
        if logits.ndim <= 2:
            if len(logits) == batch_size:
                yield as_array(logits.reshape(batch_size, -1))
            return
        # Flattening would not leave one logit for each row, and a maximum of logits is not linear in any features.
        pools = [pool for pool in (*POOLS, *OTHER_POOLS) if pool not in ("flatten", "max")]
        for examples_axis in (0, 1):
            if logits.shape[examples_axis] != batch_size:
                continue
            axes = LayerAxes(examples_axis, logits.ndim - 1)
            for pool in pools:
                get_mask = partial(get_pooling_mask, self.runner, self.batch, pool)
                yield as_array(axes.pool(logits, pool, get_mask))

    def _reproduces_output(
        self, candidate: HeadAnalysis, layer: str, features: np.ndarray, model_logits: np.ndarray | None
    ) -> bool:
        """Tell whether the head gives the model's logits from `features`; or its own, if the model ignores them."""
        if model_logits is not None:
            return logits_match(candidate.effective_map(features), model_logits, self.objective, self.precision)
        logits = self.head_outputs[-1].float()
        if logits.ndim > 2:  # Tokens are then pooled as the layer's are.
            with suppress(InputError):
                pooled = self._pool_layer(layer, logits, candidate.pool)
                return tables_agree(candidate.module_map(features), pooled, self.precision)
        return tables_agree(candidate.module_map(features), as_array(logits.reshape(len(logits), -1)), self.precision)

    def _with_normalized_inputs(self, module_map: LinearMap) -> LinearMap:
        """Return the head's map as it would be if the model scaled the features to one length before calling it."""
        if module_map.form.normalised:
            return module_map
        input_norm = float(self.head_inputs[-1].float().norm(dim=-1).mean())
        form = find_form(biased=module_map.form.biased, equal_rows=module_map.form.equal_rows, normalised=True)
        return LinearMap(input_norm * module_map.weight, module_map.bias, form)

    def _pool_layer(self, layer: str, value: torch.Tensor, pool: Pool | None) -> np.ndarray:
        return self.extractor.pool_layer(layer, value, self.axes_by_layer, self.batch, self.runner, pool)

    def _pool_layers(self, pool: Pool | None) -> dict[str, np.ndarray]:
        """Pool every layer that can be pooled."""
        features_by_layer = {}
        for layer, value in self.trace.activations.items():
            with suppress(InputError):
                features_by_layer[layer] = self._pool_layer(layer, value, pool)
        return features_by_layer

    def _filter_by_width(self, features_by_layer: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Keep the layers that have as many units as the head reads."""
        n_units = self.module_map.weight.shape[1]
        return {layer: features for layer, features in features_by_layer.items() if features.shape[1] == n_units}


def _append_first_tensor(tensors: list[torch.Tensor], module: nn.Module, *values: object) -> None:
    """Serve as a hook, which appends a copy of the first tensor that it is given."""
    tensor = next(iter_tensors(values), None)
    if tensor is not None:
        tensors.append(tensor.clone())


def find_model_output(
    extractor: FeatureExtractor, objective: Objective, batch: Inputs, forward: Forward | None, labels: np.ndarray
) -> OutputReader | None:
    """Find the predictions of a model without a head: its first output, if that has a column for each label 0, 1, …"""
    runner = extractor.make_runner(forward)
    with inspection_mode(extractor.model):
        small_batch = extractor.shrink_batch(batch, runner, 3)
        tensors = find_output_tensors(runner(small_batch), get_batch_size(small_batch))
    if not tensors:
        return None
    index = min(tensors)
    n_labels = objective.count_labels(tensors[index][0].numel())
    return OutputReader(index, objective) if labels.tolist() == list(range(n_labels)) else None


def output_solves_task(logits: np.ndarray, objective: Objective, targets: np.ndarray) -> bool:
    """Tell whether an output scores a quarter of the way from a constant prediction to a perfect one.

    Features that merely have one column for each label would not.
    """
    constant_score = objective.score(objective.fit_constant_baseline(targets), logits, targets)
    score = objective.score(Readout.identity(logits.shape[1], objective.labels(targets)), logits, targets)
    return score - constant_score > (1 - constant_score) / 4
