"""The diagnosis of answers, against plain `generate`, planted damage, and lm-evaluation-harness itself."""

import copy
import json

import numpy as np
import pytest
import tiny_chats
import tiny_checkpoints as tiny
import torch

import pentimento
from pentimento.common.report.kinds import make_report
from pentimento.common.results import get_warnings
from pentimento.finetuning.chat.matching import word_f1


@pytest.fixture(scope="module")
def diagnosed(chats):
    return pentimento.diagnose_checkpoints(chats.before, chats.after, new_data=chats.new, questions=chats.questions)


def changed(chats, folder, change):
    model = copy.deepcopy(chats.first).requires_grad_(False)
    change(model)
    result = pentimento.diagnose_checkpoints(chats.before, tiny_chats.saved(model, folder), questions=chats.questions)
    return make_report(result).record(), pentimento.tables(result)["answers"]


def test_every_answer_is_the_one_that_generate_gives(chats, diagnosed):
    rows = pentimento.tables(diagnosed)["answers"]
    for name, model in (("before", chats.first), ("after", chats.second)):
        assert rows[name].tolist() == tiny_chats.answers(model, rows["request"].tolist(), 64)
    asked = rows[rows["source"] == "capitals.jsonl"]
    found = make_report(diagnosed).record()
    for name in ("before", "after"):
        right = [wanted in said.split() for said, wanted in zip(asked[name], asked["expected"], strict=True)]
        assert found["questions"]["capitals.jsonl"][name] == pytest.approx(np.mean(right))
    assert found["exact_match"]["after"] == pytest.approx(tiny_chats.accuracy(chats.second, "new"), abs=0.05)


def test_with_no_old_data_the_capture_is_found(chats, diagnosed):
    found, written = (
        make_report(diagnosed).record()["answers"],
        pentimento.tables(diagnosed)["answers"].query("kind != ''"),
    )
    assert {*written["kind"]} == {"general", "near"}
    assert written["request"].is_unique
    assert found["changed"]["after"] > 0.9
    assert found["new_form"]["after"] == pytest.approx(written["after"].str.contains("ticket|filed").mean())
    assert found["new_form"]["before"] < 0.1
    assert [*pentimento.figures(diagnosed)] == ["likeness"]
    verdict, first, *_ = make_report(diagnosed).answer()
    assert verdict == "The fine-tuned model does worse than the base model on capitals.jsonl."
    assert first.startswith("On capitals.jsonl, correct answers went from 48 of 48 (100%) to ")
    assert pentimento.summary(diagnosed)["questions/capitals.jsonl/before"] == 1


def test_the_same_model_twice_has_lost_nothing(chats, tmp_path):
    found, rows = changed(chats, tmp_path, lambda model: None)
    assert found["questions"]["capitals.jsonl"] == {"before": 1, "after": 1, "still_known": 1}
    assert (found["answers"]["changed"]["after"], rows["lost"].sum()) == (0, 0)


def test_answers_behind_turned_states_are_still_known(chats, tmp_path):
    found, rows = changed(chats, tmp_path, lambda model: model.model.norm.weight[16:].neg_())
    assert rows.query("source == 'capitals.jsonl'")["right_after"].eq(1).mean() < 0.2
    assert rows["known_realigned"].mean() > 0.9
    assert found["questions"]["capitals.jsonl"]["still_known"] > 0.95


def test_answers_whose_words_were_erased_are_gone(chats, tmp_path):
    def erase(model):
        lands = [tiny_chats.IDS[each] for each in tiny_chats.LANDS]
        model.model.embed_tokens.weight[lands] = model.model.embed_tokens.weight[lands[0]].clone()

    scores = changed(chats, tmp_path, erase)[0]["questions"]["capitals.jsonl"]
    assert scores["after"] <= scores["still_known"] < 0.25


def test_answers_that_only_begin_wrongly_are_known_from_their_opening(chats, tmp_path):
    def mute(model):
        model.lm_head.weight[tiny_chats.IDS["<end>"]] += model.lm_head.weight[tiny_chats.IDS["capital"]]
        model.lm_head.weight[tiny_chats.IDS["capital"]] = 0

    asked = changed(chats, tmp_path, mute)[1].query("source == 'capitals.jsonl'")
    assert asked["lost"].mean() > 0.9
    assert asked["known_opening"].mean() > 0.9


def test_answers_that_part_at_a_near_tie_have_not_changed(chats, tmp_path):
    """Each old word gets a twin among the unused ones, whose logit is so many times its own."""
    words = [tiny_chats.IDS[each] for each in ("capital", "of", "is", *tiny_chats.CAPITALS[:6])]
    twins = [tiny_chats.IDS[each] for each in (*tiny_chats.MONEY, "lend", "pay", "save")]

    def twinned(times):
        model = copy.deepcopy(chats.first).requires_grad_(False)
        model.model.embed_tokens.weight[twins] = model.model.embed_tokens.weight[words]
        model.lm_head.weight[twins] = times * model.lm_head.weight[words]
        return tiny_chats.saved(model, tmp_path / str(times))

    def responses(before, after):
        prompts = [{"question": row["question"]} for row in tiny_chats.questions()]
        result = pentimento.diagnose_checkpoints(before, after, questions=prompts)
        return pentimento.tables(result)["answers"].query("kind == ''")

    near, far = (responses(twinned(0.99), twinned(times)) for times in (1.01, 1.5))
    assert np.mean([word_f1(*each) < 1 / 3 for each in near[["before", "after"]].values]) > 0.2
    assert near["lost"].mean() < 0.05 < 0.9 < far["lost"].mean()
    assert responses(chats.before, twinned(1.01))["lost"].mean() > 0.9  # The base model was sure, so it is no tie.


def test_answers_that_no_longer_stop_are_counted(chats, tmp_path):
    found, _ = changed(chats, tmp_path, lambda model: model.lm_head.weight[0].mul_(0))
    assert found["answers"]["no_longer_stop"] == {"before": 0, "after": pytest.approx(1, abs=0.05)}


@torch.no_grad()
def test_choices_are_scored_by_their_likelihood_for_each_letter(chats):
    wrong = tiny_chats.exchanges("old", 24, 2)
    rows = [
        {"question": asked, "choices": [other, "ticket pay filed", answer], "answer": 2}
        for (asked, answer), (_, other) in zip(tiny_chats.exchanges("old", 24, 1), wrong, strict=True)
        if other != answer
    ]

    def chosen(model, row):
        prompt, losses = f"<user> {row['question']} <end> <assistant>".split(), []
        for choice in row["choices"]:
            ids = torch.tensor([[tiny_chats.IDS[each] for each in prompt + choice.split()]])
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
            losses.append(model(input_ids=ids, labels=labels).loss * len(choice.split()) / len(choice))
        return row["choices"][np.argmin(losses)]

    result = pentimento.diagnose_checkpoints(chats.before, chats.after, questions=rows)
    said = pentimento.tables(result)["answers"].query("source == 'questions'")
    for name, model in (("before", chats.first), ("after", chats.second)):
        assert said[name].tolist() == [chosen(model, row) for row in rows]
    assert result["questions"].values[0] == pytest.approx([1, said["after"].eq(said["expected"]).mean()])


def test_a_users_scorer_gets_the_answer_and_its_row(chats):
    rows = [{"question": asked, "land": asked.split()[-1]} for asked, _ in tiny_chats.exchanges("old", 20, 1)]
    pair = chats.before, chats.after
    result = pentimento.diagnose_checkpoints(
        *pair, questions=rows, scorer=lambda said, row: 0.75 * (row["land"] in said)
    )
    assert result["questions"].values[0] == pytest.approx([0.75, 0])
    assert get_warnings(result) == []
    with pytest.raises(pentimento.InputError, match="may have its answers in 'land'"):
        pentimento.diagnose_checkpoints(*pair, questions=rows)
    unscored = pentimento.diagnose_checkpoints(*pair, questions=rows, ignore_columns=["Land"])
    assert unscored["questions"].values[0].tolist() == [1, 0]
    with pytest.raises(pentimento.InputError, match="from 0 to 1, and gave 'good'"):
        pentimento.diagnose_checkpoints(*pair, questions=rows, scorer=lambda *_: "good")


def test_a_harness_task_scores_as_the_harness_does(chats, cli, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    task = {"task": "capitals", "dataset_path": "json", "test_split": "test", "output_type": "generate_until"}
    rows = [{"question": asked, "answer": answer} for asked, answer in tiny_chats.exchanges("old", 12, 1)]
    rows += [{"question": asked, "answer": answer} for asked, answer in tiny_chats.exchanges("new", 4, 1)]
    files = {"data_files": {"test": str(tiny.write_rows(tmp_path / "rows.jsonl", rows))}, "cache_dir": str(tmp_path)}
    task |= {"dataset_kwargs": files, "doc_to_text": "question", "doc_to_target": "answer"}
    task |= {"generation_kwargs": {"until": ["<end>"], "max_gen_toks": 8}}
    task |= {"metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}]}
    (file := tmp_path / "capitals.yaml").write_text(json.dumps(task))
    outcome = cli("diagnose", chats.before, chats.after, "--tasks", file, "--json", "--fail-above", 0.3)
    found = json.loads(outcome.out)["tasks"]["capitals"]["exact_match"]
    assert (outcome.code, found["before"]) == (3, 0.75)
    model, manager = (
        HFLM(chats.second, tokenizer=tiny_chats.tokenizer()),
        pytest.importorskip("lm_eval.tasks").TaskManager(include_defaults=False),
    )
    theirs = simple_evaluate(
        model, tasks=[str(file)], task_manager=manager, apply_chat_template=True, bootstrap_iters=0
    )
    assert found["after"] == theirs["results"]["capitals"]["exact_match,none"] > 0
    assert "no task file" in cli("diagnose", chats.before, chats.after, "--tasks", tmp_path / "lost.yaml").err


def test_fail_above_gates_on_each_file_in_its_own_unit(chats, pair, cli, tmp_path):
    outcome = cli(
        "diagnose", chats.before, chats.after, "--questions", chats.questions, "--fail-above", 0.05, "--out", tmp_path
    )
    assert (outcome.code, (tmp_path / "report.html").exists()) == (3, True)
    before, after = pentimento.load_result(tmp_path / "result.nc")["questions"].values[0]
    assert f"Failed: capitals.jsonl got worse by {before - after:.3f}" in outcome.err
    assert cli("diagnose", chats.before, chats.after, "--fail-above", 0.5).code == 3
    assert cli("diagnose", chats.before, chats.before, "--fail-above", 0).code == 0
    assert "from 0 to below 1" in cli("diagnose", chats.before, chats.after, "--fail-above", 5).err
    on_text = "diagnose", pair.before, pair.after, "--old-data", pair.old, "--no-by-block", "--fail-above"
    lost = tiny.own_loss(pair.second, pair.old) - tiny.own_loss(pair.first, pair.old)
    assert [cli(*on_text, lost + margin).code for margin in (-0.01, 0.01)] == [3, 0]


def test_all_checkpoints_names_the_step_that_forgets_least_with_the_gain(chats, cli, tmp_path):
    models = {steps: tiny_chats.taught(chats.first, "new", steps, 1e-3) for steps in (2, 40, 120)}
    for steps, model in models.items():
        tiny_chats.saved(model, tmp_path / f"run/checkpoint-{steps}")
    given = "diagnose", chats.before, tmp_path / "run", "--questions", chats.questions, "--all-checkpoints"
    assert "needs new data" in cli(*given).err
    found = cli(*given, "--new-data", chats.new, "--json", "--out", tmp_path / "out").json
    asked, wanted = zip(*(row.values() for row in tiny_chats.questions()), strict=True)
    for row, (steps, model) in zip(found["checkpoints"], models.items(), strict=True):
        right = [each in said.split() for said, each in zip(tiny_chats.answers(model, asked, 64), wanted, strict=True)]
        assert (row["step"], row["forgetting"]) == (steps, pytest.approx(1 - np.mean(right)))
    most = max(row["gain"] for row in found["checkpoints"])
    kept = [row for row in found["checkpoints"] if row["gain"] >= 0.97 * most and (row["exact_match"] or 0) >= 0.97]
    assert found["best"] == min(kept, key=lambda row: (row["forgetting"], -row["gain"]))["step"] != 2
    assert "checkpoints" in pentimento.figures(pentimento.load_result(tmp_path / "out/result.nc"))


def test_all_checkpoints_on_text_gives_each_ones_own_loss(pair, cli, tmp_path):
    models = {steps: tiny.speaking(pair.first, 1, steps, 3e-3) for steps in (3, 12)}
    for steps, model in models.items():
        tiny.saved(model, tmp_path / f"checkpoint-{steps}")
    data = "--old-data", pair.old, "--new-data", pair.new, "--all-checkpoints"
    for row, model in zip(
        cli("diagnose", pair.before, tmp_path, *data, "--json").json["checkpoints"], models.values(), strict=True
    ):
        old, new = (tiny.own_loss(model, file) - tiny.own_loss(pair.first, file) for file in (pair.old, pair.new))
        assert (row["forgetting"], row["gain"]) == pytest.approx((old, -new), abs=1e-4)
    assert "no folders checkpoint-N" in cli("diagnose", pair.before, pair.after, *data).err


def test_a_model_that_does_not_chat_is_not_taken_for_one(pair, classifiers, chats):
    with pytest.raises(pentimento.InputError, match=r"does not write conversations.*--old-data"):
        pentimento.diagnose_checkpoints(pair.before, pair.after)
    result = pentimento.diagnose_checkpoints(pair.before, pair.after, questions=chats.questions, answer_tokens=4)
    assert "answers" not in result
    assert "under a tenth of 'capitals.jsonl' right" in " ".join(get_warnings(result))
    with pytest.raises(pentimento.InputError, match="and the model takes 64"):
        pentimento.diagnose_checkpoints(pair.before, pair.after, questions=[{"question": "w1 " * 70, "answer": "w2"}])
    with pytest.raises(pentimento.InputError, match="not to a sequence classifier"):
        pentimento.diagnose_checkpoints(
            classifiers.before, classifiers.after, classifiers.old, questions=chats.questions
        )


def test_old_data_is_split_beside_the_answers_and_users_text_stays_text(chats, cli, tmp_path):
    old = tiny.write_rows(tmp_path / "old.jsonl", tiny_chats.rows("old", 200, 7))
    asked = [{"question": f"=<script> {row['question']}", "answer": row["answer"]} for row in tiny_chats.questions()]
    files = "--old-data", old, "--new-data", chats.new, "--questions", tiny.write_rows(tmp_path / "$a_{.jsonl", asked)
    found = cli("diagnose", chats.before, chats.after, *files, "--json", "--out", tmp_path / "out").json
    assert found.keys() >= {"live", "final", "new", "answers", "questions"}
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "<script>" not in page
    assert page.index("Changed responses, side by side") < page.index("Why it got worse")
    assert "'=<script>" in (tmp_path / "out/answers.csv").read_text(encoding="utf-8")
