"""The measurements on one task, phase by phase. Only its onset and one other phase are in memory at a time."""

from dataclasses import dataclass, field

import numpy as np

from pentimento.diagnosis.cloud import Cloud
from pentimento.diagnosis.geometry import class_means, shared_plane
from pentimento.diagnosis.importance import unit_importance
from pentimento.diagnosis.probe import fit_probe
from pentimento.diagnosis.procrustes import align
from pentimento.diagnosis.readout import Readout
from pentimento.diagnosis.run import Run, Task
from pentimento.diagnosis.settings import Settings

CURVES = ("live", "continual", "procrustes", "diagnostic")


@dataclass
class Measured:
    """What was found for one task. Keys are (name, phase)."""

    correct: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)  # (test examples,) of bool
    values: dict[tuple[str, int], float] = field(default_factory=dict)
    plane: dict[int, np.ndarray] = field(default_factory=dict)  # phase: (classes, 2)
    importance: np.ndarray | None = None
    stand_in: bool = False
    warnings: list[str] = field(default_factory=list)


def measure_task(run: Run, task: Task, settings: Settings, shared: bool) -> Measured:
    """Score every readout of `task` at every phase. Test features are only ever predicted from.

    With a `shared` head, the continual and Procrustes readouts choose among the task's own classes.
    """
    found, means = Measured(), {}
    train_labels, test_labels = task.labels["train"], task.labels["test"]
    onset: Cloud | None = None
    for phase in task.phases:
        train, test = run.both_splits(task, phase)
        cloud = Cloud(train)
        probe = fit_probe(cloud, train_labels, seed=settings.seed)
        predictions = {"diagnostic": probe.predict(test)}
        found.values["probe_strength", phase] = probe.strength
        if not probe.converged:
            found.warnings.append(f"The probe for '{task.name}/{phase}/train' did not converge.")
        if phase == task.onset:
            given = run.head(task, phase)
            live: Readout = given or probe
            head = live.only(task.classes) if shared else live
            onset, found.stand_in = cloud, given is None
            found.importance = unit_importance(head, test, test_labels)
            found.values["cka", phase], found.values["procrustes_distance", phase] = 1.0, 0.0
            predictions["procrustes"] = head.predict(test)
        elif onset is not None:
            alignment = align(cloud, onset, scaling=settings.scaling)
            found.values["cka", phase], found.values["procrustes_distance", phase] = (
                alignment.cka,
                alignment.distance,
            )
            predictions["procrustes"] = head.predict(alignment(test))
            found.warnings += _cautions(task, onset, cloud)
        if onset is not None:
            live = run.head(task, phase) or live
            predictions |= {"live": live.predict(test), "continual": head.predict(test)}
            if shared:
                seen = [other.classes for other in run.learned if other.onset <= phase]  # type: ignore[operator]
                predictions["live_seen"] = live.only(np.concatenate(seen)).predict(test)
                predictions["live_within"] = live.only(task.classes).predict(test)
            means[phase] = class_means(train, train_labels)
        found.correct |= {(curve, phase): predicted == test_labels for curve, predicted in predictions.items()}
        del cloud, train, test
    if means:
        found.plane = dict(zip(means, shared_plane(list(means.values())), strict=True))
    return found


def _cautions(task: Task, onset: Cloud, now: Cloud) -> list[str]:
    cautions = []
    if onset.wide or now.wide:
        cautions.append(
            f"Task '{task.name}' has fewer training examples ({now.examples}) than it takes to fix a rotation of its "
            "features, so the rigid share is not identified. Trust the sum of rigid and deformation."
        )
    if now.units != onset.units:
        cautions.append(
            f"The width of task '{task.name}' changes from {onset.units} to {now.units}. Its old head is applied as "
            "if units were added or removed at the end. Procrustes and diagnostic accuracy do not rely on that."
        )
    return cautions
