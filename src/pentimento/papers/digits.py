"""A small NumPy network that learns to compare scikit-learn's digits, one question at a time, and forgets."""

from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits

QUESTIONS = {"parity": (0, 2, 4, 6, 8), "size": (0, 1, 2, 3, 4), "loops": (0, 4, 6, 8, 9), "primes": (2, 3, 5, 7)}
"""Each task shows two digits, and asks whether they are alike in being, or not being, among these. No linear
function of the pixels can answer that, so a linear probe starts near chance, and what it finds later was learned."""

N_EXAMPLES = {"train": 2000, "test": 1000}
WIDTHS = (128, 256, 96)  # The pixels of two images, and then the two hidden layers.
EPOCHS = 15
BATCH_SIZE = 32
LEARNING_RATE = 0.1
WEIGHT_DECAY = 0.0005

Layer = tuple[np.ndarray, np.ndarray]
"""A weight (outputs, inputs) and a bias (outputs,)."""


def record_digits(seed: int = 0) -> dict[str, np.ndarray]:
    """Train on each question in turn, and return the run under the keys of the `.npz` format.

    The network has two layers of ReLUs and a head for each task, and is trained by SGD with weight decay.
    """
    rng = np.random.default_rng(seed)
    pixels, digits = load_digits(return_X_y=True)
    test_rows, train_rows = np.split(rng.permutation(len(digits)), [len(digits) // 3])
    image_rows = {"train": train_rows, "test": test_rows}
    body = [_draw_layer(rng, *shape) for shape in pairwise(WIDTHS)]
    run: dict[str, np.ndarray] = {}
    inputs = {}
    for name, members in QUESTIONS.items():
        for split, n_examples in N_EXAMPLES.items():
            pairs = rng.choice(image_rows[split], (n_examples, 2))
            inputs[name, split] = pixels[pairs].reshape(n_examples, -1) / 16 - 0.3  # Roughly centred.
            n_members = np.isin(digits[pairs], members).sum(1)
            run[f"{name}/labels_{split}"] = np.where(n_members == 1, "unlike", "alike")

    def record(phase: int) -> None:
        for (name, split), task_inputs in inputs.items():
            run[f"{name}/{phase}/{split}"] = _compute_activations(body, task_inputs)[-1].astype(np.float32)

    record(0)
    for phase, name in enumerate(QUESTIONS, 1):
        classes, targets = np.unique(run[f"{name}/labels_train"], return_inverse=True)
        head = _draw_layer(rng, WIDTHS[-1], len(classes))
        for _ in range(EPOCHS):
            for batch in np.array_split(rng.permutation(len(targets)), len(targets) // BATCH_SIZE):
                _take_sgd_step([*body, head], inputs[name, "train"][batch], targets[batch])
        run |= {f"{name}/onset": np.array(phase), f"{name}/classes": classes}
        run |= {f"{name}/weight": head[0], f"{name}/bias": head[1]}
        record(phase)
    return run


def _draw_layer(rng: np.random.Generator, inputs: int, outputs: int) -> Layer:
    return rng.normal(0, np.sqrt(2 / inputs), (outputs, inputs)), np.zeros(outputs)


def _compute_activations(body: list[Layer], inputs: np.ndarray) -> list[np.ndarray]:
    values = [inputs]
    for weight, bias in body:
        values.append(np.maximum(values[-1] @ weight.T + bias, 0))
    return values


def _take_sgd_step(layers: list[Layer], inputs: np.ndarray, targets: np.ndarray) -> None:
    """Take one step of SGD on the cross-entropy, in place."""
    values = _compute_activations(layers[:-1], inputs)
    head_weight, head_bias = layers[-1]
    logits = values[-1] @ head_weight.T + head_bias
    # The gradient with respect to the logits is the softmax less the one-hot target.
    error = np.exp(logits - logits.max(1, keepdims=True))
    error /= error.sum(1, keepdims=True)
    error[np.arange(len(targets)), targets] -= 1
    for (weight, bias), below in zip(reversed(layers), reversed(values), strict=True):
        gradient = error.T @ below / len(targets)
        error_below = (error @ weight) * (below > 0)
        weight -= LEARNING_RATE * (gradient + WEIGHT_DECAY * weight)
        bias -= LEARNING_RATE * error.mean(0)
        error = error_below
