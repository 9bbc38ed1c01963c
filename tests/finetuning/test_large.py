"""Quantised, offloaded and sharded models, held against PEFT, and against the same work on a model in one piece."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import sharded
import tiny_chats
import tiny_checkpoints as tiny
import torch
import transformers
import xarray as xr
from accelerate.hooks import AlignDevicesHook
from protected import trainer_for
from safetensors.torch import load_file

import pentimento
from pentimento.finetuning.pair import CheckpointPair
from pentimento.integrations.transformers import protect

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:peft", "ignore:Drift ended")
LORA = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj", "down_proj"], "task_type": "CAUSAL_LM"}
ROOM = 60_000
"""Bytes, for the embeddings of `pair` and less than its two blocks."""


def quantised(folder, bits=4):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} if bits == 4 else {"load_in_8bit": True}
    options = {"quantization_config": transformers.BitsAndBytesConfig(**settings), "device_map": {"": "cpu"}}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    for each in model.modules():
        each.support_avx512bf16_for_cpu = False  # That would round to bfloat16, and fail in training.
    return model


def with_lora(base, folder):
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(**LORA))
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-2)
    for step in range(40):
        model(ids := tiny.chains(1, 16, step), labels=ids).loss.backward()
        optimiser.step(), optimiser.zero_grad()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "saved", [True, pytest.param(False, marks=pytest.mark.heavy)], ids=["saved in 4 bits", "loaded in 8"]
)
def test_qlora_is_diagnosed_and_repaired_to_an_adapter_on_the_quantised_base(pair, tmp_path, saved):
    bits, option = (4, {"adapter_base": tmp_path / "base"}) if saved else (8, {"quantise": "int8"})
    base = tiny.saved(quantised(pair.before), tmp_path / "base") if saved else pair.before
    tuned, given = with_lora(quantised(pair.before, bits), tmp_path / "after"), (base, tmp_path / "after")
    found = pentimento.diagnose_checkpoints(*given, pair.old, **option)
    old, after = (tiny.own_loss(each, pair.old) for each in (quantised(pair.before, bits), tuned))
    assert found["score"].sel(curve=["before", "live"]).values[0] == pytest.approx(
        [old, after], abs=1e-4 if saved else 0.02
    )
    assert found["block_damage"].sum() == pytest.approx(found["block_total"].item(), rel=0.1)
    blocks = CheckpointPair.find(*given, "cpu", **option).load_model("after").model.layers
    assert max(each.numel() for each in blocks.parameters() if each.is_floating_point()) < 32 * 16

    result = pentimento.repair_checkpoints(*given, pair.new, tmp_path / "out", old_data=pair.old, **option)
    assert [each.name for each in (tmp_path / "out").glob("[!.]*")] == ["adapter"]
    repaired = peft.PeftModel.from_pretrained(quantised(pair.before, bits), tmp_path / "out/adapter")
    assert tiny.own_loss(repaired, pair.old) < old + 0.5 * (after - old)
    start, end = (tiny.own_loss(each, pair.new) for each in (quantised(pair.before, bits), tuned))
    assert tiny.own_loss(repaired, pair.new) < end + 0.06 * (start - end)
    assert result["share"][0] == pytest.approx((after - tiny.own_loss(repaired, pair.old)) / (after - old), abs=0.08)


@pytest.mark.parametrize("option", [{"quantise": "nf4"}, {"max_memory": "120KB"}, {"max_rank": 8}], ids=str)
def test_a_chat_adapter_is_repaired_by_regression_within_limits_on_memory_or_rank(chats, tmp_path, option):
    result = pentimento.repair_checkpoints(chats.before, chats.after, chats.new, tmp_path, skills=False, **option)
    assert result.chosen.startswith("block-wise regression")
    base = quantised(chats.before) if "quantise" in option else tiny.loaded(chats.before)
    repaired = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert repaired.peft_config["default"].r <= option.get("max_rank", 48)
    assert tiny_chats.accuracy(repaired, "old") > 0.9
    assert tiny_chats.accuracy(repaired, "new") > 0.95


def test_qlora_is_protected(chats, tmp_path):
    model = quantised(chats.before)
    for each in model.modules():
        each.support_avx512bf16_for_cpu = torch.cpu._is_avx512_bf16_supported()  # As it comes.
    options = {"learning_rate": 1e-2, "per_device_train_batch_size": 32, "lr_scheduler_type": "constant"}
    protect(trainer := trainer_for(model, tmp_path, True, max_steps=100, **options))
    trainer.train()
    assert tiny_chats.accuracy(trainer.model.eval(), "old") > 0.7
    assert tiny_chats.accuracy(trainer.model, "new") > 0.5


def test_an_offloaded_model_gives_the_same_diagnosis_and_the_same_repair(pair, diagnosis, tmp_path):
    places = CheckpointPair.find(pair.before, pair.after, "cpu", ROOM).load_model("after").hf_device_map
    assert (places["model.layers.1"], places["lm_head"]) == ("disk", "cpu")
    found = pentimento.diagnose_checkpoints(pair.before, pair.after, pair.old, max_memory=f"{ROOM // 1000}KB")
    xr.testing.assert_allclose(found["split"], diagnosis["split"], atol=1e-5)
    for name, room in (("whole", None), ("offloaded", {"cpu": ROOM})):
        given = {"old_data": pair.old, "max_memory": room, "max_tokens": 1500, "device": "cpu"}
        pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path / name, **given)
    saved = (tiny.loaded(tmp_path / name / "model").state_dict() for name in ("whole", "offloaded"))
    torch.testing.assert_close(*saved, atol=1e-4, rtol=0)


def test_an_adapter_on_an_offloaded_base_is_repaired_as_it_is_when_merged(pair, tmp_path, monkeypatch):
    fetch, fetched = AlignDevicesHook.pre_forward, set()

    def one_at_a_time(hook, module, *arguments, **options):
        fetched.update([module] * hook.offload)
        assert sum(not each.weight.is_meta for each in fetched if hasattr(each, "weight")) <= 1
        return fetch(hook, module, *arguments, **options)

    monkeypatch.setattr(AlignDevicesHook, "pre_forward", one_at_a_time)
    with_lora(tiny.loaded(pair.before), tmp_path / "after")
    files, losses = sorted(pair.before.parent.rglob("*")), []
    for name, room in (("whole", None), ("offloaded", ROOM)):
        given = {"old_data": pair.old, "max_memory": room, "max_tokens": 1500}
        pentimento.repair_checkpoints(pair.before, tmp_path / "after", pair.new, tmp_path / name, **given)
        model = peft.PeftModel.from_pretrained(tiny.loaded(pair.before), tmp_path / name / "adapter")
        losses.append([tiny.own_loss(model, each) for each in (pair.old, pair.new)])
    assert losses[1] == pytest.approx(losses[0], abs=0.05)
    assert all("lora_" in key for key in load_file(tmp_path / "offloaded/adapter/adapter_model.safetensors"))
    assert sorted(pair.before.parent.rglob("*")) == files


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantise": "4bit"}, "nf4, fp4 or int8"),
        ({"quantise": "nf4"}, "is not an adapter"),
        ({"max_memory": "lots"}, "Give a size"),
        ({"max_memory": "0=1GB"}, "size for the device cpu"),
        ({"max_memory": 100}, "too small"),
        ({"max_memory": ROOM, "by_block": True}, "an offloaded model"),
    ],
)
def test_what_cannot_be_placed_is_refused(pair, options, cause):
    with pytest.raises(pentimento.InputError, match=cause):
        pentimento.diagnose_checkpoints(pair.before, pair.after, pair.old, device="cpu", **options)


def test_dora_on_a_quantised_base_is_refused_and_a_full_base_is_named(pair, tmp_path):
    peft.get_peft_model(tiny.loaded(pair.before), peft.LoraConfig(**LORA, use_dora=True)).save_pretrained(
        tmp_path / "a"
    )
    base = tiny.saved(quantised(pair.before), tmp_path / "base")
    with pytest.raises(pentimento.InputError, match="only plain LoRA"):
        pentimento.diagnose_checkpoints(base, tmp_path / "a", pair.old, adapter_base=base)
    peft.get_peft_model(tiny.loaded(pair.before), peft.LoraConfig(**LORA)).save_pretrained(tmp_path / "b")
    with pytest.raises(pentimento.InputError, match="not quantised in the same way"):
        pentimento.diagnose_checkpoints(base, tmp_path / "b", pair.old)
    result = pentimento.diagnose_checkpoints(base, tmp_path / "b", pair.old, adapter_base=base)
    assert result["final_split"].sel(part="total") == pytest.approx(0, abs=1e-6)  # The adapter is untrained.


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="This PyTorch cannot run FSDP on CPUs.")
def test_under_fsdp_protection_and_the_callback_agree_with_one_process(chats, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local_addr=127.0.0.1",
        "--nproc_per_node=2",
    ]
    script = Path(__file__).parents[1] / "sharded.py"
    done = subprocess.run([*launch, script, chats.before, tmp_path], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-5000:]
    theirs, logged = sharded.trained(tiny.loaded(chats.before), tmp_path / "one")
    start = torch.nn.utils.parameters_to_vector(chats.first.parameters()).detach().numpy()
    assert np.linalg.norm(np.load(tmp_path / "weights.npy") - theirs) < 1e-3 * np.linalg.norm(theirs - start)
    keys = ["protection_drift", "protection_replay_steps", *(key for key in logged if "forgetting" in key)]
    ours = json.loads((tmp_path / "logged.json").read_text())
    assert {key: ours[key] for key in keys} == pytest.approx({key: logged[key] for key in keys}, abs=1e-3)
    assert logged["eval_forgetting_total"] > 0.01
