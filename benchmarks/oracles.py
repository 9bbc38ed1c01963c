"""Oracle baselines for head repair. They see the old tasks' data, and so show which approximation costs the most."""

import numpy as np

from pentimento.continual.heads.method import CurrentData, OnsetData
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.tracker import Tracker

MAX_EXAMPLES = 10_000


def true_drift(budget: OnlineRun) -> Tracker:
    """Fit each phase's drift on a sample of the old tasks' own examples, instead of the current task's."""
    run = budget.run
    tracker = Tracker()
    for index, task in enumerate(run.learned):
        old_tasks = run.learned[:index]
        if old_tasks:
            before = np.concatenate([run.features(old, old_tasks[-1].onset, "train") for old in old_tasks])
            after = np.concatenate([run.features(old, task.onset, "train") for old in old_tasks])
            rows = np.random.default_rng(0).permutation(len(before))[:MAX_EXAMPLES]
            tracker.advance(CurrentData(before[rows], after[rows]), {})
        features = run.features(task, task.onset, "train")
        head = budget.get_onset_head(task)
        tracker.learn(task.name, OnsetData(task.objective, features, task.targets["train"], head))
    return tracker


def true_statistics(budget: OnlineRun) -> Tracker:
    """Measure the means and covariances at the last phase, and use a linear probe as each task's head."""
    run = budget.run
    tracker = Tracker()
    for task in run.learned:
        features = run.features(task, run.phases[-1], "train")
        targets = task.targets["train"]
        probe = task.objective.probe(features, targets)
        tracker.learn(task.name, OnsetData(task.objective, features, targets, probe))
    return tracker
