"""RegMean (Jin et al. 2023): keep each linear layer's update on new inputs, and remove it on old ones.

Each layer is a readout of the one below. Say that fine-tuning changed it by Δ, and that the Gram matrix G holds the
second moments of its inputs. Then (G_new + λ G_old)⁻¹ G_new Δ acts like Δ on new inputs, and like nothing on old ones.
G_old is taken in the base model on old data, and G_new in the fine-tuned model on new data.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pentimento.common.pytorch.device import to_float64
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.config import RegMeanConfig
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Batch, Corpus
from pentimento.finetuning.distill.layers import LinearLayer, find_linear_layers
from pentimento.finetuning.models.blocks import BlockRunner
from pentimento.finetuning.models.hooks import forward_pre_hooks
from pentimento.finetuning.models.low_rank import get_layer_shape
from pentimento.finetuning.models.precision import autocast_bf16
from pentimento.finetuning.models.weights import BASE, FINETUNED, WeightVersions

# The name under which the merged weights are stored.
VERSION = "regmean"
# The model whose inputs count on each data set.
TEACHERS = {"old": BASE, "new": FINETUNED}

# Limits on memory: the numbers in one data set's Gram matrices, the outputs that are solved for at a time (a head can
# be a large part of a model), and the input rows that wait to be multiplied.
_MAX_GRAM_NUMBERS = 2**27
_COLUMNS_PER_SOLVE = 4096
_ROWS_PER_PRODUCT = 2048


@dataclass(frozen=True)
class RegMean:
    """The merge of one model.

    Attributes:
        data: The corpora "old" and "new".
        runner: Runs one block at a time, while the hidden states between blocks wait on disk. A model that cannot be
            run so has None, and is run whole for a few layers at a time.
    """

    weights: WeightVersions
    data: Mapping[str, Corpus]
    runner: BlockRunner | None
    config: RegMeanConfig

    def run(self, step: Callable[[], None]) -> None:
        """Store the merged weights as `VERSION`. `step` is called after each block, and once more at the end."""
        # Every tensor starts as a plain interpolation, which the linear layers then overwrite.
        for name in self.weights.changed:
            base, finetuned = self.weights.read_base_and_finetuned(name)
            self.weights.put(VERSION, name, base.float().lerp(finetuned.float(), self.config.other_share))

        if self.runner:
            for task in self.data:
                self.weights.load(TEACHERS[task])
                for key, batch in self._batches(task):
                    self._save_hidden_states(0, key, self.runner.run_before_blocks(batch))
        for depth, block_name in enumerate(self.weights.predictor.blocks):
            if self.runner:
                self._merge_block(self.runner, depth, block_name)
                self._cache.discard(f"depth {depth}")
            step()
        for layers in self._group_remaining_layers():
            self._merge_in_whole_model(layers)
        step()

    def _merge_block(self, runner: BlockRunner, depth: int, block_name: str) -> None:
        tensor_names = [name for name in self.weights.changed if name.startswith(f"{block_name}.")]
        layers = [layer for layer in find_linear_layers(self.weights, f"{block_name}.") if self._has_changed(layer)]
        grams = {task: GramMatrices() for task in self.data}
        for task in self.data:
            self.weights.load(TEACHERS[task], tensor_names)
            for key, batch in self._batches(task):
                run_block = partial(runner.run_block, depth, batch, self._load_hidden_states(depth, key))
                with autocast_bf16(self.weights.predictor.model):
                    inputs, output = capture_inputs(layers, run_block)
                    grams[task].add(inputs, [compute_token_scales(batch, output)])
                self._save_hidden_states(depth + 1, key, output)
        for layer in layers:
            self._merge_layer(layer, grams)

    def _group_remaining_layers(self) -> list[list[LinearLayer]]:
        """Group the head, any pooler, and all else that was not merged by block, so that each group fits in memory."""
        merged_prefixes = tuple(f"{name}." for name in self.weights.predictor.blocks) if self.runner else ()
        groups: list[list[LinearLayer]] = []
        room = 0
        for layer in find_linear_layers(self.weights):
            if layer.name.startswith(merged_prefixes) or not self._has_changed(layer):
                continue
            n_inputs, _ = get_layer_shape(layer.module)
            room -= n_inputs**2
            if room < 0:
                groups.append([])
                room = _MAX_GRAM_NUMBERS
            groups[-1].append(layer)
        return groups

    def _merge_in_whole_model(self, layers: list[LinearLayer]) -> None:
        predictor = self.weights.predictor
        grams = {task: GramMatrices() for task in self.data}
        for task in self.data:
            self.weights.load(TEACHERS[task])
            for key, batch in self._batches(task):
                if self.runner:
                    last_hidden_states = self._load_hidden_states(len(predictor.blocks), key)
                    run_model = partial(self.runner.run_after_blocks, batch, last_hidden_states)
                else:
                    run_model = partial(predictor.hidden_states, batch)
                masks = [batch.inputs["attention_mask"]] if "attention_mask" in batch.inputs else []
                if "labels" in batch.inputs:  # An encoder-decoder's labels mark its decoder's padding.
                    masks.append(batch.inputs["labels"] != IGNORE_INDEX)
                with autocast_bf16(predictor.model, self.runner is None):
                    inputs, _ = capture_inputs(layers, run_model)
                    grams[task].add(inputs, masks)
        for layer in layers:
            self._merge_layer(layer, grams)

    def _merge_layer(self, layer: LinearLayer, grams: Mapping[str, "GramMatrices"]) -> None:
        """Apply RegMean's formula. A layer that one data set never reached, as may befall an expert, is skipped."""
        if not all(layer in task_grams for task_grams in grams.values()):
            return
        config = self.config
        is_tied = not layer.weight_name.startswith(f"{layer.name}.")
        shrinkage = 0 if is_tied else config.shrinkage
        old_gram = grams["old"].get(layer, shrinkage)  # (inputs, inputs)
        new_gram = grams["new"].get(layer, shrinkage)

        # For a head that is tied to the embeddings, a ridge draws the update towards the share that those keep.
        ridge = config.tied_ridge * float(old_gram.diagonal().median()) if is_tied else 0
        total_gram = old_gram.mul_(config.old_weight).add_(new_gram)
        total_gram.diagonal().add_(ridge)
        new_gram.diagonal().add_(config.other_share * ridge)

        solve = make_solver(total_gram)
        merged = layer.get_matrix("before").clone()  # (inputs, outputs)
        finetuned = layer.get_matrix("after")
        for start in range(0, merged.shape[1], _COLUMNS_PER_SOLVE):
            columns = slice(start, start + _COLUMNS_PER_SOLVE)
            update = finetuned[:, columns] - merged[:, columns]
            merged[:, columns] += solve(new_gram @ update)
        layer.put_matrix(VERSION, merged)

    def _has_changed(self, layer: LinearLayer) -> bool:
        if layer.weight_name not in self.weights.changed:
            return False
        return not torch.equal(layer.get_matrix("before"), layer.get_matrix("after"))

    def _batches(self, task: str) -> Iterator[tuple[str, Batch]]:
        """Yield a data set's batches, each with the key under which its hidden states are saved."""
        for index, batch in enumerate(self.data[task].iter_batches()):
            yield f"{task} {index}", batch

    @property
    def _cache(self) -> DiskCache:
        return self.weights.store.cache / "regmean hidden states"

    def _save_hidden_states(self, depth: int, key: str, hidden_states: Tensor) -> None:
        self._cache.put(f"depth {depth}/{key}", {"hidden_states": hidden_states})

    def _load_hidden_states(self, depth: int, key: str) -> Tensor:
        return self._cache.get(f"depth {depth}/{key}")["hidden_states"].to(self.weights.predictor.model.device)


class SecondMoments:
    """The weighted mean of x xᵀ over one layer's inputs x, each with a 1 appended.

    Products are taken about the mean of the first inputs. Otherwise bfloat16 would lose a feature that varies little.
    """

    def __init__(self, first_inputs: Tensor) -> None:
        self._shift = first_inputs.mean(0, dtype=torch.float32)
        n_features = len(self._shift)
        self._dtype = torch.bfloat16 if torch.is_autocast_enabled(first_inputs.device.type) else torch.float32
        self._pending_rows: list[Tensor] = []
        self._sum_of_products = self._shift.new_zeros(n_features, n_features)
        self._sum_of_rows = self._shift.new_zeros(n_features)
        self._total_weight = 0.0

    def add(self, inputs: Tensor, scales: Tensor) -> None:
        """Add (rows, features) inputs. Each row's weight is the square of its scale."""
        rows = (inputs - self._shift).mul_(scales[:, None])
        self._sum_of_rows.addmv_(rows.T, scales)
        self._total_weight += float(scales.square().sum())
        self._pending_rows.append(rows.to(self._dtype))
        if sum(map(len, self._pending_rows)) >= _ROWS_PER_PRODUCT:
            self._multiply_pending()

    def mean(self) -> Tensor:
        """Return the (features + 1, features + 1) matrix."""
        self._multiply_pending()
        offset = self._sum_of_rows / self._total_weight
        covariance = torch.addr(self._sum_of_products, offset, offset, beta=1 / self._total_weight, alpha=-1)
        mean_input = functional.pad(self._shift + offset, (0, 1), value=1)
        return functional.pad(covariance, (0, 1, 0, 1)).addr_(mean_input, mean_input)

    def _multiply_pending(self) -> None:
        if self._pending_rows:
            rows = torch.cat(self._pending_rows)
            self._sum_of_products += rows.T @ rows
            self._pending_rows = []


class GramMatrices:
    """The second moments of several layers' inputs. Layers that get the same tensor, as q, k and v do, share them."""

    def __init__(self) -> None:
        self._moments: dict[str, SecondMoments] = {}

    def __contains__(self, layer: LinearLayer) -> bool:
        return layer.name in self._moments

    def add(self, inputs_by_layer: Mapping[str, Tensor], token_scales: Iterable[Tensor]) -> None:
        """Add one batch. A layer takes the first of `token_scales` that has a number for each of its input rows.

        A scale of 0 marks padding. If none of them fits, all rows count alike.
        """
        first_layer_by_tensor: dict[int, str] = {}
        for name, inputs in inputs_by_layer.items():
            rows = inputs.flatten(0, -2)  # (tokens, features)
            fitting_scales = [scales.ravel() for scales in token_scales if scales.numel() == len(rows)]
            scales = fitting_scales[0] if fitting_scales else torch.ones(len(rows))
            scales = scales.to(rows.device, torch.float32)
            is_token = scales > 0
            if not is_token.any():
                continue

            first_layer = first_layer_by_tensor.setdefault(id(inputs), name)
            if first_layer != name:
                self._moments[name] = self._moments[first_layer]
                continue
            if not is_token.all():
                rows = rows[is_token]
                scales = scales[is_token]
            if name not in self._moments:
                self._moments[name] = SecondMoments(rows)
            self._moments[name].add(rows, scales)

    def get(self, layer: LinearLayer, shrinkage: float) -> Tensor:
        """Return a layer's Gram matrix, with each feature's variance raised by the share `shrinkage`.

        A feature with little variance is raised as the median one is, or it would get huge weights for no gain.
        """
        gram = self._moments[layer.name].mean()
        variances = (gram.diagonal() - gram[-1] ** 2).clamp(min=0)
        variances[:-1].clamp_(min=variances[:-1].median())
        gram.diagonal().add_(shrinkage * variances + 1e-6 * gram.diagonal().mean())
        return gram if layer.has_bias_row else gram[:-1, :-1]


def make_solver(gram: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that multiplies by the inverse of `gram`."""
    cholesky_factor, failed = torch.linalg.cholesky_ex(gram)
    if not failed:
        return lambda right_side: torch.cholesky_solve(right_side, cholesky_factor)
    # Rounding can leave a singular matrix indefinite, which needs the slower LU decomposition.
    lu_factors = torch.linalg.lu_factor(to_float64(gram))
    device = gram.device
    return lambda right_side: torch.linalg.lu_solve(*lu_factors, to_float64(right_side)).float().to(device)


def capture_inputs(layers: Iterable[LinearLayer], run: Callable[[], Tensor]) -> tuple[dict[str, Tensor], Tensor]:
    """Call `run`, and return each layer's input, in the order in which the layers ran, with what `run` returned."""
    names = {layer.module: layer.name for layer in layers}
    inputs: dict[str, Tensor] = {}

    def record(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args:
            inputs[names[module]] = args[0]

    with forward_pre_hooks(list(names), record):
        output = run()
    return inputs, output


def compute_token_scales(batch: Batch, hidden_states: Tensor) -> Tensor:
    """Scale each token by 1 over its hidden state's length, as the next norm will, and padding by 0.

    A few tokens, such as the first, have hidden states a hundred times as long as the rest, and would rule every fit.
    """
    scales = 1 / hidden_states.float().norm(dim=-1).clamp(min=1e-6)
    mask = batch.inputs.get("attention_mask")
    if mask is not None and mask.shape == scales.shape:
        return scales * mask.to(scales.device)
    return scales
