"""Trackers that are told what no repair can know, to show where the rest of the gap lies."""

import numpy as np

from pentimento.continual.heads.method import CurrentData, OnsetData
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.tracker import Tracker

MAX_EXAMPLES = 10_000


def true_drift(budget: OnlineRun) -> Tracker:
    """Each phase's map is fitted on a sample of the old tasks' own examples, and not on the current task's."""
    run, tracker = budget.run, Tracker()
    for at, task in enumerate(run.learned):
        if old := run.learned[:at]:
            sides = ([run.features(each, phase, "train") for each in old] for phase in (old[-1].onset, task.onset))
            before, after = map(np.concatenate, sides)
            rows = np.random.default_rng(0).permutation(len(before))[:MAX_EXAMPLES]
            tracker.advance(CurrentData(before[rows], after[rows]), {})
        now = run.features(task, task.onset, "train")
        tracker.learn(task.name, OnsetData(task.objective, now, task.targets["train"], budget.get_onset_head(task)))
    return tracker


def true_statistics(budget: OnlineRun) -> Tracker:
    """The means and covariances are measured at the last phase, and a probe is each task's head."""
    run, tracker = budget.run, Tracker()
    for task in run.learned:
        now, targets = run.features(task, run.phases[-1], "train"), task.targets["train"]
        tracker.learn(task.name, OnsetData(task.objective, now, targets, task.objective.probe(now, targets)))
    return tracker
