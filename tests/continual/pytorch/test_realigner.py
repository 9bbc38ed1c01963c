from contextlib import nullcontext

import numpy as np
import pytest
import torch
from recorded import within_budget
from torch import nn
from toy_models import Net, accuracy, examples, fit, loader

from pentimento import InputError, Realigner, Recorder


def train_all(realigner_of):
    model = Net()
    realigner = realigner_of(model)
    for task in range(3):
        with realigner.task(task, loader(task), head=model.heads[task]) if realigner else nullcontext():
            fit(model, loader(task), task, epochs=8)
    return model, realigner


def test_old_heads_improve_and_nothing_else_changes():
    plain, _ = train_all(lambda model: None)
    repaired, realigner = train_all(lambda model: Realigner(model, layer="body"))
    changed = {key for key, value in plain.state_dict().items() if not torch.equal(value, repaired.state_dict()[key])}
    assert changed == {f"heads.{task}.{part}" for task in realigner.repaired for part in ("weight", "bias")}
    assert sum(accuracy(repaired, task) - accuracy(plain, task) for task in (0, 1)) > 0.1
    for task in (0, 1):
        assert (accuracy(repaired, task) > accuracy(plain, task)) == (str(task) in realigner.repaired)
    _, frugal = train_all(lambda model: Realigner(model, layer="body", exemplars=5))
    assert realigner.bytes_kept["0"] - frugal.bytes_kept["0"] >= 15 * 16 * 4


def test_repair_in_place_is_repair_of_the_recorded_run(tmp_path):
    model = Net()
    recorder, realigner = (
        Recorder(model, tmp_path, layers="body"),
        Realigner(model, layer="body", exemplars=20),
    )
    for task, head in enumerate(model.heads[:2]):
        data = examples(task)
        with recorder.task(task, data, examples(task, split=1), head=head), realigner.task(task, data, head=head):
            fit(model, loader(task), task)
    offline = within_budget(tmp_path, 20)["0"][0]
    np.testing.assert_allclose(model.heads[0].weight.detach(), offline, atol=0.02 * abs(offline).max().item())


def test_heads_that_repair_cannot_write_to_are_refused_before_training():
    model = Net()
    realigner = Realigner(model, layer="body")
    with realigner.task(0, examples(0), head=model.heads[0]):
        pass
    for head, message in (
        (nn.utils.parametrizations.spectral_norm(nn.Linear(10, 3)), "does not keep the weights"),
        (nn.Linear(4, 3), "does not read"),
    ):
        with pytest.raises(InputError, match=message), realigner.task(1, examples(1), head=head):
            pytest.fail("Training began.")
