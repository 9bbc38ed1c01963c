"""Running one block of a model alone, on states of our choosing.

The model is still called, so that it makes each block's masks and positions in its own way. The blocks before the
one that is wanted hand on what they are given, and nothing after it runs.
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


class _Done(Exception):
    """Carries a block's output past the rest of the model."""


@dataclass(frozen=True)
class BlockRunner:
    """`extras` is how many values a block returns beside its states, or None if it returns them bare."""

    predictor: Predictor
    blocks: list[nn.Module]
    extras: int | None

    @classmethod
    def checked(cls, predictor: Predictor, probe: Batch) -> "BlockRunner | None":
        """None unless the blocks, run one by one, give what the model gives."""
        blocks, outputs = [*predictor.blocks.values()], []
        if not blocks or predictor.model.config.is_encoder_decoder:
            return None
        with blocks[0].register_forward_hook(lambda _module, _args, output: outputs.append(output)):
            own = predictor.hidden_states(probe).float()
        if len(outputs) != 1:
            return None
        stages = cls(predictor, blocks, None if isinstance(outputs[0], Tensor) else len(outputs[0]) - 1)
        try:
            hidden = stages.entering(probe)
            for at in range(len(blocks)):
                hidden = stages.through(at, probe, hidden)
            ours = stages.leaving(probe, hidden).float()
        except MODEL_ERRORS:
            return None  # Its blocks pass more to each other than their states.
        return stages if ours.shape == own.shape and torch.allclose(ours, own, rtol=1e-3, atol=1e-3) else None

    def entering(self, batch: Batch) -> Tensor:
        """What the first block is given."""
        return _states_in(*capture_arguments(self.blocks[0], lambda: self.predictor.run(batch)))

    def through(self, at: int, batch: Batch, hidden: Tensor) -> Tensor:
        """What the block `at` makes of `hidden`."""
        forward = self.blocks[at].forward

        def alone(*args: Any, **kwargs: Any) -> None:
            output = forward(hidden, *args[1:], **kwargs) if args else forward(**kwargs | {"hidden_states": hidden})
            raise _Done(output if self.extras is None else output[0])

        try:
            with self._skipping(at, alone):
                self.predictor.run(batch)
        except _Done as done:
            return done.args[0]
        raise RuntimeError(f"The model never called its block {at}.")

    def leaving(self, batch: Batch, hidden: Tensor) -> Tensor:
        """What the head is given, if the last block gives `hidden`."""
        with self._skipping(len(self.blocks) - 1, lambda *_, **__: self._as_output(hidden)):
            return self.predictor.hidden_states(batch)

    def _as_output(self, hidden: Tensor) -> Any:
        return hidden if self.extras is None else (hidden, *[None] * self.extras)

    def _skipping(self, at: int, forward: Callable[..., Any]) -> AbstractContextManager[None]:
        def handed_on(*args: Any, **kwargs: Any) -> Any:
            return self._as_output(_states_in(args, kwargs))

        return replace_forwards({**dict.fromkeys(self.blocks[:at], handed_on), self.blocks[at]: forward})


def _states_in(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]
