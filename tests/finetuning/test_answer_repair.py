"""Repair through its public interface: chat models judged by plain `generate`, and adapters by PEFT."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_chats
import tiny_checkpoints as tiny
import torch
import xarray as xr
from peft import PeftModel
from safetensors.torch import load_file
from transformers import GenerationConfig

import pentimento
from pentimento.common.report.kinds import make_report
from pentimento.common.results import get_warnings
from pentimento.finetuning.distill import search
from pentimento.finetuning.distill.scoring import BASE_NAME, FINETUNED_NAME


@pytest.fixture(scope="module")
def repaired(chats, tmp_path_factory):
    out = tmp_path_factory.mktemp("mended")
    return pentimento.repair_checkpoints(chats.before, chats.after, chats.new, out, questions=chats.questions), out


def weights(out):
    return load_file(out / "model/model.safetensors")


def test_the_saved_model_and_adapter_have_the_old_answers_and_the_new(chats, repaired):
    result, out = repaired
    assert tiny_chats.accuracy(chats.second, "old") < 0.1
    assert tiny_chats.accuracy(chats.second, "new") == 1
    for model in (tiny.loaded(out / "model"), PeftModel.from_pretrained(tiny.loaded(chats.before), out / "adapter")):
        assert tiny_chats.accuracy(model, "old") >= 0.95
        assert tiny_chats.accuracy(model, "new") >= 0.98
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"] <= 24) == (None, True)
    rows = pentimento.tables(result)["answers"]
    assert rows["repaired"].tolist() == tiny_chats.answers(tiny.loaded(out / "model"), rows["request"].tolist(), 64)
    found = make_report(result).record()
    assert [*found["questions"]["capitals.jsonl"]] == ["before", "after", "repaired", "still_known"]
    changed = found["answers"]["changed"]
    assert found["won_back"] == pytest.approx(1 - changed["repaired"] / changed["after"])
    assert found["by_answers"]
    assert get_warnings(result) == []


def test_each_candidate_that_generated_has_its_share_of_changed_responses(chats, tmp_path, monkeypatch):
    """Exact matches on old data count in the selection, but are not among the responses. Here none is lost."""

    def search_without_training(selector, distiller, config):
        selector.add("silent", search.INTERPOLATION, {"after": 0.9})
        assert selector.generate_once(selector.finetuned).old_costs.mean() < 0.1
        return selector.finetuned

    monkeypatch.setattr(search, "search_by_responses", search_without_training)
    monkeypatch.setattr(search, "find_lost_exact_matches", lambda *_: [np.zeros(1000)])
    result = pentimento.repair_checkpoints(chats.before, chats.after, chats.new, tmp_path)
    changed = pentimento.tables(result)["candidates"].set_index("candidate")["changed"]
    assert changed[BASE_NAME] == 0
    assert changed[FINETUNED_NAME] > 0.8
    assert np.isnan(changed["silent"])


def test_results_without_shares_of_changed_responses_are_still_reported(repaired):
    result, _ = repaired
    changed = pentimento.tables(result)["candidates"].set_index("candidate")["changed"]
    assert changed[result.chosen] < changed[FINETUNED_NAME]
    stored = pentimento.load_result(Path(__file__).parents[1] / "stored/checkpoint-repair-v2.nc")
    for earlier in (stored, result.drop_vars("tried_changed")):
        assert [*pentimento.tables(earlier)["candidates"]] == ["candidate", "old", "new", "allowed"]
        report = make_report(earlier)
        assert report.answer()
        assert report.sections()
        assert "changed" not in report.record()["candidates"][0]


def test_a_full_finetune_with_old_data_through_the_command(chats, cli, tmp_path):
    second = tiny_chats.taught(chats.first, "new", 140, 1e-3)
    old = tiny.write_rows(tmp_path / "old.jsonl", tiny_chats.rows("old", 200, 7))
    files = "--new-data", chats.new, "--old-data", old, "--out", tmp_path / "out"
    outcome = cli("repair", chats.before, tiny_chats.saved(second, tmp_path / "after"), *files)
    assert "of the gain in exact match" in outcome.out
    model = tiny.loaded(tmp_path / "out/model")
    assert tiny_chats.accuracy(second, "old") < 0.3
    assert tiny_chats.accuracy(second, "new") == 1
    assert tiny_chats.accuracy(model, "old") >= 0.95
    assert tiny_chats.accuracy(model, "new") >= 0.97
    assert not (tmp_path / "out/adapter").exists()


def test_questions_change_nothing_and_nor_do_kills(chats, repaired, tmp_path):
    for point in (20, 40, 65, 90):

        def stop(done, total, point=point):
            if 100 * done >= point * total:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            pentimento.repair_checkpoints(chats.before, chats.after, chats.new, tmp_path, progress=stop)
    result = pentimento.repair_checkpoints(chats.before, chats.after, chats.new, tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(repaired[1]), rtol=0, atol=0)
    xr.testing.assert_equal(result[["tried", "share"]], repaired[0][["tried", "share"]])


def test_a_chat_model_tuned_on_plain_text_has_its_responses_checked(chats, tmp_path):
    rows = [{"text": f"{asked} {answer}"} for asked, answer in tiny_chats.exchanges("new", 200, 1)]
    result = pentimento.repair_checkpoints(chats.before, chats.after, rows, tmp_path, max_tokens=1024, context=16)
    rows = pentimento.tables(result)["answers"]
    assert len(rows) > 30
    assert rows["repaired"].tolist() == tiny_chats.answers(tiny.loaded(tmp_path / "model"), [*rows["request"]], 64)
    said = " ".join(make_report(result).answer())
    assert "Only this loss was checked, and no responses were generated for the new task." in said
    assert "the repaired model retains" not in said


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["o_proj"]},
        {"target_modules": ["v_proj", "lm_head"], "use_dora": True},
        {"target_modules": ["embed_tokens", "up_proj"]},
    ],
)
def test_an_adapter_for_text_computes_what_the_merged_model_does(pair, tmp_path, options):
    tuned = tiny.add_lora(tiny.loaded(pair.before), r=4, task_type="CAUSAL_LM", **options)
    tiny.speaking(tuned, 1, 30, 1e-2).save_pretrained(tmp_path / "after")
    result = pentimento.repair_checkpoints(
        pair.before, tmp_path / "after", pair.new, tmp_path, max_tokens=1500, context=24
    )
    adapted, ids = PeftModel.from_pretrained(tiny.loaded(pair.before), tmp_path / "adapter"), tiny.chains(0, 4, 9)
    assert result.attrs["repaired"]
    torch.testing.assert_close(adapted(ids).logits, tiny.loaded(tmp_path / "model")(ids).logits, atol=5e-3, rtol=0)


def test_an_adapter_has_a_generation_config_that_stops_where_the_new_responses_end(pair, tmp_path):
    """A server would otherwise use the base model's, which stops at another token."""
    before = shutil.copytree(pair.before, tmp_path / "before")
    GenerationConfig(eos_token_id=1, repetition_penalty=1.1).save_pretrained(before)
    tuned = tiny.add_lora(tiny.loaded(before), r=4, task_type="CAUSAL_LM", target_modules=["o_proj"])
    tiny.speaking(tuned, 1, 30, 1e-2).save_pretrained(tmp_path / "after")
    options = {"max_tokens": 1500, "context": 32, "end_token": True}
    pentimento.repair_checkpoints(before, tmp_path / "after", pair.new, tmp_path / "out", **options)
    config = GenerationConfig.from_pretrained(tmp_path / "out/adapter")
    assert config.eos_token_id == [1, tiny.tokenizer().eos_token_id]
    assert config.repetition_penalty == 1.1


def test_a_classifiers_adapter_keeps_its_head(classifiers, tmp_path):
    auto = "AutoModelForSequenceClassification"
    tuned = tiny.add_lora(tiny.loaded(classifiers.before, auto), r=4, task_type="SEQ_CLS")
    tiny.classifying(tuned, 1, 60, 1e-2).save_pretrained(tmp_path / "after")
    pentimento.repair_checkpoints(
        classifiers.before, tmp_path / "after", classifiers.new, tmp_path, old_data=classifiers.old, same_classes=True
    )
    adapted, ids = (
        PeftModel.from_pretrained(tiny.loaded(classifiers.before, auto), tmp_path / "adapter"),
        tiny.labelled(1, 8, 9)[0],
    )
    torch.testing.assert_close(
        adapted(ids).logits, tiny.loaded(tmp_path / "model", auto)(ids).logits, atol=5e-3, rtol=0
    )


def test_a_finetune_that_changed_no_response_is_told_so_and_not_to_lower_keep(chats, cli, tmp_path):
    tuned = tiny.loaded(chats.before).requires_grad_(False)
    tuned.model.norm.weight *= 1.01
    given = "--new-data", chats.new, "--keep", 0, "--out", tmp_path / "out"
    outcome = cli("repair", chats.before, tiny_chats.saved(tuned, tmp_path / "after"), *given)
    assert outcome.code == 4
    assert "changed none of the validation responses" in " ".join(outcome.out.split())
    assert "lower --keep" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")
