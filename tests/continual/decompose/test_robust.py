"""The split on awkward data, its floor, its warnings, and how often its intervals cover the truth."""

import numpy as np
import pytest
from planted import codes, final_split, gaussian_task, one_task, rotation, sequence
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from pentimento import diagnose, realign
from pentimento.continual.decompose.layer import diagnose_layer
from pentimento.continual.decompose.settings import DiagnosisConfig
from pentimento.continual.report.headline import summarize_diagnosis
from pentimento.continual.runs.sources import open_runs


def loud(*sizes):
    return lambda x, rng: np.column_stack([x[:, : -len(sizes)], sizes * rng.normal(size=(len(x), len(sizes)))])


def spiked(size, every=100):
    return lambda x, rng: (
        x + size * rng.normal(size=x.shape) * (np.arange(len(x)) % every == 0)[:, None] * np.eye(1, 32)
    )


def plain(x, rng):
    return x


AWKWARD = {
    "loud units": (loud(100, 100, 100),) * 2,
    "very loud units": (loud(3000, 10_000),) * 2,
    "graded units": (loud(1000, 300, 100, 30, 10),) * 2,
    "loud only later": (plain, loud(100, 100)),
    "loud only at onset": (loud(100, 100), plain),
    "spikes later": (plain, spiked(1e3)),
    "spikes at onset": (spiked(1e6), plain),
    "many spikes": (spiked(300, 25),) * 2,
    "spikes among loud units": (loud(100), lambda x, rng: loud(100)(spiked(200)(x, rng), rng)),
}


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("name", AWKWARD)
def test_loud_units_and_spikes_move_no_part(name, turned):
    (run, features), rng = gaussian_task(units=32), np.random.default_rng(1)
    run["a/bias"] = np.array([1.0, 0, -1, 0])
    for split, x in features.items():
        then, now = (change(x, rng) for change in AWKWARD[name])
        run |= {f"a/0/{split}": then, f"a/1/{split}": now @ rotation(32) if turned else now}
    result = diagnose(run, repair=False, resamples=20)
    found = final_split(result)
    assert (found["deformation"], found["forgotten"]) == pytest.approx((0, 0), abs=0.04)
    assert found["rigid"] > 0.4 if turned else abs(found["rigid"]) < 0.04
    assert ("spikes" in codes(result)) == ("spikes" in name)


@pytest.mark.parametrize("name", ["loud units", "many spikes"])
def test_repair_follows_a_rotation_beside_them(name):
    rng = np.random.default_rng(0)

    def change(x, phase):
        return AWKWARD[name][0](np.column_stack([x[:, :28] @ rotation(28, phase), x[:, 28:]]), rng)

    run = {key: value for key, value in sequence(change, units=32).items() if not key.endswith(("weight", "bias"))}
    result = realign(run).mean()
    assert result["repaired"] > result["diagnostic"] - 0.05 > result["continual"] + 0.3


def test_a_rare_class_that_lies_far_out_is_no_spike():
    run = one_task(lambda x: x)
    for split in ("train", "test"):
        run[f"a/labels_{split}"][:12] = 4
        run[f"a/0/{split}"][:12] += 1000
    run = {key: value for key, value in run.items() if not key.endswith(("weight", "bias"))}
    result = diagnose(run, repair=False, objective="balanced")
    assert "spikes" not in codes(result)
    assert result["diagnostic"].min() > 0.9


def unequal(later):
    rng, run = np.random.default_rng(0), {"a/onset": 0, "a/weight": 3 * np.eye(1, 8), "a/bias": [-8.4]}
    for split in ("train", "test"):
        labels = run[f"a/labels_{split}"] = (np.arange(3000) % 50 == 0).astype(int)
        x = run[f"a/0/{split}"] = rng.normal(size=(3000, 8)) + 3 * np.eye(1, 8) * labels[:, None]
        run[f"a/1/{split}"] = later(x, rng)
    return run


def test_noise_is_not_said_to_be_still_in_the_network():
    result = diagnose(unequal(lambda x, rng: 2 * rng.normal(size=x.shape)), repair=False)
    assert result["floor"].item() == pytest.approx(0.98)
    assert {"imbalanced", "probe_at_floor"} <= codes(result)
    assert "still in the network" not in " ".join(summarize_diagnosis(result))
    assert "not clearly above the baseline" in summarize_diagnosis(result)[-1]


def test_balanced_accuracy_is_scikit_learns_and_shows_that_loss(cli, tmp_path):
    np.savez(tmp_path / "run.npz", **(run := unequal(lambda x, rng: 2 * rng.normal(size=x.shape))))
    found = cli("diagnose", tmp_path / "run.npz", "--objective", "balanced", "--json").json
    expected = balanced_accuracy_score(run["a/labels_test"], run["a/0/test"][:, 0] > 2.8)
    assert (found["unit"], found["floor"]) == ("balanced accuracy", pytest.approx(0.5))
    assert found["records"][0]["live"] == pytest.approx(expected)
    assert found["records"][0]["diagnostic"] > 0.9
    assert found["final"]["forgotten"] > 0.35


def test_what_was_there_before_learning_is_not_credited_to_it():
    result = diagnose(sequence(), repair=False)
    assert (result["learning_added"].item(), result["floor"].item()) == pytest.approx((0, 0.25), abs=0.01)
    assert "added nothing clear to what the features already held" in summarize_diagnosis(result)[-1]
    run, rng = one_task(lambda x: x * (np.arange(12) >= 2)), np.random.default_rng(0)
    run |= {f"a/-1/{split}": rng.normal(size=(600, 12)) for split in ("train", "test")}
    result = diagnose(run, repair=False).squeeze()
    before, onset, end = result["diagnostic"].values
    assert (result["learning_added"], result["learning_kept"]) == pytest.approx((onset - before, end - before))


def test_the_few_examples_that_a_nearly_dead_layer_answers_to_are_no_spikes():
    rng = np.random.default_rng(0)
    run = one_task(
        lambda x: x.clip(0) * (rng.random((len(x), 1)) < 0.08) + 1e-3 * rng.random(x.shape), train=2000, spread=6
    )
    peer = (
        LogisticRegression().fit(run["a/1/train"], run["a/labels_train"]).score(run["a/1/test"], run["a/labels_test"])
    )
    assert diagnose(run, repair=False)["diagnostic"].values.ravel()[-1] > peer - 0.02 > 0.26


def test_a_head_at_chance_at_its_onset_is_named():
    run = one_task(lambda x: x)
    assert codes(diagnose(run | {"a/weight": np.roll(run["a/weight"], 4, axis=1)}, repair=False)) == {"head_at_floor"}


@pytest.mark.parametrize(("train", "test", "noise"), [(40, 800, 0.6), (300, 24, 0.2)])
def test_intervals_cover_with_few_examples(train, test, noise):
    """The truth is the mean over fresh examples. `benchmarks/intervals.py` has more settings and draws."""

    def split(seed):
        rng = np.random.default_rng([seed, 1])
        run = one_task(lambda x: x @ rotation(12) + noise * rng.normal(size=x.shape), train=train, test=test, seed=seed)
        found = diagnose_layer(
            open_runs(run)[0][0], DiagnosisConfig(resamples=200), False, True, lambda: None
        ).summaries
        return [found[f"final_split{end}"].values for end in ("_low", "", "_high")]

    low, value, high = np.transpose([split(seed) for seed in range(50)], (1, 0, 2))
    assert (((low <= value.mean(0)) & (value.mean(0) <= high)).mean(0) >= 0.88).all()
    assert ((high - low).mean(0) < 3 * 4 * value.std(0)).all()
