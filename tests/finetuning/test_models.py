"""Tests that architectures and adapters score as in their own libraries, and that the saved model is the scored one."""

import copy
import json
import shutil
import sys

import peft
import pytest
import tiny_checkpoints as tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

import pentimento
from pentimento.common.errors import MissingExtraError
from pentimento.finetuning.models import adapters, checkpoint
from pentimento.finetuning.models.embedders import load_cross_encoder
from pentimento.finetuning.models.predictor import find_blocks
from pentimento.finetuning.save import model as writer
from pentimento.finetuning.save.processor import save_processor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# These options keep a repair short.
SMALL_REPAIR = {"max_tokens": 800, "context": 24}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_loss_matches(before, after, reference_model, data_file, **options):
    """Assert that a diagnosis gives `after` the loss that Transformers computes with `reference_model`."""
    result = pentimento.diagnose_checkpoints(before, after, data_file, **options)
    loss = result["score"].sel(curve="live").item()
    assert loss == pytest.approx(tiny.own_loss(reference_model, data_file), abs=1e-4)


def compute_accuracy(model, input_ids, labels):
    predictions = model(input_ids).logits.argmax(1)
    return (predictions == labels).double().mean().item()


def build_vision_language_model(model_type):
    """Build a model whose vision tower has more parameters than its language model's blocks."""
    torch.manual_seed(0)
    text_model_type = "gemma3_text" if model_type == "gemma3" else "llama"
    text_config = tiny.config(text_model_type, num_key_value_heads=1, head_dim=16).to_dict()
    vision_config = {
        "hidden_size": 16,
        "intermediate_size": 999,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 4,
    }
    if model_type == "llava":
        vision_config["model_type"] = "clip_vision_model"
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text_config, vision_config=vision_config, mm_tokens_per_image=4
    )
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def save_random_adapter(pair, folder, vocab_size=None, **lora_options):
    """Save a LoRA adapter with random weights for the base model of `pair`, and return the unmerged PEFT model."""
    base = tiny.loaded(pair.before)
    base.resize_token_embeddings(vocab_size)
    lora_options.setdefault("target_modules", ["q_proj"])
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", **lora_options)
    torch.manual_seed(0)
    peft_model = peft.get_peft_model(base, config).eval()
    for parameter in peft_model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    peft_model.save_pretrained(folder)
    return peft_model


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: tiny.built("gemma2", final_logit_softcapping=0.7, initializer_range=0.2),
        lambda: tiny.built("granite", logits_scaling=3.0, initializer_range=0.2),
        lambda: tiny.built("cohere", logit_scale=0.3, initializer_range=0.2),
        lambda: build_vision_language_model("llava"),
    ],
    ids=["soft-capped logits", "divided logits", "multiplied logits", "multimodal"],
)
def test_the_loss_matches_transformers(pair, tmp_path, build_model):
    model = build_model()
    folder = tiny.saved(model, tmp_path)
    edit_json(folder / "config.json", architectures=[f"FSDP{type(model).__name__}"])  # As FSDP saves it.
    assert_loss_matches(folder, folder, model, pair.old)


def test_fine_tuning_may_cut_off_unused_embedding_rows(pair, tmp_path):
    padded_model = copy.deepcopy(pair.first)
    padded_model.resize_token_embeddings(64)
    before = tiny.saved(padded_model, tmp_path / "before")

    assert_loss_matches(before, pair.after, pair.second, pair.old)
    result = pentimento.repair_checkpoints(before, pair.after, pair.new, tmp_path, **SMALL_REPAIR)
    assert result["share"].sel(task="old") > 0.3


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
        {"vocab_size": 48, "trainable_token_indices": [30, 45]},
        {"init_lora_weights": "pissa"},
    ],
    ids=str,
)
def test_a_merged_adapter_matches_the_unmerged_peft_model(pair, tmp_path, options):
    peft_model = save_random_adapter(pair, tmp_path, **options)
    assert_loss_matches(pair.before, tmp_path, peft_model, pair.old)


def test_an_adapter_that_merging_loses_is_refused(pair, tmp_path, monkeypatch):
    save_random_adapter(pair, tmp_path)
    monkeypatch.setattr(adapters.PeftModel, "merge_and_unload", lambda model: model.unload(), raising=False)
    with pytest.raises(pentimento.InputError, match=r"differ by .* from those of PEFT"):
        pentimento.diagnose_checkpoints(pair.before, tmp_path, pair.old)


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors: {key.replace("layers.1", "layers.7"): tensor for key, tensor in tensors.items()},
        lambda tensors: dict(list(tensors.items())[:2]),
    ],
    ids=["unexpected tensors", "missing tensors"],
)
def test_an_adapter_whose_tensors_do_not_match_its_base_is_refused(pair, tmp_path, damage):
    save_random_adapter(pair, tmp_path)
    weights_file = tmp_path / "adapter_model.safetensors"
    # The tensors are copied, because they are mapped from the file that is about to be overwritten.
    tensors = {key: tensor.clone() for key, tensor in load_file(weights_file).items()}
    save_file(damage(tensors), weights_file)
    with pytest.raises(pentimento.InputError, match="do not match"):
        pentimento.diagnose_checkpoints(pair.before, tmp_path, pair.old)


def test_an_adapter_with_an_irreproducible_initialisation_is_refused(pair, tmp_path):
    save_random_adapter(pair, tmp_path)
    edit_json(tmp_path / "adapter_config.json", init_lora_weights="pissa_niter_4")
    with pytest.raises(pentimento.InputError, match="was initialised by pissa_niter_4"):
        pentimento.diagnose_checkpoints(pair.before, tmp_path, pair.old)


def test_a_qlora_adapter_is_applied_to_unquantised_weights_only_on_request(pair, tmp_path):
    adapter = tmp_path / "adapter"
    peft_model = save_random_adapter(pair, adapter)
    quantised_base = shutil.copytree(pair.after, tmp_path / "4bit")
    edit_json(quantised_base / "config.json", quantization_config={"load_in_4bit": True})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(quantised_base))

    with pytest.raises(pentimento.InputError, match=r"not quantised in the same way.*--adapter-base"):
        pentimento.diagnose_checkpoints(pair.before, adapter, pair.old)
    assert_loss_matches(pair.before, adapter, peft_model, pair.old, adapter_base=pair.before)


def test_a_name_on_the_hub_may_have_a_revision(pair, monkeypatch):
    snapshots = {("us/model", None): pair.before, ("us/model", "refs/pr/1"): pair.after}
    monkeypatch.setattr(checkpoint, "snapshot_download", lambda name, revision, **_: snapshots[name, revision])
    assert_loss_matches("us/model", "us/model@refs/pr/1", pair.second, pair.old)


def test_a_missing_sentence_transformers_names_the_extra_to_install(tmp_path, monkeypatch):
    (tmp_path / "modules.json").write_text("[]")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(MissingExtraError, match=r"sentence_transformers.*'transformers' extra"):
        load_cross_encoder(checkpoint.Checkpoint("reranker", tmp_path, adapter=None))


def test_a_decoder_classifier_is_read_at_the_last_token_before_its_padding(tmp_path):
    model = tiny.built("llama", "AutoModelForSequenceClassification", num_labels=3, initializer_range=0.3)
    before = tiny.saved(model, tmp_path / "before")
    after = tiny.saved(tiny.classifying(model, 0, 1, 1e-3), tmp_path / "after")
    input_ids, labels = tiny.labelled(0, 90, 0)
    # "<end>" is also the padding token, whose id is 0.
    rows = [
        {"text": f"{tiny.words(token_ids)} <end>", "label": int(label)}
        for token_ids, label in zip(input_ids, labels, strict=True)
    ]

    result = pentimento.diagnose_checkpoints(before, after, rows)

    expected_accuracy = compute_accuracy(model, pad(input_ids, (0, 1)), labels)
    assert result["score"].sel(curve="before").item() == pytest.approx(expected_accuracy)
    assert result["block_damage"].sum() == pytest.approx(result["block_total"].item(), abs=1e-4)


@pytest.mark.parametrize("lowest_label", [0, 1], ids=["labels are indices", "labels are names"])
def test_classes_may_be_named_by_numbers(classifiers, tmp_path, lowest_label):
    model = copy.deepcopy(classifiers.first)
    model.config.id2label = {0: "1", 1: "2", 2: "3"}
    folder = tiny.saved(model, tmp_path)
    input_ids, labels = tiny.labelled(0, 90, 0)
    rows = [
        {"text": tiny.words(token_ids), "label": int(label) + lowest_label}
        for token_ids, label in zip(input_ids, labels, strict=True)
    ]

    result = pentimento.diagnose_checkpoints(folder, folder, rows)

    assert result["score"][0, 0] == pytest.approx(compute_accuracy(model, input_ids, labels))


def test_a_multimodal_model_is_saved_whole_and_each_tensor_keeps_its_dtype(pair, tmp_path):
    def save_in_bf16_with_a_float32_norm(model, folder):
        norm = model.model.language_model.norm
        float32_weight = norm.weight.data.clone()
        model.bfloat16()
        norm.weight.data = float32_weight
        return tiny.saved(model, folder)

    def read_dtypes(folder):
        return {key: tensor.dtype for key, tensor in load_file(folder / "model.safetensors").items()}

    base = tiny.speaking(build_vision_language_model("gemma3"), 0, 30, 1e-2)
    finetuned = tiny.speaking(base, 1, 15, 3e-3)
    before = save_in_bf16_with_a_float32_norm(base, tmp_path / "before")
    after = save_in_bf16_with_a_float32_norm(finetuned, tmp_path / "after")
    (before / "preprocessor_config.json").write_text("{}")

    pentimento.repair_checkpoints(before, after, pair.new, tmp_path, old_data=pair.old, device="cpu", **SMALL_REPAIR)

    assert read_dtypes(tmp_path / "model") == read_dtypes(after)
    assert (tmp_path / "model/preprocessor_config.json").exists()
    assert all("language_model" in name for name in find_blocks(base)), "The larger vision tower was selected."


def test_a_repaired_model_stops_where_it_was_fine_tuned_to_stop(pair, tmp_path):
    """The rows are plain text, so only the model shows that a trainer appended the end token, whose id is 0."""

    def make_sentences(n_sentences, seed):
        full_stop = tiny.VOCABULARY - 1
        return pad(tiny.chains(1, n_sentences, seed, 12), (0, 1), value=full_stop)

    def make_batch(step):
        input_ids = pad(make_sentences(16, step), (0, 1), value=0)
        return {"input_ids": input_ids, "labels": input_ids}

    def compute_end_probability(model):
        last_logits = model(make_sentences(100, 999)).logits[:, -1]
        return last_logits.softmax(1)[:, 0].mean().item()

    finetuned = tiny.trained(pair.first, make_batch, 60, 1e-2)
    finetuned.generation_config.eos_token_id = 1
    after = tiny.saved(finetuned, tmp_path / "after")
    rows = [{"text": tiny.words(token_ids)} for token_ids in make_sentences(200, 1000)]

    pentimento.repair_checkpoints(pair.before, after, rows, tmp_path, max_tokens=2400)

    repaired = tiny.loaded(tmp_path / "model")
    assert compute_end_probability(repaired) > 0.7 * compute_end_probability(finetuned) > 0.4
    assert repaired.generation_config.eos_token_id == [1, 0]


def test_a_model_that_was_fine_tuned_to_chat_keeps_its_template_and_its_end_of_turn_token(tmp_path):
    def save_model(folder, model, chat_template):
        model.save_pretrained(folder)
        tiny.byte_tokenizer(chat_template).save_pretrained(folder)
        return folder

    template = tiny.TEMPLATE.replace("<end> ", "<|im_end|>")
    rows = []
    for number in range(10, 70):
        messages = [{"role": role, "content": f"It is {number}."} for role in ("user", "assistant")]
        rows.append({"messages": messages})
    conversations = [row["messages"] for row in rows[::4]]
    token_ids = tiny.byte_tokenizer(template).apply_chat_template(conversations, return_tensors="pt")["input_ids"]

    base_model = tiny.speaking(tiny.built("llama", vocab_size=260, eos_token_id=257), 0, 60, 1e-2)
    finetuned_model = tiny.trained(base_model, lambda _: {"input_ids": token_ids, "labels": token_ids}, 20, 5e-3)
    before = save_model(tmp_path / "before", base_model, chat_template=None)
    after = save_model(tmp_path / "after", finetuned_model, chat_template=template)

    pentimento.repair_checkpoints(before, after, rows, tmp_path, max_tokens=3000)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    eos_token_ids = tiny.loaded(tmp_path / "model").generation_config.eos_token_id
    assert tokenizer.chat_template == template
    assert tokenizer.decode(eos_token_ids) == "</s><|im_end|>"


def test_a_saved_model_that_differs_from_the_scored_model_is_deleted(pair, tmp_path, monkeypatch):
    def save_processor_and_damage_config(checkpoint_pair, folder):
        save_processor(checkpoint_pair, folder)
        edit_json(folder / "config.json", hidden_act="relu")

    monkeypatch.setattr(writer, "save_processor", save_processor_and_damage_config)
    with pytest.raises(pentimento.InputError, match="differs from the one that was scored"):
        pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path, old_data=pair.old, **SMALL_REPAIR)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("function", ["models.loading._load_stored_config", "metrics.predictions.Predictions.run"])
def test_running_out_of_memory_says_which_option_to_lower(pair, cli, monkeypatch, function):
    def run_out_of_memory(*_args, **_kwargs):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 68719476736 bytes.")

    monkeypatch.setattr(f"pentimento.finetuning.{function}", run_out_of_memory)

    outcome = cli("diagnose", pair.before, pair.after, "--old-data", pair.old)

    assert outcome.code == 2
    assert len(outcome.err.strip().splitlines()) == 1
    assert "more memory than there is. Lower --context" in outcome.err
