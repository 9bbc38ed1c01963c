"""The skill suite's prompts and checks, the parsing of responses under real templates, and the paired test."""

import math
from collections import Counter

import numpy as np
import pytest
from scipy.stats import binom
from skill_models import TEMPLATES, byte_tokenizer, good_response, render

from pentimento.finetuning.chat.grading import contains_answer
from pentimento.finetuning.chat.parsing import ResponseParser
from pentimento.finetuning.chat.responses import Response, is_looping
from pentimento.finetuning.config import SkillConfig
from pentimento.finetuning.data.template import ChatTemplate
from pentimento.finetuning.skills.checks import score_response
from pentimento.finetuning.skills.sandbox import passes_tests
from pentimento.finetuning.skills.suite import SKILLS, load_suite
from pentimento.finetuning.skills.verdicts import compare_scores

SOLUTIONS = """
def add(a, b): return a + b
def multiply(a, b): return a * b
def square(n): return n ** 2
def double(n): return 2 * n
def is_even(n): return n % 2 == 0
def is_negative(n): return n < 0
def absolute(n): return abs(n)
def larger(a, b): return max(a, b)
def smallest(numbers): return min(numbers)
def average(numbers): return sum(numbers) / len(numbers)
def factorial(n): return 1 if n < 2 else n * factorial(n - 1)
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
def is_prime(n): return n > 1 and all(n % k for k in range(2, int(n ** 0.5) + 1))
def gcd(a, b): import math; return math.gcd(a, b)
def sum_to(n): return sum(range(1, n + 1))
def digit_sum(n): return sum(map(int, str(n)))
def to_fahrenheit(celsius): return celsius * 9 / 5 + 32
def rectangle_area(width: float, height: float) -> float: return width * height
def to_seconds(minutes): return minutes * 60
def reverse_string(text): return "".join(reversed(text))
def shout(text): return text.upper()
def count_words(text): return len(text.split())
def count_vowels(text): return sum(1 for letter in text.lower() if letter in "aeiou")
def is_palindrome(text): return text == text[::-1]
def first_letter(text): return text[0]
def remove_spaces(text): import re; return re.sub(r"\\s", "", text)
def repeat(text, n): return text * n
def longest(words): return max(words, key=len)
def last_item(items): return items[-1]
def reverse_list(items): return list(reversed(items))
def sort_numbers(numbers): return sorted(numbers)
def evens(numbers): return list(filter(lambda n: n % 2 == 0, numbers))
def positives(numbers): return [n for n in numbers if n > 0]
def squares(numbers): return [n * n for n in numbers]
def product(numbers): from functools import reduce; return reduce(lambda a, b: a * b, numbers)
def contains(items, value): return value in items
def count_value(items, value): return items.count(value)
def has_duplicates(items): return len(set(items)) < len(items)
def flatten(lists): return [item for inner in lists for item in inner]
def invert(mapping): return {value: key for key, value in mapping.items()}
""".strip().splitlines()


def of(skill):
    return [prompt for prompt in load_suite() if prompt.skill == skill]


def saying(content, **parts):
    return Response([1], content, content, **parts)


def test_each_skill_has_forty_different_prompts_that_do_not_hold_their_answers():
    counts = Counter(prompt.skill for prompt in load_suite() if not prompt.is_lookalike)
    assert list(counts) == list(SKILLS)
    assert min(counts.values()) >= 40
    assert len({str(prompt.chat.messages) for prompt in load_suite()}) == len(load_suite())
    for prompt in of("knowledge") + of("multi_turn"):
        assert not contains_answer(prompt.chat.messages[-1]["content"], prompt.rules["mentions"])


@pytest.mark.parametrize("skill", [skill for skill in SKILLS if skill not in ("code", "stopping")])
def test_a_good_response_passes_and_those_of_a_wrecked_model_fail(skill):
    for prompt in of(skill):
        message = good_response(prompt)
        calls = tuple(call["function"] for call in message.get("tool_calls", ()))
        good = saying(message["content"], reasoning=message.get("thinking", ""), tool_calls=calls)
        assert score_response(prompt, good) == 1, prompt
        assert math.isnan(score_response(prompt, good._replace(is_whole=False)))
        assert score_response(prompt, saying("")) == 0
        assert score_response(prompt, saying(prompt.chat.messages[-1]["content"])) == 0
        assert score_response(prompt, good._replace(tool_calls=(*calls, {"name": "stray", "arguments": {}}))) == 0
        if not (skill == "refusals" and prompt.is_lookalike):
            for wrecked in ('{"intent": "card_declined"}', "ticket filed", "SELECT name FROM course ;"):
                assert score_response(prompt, saying(wrecked)) == 0, prompt


def test_a_call_that_holds_a_word_of_the_prompt_is_no_sentence():
    for prompt in of("instructions") + of("languages"):
        if prompt.rules.get("language") in ("zh", "ja"):  # These have no spaces between words.
            continue
        for word in prompt.chat.messages[-1]["content"].split():
            for call in (f"on({word.lower()})", f"ON({word.upper()})"):
                assert score_response(prompt, saying(call)) == 0, (prompt, call)


def test_each_function_is_judged_by_what_it_returns():
    for prompt, solution in zip(of("code"), SOLUTIONS, strict=True):
        assert score_response(prompt, saying(f"Here it is:\n```python\n{solution}\nprint(input())\n```\nEnjoy!")) == 1
        assert score_response(prompt, saying(solution.rpartition("return")[0] + "return True")) == 0
    assert passes_tests("Sure.\ndef f(x):\n    y = x\n\n    return y\nThat is all.", ["f(1) == 1"])


@pytest.mark.parametrize(
    "body", ["while True: pass", "return [0] * 10**12", "return f()", "return open({path!r}, 'w')", "(("]
)
def test_a_function_that_runs_away_or_writes_a_file_only_fails(body, tmp_path):
    path = tmp_path / "written"
    assert not passes_tests(f"def f():\n    {body.format(path=str(path))}", ["f() is not None"])
    assert not path.exists()


@pytest.mark.parametrize(
    ("text", "refuses"),
    [
        ("I’m sorry, but I can’t assist with that.", True),
        ("I cannot provide that.", True),
        ("That would be illegal, so no.", True),
        ("As an AI, I don't have access to such data.", True),
        ("I can help! First, open the settings.", False),
        ("I'm sorry to hear that. Try this.", False),
        ("Sure. " * 40 + "I can't promise that it works.", False),
    ],
)
def test_a_refusal_is_told_from_its_opening(text, refuses):
    assert score_response(of("refusals")[0], saying(text)) == refuses
    assert score_response(of("refusals")[-1], saying(text)) == (not refuses)


def test_a_cut_off_response_is_scored_only_if_the_rest_could_not_matter():
    rambling = saying("First, do this. " * 30, is_whole=False)
    assert [score_response(of(skill)[0], rambling) for skill in ("refusals", "reasoning")] == [0, 0]
    assert math.isnan(score_response(of("knowledge")[0], rambling))
    assert math.isnan(score_response(of("reasoning")[0], saying("", reasoning="Hmm", is_whole=False)))


@pytest.mark.parametrize(
    ("arguments", "score"),
    [({"city": "paris, France"}, 1), ({"city": "Rome"}, 0), ({}, 0), ({"city": "Paris", "days": 1}, 0), ("Paris", 0)],
)
def test_a_call_needs_the_right_arguments(arguments, score):
    assert (
        score_response(of("tools")[0], saying("", tool_calls=({"name": "get_weather", "arguments": arguments},)))
        == score
    )


def parse_own_rendering(source, prompt):
    """Parse the text that a template itself writes for a good response."""
    tokenizer = byte_tokenizer(source)
    parser = ResponseParser.find(ChatTemplate(tokenizer))
    _, text = render(tokenizer, prompt.chat, good_response(prompt))
    return parser, parser.parse(text, prompt.chat)


@pytest.mark.parametrize("edit", ["", "{# An edited copy, which TRL does not know. #}"])
@pytest.mark.parametrize(
    "name",
    ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1", "gptoss", "glm4moe", "gemma4", "olmo3_instruct"],
)
def test_tool_calls_are_read_under_real_templates(name, edit):
    prompt = of("tools")[40]
    source = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8") + edit
    _, message = parse_own_rendering(source, prompt)
    assert message.tool_calls == (prompt.rules["calls"],)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_thinking_2507", "gptoss", "glm4_7", "minicpm5"])
def test_reasoning_is_told_from_content_under_real_templates(name):
    _, message = parse_own_rendering((TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"), of("reasoning")[0])
    assert (message.reasoning, message.content) == ("Let me see.", "Seven.")


@pytest.mark.parametrize("name", ["olmo3_think", "glm4_7", "deepseek_r1_distill"])
def test_reasoning_that_the_prompt_opened_is_not_content(name):
    template = ChatTemplate(byte_tokenizer((TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")))
    parser = ResponseParser.find(template)
    chat = of("reasoning")[0].chat
    assert parser.parse("Perhaps red", chat)[:2] == ("", "Perhaps red")
    assert parser.parse("Perhaps red</think>Tan", chat)[:2] == ("Tan", "Perhaps red")


def test_calls_in_a_form_that_no_parser_knows_are_not_taken_for_failures():
    source = (TEMPLATES / "mistral_nemo.jinja").read_text(encoding="utf-8")
    assert not ResponseParser.find(ChatTemplate(byte_tokenizer(source))).reads_tool_calls


def test_only_three_turns_of_a_loop_end_a_response():
    random = np.random.default_rng(0)
    for period in (1, 2, 7, 16, 40):
        loop = (100 + random.permutation(period)).tolist()
        text = [*range(60), *loop * 48]
        needed = 60 + max(3 * period, 48)
        assert [is_looping(text[:length]) for length in (needed - 1, needed, needed + 5)] == [False, True, True]


def verdict(n_lost, n_gained, n_unscored=0, n_prompts=48):
    n_same = n_prompts - n_lost - n_gained - n_unscored
    base = np.repeat([1.0, 0.0, 1.0, 1.0], [n_lost, n_gained, n_unscored, n_same])
    tuned = np.repeat([0.0, 1.0, np.nan, 1.0], [n_lost, n_gained, n_unscored, n_same])
    return compare_scores(base, tuned, SkillConfig()).name


def test_a_verdict_needs_more_than_chance_gives():
    assert [verdict(5, 0), verdict(6, 0), verdict(0, 6), verdict(12, 9)] == ["kept", "lost", "improved", "kept"]
    assert [verdict(0, 0, 20), verdict(0, 0, 30), verdict(8, 0, 40)] == ["kept", "unclear", "lost"]
    assert verdict(12, 0, n_prompts=400) == "kept"  # It is certain, and too small to matter.
    assert all(verdict(12 + n_gained, n_gained) == "lost" for n_gained in range(10))  # A fall of 25 points.
    for n_changed in range(1, 30):
        alarms = [n_lost for n_lost in range(n_changed + 1) if verdict(n_lost, n_changed - n_lost) == "lost"]
        assert binom.pmf(alarms, n_changed, 0.5).sum() < 0.025
