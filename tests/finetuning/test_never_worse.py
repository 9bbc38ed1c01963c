"""What a repair saves has been checked against the fine-tuned model, and loads alike everywhere."""

import copy
import dataclasses
import json
import shutil
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import tiny_chats
import tiny_checkpoints as tiny
import torch
from fake_candidates import make_distiller, make_selector
from huggingface_hub import ModelCard, constants
from safetensors.torch import load_file, save_file

import pentimento
from pentimento import InputError
from pentimento.common.report.kinds import make_report
from pentimento.finetuning import RepairConfig
from pentimento.finetuning import pair as pair_module
from pentimento.finetuning.chat import prompts as own_prompts
from pentimento.finetuning.distill import search
from pentimento.finetuning.distill.scoring import EXACT_MATCH
from pentimento.finetuning.distill.select import GenerationScores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = {"max_tokens": 1500, "context": 24}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("by_answers", [False, True])
def test_whatever_is_chosen_meets_keep_in_loss_and_in_exact_match(seed, by_answers):
    """Each fitted model falls short of the fine-tuned one by about as much as noise, and blends lie in between."""
    rng = np.random.default_rng(seed)
    difficulty = rng.random(60)
    shortfall = rng.uniform(0.02, 0.15)

    def score(_name, blend):
        fitted, tuned = blend.get("fitted", 0), blend.get("after", 0)
        learned = tuned + (1 - shortfall) * fitted
        new = {
            "loss": 3 - 2.9 * (tuned + 0.99 * fitted) + 0 * difficulty,
            EXACT_MATCH: 1.0 * (difficulty < 0.9 * learned),
        }
        return [{"loss": 1 + tuned + 0.01 * difficulty}, new]

    def score_generation(candidate):
        is_changed = np.linspace(0, 0.99, 40) < candidate.blend.get("after", 0)
        return GenerationScores(1.0 * is_changed, changed=is_changed.mean())

    selector = make_selector(score, 60, score_generation if by_answers else None)
    if by_answers:
        chosen = search.search_by_responses(selector, make_distiller(), RepairConfig())
    else:
        chosen = search.search_by_loss(selector, make_distiller(), RepairConfig())
    ours, tuned = (candidate.scores[-1] for candidate in (chosen, selector.finetuned))
    assert chosen is not selector.finetuned
    assert ours[EXACT_MATCH].sum() >= 0.97 * tuned[EXACT_MATCH].sum()
    assert 3 - ours["loss"].mean() >= 0.97 * 2.9


def search_by_texts(text_scores):
    """The fitted model has the base model's old loss and the fine-tuned one's new loss.

    `text_scores(fitted, tuned)` gives the scores of a blend's old and new texts, from its shares of those two.
    """

    def shares(blend):
        return blend.get("fitted", 0), blend.get("after", 0)

    def score(_name, blend):
        fitted, tuned = shares(blend)
        return [{"loss": np.full(60, 1.0 + tuned)}, {"loss": np.full(60, 0.1 + 2.9 * (1 - tuned - fitted) ** 2)}]

    def score_generation(candidate):
        old, new = text_scores(*shares(candidate.blend))
        return GenerationScores(np.full(9, -old), -new)

    selector = make_selector(score, 60)
    search.search_by_loss(selector, make_distiller(), RepairConfig())
    finalists = search.pick_finalists(selector)
    selector.score_generation = score_generation
    chosen = search.search_by_texts(selector, finalists)
    return selector, chosen, text_scores(*shares(chosen.blend))


def test_an_encoder_decoder_steps_back_until_its_texts_meet_keep():
    """The fitted model has only 90% of the gain in texts."""
    selector, chosen, (old, new) = search_by_texts(lambda fitted, tuned: (1 - tuned, tuned + 0.9 * fitted))
    assert 0.97 <= new == pytest.approx(selector.retained(chosen))
    assert old > 0.2
    assert not selector.meets_keep(selector.candidates[search.REGMEAN])


@pytest.mark.parametrize(("fitted_score", "family"), [(1.0, search.REGMEAN), (0.05, search.INTERPOLATION)])
def test_interpolation_is_chosen_if_it_writes_clearly_better(fitted_score, family):
    _, chosen, _ = search_by_texts(
        lambda fitted, tuned: (1 - tuned - (1 - fitted_score) * fitted, 1.0 * (tuned + fitted > 0.5))
    )
    assert chosen.family == family


def test_a_choice_that_the_test_rows_show_to_be_worse_is_not_written(pair, cli, tmp_path, monkeypatch):
    given = "repair", pair.before, pair.after, "--new-data", pair.new, "--old-data", pair.old, "--out", tmp_path
    assert cli(*given, "--max-tokens", 1500).code == 0

    monkeypatch.setattr(search, "search_by_loss", lambda selector, *_: selector.add("twice", "", {"after": 2.0}))
    outcome = cli(*given)
    assert (outcome.code, "on test rows of 'old.jsonl'" in outcome.out) == (4, True)
    assert not (tmp_path / "model").exists()  # Nor does the earlier run's model pass for this one's.


def test_one_old_data_set_is_not_given_up_for_another(pair, tmp_path):
    """Fine-tuning improved the second, which is like the new data."""
    other = tiny.write_language(tmp_path / "other.jsonl", 1, seed=3)
    old = {"old_data": [pair.old, other], "keep": 0.3}
    result = pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path, **old, **SMALL)
    saved = tiny.loaded(tmp_path / "model") if result.attrs["repaired"] else pair.second
    assert tiny.own_loss(saved, other) < tiny.own_loss(pair.second, other) + 0.05


def test_tensors_that_a_repair_leaves_alone_keep_their_bits_when_it_works_in_bfloat16(pair, tmp_path, monkeypatch):
    """A GPU loads a checkpoint in the type of most of its weights. This one has its norms in float32."""
    tuned = copy.deepcopy(pair.first)
    for name, parameter in tuned.named_parameters():
        parameter.requires_grad_("proj" in name)
    for name, model in {"before": pair.first, "after": tiny.speaking(tuned, 1, 60, 3e-3)}.items():
        file = tiny.saved(model, tmp_path / name) / "model.safetensors"
        tensors = {key: tensor if "norm" in key else tensor.bfloat16() for key, tensor in load_file(file).items()}
        save_file(tensors, file, {"format": "pt"})
    placement = pair_module._choose_placement
    monkeypatch.setattr(
        pair_module, "_choose_placement", lambda *given: dataclasses.replace(placement(*given), dtype=torch.bfloat16)
    )
    pentimento.repair_checkpoints(
        tmp_path / "before", tmp_path / "after", pair.new, tmp_path, old_data=pair.old, **SMALL
    )
    saved = load_file(tmp_path / "model/model.safetensors")
    untouched = [key for key in tensors if "proj" not in key]
    assert any(not torch.equal(tensors[key], tensors[key].bfloat16().float()) for key in untouched if "norm" in key)
    for key in untouched:
        torch.testing.assert_close(saved[key], tensors[key], rtol=0, atol=0)
    assert not torch.equal(*(each["model.layers.0.mlp.up_proj.weight"] for each in (saved, tensors)))


@pytest.fixture(scope="module")
def adapter(pair, tmp_path_factory):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    tuned = tiny.speaking(peft.get_peft_model(tiny.loaded(pair.before), config), 1, 40, 1e-2)
    tuned.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return SimpleNamespace(folder=folder, model=tuned)


def all_text(folder):
    return "".join(path.read_text(errors="ignore") for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("cap", [None, 6])
def test_an_adapter_has_one_rank_and_is_the_model_that_was_scored(pair, adapter, tmp_path, cap):
    given = {"old_data": pair.old, "max_rank": cap, "keep": 0.9}
    result = pentimento.repair_checkpoints(pair.before, adapter.folder, pair.new, tmp_path, **given, **SMALL)
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["rank_pattern"], config["alpha_pattern"], config["lora_alpha"]) == ({}, {}, config["r"])
    assert config["r"] == cap or cap is None

    by_hand, factors = tiny.loaded(pair.before), load_file(tmp_path / "adapter/adapter_model.safetensors")
    for key, down in factors.items():
        if "lora_A" in key:  # As llama.cpp scales it: by alpha over the layer's own rank.
            assert len(down) == config["r"]
            layer = by_hand.get_submodule(key.removeprefix("base_model.model.").partition(".lora_A")[0])
            layer.weight.data += config["lora_alpha"] / len(down) * factors[key.replace("lora_A", "lora_B")] @ down
    ids, merged = tiny.chains(0, 4, 9), tiny.loaded(tmp_path / "model")
    for model in (by_hand, peft.PeftModel.from_pretrained(tiny.loaded(pair.before), tmp_path / "adapter")):
        torch.testing.assert_close(model(ids).logits, merged(ids).logits, atol=5e-3, rtol=0)
    assert tiny.own_loss(merged, pair.old) < tiny.own_loss(adapter.model, pair.old)
    assert make_report(result).record()["kept_on_validation"] >= 0.9
    for name in ("adapter", "model"):
        assert tmp_path.parent.name not in all_text(tmp_path / name)


def test_a_cap_on_the_rank_needs_an_adapter(pair, tmp_path):
    with pytest.raises(InputError, match="is not an adapter"):
        pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path, max_rank=8)


def test_an_adapter_names_a_base_from_the_hub_by_its_name_and_not_by_its_cache(pair, adapter, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--lab--tiny"
    shutil.copytree(pair.before, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    tuned = copy.deepcopy(adapter.model)
    tuned.peft_config["default"].base_model_name_or_path = "lab/tiny"
    tuned.save_pretrained(tmp_path / "after", save_embedding_layers=False)
    pentimento.repair_checkpoints("lab/tiny", tmp_path / "after", pair.new, tmp_path, old_data=pair.old, **SMALL)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == "lab/tiny"
    assert ModelCard.load(tmp_path / "adapter/README.md").data.base_model == "lab/tiny"
    assert tmp_path.parent.name not in all_text(tmp_path / "adapter")


def test_a_chat_model_that_writes_too_few_prompts_is_not_repaired_as_plain_text(chats, tmp_path, monkeypatch):
    sort_by_scope = own_prompts._sort_by_scope

    def leave_ten_outside(written, *arguments):
        return sort_by_scope(written, *arguments)._replace(outside=written[:10])

    monkeypatch.setattr(own_prompts, "_sort_by_scope", leave_ten_outside)
    with pytest.raises(InputError, match="wrote only 10 different prompts"):
        pentimento.repair_checkpoints(chats.before, chats.after, tiny_chats.rows("new", 200, 1), tmp_path)
