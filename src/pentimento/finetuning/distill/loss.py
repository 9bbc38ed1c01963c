"""The distillation loss, which both `repair` and `protect` train on."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pentimento.finetuning.config import LossConfig
from pentimento.finetuning.distill.reference import POSITIONS_PER_CHUNK, Reference, pool_logits
from pentimento.finetuning.models.fsdp import ShardedPredictor
from pentimento.finetuning.models.gradients import gradient_checkpointing
from pentimento.finetuning.models.precision import fastest_attention
from pentimento.finetuning.models.predictor import Predictor, is_offloaded, select_scored_positions

# A model is offloaded because memory is short, so fewer of its logits are held at a time.
_OFFLOADED_POSITIONS_PER_CHUNK = 32


def distillation_loss(
    logits: Tensor, token_ids: Tensor, teacher_values: Tensor, config: LossConfig, score_variance: float | None = None
) -> Tensor:
    """Return each position's KL divergence from the teacher; or its squared error, if the head gives scores.

    Args:
        logits: The student's, as (positions, vocabulary).
        token_ids, teacher_values, score_variance: As in `Reference`. The first of the tokens is the label.
    """
    # In a model that is spread over devices, the head may be on another one than the hidden states.
    token_ids = token_ids.to(logits.device)
    teacher_values = teacher_values.to(logits.device)
    if score_variance is not None:
        return config.score_weight * (logits - teacher_values).square().sum(1) / score_variance

    student = pool_logits(logits, token_ids)  # (positions, k + 1)
    teacher = teacher_values
    is_label = torch.arange(student.shape[1], device=student.device) == 0

    if config.max_log_odds is not None:
        # Where the teacher is very sure, the loss would be flat until the label's lead is nearly gone. Lowering the
        # label's logit alike in both models leaves the optimum where it is, and gives a gradient sooner.
        log_odds = teacher[:, 0] - teacher[:, 1:].logsumexp(1)
        excess = (log_odds - config.max_log_odds).relu()[:, None]
        student = student - excess * is_label
        teacher = teacher - excess * is_label

    target = (1 - config.label_weight) * teacher.softmax(1) + config.label_weight * is_label
    student_logprobs = student.log_softmax(1)
    losses = functional.kl_div(student_logprobs, target, reduction="none").sum(1)
    if config.reverse_weight:
        reverse = functional.kl_div(teacher.log_softmax(1), student_logprobs, reduction="none", log_target=True)
        losses = losses + config.reverse_weight * reverse.sum(1)
    return losses


def accumulate_gradients(
    student: Predictor,
    reference: Reference,
    config: LossConfig,
    backward: Callable[[Tensor], None],
    *,
    head: Callable[[Tensor], Tensor] | None = None,
    shard: slice = slice(None),
) -> None:
    """Add the gradient of the mean distillation loss over `reference` to the student's parameters.

    Args:
        backward: Takes the gradient of one term of the loss, after any weighting or scaling.
        head: A function from hidden states to logits, which replaces the student's own head.
        shard: This process's share of the examples. The shares' gradients add up to the whole one.
    """
    n_targets = int(reference.corpus.n_targets.sum())
    own = reference.select(range(len(reference))[shard])
    is_fsdp = isinstance(student, ShardedPredictor)
    # Under FSDP all processes must take the same number of passes, so each takes one.
    batches = [own.corpus.make_batch(range(len(own)))] if is_fsdp else own.corpus.iter_batches()
    chunk_size = _OFFLOADED_POSITIONS_PER_CHUNK if is_offloaded(student.model) else POSITIONS_PER_CHUNK

    for batch in batches:
        with gradient_checkpointing(student, batch), fastest_attention(student.model, reference.corpus.max_length):
            # Under FSDP the head's weights are whole only inside the model's own forward pass.
            if is_fsdp:
                outputs = select_scored_positions(student.run(batch).logits, batch).float()
                to_logits: Callable[[Tensor], Tensor] = torch.nn.Identity()
            else:
                outputs = student.hidden_states(batch)  # (positions, hidden size)
                to_logits = head or student.logits

            token_ids, teacher_values = own.for_batch(batch, outputs.device)
            weights = torch.full((len(outputs),), 1 / n_targets, device=outputs.device)
            if batch.task == "tokens":
                weights[batch.first_target_indices] += config.first_token_weight / len(reference)

            # The gradient is taken down to the model's outputs a chunk at a time, and then through the model once.
            detached = outputs.detach().requires_grad_()
            has_parted = torch.zeros_like(weights, dtype=torch.bool)
            for start in range(0, len(outputs), chunk_size):
                rows = slice(start, start + chunk_size)
                logits = to_logits(detached[rows])
                losses = distillation_loss(logits, token_ids[rows], teacher_values[rows], config, own.score_variance)
                if config.parting_weight and batch.task == "tokens":
                    has_parted[rows] = _find_parted(
                        logits.detach(), token_ids[rows], teacher_values[rows], config.parting_odds
                    )
                    first_parted = _keep_first_of_each(has_parted, batch.example_indices)
                    weights[rows] += first_parted[rows] * config.parting_weight / len(reference)
                backward((weights[rows].to(losses.device) * losses).sum())
            if outputs.requires_grad:  # It does not if only the head is trained.
                outputs.backward(detached.grad)


def _find_parted(logits: Tensor, token_ids: Tensor, teacher_logprobs: Tensor, min_odds: float) -> Tensor:
    """Mark the positions at which the teacher prefers its own choice to the student's by more than these odds."""
    top_logprobs = teacher_logprobs[:, :-1]  # Without the outcome that pools all other tokens.
    is_near_tie = top_logprobs >= top_logprobs.amax(1, keepdim=True) - math.log(min_odds)
    is_students_choice = token_ids == logits.argmax(1, keepdim=True).to(token_ids.device)
    return ~(is_near_tie & is_students_choice).any(1)


def _keep_first_of_each(is_marked: Tensor, example_indices: np.ndarray) -> Tensor:
    """Keep only the first marked position of each example."""
    marked = np.flatnonzero(is_marked.cpu().numpy())
    first_of_each = marked[np.unique(example_indices[marked], return_index=True)[1]]
    is_first = torch.zeros_like(is_marked)
    is_first[first_of_each] = True
    return is_first
