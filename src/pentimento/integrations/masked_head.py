"""Find the linear map behind a model's logits, when some of them are masked or padded."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import nn

from pentimento.common.pytorch.state import inspection_mode

# Logits that are computed again from the same weights differ by rounding. This is both relative and absolute.
_TOLERANCE = 1e-3


def extract_masked_head(
    model: nn.Module, classifier: nn.Module, run_model: Callable[[], object]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Extract the weight and bias that give the model's logits from the input of its classifier.

    They are those of the last `nn.Linear` to run in the classifier. A logit that is then overwritten by a constant gets
    a row of zeros, and that constant as its bias. Avalanche sets inactive logits to −1000, and pads narrow heads with
    zeros, which can win the argmax and so count in its accuracy.

    Args:
        model: The whole model. It is left as it was.
        classifier: The module of `model` that turns features into logits.
        run_model: Runs the model on one batch, and returns its logits.

    Returns:
        The weight (classes, features) and the bias (classes,), or None if no linear map gives the logits.
    """
    with inspection_mode(model):
        logits, calls = _run_and_record_inputs(classifier, run_model)
        if not calls or not isinstance(logits, torch.Tensor) or logits.ndim != 2:
            return None
        _, features = calls[0]
        linear, _ = calls[-1]
        if not isinstance(linear, nn.Linear) or features.shape[1:] != (linear.in_features,):
            return None

        weight, bias = _pad_to_logits(linear, logits)
        is_constant = (logits == logits[0]).all(0)
        is_reproduced = _is_close(features @ weight.T + bias, logits).all(0)
        is_masked = is_constant & ~is_reproduced
        if is_masked.all():
            return None
        weight[is_masked] = 0
        bias[is_masked] = logits[0, is_masked]

        # Log-probabilities are compared, because a model may end in a log-softmax.
        rebuilt_logits = features @ weight.T + bias
        if not _is_close(rebuilt_logits.log_softmax(1), logits.log_softmax(1)).all():
            return None
    return weight, bias


def _run_and_record_inputs(
    classifier: nn.Module, run_model: Callable[[], object]
) -> tuple[object, list[tuple[nn.Module, torch.Tensor]]]:
    """Run the model. Return its output, and each call of the classifier or its linear layers with the call's input."""
    calls: list[tuple[nn.Module, torch.Tensor]] = []

    def record_input(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        calls.append((module, inputs[0]))

    with ExitStack() as hooks:
        for module in classifier.modules():
            if module is classifier or isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(record_input))
        output = run_model()
    return output, calls


def _pad_to_logits(linear: nn.Linear, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Copy a layer's weight and bias, cut or padded with zeros to one row for each column of `logits`."""
    n_classes = logits.shape[1]
    n_rows = min(linear.out_features, n_classes)
    weight = logits.new_zeros(n_classes, linear.in_features)
    bias = logits.new_zeros(n_classes)
    weight[:n_rows] = linear.weight[:n_rows]
    if linear.bias is not None:
        bias[:n_rows] = linear.bias[:n_rows]
    return weight, bias


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return torch.isclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
