"""What the diagnosis of trials finds in planted codes."""

import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.spatial.distance import pdist
from simulated_trials import cloud, ring, rotation, trials
from sklearn.model_selection import StratifiedKFold

from pentimento.cli.recordings import run
from pentimento.core.results import load_result, warnings_of
from pentimento.diagnosis.procrustes import align
from pentimento.linear.gaussian import class_means
from pentimento.objectives import CLASSIFICATION
from pentimento.recordings import diagnose_trials
from pentimento.recordings.decode import geometry_p

RING = ring(neurons=20, radius=10)


def diagnose(table, **options):
    return diagnose_trials(table, phase_column="day", label_column="stimulus", **options)


def final(*codes, **options):
    return diagnose(trials(codes, **options)).final_split.to_series()


def arrays(table, day):
    rows = table[table.day == day]
    return rows.iloc[:, 2:].to_numpy(), rows.stimulus.to_numpy()


def test_a_stable_code_loses_nothing():
    assert final(RING, RING).abs().max() < 0.08


def test_a_turned_shifted_code_is_rigid():
    split = final(RING, RING @ rotation(20, 1) + 5)
    assert split.lost > 0.7
    assert split.rigid > 0.85 * split.lost
    assert split.rigid + split.deformation + split.forgotten == pytest.approx(split.lost)
    assert split.rigid + split.deformation == pytest.approx(split.misalignment)


def test_a_stretched_code_is_deformed():
    along = rotation(20, 0)[0]
    split = final(RING, RING + 4 * np.outer(RING @ along, along))
    assert split.deformation > 0.25
    assert split.rigid < 0.1


def test_a_vanished_code_is_forgotten():
    split = final(RING, 0 * RING)
    assert split.forgotten > 0.7
    assert abs(split.misalignment) < 0.08


def test_the_trap_is_real_and_avoided():
    table = trials([cloud(radius=4), cloud(radius=4, seed=1)], repeats=40)
    (one, labels), (two, later) = arrays(table, 1), arrays(table, 2)
    naive = align(class_means(two[:240], later[:240]), class_means(one, labels))
    assert np.mean(CLASSIFICATION.fit_probe(one, labels).predict(naive(two[240:])) == later[240:]) > 0.8

    result = diagnose(table)
    split = result.final_split.to_series()
    assert split[["rigid", "deformation"]].isna().all()
    assert split.misalignment > 0.7
    assert "only as their sum" in warnings_of(result)[0]


@pytest.mark.parametrize(("stimuli", "neurons"), [(2, 5), (4, 3), (6, 2), (12, 10)])
def test_an_unrelated_code_is_never_rigid(stimuli, neurons):
    for seed in range(2):
        circle, rng = ring(stimuli, neurons, 12, seed), np.random.default_rng(seed)
        codes = [
            circle,
            cloud(stimuli, neurons, 12, seed),
            circle[rng.permutation(stimuli)] @ rotation(neurons, 9),
        ]
        result = diagnose(trials(codes, repeats=9, seed=seed), blocks=3)
        assert not ((result.procrustes - result.continual).mean("block") > 0.1).any()


def test_the_null_equals_a_count_over_all_matchings():
    rng = np.random.default_rng(0)
    first = rng.normal(size=(6, 3))
    later = first + rng.normal(size=(6, 3))
    scores = [np.corrcoef(pdist(first), pdist(later[list(p)]))[0, 1] for p in itertools.permutations(range(6))]
    assert geometry_p(first, later, rng) == pytest.approx(np.mean(np.array(scores) >= scores[0]), abs=0.03)


def test_blocks_are_scikit_learns_unshuffled_folds():
    table = trials([cloud(3, 6, 1.5), cloud(3, 6, 1.5, seed=1)], repeats=30)
    result = diagnose(table)
    days = [arrays(table, day) for day in (1, 2)]
    order = pd.unique(table.stimulus)
    days = [(x, pd.Categorical(y, order).codes) for x, y in days]
    days = [(x[np.argsort(y, kind="stable")], np.sort(y)) for x, y in days]
    for block, (train, test) in enumerate(StratifiedKFold(5).split(*days[0])):
        x, y = days[1]
        for curve, (features, labels) in zip(("continual", "diagnostic"), days, strict=True):
            expected = np.mean(CLASSIFICATION.fit_probe(features[train], labels[train]).predict(x[test]) == y[test])
            assert result[curve][0, 1, block] == expected


def test_slow_noise_does_not_pass_for_a_code():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(lfilter([1], [1, -0.8], rng.normal(size=(800, 60)), axis=0)).add_prefix("n")
    table = table.assign(day=np.repeat([1, 2], 400), stimulus=np.tile(np.repeat([0, 1, 2, 3], 10), 20))
    blocked = diagnose(table)
    assert blocked.diagnostic.mean() < 0.35
    assert diagnose(table.sample(frac=1, random_state=0)).diagnostic.mean() > 0.5
    assert any("long runs" in warning for warning in warnings_of(blocked))


def test_more_trials_and_neurons_on_the_first_day_are_not_forgetting():
    code = cloud(4, 60, 3)
    first, second = trials([code], repeats=200), trials([code[:, :30]], repeats=30, days=[2], seed=1)
    result = diagnose(pd.concat([first, second]))
    assert (result.trials.item(), result.neurons.item()) == (120, 30)
    assert result.recorded_neurons.values.tolist() == [[60, 30]]
    assert abs(result.final_split.sel(part="forgotten")) < 0.1
    assert warnings_of(result)[0].startswith("30 of 60 neurons are missing on some days")


def test_animals_are_decoded_apart_and_reported(tmp_path, capsys):
    one = trials([cloud(3, 6, 4), cloud(3, 6, 4, 1), cloud(3, 6, 4, 2)], repeats=10, days=[1, 2, 10])
    two = trials([cloud(2, 4, 4)] * 2, repeats=10, days=[3, 4])
    table = pd.concat([one.assign(mouse="<b>$a_$"), two.assign(mouse="=b")])
    table.assign(speed=np.arange(len(table)) % 7).to_csv(tmp_path / "trials.csv", index=False)
    options = {"phase_column": "day", "label_column": "stimulus", "group_column": "mouse", "seed": 0}
    run([tmp_path / "trials.csv"], **options, ignore_columns=["speed"], out=tmp_path, as_json=True)

    found = json.loads(capsys.readouterr().out)
    assert [record["phase"] for record in found["records"]] == [1, 2, 10, 3, 4]
    alone = [diagnose(each) for each in (one, two)]
    for name in ("final", "mean"):
        lost = np.mean([each[f"{name}_split"].sel(part="lost") for each in alone])
        assert found[name] == {
            "lost": pytest.approx(lost),
            "rigid": None,
            "deformation": None,
            "forgotten": pytest.approx(lost - found["misalignment"][name]),
        }
    assert found["neurons"]["=b"] == ["n0", "n1", "n2", "n3"]
    assert found["other_columns"]["=b"]["speed"] == "was ignored"
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page
    assert "n0 to n5" in page
    assert "'=b" in (tmp_path / "result.csv").read_text()
    assert load_result(tmp_path / "result.nc").day.values.tolist() == [["1", "2", "10"], ["3", "4", ""]]

    run([tmp_path / "trials.csv"], **options, ignore_columns=None, out=None, as_json=False)
    printed = capsys.readouterr()
    assert "n0 to n5, speed" in printed.out
    assert "names suggest otherwise: 'speed'" in printed.err


def test_the_example_finds_what_it_planted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(str(Path(__file__).parents[2] / "examples/recordings.py"))["result"]
    split = result.final_split.to_series()
    assert split.rigid > split.forgotten > 0.1 > split.deformation
    assert "rigid change and" in (tmp_path / "recordings.html").read_text()
