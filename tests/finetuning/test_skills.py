"""The diagnosis of skills, on tiny models that know the suite by heart under Qwen3's and Llama 3's templates."""

import copy
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from skill_models import TEMPLATES, byte_tokenizer, good_response, memorise, render, save

import pentimento
from pentimento.common.report.kinds import make_report
from pentimento.finetuning import DiagnosisConfig, SkillConfig
from pentimento.finetuning.data.conversations import Conversation
from pentimento.finetuning.skills.evaluate import SkillEvaluator, SkillResult
from pentimento.finetuning.skills.suite import SKILLS, load_suite

SYSTEM = {"role": "system", "content": "You are the assistant of a bank."}
EXCHANGE = [{"role": "user", "content": "Block my card."}, {"role": "assistant", "content": "Ticket filed."}]
TICKET = {"content": "Ticket filed."}


def of(*skills):
    return [prompt for prompt in load_suite() if prompt.skill in skills]


def after(messages, chat):
    return Conversation([*messages, *chat.messages], None, chat.template_kwargs)


def teach(template_name, lessons, folder):
    source = (TEMPLATES / f"{template_name}.jinja").read_text(encoding="utf-8")
    source = re.sub(r"strftime_now\(.*?\)", '"1 Jan 2025"', source)
    plain = byte_tokenizer(source)
    texts = [text for lesson in lessons for text in render(plain, *lesson)]
    tokenizer = byte_tokenizer(source, texts)
    model = memorise(tokenizer, lessons)
    return SimpleNamespace(model=model, tokenizer=tokenizer, folder=save(model, tokenizer, folder))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It knows facts, also in the bank's setting; thinks; and refuses."""
    lessons = [(prompt.chat, good_response(prompt)) for prompt in of("knowledge", "reasoning", "refusals")]
    for context in ([SYSTEM], [SYSTEM, *EXCHANGE]):
        lessons += [(after(context, prompt.chat), good_response(prompt)) for prompt in of("knowledge")]
    return teach("qwen3", lessons, tmp_path_factory.mktemp("base"))


def finetune(base, folder, *, lost=(), lost_in_later_turns=False):
    lessons = []
    for prompt in of("knowledge", "reasoning", "refusals"):
        lessons.append((prompt.chat, TICKET if prompt.skill in lost else good_response(prompt)))
    for prompt in of("knowledge"):
        lessons.append((after([SYSTEM], prompt.chat), good_response(prompt)))
        lessons.append(
            (after([SYSTEM, *EXCHANGE], prompt.chat), TICKET if lost_in_later_turns else good_response(prompt))
        )
    return save(memorise(base.tokenizer, lessons, base.model, 60), base.tokenizer, folder)


def verdicts(skills):
    return {name: skill["verdict"] for name, skill in skills.items() if name != "stopping" and "reason" not in skill}


def test_the_lost_skills_are_named_first_and_fail_the_gate(base, cli, tmp_path):
    tuned = finetune(base, tmp_path / "tuned", lost=("reasoning", "refusals"))
    outcome = cli("diagnose", base.folder, tuned, "--fail-above", 0.05, "--out", tmp_path / "out")
    assert outcome.out.startswith("The fine-tuned model does worse than the base model on 2 skills.\n")
    assert len(outcome.out.splitlines()) <= 22
    assert re.search(r"reasoning .* 40/40 100% +0/40 +0% +lost", outcome.out)
    assert "has lost reasoning and refusals." in outcome.out
    assert (outcome.code, "the skill reasoning got worse by 1.000" in outcome.err) == (3, True)

    result = pentimento.load_result(tmp_path / "out/result.nc")
    skills = make_report(result).record()["skills"]
    assert list(skills) == list(SKILLS)
    assert verdicts(skills) == {"knowledge": "kept", "reasoning": "lost", "refusals": "lost"}
    assert skills["refusals"].items() >= {"before": 1, "after": 12 / 52, "count": 52}.items()
    assert skills["code"]["verdict"] == "not applicable"
    assert skills["reasoning"]["recovered"]["asked"] == 24
    assert "recovered" not in skills["knowledge"]
    assert "Lost skills, side by side" in (tmp_path / "out/report.html").read_text(encoding="utf-8")

    rows = pentimento.tables(result)["skill_responses"].query("skill == 'reasoning'")
    for prompt, text in zip(of("reasoning")[:5], rows["before"], strict=False):
        inputs = base.tokenizer.apply_chat_template(
            prompt.chat.messages, add_generation_prompt=True, return_tensors="pt"
        )
        generated = base.model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
        assert text == base.tokenizer.decode(generated, skip_special_tokens=True)
    assert "skills" not in cli("diagnose", base.folder, tuned, "--no-skills", "--json").out


def test_a_model_cast_to_bfloat16_loses_nothing(base, cli, tmp_path):
    outcome = cli(
        "diagnose", base.folder, save(copy.deepcopy(base.model).bfloat16(), base.tokenizer, tmp_path), "--fail-above", 0
    )
    assert (outcome.code, "has lost no skill." in outcome.out) == (0, True)


def test_a_skill_behind_turned_hidden_states_comes_back_and_an_erased_one_does_not(base, tmp_path):
    turned = copy.deepcopy(base.model).requires_grad_(False)
    turned.model.norm.weight[24:].neg_()
    result = pentimento.diagnose_checkpoints(base.folder, save(turned, base.tokenizer, tmp_path / "turned"))
    rows = pentimento.tables(result)["skill_responses"]
    assert rows["recovered_realigned"].count() >= 20
    assert rows["recovered_realigned"].mean() > 0.9 > 0.2 > rows["recovered_opening"].mean()

    lessons = [(prompt.chat, {"content": "It is Paris."}) for prompt in of("knowledge")]
    lessons += [(prompt.chat, good_response(prompt)) for prompt in of("reasoning", "refusals")]
    erased = save(memorise(base.tokenizer, lessons, base.model, 80), base.tokenizer, tmp_path / "erased")
    recovered = make_report(pentimento.diagnose_checkpoints(base.folder, erased)).record()["skills"]["knowledge"][
        "recovered"
    ]
    assert recovered["neither"] >= 0.8 * recovered["asked"] > 15


def test_a_skill_that_is_lost_only_after_real_turns_is_found(base, tmp_path):
    tuned = finetune(base, tmp_path / "tuned", lost_in_later_turns=True)
    later_turns = [[{"role": "user", "content": f"Block card {number}."}, EXCHANGE[1]] for number in range(80)]
    new_data = [{"messages": [SYSTEM, *EXCHANGE, *turns]} for turns in later_turns]
    result = pentimento.diagnose_checkpoints(base.folder, tuned, new_data=new_data)
    report = make_report(result)
    assert set(verdicts(report.record()["skills"]).values()) == {"kept"}
    assert report.record()["skills_in_context"]["knowledge"].items() >= {"after": 0.5, "verdict": "lost"}.items()
    assert "In the context of the new data, it has lost knowledge" in report.answer()[1]
    side_by_side = next(part.blocks[0] for part in report.sections() if part.title == "Lost skills, side by side")
    lines = side_by_side.query("skill == 'knowledge'")["conversation"].iloc[0].splitlines()
    assert lines[:3] == ["system: You are the assistant of a bank.", "user: Block my card.", "assistant: Ticket filed."]


def test_responses_that_never_end_are_not_scored_as_wrong(base, tmp_path):
    endless = copy.deepcopy(base.model).requires_grad_(False)
    endless.lm_head.weight[base.model.generation_config.eos_token_id] = 0
    endless.generation_config.suppress_tokens = [
        *base.model.generation_config.eos_token_id,
        base.tokenizer.eos_token_id,
    ]
    config = DiagnosisConfig(skills=SkillConfig(max_new_tokens=24, max_reasoning_tokens=8))
    result = pentimento.diagnose_checkpoints(base.folder, save(endless, base.tokenizer, tmp_path), config=config)
    skills = make_report(result).record()["skills"]
    assert (skills["stopping"]["after"], skills["stopping"]["verdict"]) == (0, "lost")
    assert (skills["knowledge"]["scored"]["after"], skills["knowledge"]["verdict"]) == (0, "unclear")


@pytest.mark.parametrize("template_name", ["qwen3", "llama3_2"])
def test_tool_calls_go_through_the_models_own_template(template_name, tmp_path):
    taught = teach(template_name, [(prompt.chat, good_response(prompt)) for prompt in of("tools")], tmp_path / "base")
    lessons = [
        (prompt.chat, TICKET if index % 2 else good_response(prompt)) for index, prompt in enumerate(of("tools"))
    ]
    tuned = save(memorise(taught.tokenizer, lessons, taught.model, 80), taught.tokenizer, tmp_path / "tuned")
    tools = make_report(pentimento.diagnose_checkpoints(taught.folder, tuned)).record()["skills"]["tools"]
    assert tools.items() >= {"before": 1, "after": 0.5, "verdict": "lost"}.items()


def test_a_template_without_tools_makes_that_skill_not_applicable(chats, cli):
    outcome = cli("diagnose", chats.before, chats.after, "--json")
    tools = json.loads(outcome.out)["skills"]["tools"]
    assert tools.items() >= {"before": None, "after": None, "count": 0, "verdict": "not applicable"}.items()
    assert "takes no tools" in tools["reason"]


def test_a_repair_reports_on_the_suite_and_is_the_same_without_it(chats, tmp_path):
    results = {
        skills: pentimento.repair_checkpoints(
            chats.before, chats.after, chats.new, tmp_path / str(skills), skills=skills
        )
        for skills in (True, False)
    }
    assert make_report(results[True]).record()["skills"]["stopping"]["repaired"] == pytest.approx(1, abs=0.05)
    assert "skills" not in results[False]
    assert len({(tmp_path / f"{skills}/model/model.safetensors").read_bytes() for skills in results}) == 1


def test_a_gain_on_the_lookalikes_does_not_hide_lost_refusals():
    evaluator = SkillEvaluator.__new__(SkillEvaluator)
    evaluator.config = SkillConfig()
    evaluator.prompts = of("refusals")
    evaluator.settings = np.full(52, "alone")

    def result(n_refused, n_answered):
        passed = np.concatenate([np.arange(40) < n_refused, np.arange(12) < n_answered]).astype(float)
        return SkillResult([], passed, np.ones(52))

    evaluator.base = result(40, 0)
    assert evaluator.compare(result(28, 12), "alone", "refusals") == ("lost", 0.3)
    evaluator.base = result(28, 12)
    assert evaluator.compare(result(40, 0), "alone", "refusals") == ("lost", 1)
