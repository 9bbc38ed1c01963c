import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.scenarios import split_online_stream
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import (
    PNN,
    IncrementalClassifier,
    MTSimpleMLP,
    NCMClassifier,
    SimpleMLP,
    TrainEvalModel,
    as_multitask,
)
from avalanche.models.cosine_layer import CosineIncrementalClassifier
from avalanche.training import EWC, CWRStar, GDumb, JointTraining, Naive, Replay, StreamingLDA
from avalanche.training.plugins import BiCPlugin, EvaluationPlugin
from manual import run_fragment
from recorded import arrays_in
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pentimento
from pentimento.continual.runs.store import Store
from pentimento.integrations.avalanche import RecorderPlugin

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:No loggers"),
]


def benchmark(**options):
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(9, 10, generator=generator)

    def examples(count):
        labels = torch.arange(count) % 9
        data = TensorDataset(centres[labels] + torch.randn(count, 10, generator=generator), labels)
        data.targets = labels.tolist()
        return data

    order = [2, 0, 1, 5, 3, 7, 8, 4, 6]
    return nc_benchmark(examples(360), examples(450), 3, fixed_class_order=order, **options)


def mlp():
    return SimpleMLP(num_classes=9, input_size=10, hidden_size=16)


def multi_head():
    return MTSimpleMLP(input_size=10, hidden_size=16)


def growing():
    return nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.ReLU(), IncrementalClassifier(16))


def cosine():
    return nn.Sequential(nn.Linear(10, 16), nn.ReLU(), CosineIncrementalClassifier(16))


def build(kind, make_model, plugins, **options):
    torch.manual_seed(0)
    model = make_model()
    return kind(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.05),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=20,
        eval_mb_size=64,
        train_epochs=2,
        evaluator=EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
        plugins=plugins,
        **options,
    )


def accuracies(strategy, tests, learned):
    """Avalanche's own, with NaN for the experiences to come."""
    metrics = strategy.eval(tests)
    found = {int(key[-3:]): value for key, value in metrics.items() if "eval_phase" in key}
    return [found[number] if number < learned else np.nan for number in range(3)]


def live(path):
    result = pentimento.diagnose(path, repair=False)
    return result, result.live.isel(run=0, layer=-1).sel(phase=slice(1, None)).transpose("phase", "task").values


TASKS, CLASSES = {"task_labels": True}, {"task_labels": False}
FROM_ZERO = {"class_ids_from_zero_in_each_exp": True}
CASES = {
    "multi-head": (Naive, multi_head, TASKS | FROM_ZERO, {}),
    "multi-head, replay": (Replay, multi_head, TASKS | FROM_ZERO, {"mem_size": 30}),
    "multi-head, masked and padded": (Naive, multi_head, TASKS, {}),
    "multi-head, masked, replay": (Replay, multi_head, TASKS, {"mem_size": 30}),
    "as_multitask": (EWC, lambda: as_multitask(mlp(), "classifier"), TASKS, {"ewc_lambda": 1.0}),
    "progressive": (Naive, lambda: PNN(1, 10, 16), TASKS | FROM_ZERO, {}),
    "shared head": (Naive, mlp, CLASSES, {}),
    "shared growing head, replay": (Replay, growing, CLASSES, {"mem_size": 30}),
    "cosine head": (Replay, cosine, CLASSES, {"mem_size": 30}),
    "head corrected afterwards": (CWRStar, mlp, CLASSES, {"cwr_layer_name": "classifier"}),
    "model replaced": (GDumb, mlp, CLASSES, {"mem_size": 90}),
    "same classes": (Naive, mlp, CLASSES | FROM_ZERO, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_live_accuracies_are_avalanches_own_and_training_is_untouched(case, tmp_path):
    kind, make_model, scenario, options = CASES[case]
    streams, weights = benchmark(**scenario), []
    for plugins in ([], [RecorderPlugin(tmp_path, streams.test_stream)]):
        strategy, expected = build(kind, make_model, plugins, **options), []
        for learned, experience in enumerate(streams.train_stream, 1):
            strategy.train(experience)
            tests = streams.test_stream[:learned] if case == "progressive" else streams.test_stream
            expected.append(accuracies(strategy, tests, learned))
        weights.append(strategy.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    result, found = live(tmp_path)
    np.testing.assert_allclose(found, expected)
    assert ("shared_split" in result) == (scenario == CLASSES)
    assert not result.stand_in.any()


def test_a_shared_head_forgets_by_confusing_tasks(tmp_path):
    streams = benchmark(**CLASSES)
    strategy = build(Naive, mlp, [RecorderPlugin(tmp_path, streams.test_stream)])
    strategy.train_epochs = 15
    strategy.train(streams.train_stream)
    result, found = live(tmp_path)
    np.testing.assert_allclose(found[-1], accuracies(strategy, streams.test_stream, 3))
    split = result.shared_split.squeeze().to_series()
    assert split.confusion > 0.4 > split.within


def test_the_features_before_a_task_are_taken_before_the_model_is_reset(tmp_path):
    streams = benchmark(**CLASSES)
    strategy = build(GDumb, mlp, [RecorderPlugin(tmp_path, streams.test_stream, layers="features.0")])
    strategy.train(streams.train_stream[0])
    inputs = torch.stack([example[0] for example in streams.test_stream[1].dataset])
    expected = strategy.model.features[0](inputs).detach()
    strategy.train(streams.train_stream[1])
    np.testing.assert_allclose(arrays_in(tmp_path, "features.0")["experience 1/1/test"], expected, atol=1e-5)


@pytest.mark.parametrize("size", [40, 50])
def test_an_online_stream_has_one_task_per_whole_experience(size, tmp_path):
    streams = benchmark(**CLASSES)
    strategy = build(Naive, mlp, [RecorderPlugin(tmp_path, streams.test_stream)])
    for part in split_online_stream(streams.train_stream, size):
        strategy.train(part)
    found = live(tmp_path)[1]
    assert found.shape == (3, 3)
    np.testing.assert_allclose(found[-1], accuracies(strategy, streams.test_stream, 3))


def test_one_test_set_for_all_experiences_is_split_by_class(tmp_path):
    streams = benchmark(**CLASSES)
    whole = nc_benchmark(streams.original_train_dataset, streams.original_test_dataset, 1, task_labels=False)
    strategy = build(Replay, mlp, [RecorderPlugin(tmp_path, whole.test_stream)])
    strategy.train(streams.train_stream)
    np.testing.assert_allclose(live(tmp_path)[1][-1], accuracies(strategy, streams.test_stream, 3))


@pytest.mark.parametrize("pickled", [True, False])
def test_a_run_resumes_from_a_pickled_strategy_or_with_a_new_plugin(pickled, tmp_path):
    streams = benchmark(**TASKS)
    strategy = build(Naive, multi_head, [RecorderPlugin(tmp_path, streams.test_stream)])
    strategy.train(streams.train_stream[0])
    with pytest.raises(pentimento.InputError, match="already holds a run"):
        build(Naive, multi_head, [RecorderPlugin(tmp_path, streams.test_stream)]).train(streams.train_stream)
    if pickled:
        strategy = pickle.loads(pickle.dumps(strategy))
    else:
        strategy = build(Naive, lambda: strategy.model, [RecorderPlugin(tmp_path, streams.test_stream, resume=True)])
    strategy.train(streams.train_stream[1:])
    np.testing.assert_allclose(live(tmp_path)[1][-1], accuracies(strategy, streams.test_stream, 3))


def test_where_no_linear_layer_predicts_a_probe_stands_in_and_live_is_still_avalanches(tmp_path):
    streams = benchmark(**CLASSES)
    strategy = StreamingLDA(
        slda_model=nn.Sequential(nn.Linear(10, 16)),
        criterion=nn.CrossEntropyLoss(),
        input_size=16,
        num_classes=9,
        train_mb_size=20,
        evaluator=EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
        plugins=[RecorderPlugin(tmp_path, streams.test_stream)],
    )
    strategy.train(streams.train_stream)
    result, found = live(tmp_path)
    np.testing.assert_allclose(found[-1], accuracies(strategy, streams.test_stream, 3))
    assert result.stand_in.all()
    np.testing.assert_allclose(result.final_split, 0)


def test_live_is_avalanches_own_under_a_nearest_class_mean_classifier(tmp_path):
    def nearest_mean():
        classifier = NCMClassifier()
        classifier.init_missing_classes(range(9), 16, "cpu")
        return TrainEvalModel(nn.Linear(10, 16), nn.Linear(16, 9), classifier)

    class UpdateMeans(SupervisedPlugin):
        def after_training_exp(self, strategy, **kwargs):
            inputs, labels, _ = next(iter(DataLoader(strategy.experience.dataset, 1000)))
            features = strategy.model.feature_extractor(inputs).detach()
            means = {label: features[labels == label].mean(0) for label in labels.unique().tolist()}
            strategy.model.eval_classifier.update_class_means_dict(means)

    streams = benchmark(**CLASSES)
    strategy = build(Naive, nearest_mean, [UpdateMeans(), RecorderPlugin(tmp_path, streams.test_stream)])
    strategy.train(streams.train_stream)
    np.testing.assert_allclose(live(tmp_path)[1][-1], accuracies(strategy, streams.test_stream, 3))


def test_repair_under_a_plugin_that_corrects_the_logits_is_refused_before_training(tmp_path):
    streams = benchmark(**CLASSES)
    strategy = build(Naive, mlp, [BiCPlugin(), RecorderPlugin(tmp_path, streams.test_stream, repair=True)])
    with pytest.raises(pentimento.InputError, match="BiCPlugin corrects the logits"):
        strategy.train(streams.train_stream)
    assert strategy.clock.train_iterations == 0


def test_a_missing_test_experience_is_named_before_training(tmp_path):
    streams = benchmark(**CLASSES)
    strategy = build(Naive, mlp, [RecorderPlugin(tmp_path, streams.test_stream[:2])])
    with pytest.raises(pentimento.InputError, match="test_stream has no experience 2"):
        strategy.train(streams.train_stream[2])
    assert strategy.clock.train_iterations == 0


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(str(Path(__file__).parents[2] / "examples/avalanche_plugin.py"))["result"]
    assert result.shared_split.sel(shared_part="confusion") > 0.5


def test_the_manuals_fragment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = mlp()
    given = {"optimizer": torch.optim.SGD(model.parameters(), 0.05), "criterion": nn.CrossEntropyLoss(), "model": model}
    given |= {"benchmark": benchmark(task_labels=False), "Replay": Replay, "pentimento": pentimento}
    result = run_fragment("docs/continual/integrations.md", "RecorderPlugin", **given)["result"]
    assert result.onset.values.ravel().tolist() == [1, 2, 3]


def test_only_rank_zero_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "pentimento.integrations.avalanche.distributed",
        SimpleNamespace(is_available=lambda: True, is_initialized=lambda: True, get_rank=lambda: 1),
    )
    streams = benchmark(task_labels=False)
    build(Naive, mlp, [RecorderPlugin(tmp_path / "run", streams.test_stream)]).train(streams.train_stream)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("make_model", [mlp, growing, cosine, multi_head])
def test_repair_after_each_experience_leaves_learning_alone(make_model, tmp_path):
    separate = make_model is multi_head
    stream = benchmark(task_labels=separate, class_ids_from_zero_in_each_exp=separate)

    def run(folder, **options):
        strategy = build(Naive, make_model, [RecorderPlugin(folder, stream.test_stream, **options)])
        if separate:  # Separate heads forget too little at the usual rate for a repair to be clearly better.
            strategy.optimizer.param_groups[0]["lr"] = strategy.optimizer.defaults["lr"] = 1.0
        for experience in stream.train_stream:
            strategy.train(experience)
        return [score for name, score in strategy.eval(stream.test_stream).items() if "test_stream" in name]

    plain, repaired = run(tmp_path / "plain"), run(tmp_path / "repaired", repair=True, exemplars=5)
    offline = pentimento.realign(tmp_path / "plain", exemplars=5, shared_head=not separate)
    assert repaired != plain
    assert np.mean(repaired) > np.mean(plain) + (0 if separate else 0.1)
    np.testing.assert_allclose(repaired[: offline.sizes["task"]], offline["saved"], atol=0.007)
    one, other = (arrays_in(tmp_path / name, Store(tmp_path / name).layers[-1]) for name in ("plain", "repaired"))
    assert all(np.array_equal(one[key], other[key]) for key in one)


@pytest.mark.parametrize(
    ("make_model", "scenario"), [(mlp, CLASSES), (growing, CLASSES), (multi_head, TASKS | FROM_ZERO)]
)
def test_joint_training_is_recorded_whole(make_model, scenario, tmp_path):
    streams, finals = benchmark(**scenario), []
    for kind in (Naive, JointTraining):
        strategy = build(kind, make_model, [RecorderPlugin(tmp_path / kind.__name__, streams.test_stream)])
        strategy.train(streams.train_stream, eval_streams=[])
        finals.append(np.mean(accuracies(strategy, streams.test_stream, 3)))
    result = pentimento.compare([tmp_path / "Naive", tmp_path / "JointTraining"])
    np.testing.assert_allclose(result["value"].sel(measure="average_accuracy"), finals)
    assert result["jointly"].values.tolist() == [0, 1]


@pytest.mark.parametrize("scenario", [CLASSES, CLASSES | FROM_ZERO])
def test_forward_transfer_is_from_avalanches_own_accuracies(scenario, tmp_path):
    streams = benchmark(**scenario)
    strategy = build(Naive, mlp, [RecorderPlugin(tmp_path, streams.test_stream, train_stream=streams.train_stream)])
    matrix = [accuracies(strategy, streams.test_stream, 3)]
    for experience in streams.train_stream:
        strategy.train(experience)
        matrix.append(accuracies(strategy, streams.test_stream, 3))
    forward = np.mean([matrix[task][task] - matrix[0][task] for task in (1, 2)])
    assert live(tmp_path)[0]["forward_transfer"].item() == pytest.approx(forward)
