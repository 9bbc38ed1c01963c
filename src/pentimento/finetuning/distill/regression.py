"""Merge two models block by block, by regression on their hidden states. Nothing is trained by gradients.

The merged model starts as the fine-tuned one. After each block its hidden states should be the base model's on old
data, and the fine-tuned model's on new data. The block's last linear layer writes straight into those hidden states, so
its best correction is a ridge regression of their errors on its inputs. Only the main directions of it are kept.

Unlike RegMean, which fits each layer as if all the others were right, each block also corrects what the blocks below it
have left wrong. So a choice that no single layer can make, such as whether to think, is made by many in turn.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from pentimento.common.pytorch.device import to_float64
from pentimento.finetuning.config import RegressionConfig
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Batch, Corpus
from pentimento.finetuning.distill.layers import LinearLayer, find_linear_layers
from pentimento.finetuning.distill.regmean import TEACHERS, capture_inputs, compute_token_scales, make_solver
from pentimento.finetuning.models.blocks import BlockRunner
from pentimento.finetuning.models.low_rank import get_layer_shape
from pentimento.finetuning.models.precision import autocast_bf16, cached_bf16_weights
from pentimento.finetuning.models.weights import BASE, FINETUNED, WeightVersions
from pentimento.finetuning.processes import get_processes

# The name under which the merged weights are stored.
VERSION = "regression"

# The rows that are multiplied at a time. Fewer would be slow, and more would lose precision in bfloat16.
_ROWS_PER_PRODUCT = 2048
# The end of a prompt is recognised by this many tokens.
_ENDING_TOKENS = 3


def find_output_layers(weights: WeightVersions, runner: BlockRunner, probe: Batch) -> list[LinearLayer]:
    """Return the linear layer whose output each block adds to its hidden states last.

    The list is empty if some block has none. Gemma normalises that output first, and a mixture of experts has a layer
    for each expert.
    """
    layers = []
    hidden_states = runner.run_before_blocks(probe)
    for depth, block_name in enumerate(weights.predictor.blocks):
        candidates = {layer.name: layer for layer in find_linear_layers(weights, f"{block_name}.")}
        run_block = partial(runner.run_block, depth, probe, hidden_states)
        inputs, hidden_states = capture_inputs(candidates.values(), run_block)
        if not inputs:
            return []
        last_layer = candidates[list(inputs)[-1]]
        if not _adds_to_output(last_layer.module, run_block, hidden_states):
            return []
        layers.append(last_layer)
    return layers


def _adds_to_output(layer: nn.Module, run_block: Callable[[], Tensor], output: Tensor) -> bool:
    """Tell whether a shift of a layer's output shifts the block's `output` by just as much, at every position."""
    # The shift is large, so that it shows through the rounding of a model in 16 bits.
    shift = torch.linspace(-1, 1, output.shape[-1]).to(output) * output.abs().max()

    def add_shift(_layer: nn.Module, _args: object, layer_output: Tensor) -> Tensor:
        is_like_output = layer_output.numel() == output.numel() and layer_output.shape[-1] == len(shift)
        return layer_output + shift.to(layer_output) if is_like_output else layer_output

    with layer.register_forward_hook(add_shift):
        change = (run_block() - output).float()
    return bool((change - shift).norm(dim=-1).max() < 0.05 * shift.float().norm())


@dataclass
class _BatchState:
    """One batch on its way through the blocks. Its tensors wait on the CPU.

    Attributes:
        task: "old" or "new".
        token_weights: The weight of each token in the regression, as (batch size, length).
        teacher, student: The hidden states of its teacher and of the merged model, as (batch size, length, size).
        layer_inputs: The inputs of the merged model's latest output layer, as (tokens, features).
    """

    task: str
    batch: Batch
    token_weights: Tensor
    teacher: Tensor
    student: Tensor
    layer_inputs: Tensor


@dataclass(frozen=True)
class Regression:
    """The merge of one model. Processes that share a repair each take some of the batches.

    Attributes:
        data: The corpora "old" and "new".
        output_layers: What `find_output_layers` returned. Their weights must be marked as changed.
    """

    weights: WeightVersions
    data: Mapping[str, Corpus]
    runner: BlockRunner
    output_layers: Sequence[LinearLayer]
    config: RegressionConfig

    def run(self, step: Callable[[], None]) -> None:
        """Store the merged weights as `VERSION`. `step` is called after each block."""
        weights = self.weights
        states = [state for task in self.data for state in self._embed(task)]
        weights.load(FINETUNED)
        for state in states:
            state.student = self.runner.run_before_blocks(state.batch).cpu()

        for depth, layer in enumerate(self.output_layers):
            self._run_teachers(depth, states)
            self._run_student(depth, states)
            down, up = self._fit_correction(layer, states)
            layer.add_to_loaded(down, up)
            for state in states:
                correction = state.layer_inputs.to(down) @ down @ up
                state.student = state.student + correction.view(state.student.shape).to(state.student)
            step()

        for name in weights.changed:
            weights.put(VERSION, name, weights.get_loaded(name))

    def _embed(self, task: str) -> Iterator[_BatchState]:
        """Start this process's batches of one data set, with its teacher's input to the first block."""
        corpus = self.data[task]
        batches = list(corpus.iter_batches())
        token_weights = list(map(self._weigh_tokens, batches))
        task_weight = self.config.old_weight if task == "old" else 1
        scale = task_weight / sum(float(batch_weights.sum()) for batch_weights in token_weights)

        self.weights.load(TEACHERS[task])
        for index in range(len(batches))[get_processes().shard()]:
            embedded = self.runner.run_before_blocks(batches[index]).cpu()
            yield _BatchState(task, batches[index], scale * token_weights[index], embedded, embedded, torch.empty(0))

    def _weigh_tokens(self, batch: Batch) -> Tensor:
        """Weigh the positions that predict a response most, and above all its first, which decides the format.

        A response also begins wherever the tokens end as an old prompt does: in a later turn, or after the empty block
        of reasoning, which belongs to the prompt once thinking is off.
        """
        token_ids = batch.inputs["input_ids"]  # (batch size, length)
        latest_tokens = torch.stack([token_ids.roll(shift, 1) for shift in reversed(range(_ENDING_TOKENS))], 2)
        begins_response = (latest_tokens[batch.loss_mask][:, None] == self._prompt_endings).all(2).any(1)
        begins_response[batch.first_target_indices] = True

        token_weights = torch.full(token_ids.shape, self.config.prompt_weight)
        token_weights[batch.loss_mask] = torch.where(begins_response, self.config.first_token_weight, 1.0)
        is_token = batch.inputs["attention_mask"]  # A packed row has no padding, and a mask of another shape.
        return token_weights * is_token if is_token.shape == token_ids.shape else token_weights

    @cached_property
    def _prompt_endings(self) -> Tensor:
        """The different ways in which the old prompts end, as (endings, `_ENDING_TOKENS`)."""
        endings = [torch.empty(0, _ENDING_TOKENS, dtype=torch.long)]
        for example in self.data["old"].examples:
            prompt_length = int((example.targets != IGNORE_INDEX).nonzero()[0]) + 1
            if prompt_length >= _ENDING_TOKENS:
                endings.append(example.inputs["input_ids"][None, prompt_length - _ENDING_TOKENS : prompt_length])
        return torch.cat(endings).unique(dim=0)

    def _run_teachers(self, depth: int, states: Sequence[_BatchState]) -> None:
        for task in self.data:
            self.weights.load(TEACHERS[task], self._list_tensors(depth))
            with self._speed_up_block(depth):
                for state in states:
                    if state.task == task:
                        state.teacher = self._run_block(depth, state.batch, state.teacher).cpu()

    def _run_student(self, depth: int, states: Sequence[_BatchState]) -> None:
        """Run the block as fine-tuning left it, on the merged model's hidden states."""
        layer = self.output_layers[depth]
        tensor_names = self._list_tensors(depth)
        if self.weights.max_rank is None:
            self.weights.load(FINETUNED, tensor_names)
        else:
            # The correction makes up for what the limit cuts off, and takes all the rank of its own layer.
            self.weights.load(FINETUNED, tensor_names, rounded=dict.fromkeys(tensor_names, torch.float32))
            self.weights.load(BASE, [layer.weight_name])
        with self._speed_up_block(depth):
            for state in states:
                run_block = partial(self._run_block, depth, state.batch, state.student)
                inputs, output = capture_inputs([layer], run_block)
                state.layer_inputs = inputs[layer.name].flatten(0, -2).cpu()
                state.student = output.cpu()

    def _fit_correction(self, layer: LinearLayer, states: Sequence[_BatchState]) -> tuple[Tensor, Tensor]:
        """Regress the errors on a layer's inputs. The factors have the shapes (features, rank) and (rank, outputs)."""
        gram, cross = self._sum_products(layer, states)  # (features, features) and (features, outputs)

        # Each feature's ridge is in proportion to its mean square, but a faint one has that of the median feature.
        mean_squares = gram.diagonal()
        floor = mean_squares.median() + 1e-6 * mean_squares.mean()
        gram.diagonal().add_(self.config.ridge * mean_squares.clamp(min=floor))
        correction = make_solver(gram)(cross)  # (features, outputs)

        # The best correction of a low rank is its projection on the directions in which it explains most.
        explained = cross.T @ correction  # (outputs, outputs)
        rank = min(self.config.rank, self.weights.max_rank or self.config.rank)
        directions = torch.linalg.eigh(to_float64(explained)).eigenvectors[:, -rank:].float().to(cross.device)
        return correction @ directions, directions.T

    def _sum_products(self, layer: LinearLayer, states: Sequence[_BatchState]) -> tuple[Tensor, Tensor]:
        """Return the weighted products of a layer's inputs with themselves, and with the errors, over all processes."""
        model = self.weights.predictor.model
        n_features, n_outputs = get_layer_shape(layer.module)
        products = torch.zeros(n_features, n_features + n_outputs, device=model.device)
        pending: list[Tensor] = []
        for state in states:
            scales = (state.token_weights.sqrt() * compute_token_scales(state.batch, state.teacher)).view(-1, 1)
            errors = (state.teacher.float() - state.student.float()).flatten(0, -2)
            pending.append(torch.cat([state.layer_inputs, errors], 1).mul_(scales))
            if sum(map(len, pending)) >= _ROWS_PER_PRODUCT or state is states[-1]:
                rows = torch.cat(pending).to(model.device)
                with autocast_bf16(model):
                    products += rows[:, :n_features].T @ rows
                pending = []
        get_processes().sum_in_place(products)
        return products[:, :n_features], products[:, n_features:]

    def _list_tensors(self, depth: int) -> list[str]:
        """Name the tensors of one block that differ between versions."""
        block_name = list(self.weights.predictor.blocks)[depth]
        return [name for name in self.weights.changed if name.startswith(f"{block_name}.")]

    @contextmanager
    def _speed_up_block(self, depth: int) -> Iterator[None]:
        """Prepare to run one block many times, with the weights that are loaded."""
        predictor = self.weights.predictor
        block_name = list(predictor.blocks)[depth]
        longest = max(corpus.max_length for corpus in self.data.values())
        with cached_bf16_weights(predictor, longest, [block_name]), autocast_bf16(predictor.model):
            yield

    def _run_block(self, depth: int, batch: Batch, hidden_states: Tensor) -> Tensor:
        return self.runner.run_block(depth, batch, hidden_states.to(self.weights.predictor.model.device))
