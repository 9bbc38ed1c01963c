"""Questions are judged on whole responses, after any reasoning, as the checkpoint's own `generate` gives them."""

import copy

import numpy as np
import pytest
from skill_models import byte_tokenizer, memorise, save

import pentimento
from pentimento.common.report.kinds import make_report
from pentimento.common.results import get_warnings
from pentimento.finetuning import DiagnosisConfig
from pentimento.finetuning.data.conversations import make_single_turn

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
PLAIN_TEMPLATE = (
    "Question: {{ messages[0].content }}\nAnswer:"
    "{% if messages[1] %} {{ messages[1].content }}\nQuestion: Why?\nAnswer: 99\n<|endoftext|>{% endif %}"
)
PROMPTS = [f"Colour {index}?" for index in range(8)]
QUESTIONS = [{"question": prompt, "answer": "red"} for prompt in PROMPTS]
ALPHABET = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMN"


def parrot(response, folder, template=TEMPLATE):
    tokenizer = byte_tokenizer(template)
    prompts = PROMPTS if template == PLAIN_TEMPLATE else [*PROMPTS, "Say hello."]
    model = memorise(tokenizer, [(make_single_turn(prompt), {"content": response}) for prompt in prompts], steps=70)
    if template == PLAIN_TEMPLATE:
        tokenizer.chat_template = None
    return model, tokenizer, save(model, tokenizer, folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return parrot("red", tmp_path_factory.mktemp("red"))


def diagnose(before, after, questions=QUESTIONS, **options):
    config = DiagnosisConfig(n_prompts=1)
    return pentimento.diagnose_checkpoints(before, after, questions=questions, skills=False, config=config, **options)


@pytest.mark.parametrize(("final", "score"), [("red", 1), ("tan", 0)])
def test_reasoning_has_room_of_its_own_and_is_not_the_answer(base, tmp_path, final, score):
    _, _, tuned = parrot(f"<think>red {ALPHABET}</think>{final}", tmp_path)
    result = diagnose(base[2], tuned, answer_tokens=8)
    assert result["said"].values[1, 0] == f"<think>red {ALPHABET}</think>{final}"
    assert result["questions"].values.tolist() == [[1, score]]


def test_a_long_response_may_finish_and_a_cut_off_one_is_not_scored(base, tmp_path):
    _, _, tuned = parrot(f"{ALPHABET} red", tmp_path)
    assert diagnose(base[2], tuned)["questions"].values.tolist() == [[1, 1]]
    result = diagnose(base[2], tuned, answer_tokens=16)
    assert np.isnan(result["right"].values[1]).all()
    assert not result["lost"].any()
    assert make_report(result).record()["questions"]["questions"]["unfinished"] == {"before": 0, "after": 8}
    assert [change.loss for change in make_report(result).changes("after")] == [0, 1]


def test_a_stop_token_that_the_generation_config_lacks_is_named(base, tmp_path):
    model = copy.deepcopy(base[0])
    model.generation_config.eos_token_id = base[1].eos_token_id
    result = diagnose(base[2], save(model, base[1], tmp_path), answer_tokens=16)
    assert result["questions"].values.tolist() == [[1, 1]]
    assert result["endless"].values[1].all()
    assert make_report(result).changes("after")[-1].loss == 1
    assert "lacks the token that ends its turn" in get_warnings(result)[0]


def test_a_worked_answer_in_plain_text_ends_at_the_next_question(tmp_path):
    _, _, folder = parrot("2+5=7\n7*6=42\n#### 42", tmp_path, PLAIN_TEMPLATE)
    worked = diagnose(folder, folder, [{"question": prompt, "answer": "7*6=42\n#### 42"} for prompt in PROMPTS])
    assert (worked["said"].values[0, 0], worked["questions"].values[0, 0]) == ("2+5=7\n7*6=42\n#### 42", 1)
    assert diagnose(folder, folder)["said"].values[0, 0] == "2+5=7"


@pytest.mark.parametrize(("base_factor", "loss"), [(0.995, 0), (0.5, 1)])
def test_the_gate_forgives_a_lost_tie_but_not_a_lost_lead(base, tmp_path, base_factor, loss):
    """The letter b gets so many times the logit of r, so that the answer may become "bed"."""
    model, tokenizer, _ = base
    r, b = tokenizer.encode("rb")
    folders = []
    for factor in (base_factor, 1.005):
        twinned = copy.deepcopy(model).requires_grad_(False)
        twinned.model.embed_tokens.weight[b] = twinned.model.embed_tokens.weight[r]
        twinned.lm_head.weight[b] = factor * twinned.lm_head.weight[r]
        folders.append(save(twinned, tokenizer, tmp_path / str(factor)))
    result = diagnose(*folders)
    assert result["questions"].values.tolist() == [[1, 0]]
    assert make_report(result).changes("after")[0].loss == loss


def test_a_model_whose_prompt_opens_its_reasoning_is_a_chat_model(tmp_path):
    template = TEMPLATE.replace("%}[assistant]{%", "%}[assistant]<think>{%")
    tokenizer = byte_tokenizer(template)
    lessons = [(make_single_turn(prompt), {"content": f"<think>{ALPHABET}</think>\n\nred"}) for prompt in PROMPTS]
    lessons.append((make_single_turn("Say hello."), {"content": f"<think>{ALPHABET}</think>\n\nHello!"}))
    folder = save(memorise(tokenizer, lessons, steps=70), tokenizer, tmp_path)
    result = diagnose(folder, folder)
    assert (result["said"].values[0, 0], result["questions"].values[0, 0]) == (f"{ALPHABET}</think>\n\nred", 1)
