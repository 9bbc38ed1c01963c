"""Make a repair's candidates: merge by RegMean, and then distil from two teachers.

RegMean restores old responses once they have begun, but the model still begins each in the fine-tuning format. So the
main directions of each linear layer's update are then moved into a LoRA layer, and trained to follow the base model on
old data and the fine-tuned model on new data. An update that acted on every input can so learn when to act. All the
blocks' linear layers are trained, so the update may spread to more layers than it had, and gain rank.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pentimento.common import Stages
from pentimento.finetuning.config import DistillationConfig, RepairConfig
from pentimento.finetuning.data.corpus import Batch, Corpus
from pentimento.finetuning.distill import regmean, regression
from pentimento.finetuning.distill.drift import measure_drift
from pentimento.finetuning.distill.layers import LinearLayer, find_linear_layers
from pentimento.finetuning.distill.loss import accumulate_gradients
from pentimento.finetuning.distill.reference import Reference
from pentimento.finetuning.models.blocks import BlockRunner
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.precision import autocast_bf16, cached_bf16_weights
from pentimento.finetuning.models.weights import FINETUNED, Blend, WeightVersions
from pentimento.finetuning.processes import get_processes

_POWER_ITERATIONS = 4


@dataclass(frozen=True)
class Distiller:
    """The maker of candidates. Each is stored as a version of `weights`, so a killed run does not make it again.

    Attributes:
        old_reference: The base model's predictions on the train split of the old data.
        new_data: The train split of the new data.
        old_head: The base model's head, which is used on old data if the fine-tuned head has other classes.
        probe: A batch on which to check that the model can be run one block at a time.
        budget: The multiple of each round's usual number of steps.
        trusts_labels: Whether the new data's own responses may be taught. Those of preference pairs may not.
    """

    weights: WeightVersions
    old_reference: Reference
    new_data: Corpus
    old_head: LinearHead | None
    probe: Batch
    config: RepairConfig
    budget: float
    seed: int
    stages: Stages
    trusts_labels: bool = True

    def merge(self, max_tokens: int | None = None) -> Blend:
        """Merge by RegMean, with statistics from all the training data, or from `max_tokens` of each data set."""
        cache = self.weights.store.cache
        if not cache.has(f"{regmean.VERSION} done"):
            predictor = self.weights.predictor
            step = self.stages.steps("merge")(len(predictor.blocks) + 1)
            regmean.RegMean(self.weights, self._sample_data(max_tokens), self._runner, self.config.regmean).run(step)
            cache.put(f"{regmean.VERSION} done", {})
        return {regmean.VERSION: 1.0}

    def regress(self) -> Blend | None:
        """Merge by regression on hidden states, or return None if the model's blocks do not allow that."""
        weights = self.weights
        runner = self._runner
        layers = self._output_layers
        if not (runner and layers):
            return None
        for layer in layers:
            weights.mark_changed(layer.weight_name)
        cache = weights.store.cache
        if not cache.has(f"{regression.VERSION} done"):
            config = self.config.regression
            step = self.stages.steps("merge")(len(layers))
            regression.Regression(weights, self._sample_data(config.max_tokens), runner, layers, config).run(step)
            cache.put(f"{regression.VERSION} done", {})
        return {regression.VERSION: 1.0}

    @cached_property
    def _runner(self) -> BlockRunner | None:
        return BlockRunner.from_predictor(self.weights.predictor, self.probe)

    @cached_property
    def _output_layers(self) -> list[LinearLayer]:
        """The layers that the regression corrects. There are none if it does not apply."""
        if not (self._runner and self.trainable_layers):
            return []
        return regression.find_output_layers(self.weights, self._runner, self.probe)

    @property
    def _layers_to_train(self) -> list[LinearLayer]:
        """The trainable layers, less those that the regression has corrected.

        Its corrections are far larger than a fine-tune's update, so no one learning rate would suit both.
        """
        was_regressed = self.weights.store.cache.has(f"{regression.VERSION} done")
        corrected = {layer.name for layer in self._output_layers} if was_regressed else set()
        return [layer for layer in self.trainable_layers if layer.name not in corrected]

    def _sample_data(self, max_tokens: int | None) -> dict[str, Corpus]:
        """Return the old and the new training data, or a random `max_tokens` of each."""
        data = {"old": self.old_reference.corpus, "new": self.new_data}
        if max_tokens is None:
            return data
        rng = np.random.default_rng(self.seed)
        shuffled = {task: corpus.select(rng.permutation(len(corpus))) for task, corpus in data.items()}
        return {task: take_packed_tokens(corpus, max_tokens) for task, corpus in shuffled.items()}

    @cached_property
    def trainable_layers(self) -> list[LinearLayer]:
        """All the linear layers in the model's blocks, or none if fine-tuning changed none of them."""
        weights = self.weights
        layers = [layer for block in weights.predictor.blocks for layer in find_linear_layers(weights, f"{block}.")]
        layers = [layer for layer in layers if _takes_lora(weights.predictor.model, layer.name)]
        return layers if any(layer.weight_name in weights.changed for layer in layers) else []

    def fit_round_to_data(self, round_config: DistillationConfig) -> DistillationConfig:
        """Lengthen a round to one pass over the larger data set, and lower its learning rate to match."""
        n_old_batches = len(self.old_reference.corpus.plan_batches(round_config.old_tokens))
        n_new_batches = len(self.new_data.plan_batches(round_config.new_tokens))
        steps = max(round_config.steps, n_old_batches, n_new_batches)
        scale = round_config.learning_rate_scale * math.sqrt(round_config.steps / steps)
        return replace(round_config, steps=steps, learning_rate_scale=scale)

    def distil(self, start: Blend, number: int, round_config: DistillationConfig) -> Blend:
        """Train one round, from the weights `start`."""
        weights = self.weights
        cache = weights.store.cache
        version = f"round {number}"
        for layer in self.trainable_layers:
            weights.mark_changed(layer.weight_name)
        if not cache.has(f"{version} done"):
            references = [self.old_reference, self._new_reference]
            weights.load(start)
            rng = np.random.default_rng([self.seed, number])
            if round_config.worst_share:
                references = [self._focus_on_worst(reference, round_config, rng) for reference in references]
            old_reference, new_reference = references
            if not self.trusts_labels:
                round_config = replace(round_config, new_loss=replace(round_config.new_loss, label_weight=0.0))
            steps = math.ceil(self.budget * round_config.steps)
            self._train(old_reference, new_reference, replace(round_config, steps=steps), rng)
            for name in weights.changed:
                weights.put(version, name, weights.get_loaded(name))
            cache.put(f"{version} done", {})
        return {version: 1.0}

    @cached_property
    def _new_reference(self) -> Reference:
        """The fine-tuned model's predictions on the new data."""
        cache = self.weights.store.cache / "new data"
        load_finetuned = partial(self.weights.load_predictor, FINETUNED)
        return Reference.load_or_compute(cache, self.new_data, load_finetuned, self.config.top_k)

    def _focus_on_worst(
        self, reference: Reference, round_config: DistillationConfig, rng: np.random.Generator
    ) -> Reference:
        """Take the examples on which the loaded weights have drifted most twice, and as many others at random."""
        is_causal = reference.corpus.task == "tokens" and not self.weights.predictor.model.config.is_encoder_decoder
        measured = reference.truncate([round_config.worst_tokens] * len(reference)) if is_causal else reference
        by_falling_drift = np.argsort(-measure_drift(self.weights.predictor, measured, self.config.drift_measure))
        n_worst = math.ceil(round_config.worst_share * len(reference))
        worst = by_falling_drift[:n_worst]
        others = rng.permutation(by_falling_drift[n_worst:])[: 2 * n_worst]
        return reference.select([*worst, *worst, *others])

    def _train(
        self,
        old_reference: Reference,
        new_reference: Reference,
        round_config: DistillationConfig,
        rng: np.random.Generator,
    ) -> None:
        """Train the loaded weights in place."""
        predictor = self.weights.predictor
        settings = self.config.optimizer
        processes = get_processes()
        old_batches = _endless_batches(old_reference, round_config.old_tokens, rng)
        new_batches = _endless_batches(new_reference, round_config.new_tokens, rng)
        head = predictor.head  # Both data sets share its copy in bfloat16.
        old_head = self.old_head or head
        step = self.stages.steps("distillation")(round_config.steps)

        def weighted_backward(loss: Tensor) -> None:
            (round_config.old_weight * loss).backward()

        rank = min(settings.rank, self.weights.max_rank or settings.rank)
        layers = self._layers_to_train
        factors = _extract_main_directions(layers, rank, self.seed)
        longest = max(old_reference.corpus.max_length, new_reference.corpus.max_length)
        with cached_bf16_weights(predictor, longest), _lora_layers(predictor.model, layers, factors):
            optimizer, scheduler = self._make_optimizer(factors, round_config)
            for _ in range(round_config.steps):
                with torch.enable_grad(), autocast_bf16(predictor.model):
                    accumulate_gradients(
                        predictor,
                        next(old_batches),
                        round_config.old_loss,
                        weighted_backward,
                        head=old_head.logits,
                        shard=processes.shard(),
                    )
                    accumulate_gradients(
                        predictor,
                        next(new_batches),
                        round_config.new_loss,
                        Tensor.backward,
                        head=head.logits,
                        shard=processes.shard(offset=processes.count // 2),
                    )
                parameters = [parameter for pair in factors for parameter in pair]
                processes.sum_gradients(parameters)
                nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm, foreach=True)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                step()
        for layer, (lora_a, lora_b) in zip(layers, factors, strict=True):
            layer.add_to_loaded(lora_a.detach().T, lora_b.detach().T)

    def _make_optimizer(
        self, factors: Sequence["LoraFactors"], round_config: DistillationConfig
    ) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
        """Make Adam, with rates in proportion to the size of the factors, so that one setting suits any fine-tune."""
        settings = self.config.optimizer
        rates = (settings.lora_a_learning_rate, settings.lora_b_learning_rate)
        groups = []
        for parameters, rate in zip(zip(*factors, strict=True), rates, strict=True):
            entries = torch.cat([parameter.detach().ravel().cpu() for parameter in parameters])
            root_mean_square = float(entries.square().mean().sqrt())
            groups.append({"params": parameters, "lr": round_config.learning_rate_scale * rate * root_mean_square})
        optimizer = torch.optim.Adam(groups, betas=(0.9, settings.adam_beta2), fused=True)

        def warm_up_and_decay(step: int) -> float:
            return min((step + 1) / settings.warmup_steps, 1 - step / round_config.steps)

        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_decay)


# LoRA's A and B, in PEFT's shapes: (rank, inputs) and (outputs, rank).
LoraFactors = tuple[nn.Parameter, nn.Parameter]


def _extract_main_directions(layers: Sequence[LinearLayer], rank: int, seed: int) -> list[LoraFactors]:
    """Take the main directions of each loaded update out of its layer, and return them as LoRA factors.

    They are found by power iteration. Where an update has too few directions, the rest are random and have no effect.
    """
    generator = torch.Generator().manual_seed(seed)
    factors = []
    for layer in layers:
        update = layer.loaded_update()  # (inputs, outputs)
        normalised = update / update.norm().clamp(min=1e-30)
        n_inputs = len(update)
        noise = torch.randn(n_inputs, min(rank, n_inputs), generator=generator).to(update.device)
        down = noise  # (inputs, rank)
        for _ in range(_POWER_ITERATIONS):
            down = torch.linalg.qr(normalised @ (normalised.T @ down) + 1e-9 * noise).Q
        up = down.T @ update  # (rank, outputs)
        layer.add_to_loaded(down, -up)
        factors.append((nn.Parameter(down.T.contiguous()), nn.Parameter(up.T.contiguous())))
    return factors


@contextmanager
def _lora_layers(model: Any, layers: Sequence[LinearLayer], factors: Sequence[LoraFactors]) -> Iterator[None]:
    """Wrap the layers in PEFT's LoRA layers with these factors, and unwrap them afterwards."""
    config = LoraConfig(
        r=1,  # The factors are replaced below, so these two only set the scaling to 1.
        lora_alpha=1,
        target_modules=[layer.name for layer in layers],
        fan_in_fan_out=isinstance(layers[0].module, Conv1D),
    )
    try:
        inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
        for layer, (lora_a, lora_b) in zip(layers, factors, strict=True):
            wrapper = model.get_submodule(layer.name)
            wrapper.lora_A["default"].weight = lora_a
            wrapper.lora_B["default"].weight = lora_b
        yield
    finally:
        # PEFT's own `unload` would load every offloaded weight, and write it back.
        for layer in layers:
            model.set_submodule(layer.name, layer.module)
        vars(model).pop("peft_config", None)


def _takes_lora(model: Any, name: str) -> bool:
    """Tell whether a layer can be wrapped. Mamba's kernel reads the weight of `out_proj` directly, so PEFT refuses."""
    parent_name, _, own_name = name.rpartition(".")
    return not (own_name == "out_proj" and hasattr(model.get_submodule(parent_name), "conv1d"))


def _endless_batches(reference: Reference, n_tokens: int, rng: np.random.Generator) -> Iterator[Reference]:
    """Yield batches of about `n_tokens` tokens, in a new order for each pass over the data."""
    while True:
        shuffled = reference.select(rng.permutation(len(reference)))
        batches = shuffled.corpus.plan_batches(n_tokens)
        for index in rng.permutation(len(batches)):
            yield shuffled.select(batches[index])


def take_packed_tokens(corpus: Corpus, n_tokens: int) -> Corpus:
    """Return a corpus's first batches, until they hold `n_tokens` tokens. A prefix that rows share counts once."""
    indices: list[int] = []
    for batch_indices in sorted(corpus.plan_batches(), key=min):
        if n_tokens <= 0:
            break
        indices += batch_indices
        n_tokens -= corpus.make_batch(batch_indices).loss_mask.numel()
    return corpus.select(indices)
