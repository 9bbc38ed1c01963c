"""Recalibrating a decoder, and applying it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from simulated_trials import KEYS, cloud, movement, rotation, trials
from sklearn.metrics import r2_score

from pentimento import InputError, decode_trials, load_result, repair_trials, summary
from pentimento.common.report.kinds import make_report
from pentimento.recordings.recalibration.drift_model import DriftModel, Kernel

CODE = cloud(6, 20, 5)
DRIFTED = trials([CODE, 0.3 * CODE + cloud(6, 20, 5, seed=1) + 1], repeats=16)
RECORDINGS = Path(__file__).parents[3] / "shared/data/recordings"
MOVING = {"phase_column": "day", "label_column": ["vx", "vy"], "objective": "regression"}


def repair(table, exemplars=1, **options):
    return repair_trials(table, **KEYS, exemplars=exemplars, **options)


def last(result):
    return result[["continual", "repaired", "diagnostic", "saved"]].isel(run=0, session=-1).to_pandas()


def first_of_each(table, count=1):
    return table.groupby(["day", "stimulus"]).cumcount() < count


def test_one_trial_a_stimulus_follows_a_new_code():
    scores = last(repair(DRIFTED))
    assert scores.continual < 0.6
    assert scores.repaired > scores.diagnostic - 0.03 > 0.9


@pytest.mark.parametrize("channels", [2, 30])
def test_stimuli_that_change_places_are_followed(channels):
    code = cloud(2, channels, 12)
    scores = last(repair(trials([code, code[::-1]], repeats=30), 2))
    assert (scores.continual, scores.repaired) == (0, 1)


def test_offsets_and_gains_need_no_labels():
    table, rng = trials([CODE] * 2, repeats=16), np.random.default_rng(0)
    table.iloc[:, 2:] = np.exp(table.iloc[:, 2:] / 3) * np.where(table[["day"]] == 2, np.exp(rng.normal(size=20)), 1)
    scores = last(repair(table, 0))
    assert scores.continual < 0.7 < 0.95 < scores.repaired


def test_the_shortcuts_for_many_stimuli_cost_little(monkeypatch):
    code = cloud(40, 60, 4.5)
    table = trials([code, code + cloud(40, 60, 3, seed=1)], repeats=8)
    exact = last(repair(table))
    for module in ("common.objectives.classification", "recordings.recalibration.drift_model"):
        monkeypatch.setattr(f"pentimento.{module}.MANY_CLASSES", 20)
    monkeypatch.setattr("pentimento.common.objectives.classification._SAMPLED_CLASSES", 12)
    quick = last(repair(table))
    assert exact.continual + 0.05 < exact.repaired < 0.99
    for name in ("continual", "repaired", "diagnostic"):
        assert quick[name] == pytest.approx(exact[name], abs=0.04)


def test_the_drifts_posterior_is_that_of_a_gaussian_process():
    rng, labels = np.random.default_rng(0), np.array([0, 0, 1, 2, 2, 2])
    later, means, shares = rng.normal(size=(6, 2)), rng.normal(size=(3, 2)), np.eye(3)[labels]
    similarity = np.cov(rng.normal(size=(3, 9)))
    spectrum = np.array([0.5, 3])
    model = DriftModel(later, shares, means, np.ones(3) / 3, spectrum, similarity)
    kernel = 0.3 * (similarity + np.eye(3)) + 2
    gain, moved, _ = model.infer_means(shares, [Kernel(0.3, 1, 2)])
    for axis, size in enumerate(spectrum):
        errors, covariance = (later - means[labels])[:, axis], size * shares @ kernel @ shares.T + np.eye(6)
        drift = size * kernel @ shares.T @ np.linalg.solve(covariance, errors)
        np.testing.assert_allclose(moved[:, axis], means[:, axis] + drift, atol=1e-7)
        gain -= multivariate_normal(cov=covariance).logpdf(errors) - multivariate_normal(cov=np.eye(6)).logpdf(errors)
    assert gain == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("exemplars", [0, 2])
def test_only_the_first_trials_give_their_labels(exemplars):
    """With all other labels gone, the decoder is the same."""
    table = trials([CODE, CODE + 2], repeats=16)
    hidden = table.assign(stimulus=table.stimulus.where((table.day == 1) | first_of_each(table, exemplars)))
    scored, blind = repair(table, exemplars), repair(hidden, exemplars, allow_unchecked=True)
    assert (scored.way[0, 1], scored.calibration_trials[0, 1]) == (blind.way[0, 1], 6 * exemplars)
    assert (scored.scored_trials[0, 1], blind.scored_trials[0, 1]) == (96 - 6 * exemplars, 0)
    np.testing.assert_allclose(scored.weight, blind.weight)
    assert blind.way[0, 1] == "follow"
    assert "without being shown to be better" in make_report(blind).answer()[0]


def test_a_scored_block_is_hidden_from_its_decoder(monkeypatch):
    from pentimento.recordings import repair as module

    seen, recalibrate = [], module.recalibrate
    monkeypatch.setattr(module, "recalibrate", lambda way, p, *rest: seen.append(p) or recalibrate(way, p, *rest))
    repair(DRIFTED)
    later = DRIFTED[DRIFTED.day == 2]
    times = sum(np.isin(later.n0, problem.later[:, 0]) for problem in seen)
    np.testing.assert_array_equal(times, np.where(first_of_each(later), 6, 5))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("exemplars", [0, 1])
def test_a_stable_code_is_not_harmed(seed, exemplars):
    result = repair(trials([cloud(4, 15, 2 + seed, seed)] * 2, repeats=30, seed=seed), exemplars)
    scores = last(result)
    assert scores.repaired > scores.continual - 0.05
    assert scores.saved >= scores.continual


def test_trials_that_cluster_by_something_else_are_not_followed():
    table, rng = trials([cloud(4, 30, 2.2)] * 2, repeats=40), np.random.default_rng(0)
    table.iloc[:, 2:] += cloud(4, 30, 4, seed=5)[rng.integers(4, size=len(table))]
    result = repair(table)
    assert result.way[0, 1] in ("adjust", "old")
    assert last(result).repaired > last(result).continual - 0.05


def test_the_old_decoder_is_kept_if_the_new_one_is_worse():
    table = trials([cloud(2, 4, 9)] * 2, repeats=6)
    wrong = (table.day == 2) & first_of_each(table, 3)
    table.loc[wrong, ["n0", "n1", "n2", "n3"]] = (
        table[wrong].iloc[:, 2:].to_numpy() - 2 * (cloud(2, 4, 9) - cloud(2, 4, 9).mean(0))[table.stimulus[wrong]]
    )
    result = repair(table, 3)
    assert last(result).saved == last(result).continual == 1
    np.testing.assert_array_equal(result.weight[0, 1], result.weight[0, 0])
    assert "saved for 0 of 1 later days, and the reference decoder is kept for 1" in make_report(result).answer()[1]


def test_a_regression_is_recalibrated():
    code = 4 * rotation(10, 0)[:2]
    table = movement([code, code, code @ rotation(10, 1)])
    table.loc[table.day == 2, table.columns[:10]] = 3 * table[table.day == 2].iloc[:, :10] + 5
    blind, told = repair_trials(table, **MOVING), repair_trials(table, **MOVING, exemplars=4)
    assert blind.continual[0, 1] < 0 < 0.9 < blind.repaired[0, 1]
    assert told.continual[0, 2] < 0.3 < 0.85 < told.repaired[0, 2]
    day = table[table.day == 2]
    predicted = decode_trials(blind, day.drop(columns=["vx", "vy"]))[["prediction vx", "prediction vy"]]
    assert r2_score(day[["vx", "vy"]], predicted) == pytest.approx(blind.saved[0, 1])


def test_the_command_saves_decoders_that_decode_new_trials(tmp_path, cli):
    other = trials([cloud(3, 25, 6)] * 3, repeats=8, seed=3).assign(mouse="=b")
    table = pd.concat([DRIFTED.assign(mouse="<a>"), other], ignore_index=True)
    table.to_csv(tmp_path / "trials.csv", index=False)
    columns = ["--phase-column", "day", "--label-column", "stimulus", "--group-column", "mouse"]
    actual = cli("repair", tmp_path / "trials.csv", *columns, "--exemplars", 1, "--out", tmp_path, "--json").json
    result = load_result(tmp_path / "result.nc")
    assert actual["final"] == {
        name: result[name].mean("session").mean() for name in ("continual", "repaired", "diagnostic")
    }
    assert summary(result)["repaired/_a_"] == actual["days"][0]["repaired"]
    assert "<a>" not in (tmp_path / "report.html").read_text()
    assert "closes 100% of the gap" in cli("repair", tmp_path / "trials.csv", *columns, "--exemplars", 1).out

    new = table[(table.day == 2) & ~first_of_each(table.assign(day=table.mouse + table.day.astype(str)))].sample(
        frac=1, random_state=0
    )
    new.drop(columns="stimulus").iloc[:, ::-1].to_csv(tmp_path / "new.csv", index=False, sep=";", decimal=",")
    answers = pd.DataFrame(cli("decode", tmp_path, tmp_path / "new.csv", "--json").json["predictions"])
    right = (answers.prediction.astype(int) == new.stimulus.to_numpy()).groupby(answers.run).mean()
    np.testing.assert_allclose(right, result.saved[:, 1])
    assert answers.line.tolist() == list(range(2, len(new) + 2))


def test_the_documented_formula_is_the_decoder():
    table = DRIFTED.assign(n0=np.exp(DRIFTED.n0))
    result = repair(table)
    decoder = result.isel(run=0, session=1)
    x, knee = table[decoder.channel.values].to_numpy(), decoder.knee.values
    assert 0 < np.count_nonzero(knee) < len(knee)
    x[:, knee > 0] = np.arcsinh(x[:, knee > 0] / knee[knee > 0])
    expected = decoder.output.values[(x @ decoder.weight.values.T + decoder.bias.values).argmax(1)]
    np.testing.assert_array_equal(decode_trials(result, table, day=2).prediction, expected)


def test_decoding_says_what_it_lacks():
    result = repair(DRIFTED)
    assert set(decode_trials(result, DRIFTED.assign(day=9)).day) == {"2"}
    assert decode_trials(result, DRIFTED).day.tolist() == DRIFTED.day.astype(str).tolist()
    for table, options, message in (
        (DRIFTED.drop(columns="n3"), {}, "lack: 'n3'"),
        (DRIFTED.assign(n3="x"), {}, "'n3' has 'x' in row 1,"),
        (DRIFTED, {"day": 5}, "no decoder for day '5'"),
        (DRIFTED, {"run": "b"}, "no decoder for 'b'"),
        (DRIFTED[:0], {}, "no trials"),
    ):
        with pytest.raises(InputError, match=message):
            decode_trials(result, table, **options)
    with pytest.raises(InputError, match="no later day"):
        repair(DRIFTED, reference=2)


@pytest.mark.skipif(not RECORDINGS.exists(), reason="The recordings are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "rows", "keys", "ways"),
    [
        ("emg", "subject == 'sub5' and day < 9", ("day", "motion"), ["follow"] * 7),
        # Batch 4 has no trial of one gas, and its gain on the others is less than it could lose on that.
        ("gas", "batch > 0", ("batch", "gas"), ["ignore", "ignore", "old", *["ignore"] * 4]),
    ],
)
def test_real_recordings_close_three_quarters_of_the_gap(name, rows, keys, ways):
    table = pd.read_parquet(RECORDINGS / f"{name}.parquet").query(rows)
    result = repair_trials(table, phase_column=keys[0], label_column=keys[1], exemplars=1)
    old, new, own = (result[name].mean() for name in ("continual", "repaired", "diagnostic"))
    assert (new - old) / (own - old) > 0.75
    assert result.way[0, 1:].values.tolist() == ways
