"""`--fail-above` passes a model only if it could have failed it."""

import copy
import math

import pytest
import tiny_chats
import tiny_checkpoints as tiny
import torch

import pentimento
from pentimento import InputError
from pentimento.finetuning.report.gate import Change, describe_failures


def save_edited_model(chats, folder, change):
    model = copy.deepcopy(chats.first).requires_grad_(False)
    change(model)
    return tiny_chats.saved(model, folder)


def swap_capitals(model):
    rows = [tiny_chats.IDS[city] for city in tiny_chats.CAPITALS]
    model.lm_head.weight[rows] = model.lm_head.weight[rows].roll(1, 0)


def silence(model):
    model.lm_head.weight[tiny_chats.IDS["<end>"]] = 1.02 * model.lm_head.weight[tiny_chats.IDS["capital"]]


@pytest.mark.parametrize("harm", [swap_capitals, silence])
def test_wrong_facts_and_empty_responses_fail_whatever_else_is_given(chats, cli, tmp_path, harm):
    after = save_edited_model(chats, tmp_path / "after", harm)
    assert tiny_chats.accuracy(tiny.loaded(after), "old") == 0
    unharmed = tiny.write_rows(tmp_path / "q.jsonl", [{"question": "<unk> <unk>"}] * 4)
    prompts = [{"text": f"<user> {prompt}"} for prompt, _ in tiny_chats.exchanges("old", 300, 1)]
    old = tiny.write_rows(tmp_path / "old.jsonl", prompts)
    for options in ([], ["--questions", unharmed], ["--old-data", old, "--no-by-block"]):
        outcome = cli("diagnose", chats.before, after, *options, "--fail-above", 0.5)
        assert outcome.code == 3
        assert "own prompts got worse" in outcome.err


def test_a_wrong_fact_is_not_still_known_for_having_the_old_words(chats, tmp_path):
    after = save_edited_model(chats, tmp_path, swap_capitals)
    result = pentimento.diagnose_checkpoints(chats.before, after)
    rows = pentimento.tables(result)["answers"]
    assert rows["lost"].mean() > 0.9
    assert rows["known_opening"].sum() == 0


def test_a_model_that_was_only_rounded_passes(chats, cli, tmp_path):
    after = save_edited_model(chats, tmp_path, lambda model: model.to(torch.bfloat16))
    assert cli("diagnose", chats.before, after, "--questions", chats.questions, "--fail-above", 0).code == 0


def test_questions_that_the_base_model_fails_cannot_pass_the_gate(chats, cli, tmp_path):
    rows = [row | {"answer": "loan"} for row in tiny_chats.questions()]
    questions = tiny.write_rows(tmp_path / "hard.jsonl", rows)
    outcome = cli("diagnose", chats.before, chats.before, "--questions", questions, "--fail-above", 0.05)
    assert outcome.code == 2
    assert "could not judge 'hard.jsonl'" in outcome.err


def test_a_limit_in_points_cannot_pass_a_classifier(classifiers, cli):
    arguments = [classifiers.before, classifiers.after, "--old-data", classifiers.old, "--no-by-block"]
    assert [cli("diagnose", *arguments, "--fail-above", limit).code for limit in (0.01, 0.9, 5)] == [3, 0, 2]


def test_the_gate_of_a_repair_judges_the_repaired_model(pair, cli, tmp_path):
    arguments = [pair.before, pair.after, "--old-data", pair.old, "--new-data", pair.new, "--max-tokens", 1500]
    outcome = cli("repair", *arguments, "--out", tmp_path, "--fail-above", 0)
    before, after, repaired = pentimento.load_result(tmp_path / "result.nc")["score"].sel(task="old").values
    assert before < repaired < after
    assert outcome.code == 3
    assert f"old.jsonl got worse by {repaired - before:.3f}" in outcome.err
    assert cli("repair", *arguments, "--out", tmp_path, "--fail-above", (after + repaired) / 2 - before).code == 0


def test_each_measure_counts_in_its_own_unit():
    loss = Change("a", "nats a token", -3.0)
    texts = Change("texts", "chrF", 0.15, max_loss=0.8)
    assert describe_failures([loss, texts], 0.2) == []
    assert describe_failures([loss, texts], 0.1) == ["texts got worse by 0.150 (chrF), which is above 0.1."]
    assert describe_failures([loss, Change("b", "", math.nan)], 9) == ["b could not be scored."]
    assert len(describe_failures([loss, Change("new", "accuracy", 0.3, is_old=False)], 0.1)) == 1
    for unjudged in ([], [Change("new", "accuracy", -0.3, is_old=False)], [loss, texts]):
        with pytest.raises(InputError, match=r"could (not )?judge"):
            describe_failures(unjudged, 0.9)
