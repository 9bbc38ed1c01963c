"""For each objective, how to make its targets and how scikit-learn scores them; and planted runs made from that."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from planted import rotation
from sklearn import metrics

from pentimento.common.objectives.regression import Regression
from pentimento.common.terms import Terms

HEAD = 3 * np.eye(4, 12)
RARITY = np.array([1.0, 0, -2, -4])


class Example(NamedTuple):
    """`targets(logits, rng)` draws targets for which `logits + bias` is the right answer."""

    name: str
    targets: Callable
    score: Callable
    bias: np.ndarray = np.zeros(4)


class LowerIsBetter(Regression):
    """An objective that is not part of the product, whose score falls as a model gets better."""

    terms = Terms(
        objective="absoluteerror", unit="absolute error", group="quintile", loss="squared error", higher_is_better=False
    )

    def compute_statistics(self, readout, features, targets):
        return np.abs(self.outputs(readout, features, targets) - targets).mean(1) / 3

    def summarise(self, means):
        return means


def noisy(logits, rng):
    return logits + 0.7 * rng.normal(size=logits.shape)


EXAMPLES = {
    example.name: example
    for example in (
        Example(
            "classification",
            lambda logits, rng: (logits + rng.gumbel(size=logits.shape)).argmax(1),
            lambda truth, logits: metrics.accuracy_score(truth, logits.argmax(1)),
        ),
        Example(
            "balanced",
            lambda logits, rng: (logits + RARITY / 8 + rng.gumbel(size=logits.shape)).argmax(1),
            lambda truth, logits: metrics.balanced_accuracy_score(truth, logits.argmax(1)),
        ),
        Example("regression", noisy, metrics.r2_score),
        Example(
            "multilabel",
            lambda logits, rng: (logits + RARITY + rng.logistic(size=logits.shape) > 0).astype(int),
            lambda truth, logits: np.mean(list(map(metrics.matthews_corrcoef, truth.T, logits.T > 0))),
            RARITY,
        ),
        Example("absoluteerror", noisy, lambda truth, logits: metrics.mean_absolute_error(truth, logits) / 3),
    )
}


def task(example, name, rng, train=600, test=600):
    """A task's keys without its onset and features; and those features, of which the head reads the first four."""
    keys = {f"{name}/objective": example.name, f"{name}/weight": HEAD, f"{name}/bias": example.bias}
    features = {"train": rng.normal(size=(train, 12)), "test": rng.normal(size=(test, 12))}
    return keys | {
        f"{name}/labels_{split}": example.targets(x @ HEAD.T, rng) for split, x in features.items()
    }, features


def one_task(example, *changes, seed=0, **sizes):
    """The task `a`, learned in phase 0. Each of `changes` makes a later phase from its features."""
    run, features = task(example, "a", np.random.default_rng(seed), **sizes)
    for phase, change in enumerate([lambda x: x, *changes]):
        run |= {f"a/{phase}/{split}": change(x) for split, x in features.items()}
    return run | {"a/onset": 0}


def drifting(*examples_and_change, seed=0):
    """Three tasks, learned in phases 1 to 3, of one objective or of three. `change(x, phase)` is the drift."""
    *examples, change = examples_and_change
    run, rng = {}, np.random.default_rng(seed)
    for number, example in enumerate(examples * (3 // len(examples))):
        name, onset, frame = f"t{number}", number + 1, rotation(12, 100 + number)
        keys, features = task(example, name, rng)
        run |= {f"{name}/{at}/{split}": change(x @ frame, at) for at in range(4) for split, x in features.items()}
        design = np.column_stack([run[f"{name}/{onset}/train"], np.ones(600)])
        head = np.linalg.lstsq(design, features["train"] @ HEAD.T + example.bias)[0]
        run |= keys | {f"{name}/onset": onset, f"{name}/weight": head[:-1].T, f"{name}/bias": head[-1]}
    return run
