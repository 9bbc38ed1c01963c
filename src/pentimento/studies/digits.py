"""A small NumPy network that learns scikit-learn's digits two classes at a time, and forgets."""

from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits

PAIRS = ((3, 8), (4, 9), (1, 7), (5, 6), (0, 2))
WIDTHS = (64, 48, 24)
EPOCHS, BATCH, RATE, DECAY = 60, 32, 0.1, 0.01


def record_digits(seed: int = 0) -> dict[str, np.ndarray]:
    """Train on each pair of digits in turn, and return the run under the keys of the `.npz` format.

    The network is 64-48-24 with ReLUs and a head for each task, trained by SGD with weight decay.
    """
    rng = np.random.default_rng(seed)
    pixels, digits = load_digits(return_X_y=True)
    pixels = pixels / 16 - 0.3
    body = [_layer(rng, *shape) for shape in pairwise(WIDTHS)]
    run: dict[str, np.ndarray] = {}
    tasks = {}
    for pair in PAIRS:
        rows = rng.permutation(np.flatnonzero(np.isin(digits, pair)))
        tasks[f"{pair[0]} or {pair[1]}"] = dict(zip(("test", "train"), np.split(rows, [len(rows) // 3]), strict=True))

    def record(phase: int) -> None:
        for name, splits in tasks.items():
            for split, rows in splits.items():
                run[f"{name}/labels_{split}"] = digits[rows]
                run[f"{name}/{phase}/{split}"] = _activations(body, pixels[rows])[-1]

    record(0)
    for phase, (name, splits) in enumerate(tasks.items(), 1):
        classes, targets = np.unique(digits[splits["train"]], return_inverse=True)
        head = _layer(rng, WIDTHS[-1], len(classes))
        for _ in range(EPOCHS):
            for batch in np.array_split(rng.permutation(len(targets)), len(targets) // BATCH):
                _step([*body, head], pixels[splits["train"][batch]], targets[batch])
        run |= {f"{name}/onset": np.array(phase), f"{name}/classes": classes}
        run |= {f"{name}/weight": head[0], f"{name}/bias": head[1]}
        record(phase)
    return run


Layer = tuple[np.ndarray, np.ndarray]


def _layer(rng: np.random.Generator, inputs: int, outputs: int) -> Layer:
    return rng.normal(0, np.sqrt(2 / inputs), (outputs, inputs)), np.zeros(outputs)


def _activations(body: list[Layer], inputs: np.ndarray) -> list[np.ndarray]:
    values = [inputs]
    for weight, bias in body:
        values.append(np.maximum(values[-1] @ weight.T + bias, 0))
    return values


def _step(layers: list[Layer], inputs: np.ndarray, targets: np.ndarray) -> None:
    """One step of SGD on the cross-entropy, in place."""
    values = _activations(layers[:-1], inputs)
    logits = values[-1] @ layers[-1][0].T + layers[-1][1]
    error = np.exp(logits - logits.max(1, keepdims=True))
    error /= error.sum(1, keepdims=True)
    error[np.arange(len(targets)), targets] -= 1
    for (weight, bias), below in zip(reversed(layers), reversed(values), strict=True):
        gradient, error_below = error.T @ below / len(targets), (error @ weight) * (below > 0)
        weight -= RATE * (gradient + DECAY * weight)
        bias -= RATE * error.mean(0)
        error = error_below
