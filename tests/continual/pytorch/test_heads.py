"""The model is the judge: whatever its head is, `live` is its own score, and a repair goes back into it."""

import copy

import numpy as np
import pytest
import torch
from odd_models import HEADS, Net, accuracy, blobs, trained
from planted import final_split
from torch import nn
from torch.nn import functional as F

import pentimento
from pentimento import InputError, Realigner, Recorder, diagnose_finetuning
from pentimento.common.results import get_warnings
from pentimento.continual.report.headline import summarize_diagnosis

TRAIN, TEST, NEW = blobs(0), blobs(1), blobs(2)

FINISHES = {
    "log-softmax": lambda head, x: head(x).log_softmax(1),
    "softmax": lambda head, x: head(x).softmax(1),
    "temperature": lambda head, x: head(x) / 0.2,
    "class offsets": lambda head, x: head(x) + torch.tensor([4.0, 0, -4]),
    "normalised outside": lambda head, x: head(7 * F.normalize(x)),
    "functional cosine": lambda head, x: 9 * F.linear(F.normalize(x), F.normalize(head.weight)),
}
MODELS = {name: {"head": head} for name, head in HEADS.items()} | {
    name: {"finish": finish} for name, finish in FINISHES.items()
}
MODELS["functional cosine"]["head"] = HEADS["no bias"]


def curve(result, name):
    return result[name].sel(layer=result.readout_layer).isel(run=0, task=0).dropna("phase").values.tolist()


@pytest.mark.parametrize("name", MODELS)
def test_a_recorded_head_gives_the_models_own_score(name, tmp_path):
    model = Net(**MODELS[name])
    recorder = Recorder(model, tmp_path, layers="body")
    with recorder.task("a", TRAIN, TEST, head=model.heads[0]):
        scores = [accuracy(trained(model, TRAIN), TEST)]
    scores.append(accuracy(model.turn(), TEST))
    recorder.snapshot()
    result = pentimento.diagnose(recorder, repair=False, resamples=20)
    assert curve(result, "live") == scores
    assert curve(result, "continual") == pytest.approx(scores, abs=0.004)
    assert final_split(result)["rigid"] == pytest.approx(scores[0] - scores[1], abs=0.01)
    assert scores[0] - scores[1] > 0.2


@pytest.mark.parametrize("drift", ["turn", "turn and shift"])
@pytest.mark.parametrize("name", MODELS)
def test_realigner_writes_any_head_and_can_undo_it(name, drift):
    model = Net(**MODELS[name])
    realigner = Realigner(model, layer="body")
    with realigner.task("a", TRAIN, head=model.heads[0]):
        onset = accuracy(trained(model, TRAIN), TEST)
    with realigner.task("b", NEW, head=model.heads[1], forward=lambda x: model(x, 1)):
        model.turn().body.bias.data += 0.5 * (drift != "turn")
        drifted, kept = accuracy(model, TEST), copy.deepcopy(model.state_dict())
    assert realigner.repaired == ("a",)
    assert accuracy(model, TEST) > onset - (0.01 if drift == "turn" else 0.08) > drifted + 0.1
    realigner.undo()
    torch.testing.assert_close(model.state_dict(), kept, rtol=0, atol=0)
    assert (accuracy(model, TEST), realigner.repaired) == (drifted, ())


@pytest.mark.parametrize("name", ["cosine", "no bias"])
def test_a_saved_head_fits_a_module_without_a_bias(name):
    before = trained(Net(HEADS[name]), TRAIN)
    after = copy.deepcopy(before).turn()
    after.body.bias.data += 0.5
    result = diagnose_finetuning(before, after, TRAIN, TEST, head="heads.0", new_data=NEW[0])
    assert not result["bias"].any()
    after.heads[0].weight.data = torch.tensor(result["weight"][0].values).float()
    assert accuracy(after, TEST) == pytest.approx(result["saved"].item(), abs=0.004)
    assert result["saved"] > accuracy(before, TEST) - 0.08


def test_a_regression_whose_outputs_are_unscaled_afterwards():
    scale, shift = torch.tensor([50.0, 2, 0.1]), torch.tensor([300.0, -5, 0])
    before = Net(finish=lambda head, x: head(x) * scale + shift)
    train, test = ((x, before(x).detach()) for x, _ in (TRAIN, TEST))
    result = diagnose_finetuning(before, copy.deepcopy(before), train, test, head="heads.0", objective="regression")
    assert curve(result, "live") + curve(result, "continual") == pytest.approx([1] * 4, abs=1e-4)


@pytest.mark.parametrize("first_label", [0, 3])
def test_a_model_that_keeps_some_of_its_heads_rows(first_label):
    before = trained(Net(finish=lambda head, x: head(x)[:, 3:6], rows=9), TRAIN)
    train, test = ((x, y + first_label) for x, y in (TRAIN, TEST))
    result = diagnose_finetuning(before, copy.deepcopy(before), train, test, head="heads.0")
    assert curve(result, "live") == curve(result, "continual") == [accuracy(before, TEST)] * 2


def test_masked_logits_and_probabilities_of_one_logit():
    masked = trained(Net(finish=lambda head, x: head(x).index_fill(1, torch.tensor([3]), -torch.inf), rows=4), TRAIN)
    masked.heads[0].bias.data[3] = 100
    result = diagnose_finetuning(masked, copy.deepcopy(masked), TRAIN, TEST, head="heads.0")
    assert curve(result, "live") == curve(result, "continual") == [accuracy(masked, TEST)] * 2
    single = Net(finish=lambda head, x: head(x).sigmoid().squeeze(1), rows=1)
    train, test = ((x, (single(x) > 0.5).long()) for x, _ in (TRAIN, TEST))
    assert curve(diagnose_finetuning(single, copy.deepcopy(single), train, test, head="heads.0"), "live") == [1, 1]


def test_a_head_that_is_not_the_whole_story_is_not_passed_off_as_it(tmp_path):
    before = trained(Net(finish=lambda head, x: 0.1 * head(x) + x[:, :3] * x[:, 3:6].abs()), TRAIN)
    after = copy.deepcopy(before).turn()
    with pytest.raises(InputError, match=r"does not give the model's own output.*leave out head="):
        diagnose_finetuning(before, after, TRAIN, TEST, head="heads.0")
    result = diagnose_finetuning(before, after, TRAIN, TEST)
    assert curve(result, "live") == [accuracy(before, TEST), accuracy(after, TEST)]
    for head in (before.heads[0], "heads.0"):
        for block in (
            Realigner(before, layer="body").task("a", TRAIN, head=head),
            Recorder(before, tmp_path, layers="body").task("a", TRAIN, TEST, head=head),
        ):
            with pytest.raises(InputError, match="does not give the model's own output"), block:
                pytest.fail("Training began.")


def test_another_heads_output_is_not_taken_for_this_ones(tmp_path):
    model = Net()
    model.forward = lambda x: [head(model.body(x)) for head in model.heads][model.active]
    model.active, recorder = 0, Recorder(model, tmp_path, layers="body")
    with recorder.task("a", TRAIN, TEST, head="heads.0"):
        score = accuracy(trained(model, TRAIN), TEST)
    model.active = 1
    recorder.snapshot()
    assert curve(pentimento.diagnose(recorder, repair=False), "live") == [score] * 2


def test_a_head_that_never_runs_is_refused_until_a_forward_applies_it(tmp_path):
    model, head = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Flatten(0)), nn.Linear(8, 3)
    recorder = Recorder(model, tmp_path, layers=["0", "1"])
    with pytest.raises(InputError, match="Pass a forward= function that applies the head"):
        recorder.begin("a", TRAIN, TEST, head=head)
    with recorder.task("a", TRAIN, TEST, head=head, forward=lambda x: head(model(x).reshape(-1, 8))):
        pass
    recorder.snapshot()
    assert pentimento.diagnose(recorder, repair=False, resamples=20).readout_layer == "1"


@pytest.mark.parametrize("given", ["name", "module of after", "state dicts", "nothing"])
def test_a_changed_head_is_its_own_part(given):
    before = trained(Net(), TRAIN)
    after = copy.deepcopy(before)
    after.heads[0].weight.data = after.heads[0].weight.data.roll(1, 0)
    head = {"module of after": after.heads[0], "nothing": None}.get(given, "heads.0")
    pair = (before.state_dict(), after.state_dict()) if given == "state dicts" else (before, after)
    result = diagnose_finetuning(*pair, TRAIN, TEST, head=head, model=Net(), layers="body", new_data=NEW[0])
    scores = [accuracy(model, TEST) for model in (before, after)]
    assert curve(result, "live") == scores
    assert (final_split(result)["lost"], result["head_change"].item()) == pytest.approx((0, scores[0] - scores[1]))
    assert summarize_diagnosis(result)[0].startswith(f"The model itself went from {scores[0]:.1%} to {scores[1]:.1%}")
    assert "lost no" not in " ".join(summarize_diagnosis(result))
    assert result["saved"] > scores[0] - 0.03


@pytest.mark.parametrize("padding", ["right", "left", "no mask"])
def test_a_decoders_head_reads_its_last_token(padding, tmp_path):
    from transformers import GPT2Config, GPT2ForSequenceClassification

    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "num_labels": 3}
    model = GPT2ForSequenceClassification(GPT2Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1)).eval()

    def data():
        mask = torch.arange(8) < torch.randint(2, 9, (200, 1))
        batch = {"attention_mask": mask.flip(1).long() if padding == "left" else mask.long()}
        batch["input_ids"] = torch.randint(1, 12, (200, 8)) * batch["attention_mask"]
        batch = {"input_ids": batch["input_ids"]} if padding == "no mask" else batch
        return [batch | {"labels": model(**batch).logits.argmax(1)}]

    train, test = data(), data()
    recorder = Recorder(model, tmp_path, layers="transformer.ln_f")
    realigner = Realigner(model, layer="score:input", exemplars=5)
    with recorder.task("a", train, test, head="score"), realigner.task("a", train, head="score"):
        before, first = copy.deepcopy(model), model.score
    model.score = nn.Linear(16, 3, bias=False)
    with realigner.task("b", data(), head=model.score):
        model.transformer.ln_f.weight.data[:8] *= -1
        after, second, model.score = copy.deepcopy(model), model.score, first
    after.score = copy.deepcopy(before.score)
    recorder.snapshot()
    inputs = {key: value for key, value in test[0].items() if key != "labels"}
    scores = [(each(**inputs).logits.argmax(1) == test[0]["labels"]).double().mean().item() for each in (after, model)]
    assert second is not first
    assert curve(diagnose_finetuning(before, after, train, test, head="score"), "continual") == [1, scores[0]]
    assert curve(pentimento.diagnose(recorder, repair=False), "continual") == [1, scores[0]]
    assert scores[1] > 0.9 > scores[0]


def test_half_precision_is_no_reason_for_doubt():
    before = trained(Net(HEADS["adapted"]), TRAIN).bfloat16()
    train, test = ((x.bfloat16(), y) for x, y in (TRAIN, TEST))
    result = diagnose_finetuning(before, copy.deepcopy(before), train, test, head="heads.0", layers="body")
    assert (curve(result, "live"), get_warnings(result)) == ([accuracy(before, test)] * 2, [])
    np.testing.assert_allclose(curve(result, "continual"), curve(result, "live"), atol=0.01)
