import copy

import numpy as np
import pytest
import torch
import xarray as xr
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune

from pentimento import InputError, diagnose_finetuning, save_heads

X = torch.randn(900, 6, generator=torch.Generator().manual_seed(0))
TRAIN, TEST = ((x, (x[:, 0] > 0).long()) for x in (X[:300], X[300:600]))


def network(first, second, classes=2):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Dropout(), nn.Linear(6, classes))
    for layer, weight in zip(
        (model[0], model[1], model[3]),
        (first, second, torch.arange(classes)[:, None] * torch.eye(1, 6)),
        strict=True,
    ):
        layer.weight.data, layer.bias.data = weight.clone(), torch.zeros(len(weight))
    return model


BEFORE = network(torch.eye(6), torch.eye(6))


def test_finds_the_layer_where_information_is_lost(tmp_path):
    after = network(-torch.eye(6), torch.eye(6) * (torch.arange(6) > 0), classes=5)
    result = diagnose_finetuning(BEFORE, after, TRAIN, TEST, head="3", report=tmp_path / "report.html")
    forgotten = result["final_split"].sel(part="forgotten").to_series()
    assert forgotten.to_dict() == pytest.approx({"0": 0, "1": 0.5}, abs=0.07)
    assert "Layer by layer" in (tmp_path / "report.html").read_text()
    assert BEFORE.training


def test_models_state_dicts_and_files_agree_and_the_saved_head_works(tmp_path):
    after = network(torch.eye(6).roll(1, 0), torch.eye(6), classes=5)
    save_file(after.state_dict(), tmp_path / "after.safetensors")
    template = network(torch.zeros(6, 6), torch.zeros(6, 6))
    kept = copy.deepcopy(template.state_dict())
    result = diagnose_finetuning(BEFORE, after, TRAIN, TEST, head=BEFORE[3], new_data=X[600:])
    loaded = diagnose_finetuning(
        BEFORE.state_dict(),
        tmp_path / "after.safetensors",
        TRAIN,
        TEST,
        head="3",
        model=template,
        new_data=X[600:],
    )
    xr.testing.assert_equal(result, loaded)
    torch.testing.assert_close(template.state_dict(), kept)
    save_heads(result, tmp_path / "head.safetensors")
    after[3] = nn.Linear(6, 2)
    after[3].load_state_dict(
        {key.rpartition(".")[2]: value for key, value in load_file(tmp_path / "head.safetensors").items()}
    )
    score = (after.eval()(TEST[0]).argmax(1) == TEST[1]).double().mean().item()
    assert score == result["repaired"].sel(exemplars=0) > 0.95 > result["continual"].min() + 0.3


def test_a_separate_head_and_a_custom_forward():
    result = diagnose_finetuning(
        BEFORE[:2],
        copy.deepcopy(BEFORE[:2]),
        TRAIN,
        TEST,
        head=copy.deepcopy(BEFORE[3]),
        forward=lambda model, x: model(-x),
    )
    assert result["continual"].sel(layer="output").max() == 0


def test_pickles_and_wrong_weights_are_refused(tmp_path):
    torch.save(BEFORE.state_dict(), tmp_path / "after.pt")
    with pytest.raises(InputError, match="Pickles are never opened"):
        diagnose_finetuning(BEFORE, tmp_path / "after.pt", TRAIN, TEST)
    with pytest.raises(InputError, match="'after' do not fit"):
        diagnose_finetuning(BEFORE, {"module.0.weight": torch.eye(6)}, TRAIN, TEST)


def test_a_new_head_that_is_worse_is_not_saved():
    """Fine-tuning flips the features only far from the old task, where the new data lies."""

    def forward(model, x):
        return model(x * (1 - 2 * (model is after) * (x[:, -1:] > 50)))

    after, far = copy.deepcopy(BEFORE), X[600:] + 100 * torch.eye(6)[-1]
    result = diagnose_finetuning(BEFORE, after, TRAIN, TEST, head="3", new_data=far, forward=forward)
    assert result["repaired"].sel(exemplars=0) < 0.5
    assert (result["saved_head"], result["saved"]) == ("live", result["live"].sel(phase=1).max())
    np.testing.assert_array_equal(result["weight"][0], BEFORE[3].weight.detach())


def test_an_early_layer_that_knows_nothing_is_no_cause_for_warning():
    class Product(nn.Linear):
        def forward(self, x):
            return super().forward(x * x[:, 1:2])

    model = nn.Sequential(nn.Linear(6, 6), Product(6, 6), nn.Linear(6, 2))
    model.load_state_dict(nn.Sequential(BEFORE[0], BEFORE[1], BEFORE[3]).state_dict())
    train, test = ((x, model(x).argmax(1)) for x, _ in (TRAIN, TEST))
    result = diagnose_finetuning(model, copy.deepcopy(model), train, test, head="2")
    assert result["diagnostic"].sel(layer="0").max() < 0.6
    assert "constant answer" not in result.warnings


def test_a_pooling_function_is_given_only_the_layers_that_were_asked_for():
    model = nn.Sequential(nn.Conv1d(6, 6, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(6, 2))
    train, test = ((x[..., None].repeat(1, 1, 4), y) for x, y in (TRAIN, TEST))
    result = diagnose_finetuning(
        model, copy.deepcopy(model), train, test, head="3", layers="0", pool=lambda value: value.mean(2)
    )
    assert (result.readout_layer, result["stand_in"].max()) == ("0", 0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("computed", [nn.utils.weight_norm, lambda layer: prune.identity(layer, "weight")])
def test_state_dicts_of_a_model_whose_weights_are_computed(computed):
    before, after, template = (network(sign * torch.eye(6), torch.eye(6)) for sign in (1, -1, 1))
    for model in (before, after, template):
        model[3].weight.data += 1e-3
        computed(model[3])
    result = diagnose_finetuning(before.state_dict(), after.state_dict(), TRAIN, TEST, head="3", model=template)
    assert result["continual"].values.ravel()[-2:].tolist() == [1, 0]
