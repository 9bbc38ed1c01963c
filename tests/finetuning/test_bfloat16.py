"""Diagnosis, repair and `protect` in bfloat16, end to end.

Autocast is used only for wide models on hardware with bfloat16 instructions, which no other test has. Here it is
forced on, and PyTorch emulates it on any CPU. Results are judged in float32, by Transformers itself.
"""

import copy

import numpy as np
import pytest
import tiny_chats
import tiny_checkpoints as tiny
import torch
from peft import PeftModel
from protected import DEFAULT_CHAT_DRIFT, trainer_for
from safetensors.torch import load_file

import pentimento
from pentimento.finetuning.models import precision
from pentimento.integrations.transformers import protect

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:peft")


@pytest.fixture
def autocast(monkeypatch):
    """Force autocast on. The set that is returned gathers the dtypes that linear layers have put out."""
    monkeypatch.setattr(precision, "_is_bf16_faster", lambda model: model.dtype == torch.float32)
    output_dtypes = set()

    def note_dtype(module, _inputs, output):
        if isinstance(module, torch.nn.Linear):
            output_dtypes.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note_dtype):
        yield output_dtypes


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["saved in float32", "saved in bfloat16"])
def saved_dtype(request):
    return request.param


@pytest.fixture
def text_checkpoints(pair, saved_dtype, tmp_path):
    """The folders of the base and the fine-tuned language model, saved in that dtype."""
    before = tiny.saved(copy.deepcopy(pair.first).to(saved_dtype), tmp_path / "before")
    after = tiny.saved(copy.deepcopy(pair.second).to(saved_dtype), tmp_path / "after")
    return before, after


def read_dtypes(folder):
    return {weight.dtype for weight in load_file(folder / "model.safetensors").values()}


def compute_losses(folders, data):
    return [tiny.own_loss(tiny.loaded(folder), data) for folder in folders]


def test_a_chat_model_is_repaired(chats, autocast, saved_dtype, tmp_path):
    before = tiny_chats.saved(copy.deepcopy(chats.first).to(saved_dtype), tmp_path / "before")
    out = tmp_path / "out"
    result = pentimento.repair_checkpoints(before, chats.after, chats.new, out, adapter_base=before)
    assert torch.bfloat16 in autocast
    assert result.attrs["repaired"]
    assert read_dtypes(out / "model") == {saved_dtype}

    merged = tiny.loaded(out / "model")
    adapted = PeftModel.from_pretrained(tiny.loaded(before), out / "adapter")
    for model in (merged, adapted):
        assert tiny_chats.accuracy(model, "old") >= 0.95
        assert tiny_chats.accuracy(model, "new") >= 0.97


def test_a_language_model_is_repaired_on_plain_text(pair, text_checkpoints, autocast, saved_dtype, tmp_path):
    out = tmp_path / "out"
    result = pentimento.repair_checkpoints(*text_checkpoints, pair.new, out, max_tokens=3000, context=24)
    assert torch.bfloat16 in autocast
    assert read_dtypes(out / "model") == {saved_dtype}

    folders = (*text_checkpoints, out / "model")
    old_base, old_finetuned, old_repaired = compute_losses(folders, pair.old)
    new_base, new_finetuned, new_repaired = compute_losses(folders, pair.new)
    recovered = (old_finetuned - old_repaired) / (old_finetuned - old_base)
    retained = (new_base - new_repaired) / (new_base - new_finetuned)
    assert recovered > 0.7
    assert retained > 0.95
    assert result["share"].sel(task="new") == pytest.approx(retained, abs=0.02)


def test_a_diagnosis_of_text_has_the_losses_and_the_decomposition_of_float32(
    pair, diagnosis, text_checkpoints, autocast
):
    """Its losses are what is reported, so they must not be rounded as those that only steer a repair may be."""
    result = pentimento.diagnose_checkpoints(*text_checkpoints, pair.old, new_data=pair.new, by_block=True)
    old_losses = result["score"].sel(curve=["before", "live"]).values[0]
    np.testing.assert_allclose(old_losses, compute_losses(text_checkpoints, pair.old), atol=1e-4)
    np.testing.assert_allclose(result["new_score"], compute_losses(text_checkpoints, pair.new), atol=1e-4)
    np.testing.assert_allclose(result["final_split"], diagnosis["final_split"], atol=0.02)


def test_a_diagnosis_of_a_chat_model_has_the_responses_of_float32(chats, autocast):
    result = pentimento.diagnose_checkpoints(chats.before, chats.after, new_data=chats.new, questions=chats.questions)
    assert torch.bfloat16 in autocast

    rows = pentimento.tables(result)["answers"]
    for side, model in (("before", chats.first), ("after", chats.second)):
        expected = tiny_chats.answers(model, rows["request"].tolist(), 64)
        assert np.mean(rows[side] == expected) > 0.9  # Rounding may decide between two words that are nearly tied.


@pytest.mark.parametrize(
    ("lora", "weights_dtype", "learning_rate"),
    [(False, torch.float32, 5e-3), (True, torch.bfloat16, 1e-2)],
    ids=["mixed precision", "LoRA on weights in bfloat16"],
)
def test_a_chat_model_is_protected(chats, autocast, tmp_path, lora, weights_dtype, learning_rate):
    base_model = tiny.loaded(chats.before).to(weights_dtype)
    trainer = trainer_for(base_model, tmp_path, lora, max_steps=100, learning_rate=learning_rate, bf16=True)
    protect(trainer)
    assert torch.bfloat16 in autocast  # The trainer's own autocast has not begun.
    trainer.train()

    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).float().eval()
    assert tiny_chats.accuracy(model, "old") > 0.9
    assert tiny_chats.accuracy(model, "new") > 0.9
    assert trainer.state.log_history[-1]["protection_drift"] <= DEFAULT_CHAT_DRIFT
