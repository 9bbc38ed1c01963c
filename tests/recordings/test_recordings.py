"""What the diagnosis of trials finds in planted codes."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.spatial.distance import pdist
from simulated_trials import cloud, movement, ring, rotation, trials
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.preprocessing import StandardScaler

from pentimento import diagnose_trials, figures
from pentimento.common.linear.gaussian import class_means
from pentimento.common.linear.procrustes import align
from pentimento.common.objectives import CLASSIFICATION, OBJECTIVES
from pentimento.common.report.kinds import make_report
from pentimento.common.results import get_warnings, load_result
from pentimento.recordings.alignment import run_mantel_test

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
    assert "too few or too unrelated to fit a rotation" in make_report(result).answer()[2]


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
    assert run_mantel_test(first, later, rng) == pytest.approx(np.mean(np.array(scores) >= scores[0]), abs=0.03)


def test_blocks_are_scikit_learns_unshuffled_folds():
    table = trials([cloud(3, 6, 1.5), cloud(3, 6, 1.5, seed=1)], repeats=30)
    result = diagnose(table)
    days = [arrays(table, day) for day in (1, 2)]
    for block, folds in enumerate(zip(*(StratifiedKFold(5).split(*day) for day in days), strict=True)):
        (x, y), test = days[1], folds[1][1]
        for curve, (features, labels), (train, _) in zip(("continual", "diagnostic"), days, folds, strict=True):
            expected = np.mean(CLASSIFICATION.fit_probe(features[train], labels[train]).predict(x[test]) == y[test])
            assert result[curve][0, 1, block] == pytest.approx(expected)


def test_slow_noise_does_not_pass_for_a_code():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(lfilter([1], [1, -0.8], rng.normal(size=(800, 60)), axis=0)).add_prefix("n")
    table = table.assign(day=np.repeat([1, 2], 400), stimulus=np.tile(np.repeat([0, 1, 2, 3], 10), 20))
    blocked = diagnose(table)
    assert blocked.diagnostic.mean() < 0.35
    assert diagnose(table.sample(frac=1, random_state=0)).diagnostic.mean() > 0.5
    assert any("long runs" in warning for warning in get_warnings(blocked))


def test_more_trials_and_neurons_on_the_first_day_are_not_forgetting():
    code = cloud(4, 60, 3)
    first, second = trials([code], repeats=200), trials([code[:, :30]], repeats=30, days=[2], seed=1)
    result = diagnose(pd.concat([first, second]))
    assert (result.trials.item(), result.neurons.item()) == (120, 30)
    assert result.used_trials.values.tolist() == [[800, 120]]
    assert result.recorded_neurons.values.tolist() == [[60, 30]]
    assert abs(result.final_split.sel(part="forgotten")) < 0.1
    assert get_warnings(result)[0].startswith("Some channels are missing on some days")


def test_a_day_with_fewer_trials_has_not_forgotten():
    code, losses, naive = cloud(4, 60, 2.5), [], []
    for seed in range(4):
        days = [trials([code], 100, [1], seed), trials([code], 10, [2], seed + 9)]
        result = diagnose(pd.concat(days), matrix=False)
        losses.append(result.final_split.sel(part="forgotten"))
        naive.append(-result.diagnostic.mean("block").diff("session"))
    assert np.mean(naive) > 0.15
    assert abs(np.mean(losses)) < 0.07


def test_a_day_with_more_of_the_hard_stimuli_has_lost_nothing():
    code = np.array([[0, 0], [0, 0.3], [9, 0]])
    first, second = trials([code], 100), trials([code], 100, [2], seed=1)
    result = diagnose(pd.concat([first, second[(second.stimulus < 2) | (second.index < 30)]]))
    assert result.continual.mean("block").diff("session") < -0.1
    assert abs(result.final_split).max() < 0.07


@pytest.mark.parametrize("code", [RING, cloud(22, 32, 4), cloud(2, 5)], ids=["ring", "cloud", "two"])
def test_the_same_day_twice_has_no_part(code):
    day = trials([code], repeats=4)
    result = diagnose(pd.concat([day, day.assign(day=2)]))
    np.testing.assert_allclose(result.final_split, 0, atol=1e-12)
    assert result.sizes["block"] == 4


@pytest.mark.parametrize("stimuli", [3, 12])
def test_offsets_and_gains_are_found_without_pairing(stimuli):
    day, rng = trials([cloud(stimuli, 30, 5)], repeats=10), np.random.default_rng(0)
    shifted, scaled = day.assign(day=2), day.assign(day=3)
    shifted.iloc[:, 2:] += 8 * rng.normal(size=30)
    scaled.iloc[:, 2:] = (scaled.iloc[:, 2:] + 2) * np.exp(2 * rng.normal(size=30))
    split = diagnose(pd.concat([day, shifted, scaled]), scale_channels=True).split[0].to_pandas()
    assert (split.lost[1:] > 0.15).all()
    np.testing.assert_allclose(split.offset_gain[1:], split.lost[1:], atol=1e-9)
    assert split.rigid[1] == pytest.approx(split.lost[1])


def test_a_day_does_not_depend_on_the_other_days():
    table = trials([RING, RING @ rotation(20, 1), RING + 1], repeats=12)
    odd = table.day == 2
    table.loc[odd, ["n0", "n1"]] = np.nan
    table = table[~odd | ((table.stimulus > 2) & (table.index % 3 > 0))]
    whole, two = diagnose(table), diagnose(table[table.day != 2])
    for name in ("split", "split_low", "continual", "procrustes", "diagnostic", "used_trials", "used_neurons"):
        np.testing.assert_array_equal(whole[name][0, 2], two[name][0, 1])
    np.testing.assert_array_equal(whole.transfer[0, ::2, ::2], two.transfer[0])
    assert whole.used_neurons.values.tolist() == [[20, 18, 20]]


def test_a_row_of_the_matrix_is_that_day_as_the_reference():
    table = trials(
        [cloud(3, 6, 3, seed) for seed in (0, 1, 1)], repeats=10, days=["2024-03-01", "2024-03-02", "2024-04-01"]
    )
    first, second = diagnose(table), diagnose(table, reference="2 Mar 2024")
    np.testing.assert_allclose(first.transfer[0, 1], second.continual[0].mean("block"))
    assert first.final_split.sel(part="lost") > 0.3 > second.final_split.sel(part="lost")


def test_an_undetected_cell_is_missing_or_silent():
    table = trials([cloud(4, 20, 6) + 3] * 2)
    gone = (table.day == 2), [f"n{number}" for number in range(10)]
    zeros = table.copy()
    zeros.loc[gone], table.loc[gone] = 0, np.nan
    missing, silent = diagnose(table), diagnose(table, undetected="silent")
    np.testing.assert_array_equal(silent.final_split, diagnose(zeros).final_split)
    assert silent.final_split.sel(part="lost") > 0.1 > abs(missing.final_split.sel(part="lost"))


def test_a_day_that_shares_nothing_is_told_and_spoils_no_other():
    table = trials([cloud(3, 6, 4)] * 3, repeats=10)
    table.loc[table.day == 3, "stimulus"] += 2
    result = diagnose(table)
    assert result["last"].item() == 1
    assert "Day '3' could not be compared" in get_warnings(result)[0]


def test_scaling_is_scikit_learns_and_is_used_where_it_matters():
    table = trials([cloud(3, 6, 5)] * 2, repeats=20)
    loud = table.join(pd.DataFrame(1e6 * np.random.default_rng(0).normal(size=(120, 30))).add_prefix("m"))
    assert "which affects the scores" in " ".join(get_warnings(diagnose(loud, scale_channels=False)))
    assert not get_warnings(diagnose(table))
    assert not diagnose(table).scaled.item()
    scaled, (x, y) = diagnose(loud), arrays(loud, 1)
    np.testing.assert_array_equal(scaled.continual, diagnose(loud, scale_channels=True).continual)
    assert "divided by its standard deviation" in make_report(scaled).answer()[3]
    test = pd.Series(y).groupby(y).cumcount().to_numpy() < 4
    standard = StandardScaler().fit(x[~test]).transform(x)
    probe = CLASSIFICATION.fit_probe(standard[~test], y[~test])
    assert scaled.continual[0, 0, 0] == pytest.approx(np.mean(probe.predict(standard[test]) == y[test]))


def test_continuous_targets_are_scored_by_scikit_learns_r2():
    code = 4 * rotation(10, 0)[:2]
    table = movement([code, code @ rotation(10, 1), 0 * code])
    result = diagnose_trials(table, phase_column="day", label_column="vx, vy", objective="regression")
    (x, y), (later, wanted) = (
        (day.iloc[:, :10].to_numpy(), day[["vx", "vy"]].to_numpy()) for _, day in table[:600].groupby("day")
    )
    fits = [(OBJECTIVES["regression"].fit_probe(x[train], y[train]), test) for train, test in KFold(5).split(x)]
    predicted = np.vstack([probe.logits(later[test]) for probe, test in fits])
    assert result.continual[0, 1].mean() == pytest.approx(r2_score(wanted, predicted))
    turned, gone = result.split[0, 1].to_series(), result.split[0, 2].to_series()
    assert turned.rigid > 0.9 * turned.lost > 0.5
    assert gone.forgotten > 0.85
    assert (result.attrs["unit"], figures(result)["days"].axes[0].get_ylabel()) == ("R²", "R²")


def test_balanced_accuracy_is_scikit_learns():
    table = trials([cloud(3, 6, 2)] * 2, repeats=40)
    table = table[(table.stimulus > 0) | (table.groupby(["day", "stimulus"]).cumcount() < 10)]
    (x, y), result = arrays(table, 1), diagnose(table, objective="balanced")
    test = pd.Series(y).groupby(y).cumcount().to_numpy() < np.bincount(y)[y] / 5
    predicted = OBJECTIVES["balanced"].fit_probe(x[~test], y[~test]).predict(x[test])
    assert result.continual[0, 0, 0] == pytest.approx(balanced_accuracy_score(y[test], predicted))


def test_two_animals_that_each_lose_are_each_said_to():
    one, two = (
        trials([RING, RING @ rotation(20, 1)]),
        trials([cloud(3, 20, 5), 0.5 * cloud(3, 20, 5) + cloud(3, 20, 4, 1)], 60),
    )
    result = diagnose(pd.concat([one.assign(mouse="a"), two.assign(mouse="b")]), group_column="mouse")
    assert result.final_split_low.sel(part="lost") < 0
    said = " ".join(make_report(result).answer())
    assert "significantly worse in 2 of 2 recordings" in said
    assert "The losses are: a (" in said
    assert "decomposed further in 1 of the 2 recordings" in said
    assert f"scale) accounts for {100 * result.split.sel(run='a', part='rigid')[1]:.1f} points" in said


def test_animals_are_decoded_apart_and_reported(tmp_path, cli):
    one = trials([cloud(3, 6, 4), cloud(3, 6, 4, 1), cloud(3, 6, 4, 2)], repeats=10, days=[1, 2, 10])
    two = trials([cloud(2, 4, 4)] * 2, repeats=10, days=[3, 4])
    table = pd.concat([one.assign(mouse="<b>$a_$"), two.assign(mouse="=b")])
    table.assign(speed=np.arange(len(table)) % 7).to_csv(tmp_path / "trials.csv", index=False)
    command = ["diagnose", tmp_path / "trials.csv", "--phase-column", "day", "--label-column", "stimulus"]
    actual = cli(*command, "--group-column", "mouse", "--ignore-columns", "speed", "--out", tmp_path, "--json").json

    assert [record["phase"] for record in actual["records"]] == [1, 2, 10, 3, 4]
    alone = [diagnose(animal) for animal in (one, two)]
    for name in ("final", "mean"):
        lost = np.mean([single[f"{name}_split"].sel(part="lost") for single in alone])
        assert actual[name] == {
            "lost": pytest.approx(lost),
            "rigid": None,
            "deformation": None,
            "forgotten": pytest.approx(lost - actual["misalignment"][name]),
        }
    assert actual["neurons"]["=b"] == ["n0", "n1", "n2", "n3"]
    assert actual["other_columns"]["=b"]["speed"] == "was ignored"
    assert actual["matrix"][5] == {
        "run": "<b>$a_$",
        "trained_on": "2",
        "tested_on": "10",
        "score": alone[0].transfer[0, 1, 2],
    }
    assert len(actual["matrix"]) == len(pd.read_csv(tmp_path / "matrix.csv")) == 9 + 4
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page
    assert "n0 to n5" in page
    assert "'=b" in (tmp_path / "result.csv").read_text()
    assert load_result(tmp_path / "result.nc").day.values.tolist() == [["1", "2", "10"], ["3", "4", ""]]

    refused = cli(*command, "--group-column", "mouse")
    assert (refused.code, "may not be neurons: 'speed'" in refused.err) == (2, True)
    printed = cli(*command, "--group-column", "mouse", "--channels", "n*, speed")
    assert "n0 to n5, speed" in printed.out
    assert "used 130 of 130 trials" in printed.out


def test_long_lists_of_cells_stay_out_of_the_terminal(tmp_path, cli):
    table = trials([cloud(2, 400, 9)] * 2, repeats=6)
    table.columns = ["day", "stimulus", *(f"roi_{number * 7}" for number in range(400))]
    table.iloc[:12, 2::2] = 0.0
    table.to_csv(tmp_path / "trials.csv", index=False)
    printed = cli("diagnose", tmp_path / "trials.csv", "--phase-column", "day", "--label-column", "stimulus")
    assert 0 < (printed.out + printed.err).count("roi_") < 20


def test_the_example_reads_the_armbands_folders(tmp_path, monkeypatch):
    """Each of three motions makes one electrode loud. On the second day the band has turned by one."""
    rng = np.random.default_rng(0)
    for day, motion, trial in itertools.product((1, 2), (1, 2, 3), (1, 2, 3, 4)):
        path = tmp_path / f"data/sub1/day{day}/D{day}M{motion}T{trial}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(path, rng.normal(size=(300, 8)) * np.where(np.arange(8) == motion + day, 9, 1), delimiter=",")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["recordings.py", "."])
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/recordings.py"))
    assert names["result"].final_split.sel(part="misalignment") > 0.6
    assert names["repaired"].repaired.mean() == 1
    assert "Retraining the decoder recovers" in (tmp_path / "recordings.html").read_text(encoding="utf-8")
