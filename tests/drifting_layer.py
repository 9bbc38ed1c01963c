"""A simulated hidden layer that drifts in the ways that real ones do, each of which can be set apart."""

import numpy as np
from scipy.linalg import expm


def drifting_layer(
    seed,
    *,
    tasks=2,
    classes=4,
    units=30,
    train=400,
    apart=3.0,
    spectrum=0.0,
    modes=1,
    own_place=0.0,
    turn=0.5,
    threshold=None,
    noise=0.0,
    amplify=0.0,
    unseen=0.0,
    objective="classification",
):
    """A run in which task k is learned in phase k. There are no heads, so probes stand in.

    Args:
        apart: The length of the class means.
        spectrum: The n-th direction has n^−spectrum times the size of the first.
        modes: How many clusters each class is made of.
        own_place: How far each task's examples lie from the others'.
        turn: The angle by which each phase turns the pre-activations.
        threshold: If given, units are rectified below it.
        noise: What each phase adds to each example's features.
        amplify: How much more the clearest examples of the task being learned show their class afterwards.
        unseen: A further turn of the old tasks alone, which the current task's data does not show.
    """
    rng, run = np.random.default_rng(seed), {}

    def turning(angle):
        skew = rng.normal(size=(units, units))
        return expm(angle * (skew - skew.T) / np.sqrt(2 * units))

    sizes, turns = np.arange(1, units + 1) ** -spectrum, [turning(turn) for _ in range(tasks)]
    for task in range(tasks):
        means = apart * rng.normal(size=(classes, modes, units)) / np.sqrt(units)
        labels = np.r_[np.arange(train), np.arange(1000)] % classes
        centres = means[labels, rng.integers(modes, size=len(labels))]
        inputs = centres + rng.normal(size=centres.shape)
        evidence = ((inputs - centres) * centres).sum(1, keepdims=True) / apart
        inputs = (inputs + own_place * rng.normal(size=units)) * sizes
        for phase in range(tasks):
            inputs = inputs + (phase == task > 0) * amplify * evidence.clip(min=0) * centres * sizes
            inputs = inputs @ turns[phase] @ turning(unseen * (phase > task))
            inputs = inputs + noise * (phase > 0) * rng.normal(size=inputs.shape)
            features = inputs if threshold is None else np.maximum(inputs - threshold * inputs.std(), 0)
            run |= {f"{task}/{phase}/train": features[:train], f"{task}/{phase}/test": features[train:]}
        targets = labels if objective == "classification" else np.eye(classes)[labels]
        run |= {f"{task}/labels_train": targets[:train], f"{task}/labels_test": targets[train:]}
        run |= {f"{task}/onset": task, f"{task}/objective": objective}
    return run
