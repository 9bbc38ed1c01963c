"""A small NumPy network that learns to compare scikit-learn's digits, one question at a time, and forgets."""

from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits

QUESTIONS = {"parity": (0, 2, 4, 6, 8), "size": (0, 1, 2, 3, 4), "loops": (0, 4, 6, 8, 9), "primes": (2, 3, 5, 7)}
"""Each task shows two digits, and asks whether they are alike in being, or not being, among these. No linear
readout of the pixels can tell, so a probe starts near chance and what it finds later was learned."""

EXAMPLES = {"train": 2000, "test": 1000}
WIDTHS = (128, 256, 96)
EPOCHS, BATCH, RATE, DECAY = 15, 32, 0.1, 0.0005


def record_digits(seed: int = 0) -> dict[str, np.ndarray]:
    """Train on each question in turn, and return the run under the keys of the `.npz` format.

    The network has two layers of ReLUs and a head for each task, and is trained by SGD with weight decay.
    """
    rng = np.random.default_rng(seed)
    pixels, digits = load_digits(return_X_y=True)
    images = dict(zip(("test", "train"), np.split(rng.permutation(len(digits)), [len(digits) // 3]), strict=True))
    body = [_layer(rng, *shape) for shape in pairwise(WIDTHS)]
    run: dict[str, np.ndarray] = {}
    inputs = {}
    for name, chosen in QUESTIONS.items():
        for split, count in EXAMPLES.items():
            pairs = rng.choice(images[split], (count, 2))
            inputs[name, split] = pixels[pairs].reshape(count, -1) / 16 - 0.3
            run[f"{name}/labels_{split}"] = np.where(np.isin(digits[pairs], chosen).sum(1) == 1, "unlike", "alike")

    def record(phase: int) -> None:
        for (name, split), shown in inputs.items():
            run[f"{name}/{phase}/{split}"] = _activations(body, shown)[-1].astype(np.float32)

    record(0)
    for phase, name in enumerate(QUESTIONS, 1):
        classes, targets = np.unique(run[f"{name}/labels_train"], return_inverse=True)
        head = _layer(rng, WIDTHS[-1], len(classes))
        for _ in range(EPOCHS):
            for batch in np.array_split(rng.permutation(len(targets)), len(targets) // BATCH):
                _step([*body, head], inputs[name, "train"][batch], targets[batch])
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
