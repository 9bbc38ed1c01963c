import numpy as np
import pandas as pd
import pytest
import torch
from one_head import OneHeadNet, held_out, new_classes
from planted import bend, one_head_run, one_task, sequence
from sklearn.metrics import confusion_matrix, recall_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pentimento
from pentimento.continual.report.headline import summarize_diagnosis
from pentimento.continual.report.tables import main_split

QUICK = {"repair": False, "resamples": 20}


def test_classes_destinations_and_examples_agree_with_scikit_learn():
    run = one_task(lambda x: x[:, [1, 0, *range(2, 12)]]) | {"a/index_test": 1000 + np.arange(600)}
    found, labels = pentimento.tables(pentimento.diagnose(run, **QUICK)), run["a/labels_test"]
    before, after = ((run[f"a/{phase}/test"] @ run["a/weight"].T).argmax(1) for phase in (0, 1))
    classes, lost = found["classes"], (before == labels) & (after != labels)
    np.testing.assert_allclose(classes["at_end"], recall_score(labels, after, average=None))
    np.testing.assert_allclose(classes["rigid"], classes["lost"], atol=1e-9)
    assert (classes["lost"] > 0.8).tolist() == [True, True, False, False]
    assert found["lost_examples"]["index"].tolist() == (1000 + np.flatnonzero(lost)).tolist()
    assert set(found["lost_examples"]["cause"]) == {"rigid"}
    counts = confusion_matrix(labels[lost], after[lost])
    assert found["destinations"][["label", "answer", "examples"]].values.tolist() == [
        [str(label), str(1 - label), counts[label, 1 - label]] for label in np.argsort(-counts.sum(1), kind="stable")
    ]


def test_the_classes_parts_add_up_to_their_losses_and_average_to_the_tasks():
    result = pentimento.diagnose([one_head_run(seed, 0.5, change=bend) for seed in (0, 1)], shared_head=True, **QUICK)
    table = pentimento.tables(result)["classes"]
    parts = table[["confusion", "head_change", "rigid", "deformation", "forgotten"]]
    np.testing.assert_allclose(parts.sum(axis=1), table["lost"], atol=1e-12)
    assert table["lost"].mean() == pytest.approx(result["shared_split"].sel(shared_part="lost").item())
    assert table["deformation"].mean() == pytest.approx(result["final_split"].sel(part="deformation").item())


def test_a_shared_heads_report_has_one_total_and_no_legend_on_a_curve():
    result = pentimento.diagnose(one_head_run(keep=0.5, change=bend), shared_head=True, **QUICK)
    assert " ".join(summarize_diagnosis(result)).count(" lost ") == 1
    total, *parts = (float(cell.split()[0]) for cell in main_split(result)["at the last phase"])
    assert (len(parts), sum(parts)) == (5, pytest.approx(total, abs=0.3))
    for figure in map(pentimento.figures(result).get, ("curves", "split")):
        figure.draw_without_rendering()
        assert not figure.axes[0].get_legend().get_window_extent().overlaps(figure.axes[0].bbox)


@pytest.mark.parametrize("hold", [lambda data: data, lambda data: DataLoader(data, 16, shuffle=True)])
def test_a_lost_examples_index_is_its_place_in_the_users_data_though_shuffled_and_sampled(hold, tmp_path):
    inputs = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    model, data = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3)), TensorDataset(inputs, inputs.argmax(1))
    model[0].weight.data, model[1].weight.data, model[1].bias.data = torch.eye(3), torch.eye(3), torch.zeros(3)
    recorder = pentimento.Recorder(model, tmp_path, layers="0", max_examples=100, allow_overlap=True)
    with recorder.task("a", hold(data), hold(data), head="1"):
        pass
    model[0].weight.data = torch.eye(3)[[1, 0, 2]]
    recorder.snapshot()
    result = pentimento.diagnose(recorder, **QUICK)
    lost = pentimento.tables(result)["lost_examples"]
    shown, labels = data[lost["index"].tolist()]
    assert 40 < len(lost) < 100
    assert lost["label"].tolist() == list(map(str, labels.tolist()))
    assert lost["answer"].tolist() == list(map(str, model(shown).argmax(1).tolist()))


def test_the_command_writes_the_tables_also_when_nothing_is_lost(cli, tmp_path):
    np.savez(tmp_path / "run.npz", **sequence(lambda x, phase: x))
    assert cli("diagnose", tmp_path / "run.npz", "--no-repair", "--out", tmp_path, "--json").json["lost_examples"] == []
    assert len(pd.read_csv(tmp_path / "classes.csv")) == 8
    assert pentimento.tables(pentimento.load_result(tmp_path / "result.nc"))["destinations"].empty


def test_earlier_tasks_follow_a_head_that_is_replaced_as_it_grows(tmp_path):
    recorder = pentimento.Recorder(model := OneHeadNet("linear"), tmp_path, layers="body")
    for task, test in enumerate(held_out()):
        model.grow(task)
        with recorder.task(task, new_classes(task), test, head=model.head):
            model.learn(*new_classes(task))
    for shared in (None, False):
        live = pentimento.diagnose(recorder, shared_head=shared, **QUICK)["live"].isel(phase=-1)
        np.testing.assert_allclose(live.values.ravel(), [model.accuracy([test]) for test in held_out()])


def test_a_shared_head_need_be_given_only_at_each_onset():
    whole = one_head_run(keep=0.5)
    sparse = {
        key: each
        for key, each in whole.items()
        if key.endswith(("train", "test", "onset")) or int(key[1]) + 1 == int(key[3])
    }
    one, other = (pentimento.diagnose(run, shared_head=True, **QUICK)["shared_split"] for run in (whole, sparse))
    np.testing.assert_allclose(one, other)
