"""Low-rank corrections of linear layers, trained by Adam to follow teachers.

Only the corrections have gradients and moments, so this needs little more memory than the model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.distill.layers import Layer
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.weights import WeightVersions

RANK = 16
_WARM_UP, _SAVED_EVERY, _TOKENS = 3, 8, 256


@dataclass(frozen=True)
class Correction:
    """x ↦ x `down` `up`."""

    layer: Layer
    down: Tensor
    up: Tensor

    def added(self, _module: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        inner = args[0] if torch.is_autocast_enabled(output.device.type) else args[0].float()
        return output + (inner.to(self.down.device) @ self.down @ self.up).to(output)


@dataclass(frozen=True)
class Training:
    """`rates` are the highest of each correction's two factors. They fall to zero over `steps`."""

    weights: WeightVersions
    corrections: Sequence[Correction]
    rates: tuple[float, float]
    steps: int
    cache: DiskCache

    def run(self, backward: Callable[[int], None], version: str, step: Callable[[], None]) -> None:
        """From the weights that are loaded. `backward(step)` takes gradients. The result is put as `version`."""
        factors = [[each.down for each in self.corrections], [each.up for each in self.corrections]]
        trained = [each.requires_grad_() for group in factors for each in group]
        optimiser = torch.optim.Adam([{"params": each} for each in factors], betas=(0.9, 0.99), fused=True)
        done = self._restore(optimiser, trained)
        for at in range(self.steps):
            if at >= done:
                for group, rate in zip(optimiser.param_groups, self.rates, strict=True):
                    group["lr"] = rate * min((at + 1) / _WARM_UP, 1 - at / self.steps)
                with torch.enable_grad(), self._corrected():
                    backward(at)
                torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
                optimiser.step()
                optimiser.zero_grad()
                if (at + 1) % _SAVED_EVERY == 0:
                    self._save(optimiser, trained, at + 1)
            step()
        for each in self.corrections:
            each.layer.add(each.down, each.up)
        for name in self.weights.changed:
            self.weights.put(version, name, self.weights.value(name))

    @contextmanager
    def _corrected(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for each in self.corrections:
                hooks.enter_context(each.layer.module.register_forward_hook(each.added))
            yield

    def _save(self, optimiser: torch.optim.Adam, trained: list[Tensor], done: int) -> None:
        states = ({**optimiser.state[each], "value": each} for each in trained)
        flat = {f"{at}/{key}": value for at, state in enumerate(states) for key, value in state.items()}
        self.cache.put("trained", flat | {"done": torch.tensor(done)})

    def _restore(self, optimiser: torch.optim.Adam, trained: list[Tensor]) -> int:
        """Gives the steps that were taken before a kill."""
        if not self.cache.has("trained"):
            return 0
        saved, whole = self.cache.get("trained"), optimiser.state_dict()
        for at, each in enumerate(trained):
            state = {key.partition("/")[2]: value.clone() for key, value in saved.items() if key.startswith(f"{at}/")}
            each.copy_(state.pop("value"))
            whole["state"] |= {at: state} if state else {}
        optimiser.load_state_dict(whole)
        return int(saved["done"])


def imitation(
    states: Tensor,
    head: LinearHead,
    teacher: LinearHead,
    taught: Tensor,
    targets: Tensor,
    labels: float,
    emphasis: Tensor,
    sure: float | None = None,
    frugal: bool = False,
) -> Tensor:
    """The gradient in `states` of Σ `emphasis` · cross-entropy, with the logits of a few tokens at a time, or fewer.

    What is wanted is the `teacher`'s prediction from the states `taught`, and for the share `labels` the targets.

    Where the teacher's log-odds for a target are over `sure`, both models' are lowered by the excess. The best states
    are the same, but the gradient now defends a lead before it is all gone.
    """
    cut, device = states.detach().requires_grad_(), states.device
    taught, targets, emphasis = taught.to(device), targets.to(device), emphasis.to(device)
    for rows in torch.arange(len(states), device=device).split(_TOKENS // 8 if frugal else _TOKENS):
        logits = head.logits(cut[rows])
        with torch.no_grad():
            ours, theirs, own = logits.detach(), teacher.logits(taught[rows]), (rows - rows[0], targets[rows])
            if more := ours.shape[1] - theirs.shape[1]:
                theirs = functional.pad(theirs, (0, more), value=-torch.inf)
            if sure is not None:
                lead = theirs[own] - theirs.index_put(own, theirs.new_tensor(-torch.inf)).logsumexp(1)
                ours, theirs = (each.index_put(own, -(lead - sure).relu(), accumulate=True) for each in (ours, theirs))
            wanted = theirs.softmax(1).mul_(1 - labels)
            wanted[own] += labels
            slope = ours.softmax(1).sub_(wanted).mul_(emphasis[rows, None])
        logits.backward(slope)
    assert cut.grad is not None
    return cut.grad


def matching(states: Tensor, head: LinearHead, wanted: Tensor, emphasis: Tensor) -> Tensor:
    """For a head that gives scores: the gradient in `states` of Σ `emphasis` · ½ |scores − `wanted`|²."""
    cut = states.detach().requires_grad_()
    scores = head.logits(cut)
    return torch.autograd.grad(scores, cut, (scores.detach() - wanted.to(scores)) * emphasis.to(scores)[:, None])[0]
