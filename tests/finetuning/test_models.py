"""Architectures and adapters, each against what its own library computes; and that what is saved is what was scored."""

import copy
import json
import shutil

import peft
import pytest
import tiny_checkpoints as tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import pentimento
from pentimento.common.results import warnings_of
from pentimento.finetuning.models import adapters, folders
from pentimento.finetuning.models.predictor import find_blocks
from pentimento.finetuning.save import model as writer
from pentimento.finetuning.save.folders import save_processor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = {"max_tokens": 800, "context": 24}
GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 999,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_live(before, after, model, file):
    result = pentimento.diagnose_checkpoints(before, after, file)
    assert result["score"].sel(curve="live").item() == pytest.approx(tiny.own_loss(model, file), abs=1e-4)
    return " ".join(warnings_of(result))


def seeing(family):
    torch.manual_seed(0)
    text = tiny.config("gemma3_text" if family == "gemma3" else "llama", **GROUPED).to_dict()
    vision = VISION | {"patch_size": 4} | ({"model_type": "clip_vision_model"} if family == "llava" else {})
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny.built("gemma2", final_logit_softcapping=0.7, initializer_range=0.2),
        lambda: tiny.built("granite", logits_scaling=3.0, initializer_range=0.2),
        lambda: tiny.built("cohere", logit_scale=0.3, initializer_range=0.2),
        lambda: seeing("llava"),
    ],
    ids=["cap", "divisor", "factor", "multimodal"],
)
def test_the_loss_is_transformers_own(pair, tmp_path, build):
    folder = tiny.saved(model := build(), tmp_path)
    edit(folder / "config.json", architectures=[f"FSDP{type(model).__name__}"])
    assert_live(folder, folder, model, pair.old)


def test_unused_rows_may_be_cut_off(pair, tmp_path):
    padded = copy.deepcopy(pair.first)
    padded.resize_token_embeddings(64)
    assert_live(tiny.saved(padded, tmp_path / "before"), pair.after, pair.second, pair.old)
    result = pentimento.repair_checkpoints(tmp_path / "before", pair.after, pair.new, tmp_path, **SMALL)
    assert result["share"].sel(task="old") > 0.3


def adapter(pair, folder, tokens=None, **options):
    base = tiny.loaded(pair.before)
    base.resize_token_embeddings(tokens)
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(base, config).eval()
    for each in tuned.parameters():
        each.data += each.requires_grad * 0.1 * torch.randn_like(each)
    tuned.save_pretrained(folder)
    return tuned


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
        {"tokens": 48, "trainable_token_indices": [30, 45]},
        {"init_lora_weights": "pissa"},
    ],
    ids=str,
)
def test_an_adapter_gives_what_peft_does_unmerged(pair, tmp_path, options):
    tuned = adapter(pair, tmp_path, **options)
    assert_live(pair.before, tmp_path, tuned, pair.old)


def test_an_adapter_that_is_not_applied_whole_is_refused(pair, tmp_path, monkeypatch):
    adapter(pair, tmp_path)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    tensors = {key: each.clone() for key, each in tensors.items()}
    with monkeypatch.context() as patch:
        patch.setattr(adapters.PeftModel, "merge_and_unload", lambda tuned: tuned.unload(), raising=False)
        with pytest.raises(pentimento.InputError, match=r"differ by .* from those of PEFT"):
            pentimento.diagnose_checkpoints(pair.before, tmp_path, pair.old)
    for spoilt in ({k.replace("layers.1", "layers.7"): v for k, v in tensors.items()}, dict([*tensors.items()][:2])):
        save_file(spoilt, file)
        with pytest.raises(pentimento.InputError, match="do not match"):
            pentimento.diagnose_checkpoints(pair.before, tmp_path, pair.old)
    edit(tmp_path / "adapter_config.json", init_lora_weights="pissa_niter_4")
    with pytest.raises(pentimento.InputError, match="began as pissa_niter_4"):
        pentimento.diagnose_checkpoints(pair.before, tmp_path, pair.old)


def test_a_qlora_adapter_goes_on_full_weights_only_on_request(pair, tmp_path):
    tuned = adapter(pair, tmp_path / "adapter")
    edit(shutil.copytree(pair.after, tmp_path / "4bit") / "config.json", quantization_config={"load_in_4bit": True})
    edit(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(tmp_path / "4bit"))
    given = pair.before, tmp_path / "adapter", pair.old
    with pytest.raises(pentimento.InputError, match=r"quantised otherwise.*--adapter-base"):
        pentimento.diagnose_checkpoints(*given)
    result = pentimento.diagnose_checkpoints(*given, adapter_base=pair.before)
    assert result["score"].sel(curve="live").item() == pytest.approx(tiny.own_loss(tuned, pair.old), abs=1e-4)


def test_a_name_on_the_hub_takes_a_revision(pair, monkeypatch):
    revisions = {("us/model", None): pair.before, ("us/model", "refs/pr/1"): pair.after}
    monkeypatch.setattr(folders, "snapshot_download", lambda name, revision, **_: revisions[name, revision])
    assert_live("us/model", "us/model@refs/pr/1", pair.second, pair.old)


def test_a_decoders_class_is_read_before_its_padding(tmp_path):
    model = tiny.built("llama", "AutoModelForSequenceClassification", num_labels=3, initializer_range=0.3)
    ids, labels = tiny.labelled(0, 90, 0)
    rows = [{"text": f"{tiny.words(each)} <end>", "label": int(at)} for each, at in zip(ids, labels, strict=True)]
    folders = tiny.saved(model, tmp_path / "a"), tiny.saved(tiny.classifying(model, 0, 1, 1e-3), tmp_path / "b")
    result = pentimento.diagnose_checkpoints(*folders, rows)
    own = (model(torch.nn.functional.pad(ids, (0, 1))).logits.argmax(1) == labels).double().mean().item()
    assert result["score"].sel(curve="before").item() == pytest.approx(own)
    assert result["block_damage"].sum() == pytest.approx(result["block_total"].item(), abs=1e-4)


@pytest.mark.parametrize("first", [0, 1])
def test_classes_that_are_called_by_numbers(classifiers, tmp_path, first):
    model = copy.deepcopy(classifiers.first)
    model.config.id2label = {at: str(at + 1) for at in range(3)}
    ids, labels = tiny.labelled(0, 90, 0)
    rows = [{"text": tiny.words(each), "label": int(at) + first} for each, at in zip(ids, labels, strict=True)]
    result = pentimento.diagnose_checkpoints(tiny.saved(model, tmp_path), tmp_path, rows)
    assert result["score"][0, 0] == pytest.approx((model(ids).logits.argmax(1) == labels).double().mean().item())


def test_a_multimodal_model_is_saved_whole_in_each_tensors_precision(pair, tmp_path):
    first = tiny.speaking(seeing("gemma3"), 0, 30, 1e-2)
    for name, model in (("before", first), ("after", tiny.speaking(first, 1, 15, 3e-3))):
        norm = model.model.language_model.norm.weight.data.clone()
        model.bfloat16().model.language_model.norm.weight.data = norm
        tiny.saved(model, tmp_path / name)
    (tmp_path / "before/preprocessor_config.json").write_text("{}")
    pentimento.repair_checkpoints(
        tmp_path / "before", tmp_path / "after", pair.new, tmp_path, old_data=pair.old, device="cpu", **SMALL
    )
    given, saved = (load_file(tmp_path / each / "model.safetensors") for each in ("after", "model"))
    assert {key: each.dtype for key, each in saved.items()} == {key: each.dtype for key, each in given.items()}
    assert (tmp_path / "model/preprocessor_config.json").exists()
    assert all("language_model" in name for name in find_blocks(first)), "The larger tower, for images, was taken."


def test_a_repaired_model_stops_where_it_was_taught_to(pair, tmp_path):
    """The rows are plain text, and nothing but the model says that a trainer put the end token after them."""

    def sentences(count, seed):
        return torch.nn.functional.pad(tiny.chains(1, count, seed, 12), (0, 1), value=tiny.VOCABULARY - 1)

    def batch(step):
        ids = torch.nn.functional.pad(sentences(16, step), (0, 1))
        return {"input_ids": ids, "labels": ids}

    tuned = tiny.trained(pair.first, batch, 60, 1e-2)
    tuned.generation_config.eos_token_id = 1
    rows = [{"text": tiny.words(each)} for each in sentences(200, 1000)]
    given = pair.before, tiny.saved(tuned, tmp_path / "after"), rows, tmp_path
    pentimento.repair_checkpoints(*given, max_tokens=2400)
    saved, ids = tiny.loaded(tmp_path / "model"), sentences(100, 999)
    theirs, ours = (each(ids).logits[:, -1].softmax(1)[:, 0].mean().item() for each in (tuned, saved))
    assert ours > 0.7 * theirs > 0.4
    assert saved.generation_config.eos_token_id == [1, 0]


def test_a_base_model_that_was_taught_to_chat_keeps_the_template_and_stops_at_its_marker(tmp_path):
    template = tiny.TEMPLATE.replace("<end> ", "<|im_end|>")
    for seed, side in enumerate(("before", "after")):
        tiny.built("llama", seed=seed, vocab_size=260, eos_token_id=257).save_pretrained(tmp_path / side)
        tiny.byte_tokenizer(template if seed else None).save_pretrained(tmp_path / side)
    turns = ([{"role": role, "content": f"It is {at}."} for role in ("user", "assistant")] for at in range(60))
    rows = [{"messages": each} for each in turns]
    pentimento.repair_checkpoints(tmp_path / "before", tmp_path / "after", rows, tmp_path, max_tokens=3000)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer.chat_template == template
    assert tokenizer.decode(tiny.loaded(tmp_path / "model").generation_config.eos_token_id) == "</s><|im_end|>"


def test_a_folder_that_does_not_load_as_what_was_scored_is_not_kept(pair, tmp_path, monkeypatch):
    def spoilt(pair, folder):
        save_processor(pair, folder), edit(folder / "config.json", hidden_act="relu")

    monkeypatch.setattr(writer, "save_processor", spoilt)
    with pytest.raises(pentimento.InputError, match="not the one that was scored"):
        pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path, old_data=pair.old, **SMALL)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("where", ["models.loading._base_config", "metrics.predictions.Predictions.run"])
def test_running_out_of_memory_says_what_to_lower(pair, cli, monkeypatch, where):
    def allocate(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 68719476736 bytes.")

    monkeypatch.setattr(f"pentimento.finetuning.{where}", allocate)
    outcome = cli("diagnose", pair.before, pair.after, "--old-data", pair.old)
    assert (outcome.code, len(outcome.err.strip().splitlines())) == (2, 1)
    assert "more memory than there is. Lower --context" in outcome.err
