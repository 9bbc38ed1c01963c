"""Four standard ways of resisting forgetting by constraining learning.

Each works on a shared `body` with its `heads`, and keeps everything that it remembers in `state`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pentimento.common.pytorch.state import eval_mode
from pentimento.papers.training.network import Heads


class Strategy:
    """Plain training, and the hooks that the others fill in."""

    def __init__(self, body: nn.Module, heads: Heads, strength: float = 0.0) -> None:
        self.body = body
        self.heads = heads
        self.strength = strength
        self.state: dict[str, Tensor] = {}

    def begin(self, task: int, images: Tensor) -> None:
        """Prepare for the first step of a task."""

    def loss(self, task: int, features: Tensor, rows: Tensor) -> Tensor | float:
        """Return what to add to the task's loss on the training examples `rows`, whose features are given."""
        return 0.0

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Update the parameters, whose `grad` is that of the loss."""
        optimizer.step()

    def end(self, task: int, images: Tensor, labels: Tensor) -> None:
        """Remember what is needed of a task, after its last step."""


class _QuadraticPenalty(Strategy):
    """The penalty strength/2 · Σ importance (θ − anchor)², with importances summed over earlier tasks."""

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        for name, value in self._parameters():
            if f"anchor/{name}" in self.state and value.grad is not None:
                moved = value.detach() - self.state[f"anchor/{name}"]
                value.grad.addcmul_(self.state[f"importance/{name}"], moved, value=self.strength)
        optimizer.step()

    def _parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return self.body.named_parameters()

    def _add_anchor(self, name: str, value: Tensor, importance: Tensor) -> None:
        self.state[f"importance/{name}"] = self.state.get(f"importance/{name}", 0) + importance
        self.state[f"anchor/{name}"] = value.detach().clone()


class EWC(_QuadraticPenalty):
    """Elastic weight consolidation (Kirkpatrick et al. 2017), with one anchor at the latest task.

    Importance is the diagonal Fisher information: the mean of (∂ log p(y|x)/∂θ)² over single examples,
    with y drawn from the network's own prediction, in eval mode.
    """

    examples = 500

    def end(self, task: int, images: Tensor, labels: Tensor) -> None:
        names, values = zip(*self._parameters(), strict=True)
        fisher = [torch.zeros_like(value) for value in values]
        rows = torch.randperm(len(images))[: self.examples]
        with eval_mode(self.body):
            for row in rows.tolist():
                log_p = self.heads.logits(task, self.body(images[row : row + 1])).log_softmax(1)[0]
                drawn = torch.multinomial(log_p.detach().exp(), 1)
                for total, gradient in zip(fisher, torch.autograd.grad(log_p[drawn], values), strict=True):
                    total.addcmul_(gradient, gradient, value=1 / len(rows))
        for name, value, total in zip(names, values, fisher, strict=True):
            self._add_anchor(name, value, total)


class SynapticIntelligence(_QuadraticPenalty):
    """Synaptic intelligence (Zenke et al. 2017). `strength` is their c, in c · Σ Ω (θ − anchor)².

    Ω = ω / (Δ² + ξ), where ω = −Σ gradient · update over the task's steps, for the task's loss alone, and Δ
    is the whole change. A negative ω, which noise can give, counts as zero: it would repel from the anchor.
    """

    damping = 1e-3

    def begin(self, task: int, images: Tensor) -> None:
        for name, value in self._parameters():
            self.state[f"start/{name}"] = value.detach().clone()
            self.state[f"path/{name}"] = torch.zeros_like(value)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        # The gradient is copied before the penalty's is added to it.
        before = [
            (name, value, value.detach().clone(), value.grad.clone())
            for name, value in self._parameters()
            if value.grad is not None
        ]
        super().step(optimizer)
        for name, value, old, gradient in before:
            self.state[f"path/{name}"].addcmul_(gradient, old.sub_(value.detach()))

    def end(self, task: int, images: Tensor, labels: Tensor) -> None:
        for name, value in self._parameters():
            change = value.detach() - self.state.pop(f"start/{name}")
            omega = self.state.pop(f"path/{name}").clamp(min=0) / (change**2 + self.damping)
            self._add_anchor(name, value, 2 * omega)  # The shared penalty has a factor ½, and theirs has none.


class LwF(Strategy):
    """Learning without forgetting (Li and Hoiem 2017).

    On the new task's images, each old head is held to what it answered before the task began, by
    strength · T² · KL(before ‖ now) at temperature T, averaged over the old heads. The old heads train too.
    A growing head has one such term, over all its old classes.
    """

    temperature = 2.0

    def begin(self, task: int, images: Tensor) -> None:
        if task:
            with eval_mode(self.body), torch.no_grad():
                features = torch.cat([self.body(batch) for batch in images.split(128)])
                self.state = {
                    str(old): self._compute_soft_log_probs(old, features) for old in self._list_distilled_tasks(task)
                }

    def loss(self, task: int, features: Tensor, rows: Tensor) -> Tensor | float:
        divergences = [
            F.kl_div(
                self._compute_soft_log_probs(old, features),
                self.state[str(old)][rows],
                reduction="batchmean",
                log_target=True,
            )
            for old in self._list_distilled_tasks(task)
        ]
        return self.strength * self.temperature**2 * sum(divergences) / max(len(divergences), 1)

    def _list_distilled_tasks(self, task: int) -> range:
        """List the tasks whose heads are distilled. A growing head's latest form covers all its old classes."""
        return range(task)[-1:] if self.heads.joined else range(task)

    def _compute_soft_log_probs(self, task: int, features: Tensor) -> Tensor:
        return (self.heads.logits(task, features) / self.temperature).log_softmax(1)


class Replay(Strategy):
    """Experience replay. `memory` random images of each class are kept.

    Each step adds strength × the mean loss on `batch_size` of them, each under its own task's head, or under all
    of a growing one.
    """

    batch_size = 32

    def __init__(self, body: nn.Module, heads: Heads, strength: float, memory: int) -> None:
        super().__init__(body, heads, strength)
        self.memory = memory

    def loss(self, task: int, features: Tensor, rows: Tensor) -> Tensor | float:
        if not self.state:
            return 0.0
        replayed_rows = torch.randperm(len(self.state["labels"]))[: self.batch_size]
        replayed_features = self.body(self.state["images"][replayed_rows])
        labels = self.state["labels"][replayed_rows]
        tasks = self.state["tasks"][replayed_rows]
        losses = []
        for old_task in tasks.unique().tolist():
            in_task = tasks == old_task
            logits = self.heads.logits(task if self.heads.joined else old_task, replayed_features[in_task])
            targets = labels[in_task] + self.heads.count_earlier_classes(old_task)
            losses.append(F.cross_entropy(logits, targets, reduction="sum"))
        return self.strength * sum(losses) / len(replayed_rows)

    def end(self, task: int, images: Tensor, labels: Tensor) -> None:
        order = torch.randperm(len(labels)).to(labels.device)
        kept_rows = torch.cat([order[labels[order] == label][: self.memory] for label in labels.unique()])
        added = {"images": images[kept_rows], "labels": labels[kept_rows], "tasks": torch.full_like(kept_rows, task)}
        for key, values in added.items():
            self.state[key] = torch.cat([self.state[key], values]) if key in self.state else values
