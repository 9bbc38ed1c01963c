"""A share of each version for each tensor, fitted by gradient descent on a weighted sum of the old and the new loss."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from pentimento.checkpoints.data.corpus import BATCH_TOKENS
from pentimento.checkpoints.repairs.base import IMPORTANCE, Fitting
from pentimento.checkpoints.weights.gradients import share_gradients
from pentimento.checkpoints.weights.versions import Blend
from pentimento.checkpoints.work import Tensors
from pentimento.core import Steps

_STEPS, _RATE = 12, 0.03


class FitShares:
    name, cost = "realigned, with a share for each tensor", 16

    def candidate(self, fitting: Fitting, start: Blend, steps: Steps) -> Blend:
        """Adam from `start`, at a rate that falls to zero. The fine-tuned update may be mixed in again."""
        weights, step = fitting.weights, steps(_STEPS)
        versions = [*{**start, "after": 0.0}]
        shares = torch.zeros(len(versions), len(weights.changed), dtype=torch.float64)
        for row, version in zip(shares, versions, strict=True):
            row += start.get(version, 0.0)
        optimiser = torch.optim.Adam([shares], _RATE)
        plans = {task: corpus.plan(BATCH_TOKENS // 2) for task, corpus in fitting.data.items()}

        def losses(at: int) -> Iterator[Tensor]:
            for task, plan in plans.items():
                order = torch.randperm(len(plan), generator=torch.Generator().manual_seed(0))  # Plans go by length.
                batch = fitting.data[task].batch(plan[order[at % len(plan)]])
                yield IMPORTANCE[task] * weights.predictor.losses(batch, fitting.head(task)).mean()

        def gradient(at: int) -> Tensors:
            weights.load(dict(zip(versions, shares, strict=True)))
            return {"gradient": share_gradients(weights, versions, losses(at)).nan_to_num(0, 0, 0)}

        for at in range(_STEPS):
            (stored,) = fitting.work.once(f"shares/{at}", partial(gradient, at)).values()
            shares.grad = stored.clone()
            optimiser.param_groups[0]["lr"] = _RATE * (1 - at / _STEPS)
            optimiser.step()
            step()
        return dict(zip(versions, shares, strict=True))
