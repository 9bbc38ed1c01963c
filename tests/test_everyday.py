"""Streams, notebooks, experiment trackers and the exported map."""

import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from one_head import OneHeadNet, new_classes
from planted import bend, codes, one_task, rotation, sequence
from scipy.linalg import orthogonal_procrustes

import pentimento

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("head", ["head", None])
def test_a_stream_is_recorded_by_snapshots_alone(head, tmp_path):
    model, scores = OneHeadNet("fixed"), []
    recorder = pentimento.Recorder(model, tmp_path, layers="body")
    for task in range(2):
        recorder.watch(task, new_classes(task), new_classes(task, 1), head=head)
    with pytest.raises(pentimento.InputError, match=r"no snapshot\(\)"):
        pentimento.diagnose(recorder)
    for task in range(3):
        model.learn(*new_classes(task))
        recorder.snapshot()
        scores.append(model.accuracy([new_classes(0, 1)]))
    result = pentimento.diagnose(recorder, resamples=20, onsets="best" if head else {0: 1, 1: 1}).squeeze()
    assert result["onset"].values.tolist() == [1, 2 if head else 1]
    assert "repair_in_stream" in codes(result)
    if head:
        np.testing.assert_allclose(result["live"].sel(task="0", phase=[1, 2, 3]), scores)


def test_a_snapshot_before_the_first_task_gives_no_task_an_onset(tmp_path):
    model, built = OneHeadNet("fixed"), {}
    recorder = pentimento.Recorder(model, tmp_path, layers="body")
    for task, head in enumerate(["head", "head", lambda: built["later"]]):
        recorder.watch(task, new_classes(task), new_classes(task, 1), head=head)
    recorder.snapshot()
    for task in range(2):
        with recorder.task(task, None, None):
            model.learn(*new_classes(task))
    np.testing.assert_array_equal(pentimento.diagnose(recorder, repair=False, resamples=20)["onset"], [[2, 3, np.nan]])


def test_a_notebook_shows_a_whole_result_and_leaves_other_datasets_alone():
    result = pentimento.diagnose(one_task(lambda x: -x, name="<b>a"), resamples=20)
    html = result._repr_mimebundle_(include=None, exclude=None)["text/html"]
    assert html.index("Earlier tasks lost") < html.index("data:image/png") < html.index("The dataset")
    assert "<b>a" not in html
    assert type(result) is xr.Dataset
    for other in (result.isel(task=0), result.isel(phase=[0]), result[["live"]], xr.Dataset()):
        assert other._repr_mimebundle_() == {}


RESULTS = {
    **{file.name: lambda file=file: pentimento.load_result(file) for file in STORED.glob("*.nc")},
    "repair": lambda: pentimento.realign(sequence(), shared_head=True, same_classes=False),
    "simulation": lambda: pentimento.simulate(pentimento.Experiment(time=1), sweep={"similarity": [0, 1]}, seeds=2),
}


@pytest.mark.parametrize("name", sorted(RESULTS))
def test_every_result_gives_a_flat_dictionary_and_shows_itself(name):
    found = pentimento.summary(result := RESULTS[name]())
    assert 3 < len(found) < 100
    assert all(re.fullmatch(r"[\w./-]+", key) and type(each) is float and each == each for key, each in found.items())
    assert "data:image/png" in result._repr_mimebundle_()["text/html"]


def test_the_flat_dictionary_has_the_results_own_numbers():
    result = pentimento.diagnose(sequence(bend), resamples=20)
    found = pentimento.summary(result)
    assert found["final_split/rigid_low"] == result["final_split_low"].sel(part="rigid")
    assert found["repaired/5"] == result["repaired"].sel(exemplars=5)


def test_the_map_is_scipys_and_gives_the_diagnosis_its_score():
    run = one_task(lambda x: bend(x, 0))
    mapped, (onset, now) = pentimento.procrustes_map(run, "a"), (run[f"a/{phase}/train"] for phase in (0, 1))
    np.testing.assert_allclose(mapped.rotation, orthogonal_procrustes(now - now.mean(0), onset - onset.mean(0))[0])
    right = (mapped(run["a/1/test"]) @ run["a/weight"].T).argmax(1) == run["a/labels_test"]
    assert right.mean() == pentimento.diagnose(run, repair=False, resamples=20)["procrustes"].sel(phase=1).item()


def test_the_map_takes_new_points_from_a_wider_layer_and_refuses_others():
    def widen(x):
        return 2 * x @ rotation(15)[:12] + 1

    run, points = one_task(widen), np.random.default_rng(0).normal(size=(2, 5, 12))
    np.testing.assert_allclose(pentimento.procrustes_map(run, "a")(widen(points)), points, atol=1e-6)
    for wrong, message in (
        (lambda: pentimento.procrustes_map(run, "a")(points), "15 units"),
        (lambda: pentimento.procrustes_map(run, "b"), "no learned task"),
        (lambda: pentimento.procrustes_map(run, "a", phase=4), "no phase 4"),
    ):
        with pytest.raises(pentimento.InputError, match=message):
            wrong()
