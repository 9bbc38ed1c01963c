"""Runs from which a diagnosis would be wrong give the right result, or are refused; and sound ones are not."""

import numpy as np
import pytest
import torch
from drifting_layer import drifting_layer
from odd_models import Net, blobs
from one_head import OneHeadNet, new_classes
from planted import bend, codes, final_split, one_head_run, one_task, project, rotation, sequence

import pentimento
from benchmarks.harm import digits
from pentimento import InputError
from pentimento.continual.runs.options import ReadOptions
from pentimento.continual.runs.screening import screen_run
from pentimento.continual.runs.sources import open_runs


def diagnose(runs, **options):
    return pentimento.diagnose(runs, repair=False, resamples=20, **options)


def is_left_whole(run):
    layers = open_runs(run)[0]
    return screen_run(layers, ReadOptions())[0] is layers[0]


def shuffled(run, *keys):
    rng = np.random.default_rng(0)
    return run | {key: rng.permutation(run[key]) for key in keys}


def noise(features):
    return np.random.default_rng(len(features)).normal(size=features.shape)


@pytest.mark.parametrize(
    "keys",
    [
        ["a/1/train"],
        ["a/1/test"],
        ["a/0/train"],
        ["a/0/test"],
        ["a/1/train", "a/1/test"],
        ["a/0/train", "a/0/test", "a/1/train", "a/1/test"],
        ["a/labels_train"],
        ["a/labels_test"],
    ],
)
def test_shuffled_rows_are_refused(keys):
    run = one_task(lambda x: x @ rotation(12))
    assert is_left_whole(run)
    with pytest.raises(InputError, match=f"'{keys[0]}'.*not in the same order"):
        diagnose(shuffled(run, *keys))


def test_rows_that_still_fit_their_labels_but_not_the_onset_are_refused_unless_the_user_is_sure():
    run = one_task(lambda x: x @ rotation(12))
    run["a/1/train"] = np.roll(run["a/1/train"], 4, axis=0)
    with pytest.raises(InputError, match=r"'a/1/train' and 'a/0/train'.*check_order=False"):
        diagnose(run)
    assert final_split(diagnose(run, check_order=False))["forgotten"] == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(
    "call",
    [
        pentimento.realign,
        lambda run: pentimento.procrustes_map(run, "t0"),
        lambda run: pentimento.compare({"sound": sequence(), "shuffled": run}),
    ],
)
def test_every_call_refuses_shuffled_rows_also_before_an_onset(call):
    with pytest.raises(InputError, match="'t2/2/train'"):
        call(shuffled(sequence(), "t2/2/train"))


@pytest.mark.parametrize("objective", ["classification", "regression"])
@pytest.mark.parametrize("seed", range(4))
def test_any_shuffled_phase_of_a_drifting_layer_is_found(seed, objective):
    run = drifting_layer(seed, tasks=3, train=150, threshold=0.3, noise=0.3, turn=1.0, objective=objective)
    assert is_left_whole(run)
    key = np.random.default_rng(seed).choice([key for key in run if key.endswith(("/train", "/test"))])
    with pytest.raises(InputError, match="not in the same order"):
        is_left_whole(shuffled(run, str(key)))


@pytest.mark.parametrize("change", [noise, lambda x: noise(x).clip(min=0), np.zeros_like, project])
@pytest.mark.parametrize("count", [24, 100, 600])
def test_true_forgetting_is_not_taken_for_a_shuffle(change, count):
    result = diagnose(one_task(change, train=2 * count, test=count, spread=5))
    assert final_split(result)["forgotten"] > 0.5


@pytest.mark.parametrize(("rate", "wrong_labels"), [(0.02, 0), (0.5, 0), (3.0, 0), (0.01, 0.6)])
@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.Tanh])
def test_networks_that_are_wrecked_or_learn_by_heart_are_not_refused(rate, wrong_labels, activation):
    torch.manual_seed(0)
    assert is_left_whole(digits("split", 24, 200, rate, activation, wrong_labels))


def test_training_examples_that_collapsed_to_their_classes_are_not_out_of_order():
    run = one_task(lambda x: x)
    means = np.array([run["a/0/train"][run["a/labels_train"] == label].mean(0) for label in range(4)])
    for blur in (0, 0.05):
        assert is_left_whole(run | {"a/1/train": means[run["a/labels_train"]] + blur * noise(run["a/1/train"])})


def leaking(count):
    """The later features are noise that a probe can learn by heart. The first test examples are training examples."""
    run = one_task(lambda x: np.random.default_rng(len(x)).normal(size=x.shape), units=150, train=120, test=100)
    for phase in (0, 1):
        run[f"a/{phase}/test"][:count] = run[f"a/{phase}/train"][:count].astype(np.float32)
    return run


def test_leaked_test_examples_are_left_out():
    run = leaking(40)
    clean = {key: value[40:] if key.endswith("test") else value for key, value in run.items()}
    result = diagnose(run)
    assert final_split(result) == final_split(diagnose(clean))
    assert "40 test examples of 'a'" in result.warnings
    assert result["lost_index"].values.tolist() == (40 + diagnose(clean)["lost_index"].values).tolist()
    assert diagnose(run, allow_overlap=True)["class_count"].sum() == 100


def test_a_test_set_that_is_mostly_leaked_is_refused():
    with pytest.raises(InputError, match=r"80% of the test examples.*allow_overlap=True"):
        diagnose(leaking(80))
    run = sequence()
    with pytest.raises(InputError, match="100% of the test examples"):
        pentimento.realign(run | {key: run[key.replace("test", "train")] for key in run if key.endswith("test")})


@pytest.mark.parametrize("units", [2, 4, 8, 12])
def test_features_that_repeat_by_nature_and_a_few_duplicates_are_no_leak(units):
    run = one_task(lambda x: x)
    features = [key for key in run if key.endswith(("/train", "/test"))]
    coarse = run | {key: np.sign(run[key][:, :units] - 1) for key in features}
    assert is_left_whole({key: value for key, value in coarse.items() if key not in ("a/weight", "a/bias")})
    run["a/0/test"][:4] = run["a/0/train"][:4]
    assert is_left_whole(run)


@pytest.mark.parametrize("dtype", [int, float, str])
def test_unlabelled_rows_are_left_out_of_everything(dtype):
    run = sequence(bend, train=200, test=200)
    run |= {f"t{task}/classes": np.arange(4).astype(dtype) for task in range(3)}
    run |= {key: value.astype(dtype) for key, value in run.items() if "labels" in key}
    run["t0/3/output"] = run["t0/3/test"] @ run["t0/weight"].T + run["t0/bias"]
    labelled = np.random.default_rng(0).random(200) < 0.7
    by_row = [key for key in run if key.endswith(("train", "test", "output"))]
    clean = run | {key: run[key][labelled] for key in by_row}
    marked = run | {key: np.where(labelled, run[key], dtype(-100)) for key in by_row if "labels" in key}
    result, expected = diagnose(marked), diagnose(clean)
    assert final_split(result) == final_split(expected)
    np.testing.assert_array_equal(result["lost_index"], np.flatnonzero(labelled)[expected["lost_index"]])
    np.testing.assert_array_equal(*(pentimento.realign(given, exemplars=2)["weight"] for given in (marked, clean)))


@pytest.mark.parametrize("key", ["a/biases", "a/1/Weight", "a.bias", "A/onset_", "bias", "a/1/logits"])
def test_a_key_that_may_be_a_misspelt_one_is_refused(key):
    run = one_task(lambda x: -x)
    with pytest.raises(InputError, match=f"'{key}' is not a key.*ignore_keys"):
        diagnose(run | {key: np.ones(4)})
    result = diagnose(run | {key: np.ones(4), "seed": 3, "accuracy": 0.9}, ignore_keys=key)
    assert (final_split(result), codes(result)) == (final_split(diagnose(run)), set())


@pytest.mark.parametrize("order", [[1, 0, 2, 3], [1, 2, 3, 0]])
def test_a_head_whose_rows_are_in_another_order_needs_its_classes(order):
    run = one_task(lambda x: -x)
    reordered = run | {"a/weight": run["a/weight"][order]}
    with pytest.raises(InputError, match=rf"labels \{order}.*'a/classes'"):
        diagnose(reordered)
    assert final_split(diagnose(reordered | {"a/classes": order})) == final_split(diagnose(run))


def test_a_head_that_does_not_give_the_models_output_at_onset_is_refused():
    run = one_task(lambda x: -x)
    logits = run["a/0/test"] @ run["a/weight"].T
    assert is_left_whole(run | {"a/0/output": logits})
    with pytest.raises(InputError, match="'a/weight' does not give the score of 'a/0/output'"):
        diagnose(run | {"a/0/output": logits[::-1]})


def test_a_growing_head_that_is_given_only_at_each_onset_must_be_declared():
    whole = one_head_run(keep=0.5)
    sparse = {
        key: value
        for key, value in whole.items()
        if key.endswith(("train", "test", "onset")) or int(key[1]) + 1 == int(key[3])
    }
    with pytest.raises(InputError, match=r"shared_head=True.*shared_head=False"):
        diagnose(sparse)
    np.testing.assert_array_equal(diagnose(sparse, shared_head=True)["live"], diagnose(whole)["live"])


def record(folder, seed, **settings):
    model = Net()
    recorder = pentimento.Recorder(model, folder, layers="body", settings={"data seed": seed, **settings})
    with recorder.task("a", blobs(seed, 60), blobs(seed + 50, 60)):
        pass
    model.turn()
    recorder.snapshot()
    return folder


@pytest.mark.parametrize("other", [{"rate": 0.2}, {"rate": 0.1, "buffer": 20}])
def test_runs_with_other_settings_are_not_averaged(other, tmp_path):
    same = [record(tmp_path / f"same/{seed}", seed, rate=0.1) for seed in range(2)]
    mixed = [same[0], record(tmp_path / "other", 2, **other)]
    assert diagnose(same).sizes["run"] == 2
    with pytest.raises(InputError, match="not averaged as repetitions"):
        diagnose(mixed)
    for given in (mixed, [diagnose(run) for run in mixed]):
        with pytest.raises(InputError, match=r"Method 'mixed'.*not averaged as repetitions"):
            pentimento.compare({"same": same, "mixed": given})
    alone = [final_split(diagnose(run))["lost"] for run in mixed]
    assert final_split(diagnose(mixed, varying=list(other)))["lost"] == pytest.approx(np.mean(alone))
    with pytest.raises(InputError, match="given twice"):
        diagnose([same[0], same[0]])


def test_the_onsets_of_a_stream_are_given_and_not_guessed(tmp_path):
    model = OneHeadNet("fixed")
    recorder = pentimento.Recorder(model, tmp_path, layers="body")
    for task in range(2):
        recorder.watch(task, new_classes(task), new_classes(task, 1), head="head")
    scores = []
    for task in range(3):
        model.learn(*new_classes(task))
        recorder.snapshot()
        scores.append(model.accuracy([new_classes(0, 1)]))
        if task == 0:
            assert diagnose(recorder)["onset"].values.tolist() == [[0, 0]]
    with pytest.raises(InputError, match=r"phases 0, 1, 2 .*onsets=\{'0': PHASE\}"):
        diagnose(recorder)
    result = diagnose(recorder, onsets={0: 1})
    assert final_split(result)["lost"] + result["head_change"].item() == pytest.approx(scores[0] - scores[2])
    assert diagnose(recorder, onsets="best")["onset"].values.tolist() == [[1, 2]]
    assert "repair_in_stream" in codes(pentimento.realign(recorder, onsets="best"))


def test_an_average_over_tasks_that_a_phase_lacks_is_not_made_up():
    sparse = {key: value for key, value in sequence().items() if not key.startswith("t0/2/")}
    values = pentimento.compare({"whole": sequence(), "sparse": sparse})["value"]
    assert values.sel(measure="average_incremental_accuracy").isnull().values.tolist() == [False, True]
