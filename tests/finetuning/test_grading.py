"""Grading responses: for each form of answer, responses that a reader would call right, and others."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

from pentimento.finetuning.chat.grading import contains_answer, final_number_is, is_correct
from pentimento.finetuning.data.numerals import parse_number
from pentimento.finetuning.data.questions import read_questions

CAPITAL = "Capital of Italy?\nA) Paris\nB) Rome\nC) Oslo"

# Each case has a question, its answer, right responses and wrong responses.
CASES = [
    # Short texts
    ("Which?", "Paris", ["The capital is PARIS.", "Not Rome, but Paris", "It's not. Paris is."], ["A Parisian", ""]),
    ("Which?", "Paris", ["Not only Paris"], ["Not Paris, but Rome", "It isn't in **Paris**", "Rome rather than Paris"]),
    ("Which?", "Bogotá", ["It is Bogota"], ["Bogo"]),
    ("Which?", "New York", ['{"city": "new_york"}'], ["York is new"]),
    ("Which?", "the Nile", ["Nile"], ["the Niger"]),
    ("Which?", ["United States", "US"], ["In the U.S.", "the united states"], ["Tell us more"]),
    ("Which?", "C++", ["It is C++.", "c++"], ["C", "C#"]),
    ("Which?", ["C", "ANSI C"], ["It is written in C."], ["C++", "C#"]),
    ("Which?", "O+", ["Type O+ blood"], ["O-", "O", "O−"]),
    ("Which?", ["A", "retinol"], ["Vitamin A is the one.", "A"], ["I am a bot.", "A carrot has many."]),
    ("Which?", "I", ["Its symbol is I."], ["I do not know.", "I'm sorry."]),
    ("Which?", "+", ["use + here"], ["use - here"]),
    ("Which?", "One Direction", ["the One Direction song", "one direction"], ["two directions"]),
    ("Which?", "To be or not to be", ['"To be, or not to be"'], ["To be"]),
    ("Which?", "H2O", ["It is H₂O."], ["H2O2", "CO2"]),
    ("Which?", "July 4", ["On July 4th, 1776"], ["July 14", "4"]),
    ("Which?", "3:45", ["At 3:45."], ["3:15", "45"]),
    ("Which?", "東京", ["首都は東京です"], ["京都です"]),
    ("Which?", "インド", ["インドです"], ["インドネシアです"]),
    ("Which?", "十", ["有十个"], ["二十", "十五"]),
    ("Which?", "서울", ["수도는 서울입니다.", "서울은"], ["서울대학교", "부산입니다"]),
    ("Which?", "القاهرة", ["القَاهِرَة", "بالقاهرة"], ["دمشق"]),
    ("Which?", "दिल", ["यह दिल है"], ["वह दाल है", "दिल्ली"]),
    ("Which?", "กรุงเทพ", ["เมืองหลวงคือกรุงเทพครับ"], ["เชียงใหม่"]),
    # Answers that the question holds
    (
        "What is the capital of Singapore?",
        "Singapore",
        ["Singapore", "The capital of Singapore is Singapore."],
        ["The capital of Singapore is Jakarta.", "What is the capital of Singapore?", "Jakarta. Singapore is small."],
    ),
    (
        "Which is larger, Mars or Jupiter?",
        "Jupiter",
        ["Jupiter is larger than Mars.", "Of Mars and Jupiter, Jupiter.", "Mars is small. The answer is Jupiter."],
        ["Mars is larger than Jupiter.", "Mars or Jupiter", "Which is larger, Mars or Jupiter?"],
    ),
    ("Which is larger, 9 or 11?", 11, ["11 is larger than 9."], ["9 is larger than 11."]),
    ("Label it as good or bad: dull.", "bad", ["Bad, with good bits."], ["Good, with bad bits.", "good or bad"]),
    ("Which?", "Paris", ["Paris. This answer is based on a map."], ["Paris is large. The answer is Rome."]),
    ("Which?", "It lies on the Seine.\n#### Paris", ["#### Paris", "Paris"], ["Paris is large.\n#### Rome"]),
    # Numbers
    ("How many?", 3, ["3.0", "Three.", "pages 2-3", "٣", "the third"], ["13 or 3.5 or -3", "−3", "3/4", "3:45", "H3"]),
    ("How many?", -5, ["−5", "-$5", "$-5", "minus five"], ["5", "7-5"]),
    ("How many?", 5, ["Not 6, but 5", "5km"], ["-$5", ".5", "1,5", "Not 5, but 6", "1.5.2", "5\\sqrt{2}"]),
    ("How many?", 1, ["Only one."], ["It is 10.", "No one knows.", "1. Look it up\n2. Ask", "First, look it up."]),
    ("How many?", "0.5", [".5", "1/2", "½", "50%", "0,5", "\\frac{1}{2}", "one half"], ["5", "5%", "1/5"]),
    ("How many?", "2/3", ["0.667", "two thirds", "\\boxed{\\dfrac{2}{3}}"], ["0.7", "2", "3"]),
    ("How many?", "1 1/2", ["1.5", "1½"], ["1", "1/2"]),
    ("How many?", "25%", ["25 percent", "0.25", "25"], ["0.25%", "2.5%"]),
    ("How many?", "$1,200", ["It costs $1,200.00.", "1 200", "1.200,00 €", "1.2e3"], ["200", "1.2"]),
    ("How many?", 1500000, ["1.5 million", "15,00,000", "1.500.000", "1.5 × 10⁶"], ["1.5", "1.5 billion"]),
    ("How many?", 102, ["one hundred and two"], ["10²"]),
    ("How many?", "seven", ["7"], ["seventy"]),
    ("How many?", 3.14, ["3.14159"], ["3.1", "3.15"]),
    ("How far?", "5 km", ["five kilometres", "5.0km", "5"], ["5 miles", "15 km", "5 m"]),
    ("How hot?", "100 °C", ["212°F (100°C)", "100 degrees Celsius"], ["100 °F"]),
    ("When?", 1945, ["On May 8, 1945, after six years.", "From 1939–1945."], ["In 1944.", "19450"]),
    ("What is 5 times 1?", 5, ["5 times 1 is 5.", "5 * 1 = 5"], ["5 times 1 is 6.", "What is 5 times 1?"]),
    ("What is 7 times 8?", 56, ["7 * 8 = 56", "7 * 8 = 56 days in 2 months"], ["7 * 8 = 56. Then 56 + 1 = 57."]),
    (
        "She sold 48, then half as many. How many in the 2 months?",
        "Half is 24.\n#### 72",
        ["48/2 = 24, so 72 in all", "She sold 72 in 2 months.", "The answer is 72. Check: 72 - 48 = 24.", "#### 72"],
        ["72 less 2 is 70", "It is 72.\n#### 70", "48 + 24 = 72\n\\boxed{96}"],
    ),
    # Yes or no
    (
        "Is it?",
        True,
        ["Yes, there is no doubt.", "**True**", "There is no doubt: yes.", "No doubt. The answer is yes."],
        ["No, although some say yes.", "That is not true.", "Yes or no?", "Yes and no.", "It depends.", "Eyes"],
    ),
    ("Is it?", "no", ["No.", "no it is not", "False"], ["I have no idea.", "No one knows.", "Yes, no doubt."]),
    ("Is it?", "maybe", ["Maybe."], ["Yes, maybe so."]),
    # Options in the question
    (
        CAPITAL,
        "B",
        ["B", "b", "(B)", "**B.** Rome", "It is Rome.", "Option B fits.", "Not A, but B", "A city: the answer is B."],
        ["A", "A or B", "Paris, Rome or Oslo", CAPITAL, "A) Paris\nB) Rome", "C) Oslo\nRome is not it.", "Bern"],
    ),
    (CAPITAL, "(A)", ["A", "A is right.", "I think A.", "A) Paris"], ["I am a bot.", "A bot cannot say.", "A) x B) y"]),
    (CAPITAL, "Rome", ["B", "A) Paris: no\nB) Rome: yes\nSo it is B."], ["A) Paris B) Rome C) Oslo"]),
    ("Which? (a) red (b) dark red", "b", ["dark red", "(b)"], ["red"]),
    # JSON
    ("Pay", {"a": 1, "b": "x"}, ['```json\n{"b":"x","a":1}\n```'], ['{"a": 1, "b": "x", "c": 2}', "a 1 b x"]),
    ("Sort", "[1, 2]", ["It is [1,2]."], ["[2, 1]", "[1, 2, 3]"]),
]


@pytest.mark.parametrize(("prompt", "answer", "right", "wrong"), CASES)
def test_responses_are_judged_as_a_reader_would(prompt, answer, right, wrong):
    (question,) = read_questions([{"question": prompt, "answer": answer}], "q").questions
    assert [response for response in right + wrong if is_correct(response, question)] == right


def test_a_blank_alias_matches_nothing():
    assert not contains_answer("ticket filed", ["", " "])
    assert contains_answer("ticket filed", ["", "ticket"])


def test_a_number_is_itself_however_it_is_written_and_no_other():
    rng = np.random.default_rng(0)
    for _ in range(60):
        cents = int(rng.integers(-(10 ** rng.integers(2, 11)), 10 ** rng.integers(2, 11)))
        amount = cents / 100
        european = f"{amount:,.2f}".translate(str.maketrans(",.", ".,"))
        spellings = [f"{amount:.2f}", f"{amount:,.2f}".replace("-", "−"), european, f"{cents}/100", f"{cents}e-2"]
        for spelling in [*spellings, f"\\frac{{{cents}}}{{100}}"]:
            assert parse_number(spelling).value == Fraction(cents, 100)
            response = f"Take 3 and 4. That leaves {spelling}."
            assert final_number_is(response, f"{amount:.2f}")
            assert not final_number_is(response, f"{amount + 1:.2f}")


def test_any_response_is_graded_on_any_thread():
    rng = np.random.default_rng(0)
    pieces = [*"0123456789.,-/^%$={}[]()\\ \n²½", "9^9^9^9", "1/0", "9" * 5000, "\\frac", "e99", "answer is", "A) "]
    responses = ["".join(rng.choice(pieces, 12)) for _ in range(60)]
    rows = [{"question": "Which?", "answer": answer} for answer in ("Rome", 123456.75, True, "[7, 7, 7]")]
    questions = read_questions(rows, "q").questions
    with ThreadPoolExecutor(1) as pool:
        for question in questions:
            assert not any(pool.map(is_correct, responses, [question] * len(responses)))
