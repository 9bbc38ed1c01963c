"""A saved head, loaded into its module, gives the score that was reported; and `before` is not `after`."""

import copy
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from odd_models import HEADS, Net, accuracy, blobs, logits_of, trained
from planted import codes, final_split
from safetensors.torch import load_file, save_file
from sklearn.metrics import r2_score
from torch import nn
from torch.nn import functional as F

import pentimento
from pentimento import InputError, Realigner, Recorder, diagnose_finetuning
from pentimento.common.report.kinds import make_report

TRAIN, TEST, NEW = blobs(0), blobs(1), blobs(2)
PRIOR = torch.tensor([0.0, -4, -8])


class WithPrior(nn.Linear):
    def forward(self, x):
        return 0.5 * super().forward(x) + PRIOR


MODELS = {
    "shifted": {"finish": lambda head, x: head(x) + PRIOR},
    "scaled by class": {"finish": lambda head, x: head(x) * torch.tensor([3, -1, 0.2])},
    "selected": {"finish": lambda head, x: head(x)[:, [5, 1, 3]], "rows": 7},
    "masked": {"finish": lambda head, x: head(x).index_fill(1, torch.tensor([3]), -torch.inf), "rows": 4},
    "shifted without a bias": {"finish": lambda head, x: head(x) + PRIOR / 4, "head": HEADS["no bias"]},
    "selected cosine": {"finish": lambda head, x: head(x)[:, 2:], "head": HEADS["cosine"], "rows": 5},
    "normalised outside": {"finish": lambda head, x: head(7 * F.normalize(x))},
    "on the sphere": {"head": HEADS["on the sphere"]},
    "shifted inside": {"head": WithPrior},
}


def load(result, task, module, folder):
    pentimento.save_heads(result, folder / "heads.safetensors")
    saved = load_file(folder / "heads.safetensors")
    module.load_state_dict({part: saved[f"{task}.{part}"] for part in ("weight", "bias")}, strict=False)


def drift(model):
    model.turn().body.bias.data += 0.5
    return model


@pytest.mark.parametrize("name", MODELS)
def test_after_fine_tuning(name, tmp_path):
    before = trained(Net(**MODELS[name]), TRAIN)
    after = drift(copy.deepcopy(before))
    live = accuracy(after, TEST)
    result = diagnose_finetuning(before, after, TRAIN, TEST, head="heads.0", new_data=NEW[0])
    load(result, "old task", after.heads[0], tmp_path)
    assert accuracy(after, TEST) == pytest.approx(result["saved"].item(), abs=0.004)
    assert result["saved"] > live + 0.2


@pytest.mark.parametrize("name", MODELS)
def test_from_a_recorded_run_whose_model_has_switched_to_another_head(name, tmp_path):
    model = Net(**MODELS[name])
    recorder = Recorder(model, tmp_path / "run", layers="body")
    with recorder.task("a", TRAIN, TEST, head="heads.0"):
        trained(model, TRAIN)
    model.forward = lambda x: Net.forward(model, x, 1)
    with recorder.task("b", NEW, blobs(3), head="heads.1"):
        drift(model)
    recorder.snapshot()
    del model.forward
    result = pentimento.realign(recorder, exemplars=5)
    assert accuracy(model, TEST) == pytest.approx(result["live"].sel(task="a").item(), abs=0.004)
    load(result, "a", model.heads[0], tmp_path)
    assert accuracy(model, TEST) == pytest.approx(result["saved"].sel(task="a").item(), abs=0.004)
    assert accuracy(model, TEST) > 0.85


@pytest.mark.parametrize("name", MODELS)
def test_from_a_recorded_run(name, tmp_path):
    model = Net(**MODELS[name])
    recorder = Recorder(model, tmp_path / "run", layers="body")
    with recorder.task("a", TRAIN, TEST, head="heads.0"):
        trained(model, TRAIN)
    with recorder.task("b", NEW, blobs(3), head="heads.1", forward=lambda x: model(x, 1)):
        drift(model)
    result = pentimento.realign(recorder, exemplars=5)
    load(result, "a", model.heads[0], tmp_path)
    assert accuracy(model, TEST) == pytest.approx(result["saved"].item(), abs=0.004)
    assert result["saved"] > result["live"] + 0.2


def test_one_head_over_all_classes_under_a_prior(tmp_path):
    model = Net(finish=lambda head, x: head(x) - torch.arange(6.0), rows=6)
    recorder = Recorder(model, tmp_path / "run", layers="body")
    tasks = [[(x.roll(3 * task, 1), y + 3 * task) for x, y in (TRAIN, TEST)] for task in range(2)]
    for task, (train, test) in enumerate(tasks):
        with recorder.task(task, train, test, head="heads.0"):
            trained(model, train)
    result = pentimento.realign(recorder, shared_head=True, exemplars=5)
    load(result, "shared", model.heads[0], tmp_path)
    np.testing.assert_allclose([accuracy(model, test) for _, test in tasks], result["saved"], atol=0.004)
    assert result["saved"].mean() > result["live"].mean() + 0.1


@pytest.mark.parametrize(
    "options", [{"finish": lambda head, x: head(x) * torch.tensor([50, 2, 0.1]) + 9}, {"head": HEADS["scaled"]}]
)
def test_a_regression_whose_outputs_are_rescaled(options, tmp_path):
    before = Net(**options)
    train, test = ((x, logits_of(before(x)).detach()) for x, _ in (TRAIN, TEST))
    after = drift(copy.deepcopy(before))
    result = diagnose_finetuning(before, after, train, test, head="heads.0", new_data=NEW[0], objective="regression")
    load(result, "old task", after.heads[0], tmp_path)
    score = r2_score(test[1].numpy(), logits_of(after(test[0])).detach().numpy())
    assert (score, result["saved"].item()) == pytest.approx((1, 1), abs=1e-3)


def test_a_model_that_has_lost_the_head_has_no_live_score(tmp_path):
    before = trained(Net(), TRAIN)
    after = copy.deepcopy(before).turn()
    reattached = accuracy(after, TEST)
    after.heads[0] = nn.Linear(8, 5)
    result = diagnose_finetuning(
        before, after, TRAIN, TEST, head="heads.0", new_data=NEW[0], report=tmp_path / "report.html"
    )
    assert result["live"].sel(phase=1).isnull().all()
    assert result["head_change"].isnull().all()
    assert final_split(result)["lost"] == pytest.approx(accuracy(before, TEST) - reattached)
    assert pentimento.tables(result)["classes"]["at_end"].mean() == pytest.approx(reattached)
    report = make_report(result)
    assert "no longer has this head" in " ".join(report.answer())
    assert "Repair the heads" in report.next_steps()[0]
    assert "nan" not in (tmp_path / "report.html").read_text(encoding="utf-8").split()


def test_a_before_that_was_fine_tuned_too_is_refused(tmp_path):
    model = trained(Net(), TRAIN)
    kept = copy.deepcopy(model)
    uncopied = model.state_dict()
    shallow = copy.deepcopy(model)
    shallow.body = model.body
    for parameter in model.body.parameters():
        parameter.data.neg_()
    save_file(model.state_dict(), file := tmp_path / "after.safetensors")
    detached = {key: value.detach().cpu() for key, value in uncopied.items()}
    for before, after in (
        (model, model),
        (uncopied, model),
        (detached, model.state_dict()),
        (shallow, model),
        (uncopied, file),
        (uncopied, copy.deepcopy(model)),
        (model, file),
        (file, file),
    ):
        with pytest.raises(InputError, match=r"copy\.deepcopy"):
            diagnose_finetuning(before, after, TRAIN, TEST, head="heads.0", model=model)
    result = diagnose_finetuning(kept.state_dict(), file, TRAIN, TEST, head="heads.0", model=model)
    assert final_split(result)["lost"] == pytest.approx(accuracy(kept, TEST) - accuracy(model, TEST))


def test_a_frozen_part_may_be_shared():
    before = trained(Net(), TRAIN)
    after = copy.deepcopy(before)
    after.body = before.body.requires_grad_(False)
    after.heads[0].weight.data.neg_()
    for pair in ((before, after), (before.state_dict(), after.state_dict())):
        result = diagnose_finetuning(*pair, TRAIN, TEST, head="heads.0", layers="body", model=after)
        assert result["head_change"].item() == pytest.approx(accuracy(before, TEST) - accuracy(after, TEST))


@pytest.fixture
def released(tmp_path):
    """What the release 6ce9a07 stored for the model "shifted", and a default `Realigner`'s state after one task."""
    with tarfile.open(Path(__file__).with_name("6ce9a07.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_a_released_run_with_retired_notices_opens_whole_and_resumes(released):
    def stored_notices():
        return json.loads((released / "run/manifest.json").read_text())["notes"]["notices"]

    notices = stored_notices()
    assert [record["code"] for record in notices] == ["unlabelled", "head_finished", "moved_since"]
    result = pentimento.diagnose(released / "run")
    np.testing.assert_allclose(result["final_split"], json.loads((released / "final_split.json").read_text()))
    assert codes(result) == {"earlier_release", "head_at_floor"}  # Task b was never trained.
    assert "had changed since phase 1" in result.warnings
    with pytest.raises(InputError, match=r"applied twice.*snapshot\(\)"):
        pentimento.save_heads(pentimento.realign(released / "run"), released / "heads.safetensors")

    model = Net(**MODELS["shifted"])
    model.load_state_dict(load_file(released / "run-model.safetensors"))
    recorder = Recorder(model, released / "run", layers="body", resume=True)
    recorder.watch("b", None, None, forward=lambda x: model(x, 1))
    recorder.snapshot()
    assert stored_notices() == notices
    repaired = pentimento.realign(recorder)
    load(repaired, "a", model.heads[0], released)
    assert accuracy(model, blobs(1, 30)) == repaired["saved"].sel(task="a") > repaired["live"].sel(task="a") + 0.2


def test_a_released_realigner_without_examples_carries_on_and_repairs_the_later_tasks(released):
    model = Net()
    model.load_state_dict(load_file(released / "realigner-model.safetensors"))
    first_head = model.heads[0].weight.clone()
    realigner = Realigner(model, layer="body")
    with pytest.warns(UserWarning, match="cannot check a new head for 'a'"):
        realigner.load(released / "realigner.safetensors")
    with realigner.task("b", TRAIN, head=model.heads[1]):
        model.heads[1].load_state_dict(model.heads[0].state_dict())
    with realigner.task("c", NEW, head=nn.Linear(8, 3)):
        model.turn()
    assert (realigner.learned, realigner.repaired) == (("a", "b", "c"), ("b",))
    assert torch.equal(model.heads[0].weight, first_head)
