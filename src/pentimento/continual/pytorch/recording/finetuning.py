"""Record a run of two phases from a model before and after fine-tuning."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.method import CurrentData
from pentimento.continual.pytorch.reading.examples import Data, check_max_examples, check_targets
from pentimento.continual.pytorch.reading.features import OUTPUT, AxesCache, FeatureExtractor, Pool
from pentimento.continual.pytorch.reading.forward import Forward, Inputs
from pentimento.continual.pytorch.reading.head_analysis import (
    HeadAnalysis,
    analyze_head,
    find_model_output,
    output_solves_task,
)
from pentimento.continual.pytorch.reading.head_module import get_head_arrays
from pentimento.continual.pytorch.reading.heads import Classes, Head, HeadArrays, get_named_classes, resolve_head
from pentimento.continual.pytorch.reading.input_cache import cache_inputs, load_inputs, load_trial_batch
from pentimento.continual.pytorch.reading.layers import choose_default_layers
from pentimento.continual.pytorch.reading.outputs import OutputReader
from pentimento.continual.pytorch.reading.weights import Weights, check_distinct, has_head, load_model
from pentimento.continual.runs.arrays import Arrays
from pentimento.continual.runs.build import build_run
from pentimento.continual.runs.keys import SPLITS, Key
from pentimento.continual.runs.run import Run

TASK = "old task"


@dataclass(frozen=True)
class LoadedModel:
    """The model before or after fine-tuning, how to run it, and its head for the old task if it has one."""

    model: nn.Module
    forward: Forward | None
    head: nn.Module | HeadArrays | None


def load_models(
    before: Weights, after: Weights, model: nn.Module | None, head: Head | None, forward: Forward | None
) -> tuple[LoadedModel, LoadedModel]:
    """Load both models. Weights go into copies of `model`. A head that is part of either is looked up in both."""
    modules = [source for source in (model, before, after) if isinstance(source, nn.Module)]
    template = modules[0] if modules else None
    base_model = load_model(before, template, "before")
    base_head = None if head is None else resolve_head(base_model, head)
    head_name = head if isinstance(head, str) else _find_head_name(base_head, modules, base_model)
    finetuned_model = load_model(after, template, "after", head_name)
    check_distinct(before, after, (base_model, finetuned_model), template)

    finetuned_head = base_head  # A head outside the models serves both.
    if head_name is not None:
        head_survives = has_head(after, base_model, head_name)
        base_head = resolve_head(base_model, head_name)
        finetuned_head = resolve_head(finetuned_model, head_name) if head_survives else None

    base_forward = partial(forward, base_model) if forward else None
    finetuned_forward = partial(forward, finetuned_model) if forward else None
    return LoadedModel(base_model, base_forward, base_head), LoadedModel(
        finetuned_model, finetuned_forward, finetuned_head
    )


class FinetuningRecorder:
    """A recorder of the old task's features and heads in two models: the base model, and then the fine-tuned one."""

    def __init__(self, models: Sequence[LoadedModel], objective: Objective, pool: Pool) -> None:
        self._models = models
        self._objective = objective
        self._pool = pool
        # Both models have the same layers, so their extractors share these.
        self._pools: dict[str, str] = {}
        self._axes_cache: AxesCache = {}

    def record(
        self, data: Mapping[str, Data], layers: str | Sequence[str] | None, classes: Classes | None, limit: int | None
    ) -> tuple[list[Run], CurrentData | None]:
        """Record both models on `data`, which has "train" and "test" for the old task, and optionally "new".

        Returns:
            A run for each layer, ending in the one that the head reads. Then that layer's features of the new data in
            both models, if there is such data.
        """
        check_max_examples(limit)
        with tempfile.TemporaryDirectory(prefix="pentimento-") as scratch:
            folder = Path(scratch)
            cached = {}
            for split, examples in data.items():
                objective = None if split == "new" else self._objective
                cached[split] = cache_inputs(examples, f"the {split} data", limit, objective, folder / split)
            train_targets = cached["train"].targets
            check_targets(self._objective, train_targets, cached["test"].targets, "the old task")

            batch = load_trial_batch(folder / "train")
            layer_names = self._choose_layers(layers, batch)
            readout_layer = layer_names[-1]
            task_arrays = {
                Key(TASK, "onset"): np.array(0),
                Key(TASK, "objective"): np.array(self._objective.name),
                Key(TASK, "index_test"): cached["test"].indices,
                Key.targets(TASK, "train"): train_targets,
                Key.targets(TASK, "test"): cached["test"].targets,
            }
            arrays_by_layer = {layer: dict(task_arrays) for layer in layer_names}
            readers = self._record_heads(arrays_by_layer[readout_layer], readout_layer, batch, classes, train_targets)
            self._record_features(arrays_by_layer, readers, folder, train_targets)
            new_data = None
            if "new" in data:
                new_data = self._extract_new_data(readout_layer, folder / "new", cached["new"].targets)

        base, finetuned = self._models
        head_removed = base.head is not None and finetuned.head is None
        runs = []
        for layer, arrays in arrays_by_layer.items():
            run = build_run(Arrays("fine-tuning", arrays, arrays.__getitem__), layer)
            runs.append(replace(run, head_removed=head_removed))
        return runs, new_data

    def _make_extractor(self, loaded: LoadedModel, layers: str | Sequence[str]) -> FeatureExtractor:
        extractor = FeatureExtractor(loaded.model, layers, self._pool)
        extractor.pools = self._pools
        extractor.axes_cache = self._axes_cache
        return extractor

    def _analyze_head(
        self, loaded: LoadedModel, layers: Sequence[str], batch: Inputs, try_other_pools: bool = False
    ) -> HeadAnalysis:
        assert loaded.head is not None
        extractor = self._make_extractor(loaded, layers)
        return analyze_head(extractor, loaded.head, self._objective, batch, loaded.forward, try_other_pools)

    def _choose_layers(self, requested: str | Sequence[str] | None, batch: Inputs) -> list[str]:
        """List the layers to look at, ending in the one that the head reads. That may have to be the head's input."""
        base = self._models[0]
        if requested is None:
            names = choose_default_layers(base.model, batch, self._pool, base.forward)
        else:
            names = FeatureExtractor(base.model, requested).layers
        if base.head is None:
            return names

        head_name = _find_module_name(base.model, base.head)
        analysis = self._analyze_head(base, [*names, OUTPUT] if requested is None else names, batch)
        if not analysis.layers and head_name is not None:
            analysis = self._analyze_head(base, [f"{head_name}:input"], batch, try_other_pools=True)
            self._pools = dict.fromkeys(analysis.layers, analysis.pool) if analysis.pool else {}
        analysis.raise_if_unverified(TASK, names)

        candidates = [layer for layer in analysis.layers if layer in names] or analysis.layers
        readout_layer = candidates[-1]
        return [name for name in names if name != readout_layer] + [readout_layer]

    def _record_heads(
        self, arrays: dict[Key, np.ndarray], layer: str, batch: Inputs, classes: Classes | None, targets: np.ndarray
    ) -> list[OutputReader | None]:
        """Add both models' heads to the readout layer's `arrays`. Return a reader of each model's own predictions."""
        readers: list[OutputReader | None] = []
        for phase, loaded in enumerate(self._models):
            if loaded.head is not None:
                analysis = self._analyze_head(loaded, [layer], batch)
                analysis.raise_if_unverified(TASK, [layer])
                named_classes = get_named_classes(loaded.head, classes)
                row_classes = analysis.resolve_classes(TASK, named_classes, self._objective, targets)
                for part, array in get_head_arrays(loaded.head, analysis, row_classes).items():
                    arrays[Key(TASK, part, phase)] = array
                arrays.setdefault(Key(TASK, "form"), np.array(analysis.effective_map.form.name))
                readers.append(analysis.output_reader)
            elif Key(TASK, "weight", 0) in arrays:  # Fine-tuning removed the head, so the output is another task's.
                readers.append(None)
            else:
                extractor = self._make_extractor(loaded, layer)
                labels = self._objective.labels(targets)
                readers.append(find_model_output(extractor, self._objective, batch, loaded.forward, labels))
        return readers

    def _record_features(
        self,
        arrays_by_layer: dict[str, dict[Key, np.ndarray]],
        readers: list[OutputReader | None],
        folder: Path,
        train_targets: np.ndarray,
    ) -> None:
        """Add both models' features to every layer's arrays, and their test logits to the readout layer's."""
        readout_arrays = list(arrays_by_layer.values())[-1]
        # Without a head, the base model's output has to show that it solves the task.
        output_is_for_task = Key(TASK, "weight", 0) in readout_arrays
        for phase, (loaded, reader) in enumerate(zip(self._models, readers, strict=True)):
            extractor = self._make_extractor(loaded, list(arrays_by_layer))
            for split in SPLITS:
                features, predictions = extractor.extract_with_outputs(
                    load_inputs(folder / split), loaded.forward, reader
                )
                for layer, values in features.items():
                    arrays_by_layer[layer][Key(TASK, split, phase)] = values
                if reader is None or predictions is None:
                    continue
                if phase == 0 and split == "train" and not output_is_for_task:
                    logits = reader.to_logits(predictions)
                    output_is_for_task = output_solves_task(logits, self._objective, train_targets)
                if split == "test" and output_is_for_task:
                    readout_arrays[Key(TASK, "output", phase)] = reader.to_logits(predictions)

    def _extract_new_data(self, layer: str, folder: Path, classes: np.ndarray) -> CurrentData:
        before, after = [
            self._make_extractor(loaded, layer).extract(load_inputs(folder), loaded.forward)[layer]
            for loaded in self._models
        ]
        return CurrentData(before, after, classes)


def _find_head_name(head: object, modules: list[nn.Module], base_model: nn.Module) -> str | None:
    """Find the head's name in the first of `modules` that contains it, provided that the base model has that name."""
    for module in modules:
        name = _find_module_name(module, head)
        if name is not None:
            return name if name in dict(base_model.named_modules()) else None
    return None


def _find_module_name(model: nn.Module, head: object) -> str | None:
    return next((name for name, module in model.named_modules() if module is head and name), None)
