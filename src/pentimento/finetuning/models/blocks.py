"""Running one transformer block at a time, on hidden states that the caller supplies.

The whole model is still called, so that it builds each block's attention mask and position embeddings in its own way.
The blocks before the selected one pass their input through unchanged, and nothing after it runs.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.hooks import MODEL_ERRORS, capture_arguments, replace_forwards
from pentimento.finetuning.models.predictor import Predictor


class _BlockFinished(Exception):
    """A signal that stops the forward pass, and carries a block's output past the rest of the model."""

    def __init__(self, hidden_states: Tensor) -> None:
        super().__init__()
        self.hidden_states = hidden_states


@dataclass(frozen=True)
class BlockRunner:
    """A model's forward pass in separate steps: up to the first block, through each block, and after the last."""

    predictor: Predictor
    blocks: list[nn.Module]
    # How many values follow the hidden states in the tuple that a block returns. None if it returns a plain tensor.
    n_extra_outputs: int | None

    @classmethod
    def from_predictor(cls, predictor: Predictor, probe: Batch) -> "BlockRunner | None":
        """Create a runner, or return None if running the blocks one by one does not reproduce the model on `probe`."""
        blocks = list(predictor.blocks.values())
        if not blocks or predictor.model.config.is_encoder_decoder:
            return None

        first_block_outputs = []
        with blocks[0].register_forward_hook(lambda _module, _args, output: first_block_outputs.append(output)):
            expected = predictor.hidden_states(probe).float()
        if len(first_block_outputs) != 1:
            return None  # The model skips the block, or runs it several times.
        block_output = first_block_outputs[0]
        n_extra_outputs = None if isinstance(block_output, Tensor) else len(block_output) - 1

        runner = cls(predictor, blocks, n_extra_outputs)
        try:
            hidden_states = runner.run_before_blocks(probe)
            for block_index in range(len(blocks)):
                hidden_states = runner.run_block(block_index, probe, hidden_states)
            actual = runner.run_after_blocks(probe, hidden_states).float()
        except MODEL_ERRORS:
            return None  # The blocks pass more than hidden states to each other.

        if actual.shape != expected.shape or not torch.allclose(actual, expected, rtol=1e-3, atol=1e-3):
            return None
        return runner

    def run_before_blocks(self, batch: Batch) -> Tensor:
        """Compute the input of the first block, of shape (batch_size, seq_len, hidden_size)."""
        args, kwargs = capture_arguments(self.blocks[0], lambda: self.predictor.run(batch))
        return _get_hidden_states_argument(args, kwargs)

    def run_block(self, block_index: int, batch: Batch, hidden_states: Tensor) -> Tensor:
        """Run one block on `hidden_states`, with the attention mask and the positions of `batch`."""
        original_forward = self.blocks[block_index].forward

        def run_and_stop(*args: Any, **kwargs: Any) -> None:
            if args:
                args = (hidden_states, *args[1:])
            else:
                kwargs["hidden_states"] = hidden_states
            output = original_forward(*args, **kwargs)
            raise _BlockFinished(output if self.n_extra_outputs is None else output[0])

        try:
            with self._skip_to_block(block_index, run_and_stop):
                self.predictor.run(batch)
        except _BlockFinished as finished:
            return finished.hidden_states
        raise RuntimeError(f"The model never called its block {block_index}.")

    def run_after_blocks(self, batch: Batch, hidden_states: Tensor) -> Tensor:
        """Compute the head's input, of shape (n_targets, hidden_size), from the last block's output."""

        def return_hidden_states(*_args: Any, **_kwargs: Any) -> Any:
            return self._format_as_block_output(hidden_states)

        with self._skip_to_block(len(self.blocks) - 1, return_hidden_states):
            return self.predictor.hidden_states(batch)

    def _format_as_block_output(self, hidden_states: Tensor) -> Any:
        if self.n_extra_outputs is None:
            return hidden_states
        placeholders = [None] * self.n_extra_outputs
        return hidden_states, *placeholders

    def _skip_to_block(self, block_index: int, forward: Callable[..., Any]) -> AbstractContextManager[None]:
        """Make one block run `forward`, and the blocks before it return their input."""

        def pass_through(*args: Any, **kwargs: Any) -> Any:
            return self._format_as_block_output(_get_hidden_states_argument(args, kwargs))

        forwards: dict[nn.Module, Callable[..., Any]] = dict.fromkeys(self.blocks[:block_index], pass_through)
        forwards[self.blocks[block_index]] = forward
        return replace_forwards(forwards)


def _get_hidden_states_argument(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]
