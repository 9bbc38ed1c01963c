"""Measure how far a model's predictions have moved from a teacher's, example by example."""

import numpy as np
import torch
from torch import Tensor

from pentimento.finetuning.config import DriftConfig
from pentimento.finetuning.distill.reference import POSITIONS_PER_CHUNK, Reference
from pentimento.finetuning.models.hidden_states import compute_hidden_states
from pentimento.finetuning.models.precision import autocast_bf16
from pentimento.finetuning.models.predictor import Predictor


@torch.no_grad()
def measure_drift(model: Predictor, reference: Reference, config: DriftConfig) -> np.ndarray:
    """Return each example's drift from the teacher, from 0 to 1.

    It is the drift at the example's worst position; or, in a long example, the mean of that over windows. One token
    sends a whole response astray, which a mean over positions would hide.
    """
    head = model.head
    drifts = np.zeros(len(reference))
    for batch, hidden_states in compute_hidden_states(model, reference.corpus):
        token_ids, teacher_values = reference.for_batch(batch, hidden_states.device)
        chunks = []
        for start in range(0, len(hidden_states), POSITIONS_PER_CHUNK):
            rows = slice(start, start + POSITIONS_PER_CHUNK)
            with autocast_bf16(model.model):
                logits = head.logits(hidden_states[rows])
            if reference.score_variance is None:
                chunks.append(lost_probability(logits, token_ids[rows], teacher_values[rows], config.plausible_ratio))
            else:  # Scores drift by the distance that they have moved, in standard deviations, up to 1.
                squared_distances = (logits - teacher_values[rows]).square().sum(1) / reference.score_variance
                chunks.append(squared_distances.sqrt().clamp(max=1))

        by_position = torch.cat(chunks).cpu()
        for index in set(batch.example_indices):
            own = by_position[batch.example_indices == index]
            windows = own.tensor_split(max(len(own) // config.window, 1))
            drifts[index] = np.mean([float(window.max()) for window in windows])
    return np.nan_to_num(drifts, nan=1.0)  # A model that gives NaN has drifted as far as it can.


def lost_probability(logits: Tensor, token_ids: Tensor, teacher_logprobs: Tensor, plausible_ratio: float) -> Tensor:
    """Return, for each position, the probability that has left the tokens which the teacher found plausible."""
    teacher = teacher_logprobs[:, :-1].exp()  # (positions, k), without the outcome that pools all other tokens.
    is_plausible = teacher >= plausible_ratio * teacher.amax(1, keepdim=True)
    lost = teacher - logits.softmax(1).gather(1, token_ids)
    return lost.where(is_plausible, 0).sum(1).clamp(min=0)
