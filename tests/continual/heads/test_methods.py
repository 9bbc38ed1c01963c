"""The checks that every repair method passes, under the tracker."""

import copy
from functools import partial

import numpy as np
import pytest
from planted import rotation, sequence

from benchmarks.rivals import Dpcr, NearestMean, StoredProbe, ldc, sdc
from pentimento.continual.heads.drift_compensation import DriftCompensation
from pentimento.continual.heads.method import CurrentData, OnsetData
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.score import score_at_last_phase
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.runs.sources import open_runs

METHODS = {
    "ours": DriftCompensation(),
    "nearest mean": NearestMean(),
    "LDC": NearestMean(partial(ldc, ridge=0.001)),
    "SDC": NearestMean(partial(sdc, width=0.3)),
    "stored probe": StoredProbe(0.01),
    "DPCR": Dpcr(0.1),
}
ACROSS = rotation(12, 100)[0]  # Towards the first class of the first task.
RUN = open_runs(sequence(lambda x, phase: x + 3 * phase * ACROSS))[0][0]


@pytest.fixture(params=METHODS)
def method(request):
    return METHODS[request.param]


def step(tracker, number):
    """Learn task `number` of the run, as a training loop would."""
    task = RUN.learned[number]
    before, after = (RUN.features(task, phase, "train") for phase in (task.onset - 1, task.onset))
    if number:
        stored = {
            old.name: RUN.features(old, task.onset, "train", tracker.get_exemplar_rows(old.name))
            for old in RUN.learned[:number]
        }
        tracker.advance(CurrentData(before, after, task.targets["train"]), stored)
    tracker.learn(task.name, OnsetData(task.objective, after, task.targets["train"], RUN.head(task, task.onset)))


def test_stored_examples_win_back_much_of_a_shift(method):
    readouts = OnlineRun(RUN).follow(Tracker(10, method)).readouts()
    first = RUN.learned[0]
    assert (
        score_at_last_phase(RUN, first, readouts["t0"])
        > score_at_last_phase(RUN, first, RUN.head(first, first.onset)) + 0.25
    )


@pytest.mark.parametrize("exemplars", [0, 3])
def test_a_state_saved_without_pickle_carries_on_the_same(method, exemplars, tmp_path):
    whole = Tracker(exemplars, method)
    step(whole, 0), step(whole, 1)
    for name, state in whole.state.items():
        np.savez(tmp_path / name, **state)
    state = {name: dict(np.load(tmp_path / f"{name}.npz", allow_pickle=False)) for name in whole.state}
    resumed = Tracker(exemplars, method, state)
    step(whole, 2), step(resumed, 2)
    np.testing.assert_equal(
        *({name: vars(head) for name, head in each.readouts().items()} for each in (whole, resumed))
    )


def test_an_earlier_state_is_left_as_it_was(method):
    tracker = Tracker(3, method)
    step(tracker, 0)
    held, kept = tracker.state["t0"], copy.deepcopy(tracker.state["t0"])
    step(tracker, 1), tracker.readouts()
    np.testing.assert_equal(held, kept)


@pytest.mark.parametrize("exemplars", [0, 3])
def test_trackers_that_share_each_phases_work_end_as_they_would_alone(method, exemplars):
    together = [Tracker(count, method) for count in (20, 0, 3)]
    OnlineRun(RUN).follow_together(together)
    (shared,) = [tracker for tracker in together if tracker.exemplars == exemplars]
    alone = OnlineRun(RUN).follow(Tracker(exemplars, method))
    np.testing.assert_equal(shared.state, alone.state)
