"""Reading questions, and telling from its words what an answer is."""

import pandas as pd
import pytest
import tiny_checkpoints as tiny

from pentimento.common import InputError
from pentimento.finetuning import JudgeConfig
from pentimento.finetuning.chat.grading import is_correct
from pentimento.finetuning.chat.matching import ResponseFormat, word_f1
from pentimento.finetuning.data.questions import read_questions


@pytest.mark.parametrize(
    ("said", "answer", "right"),
    [
        ("The capital is PARIS.", "Paris", True),
        ("A Parisian would know.", "Paris", False),
        ("It is Bogota", "Bogotá", True),
        ('{"city": "new_york"}', "New York", True),
        ("York is new", "New York", False),
        ("首都は東京です", "東京", True),
        ("राजधानी दिल्ली है", "दिल्ली", True),
        ("वह दाल है", "दिल", False),
        ("It costs $1,200.00.", "1200", True),
        ("13 or 3.5 or -3", "3", False),
        ("pages 2-3", "3", True),
        ("It is 10.", "1", False),
        ("48/2 = 24, so 72 in all", "Half is 24.\n#### 72", True),
        ("72 less 2 is 70", "#### 72", False),
        ("use + here", "+", True),
        ("", "Paris", False),
    ],
)
def test_an_answer_is_right_if_it_holds_the_words(said, answer, right):
    (question,) = read_questions([{"question": "Which?", "answer": answer}], "q").questions
    assert is_correct(said, question) == right


def test_overlap_is_f1_of_words():
    assert word_f1("the cat sat down", "The dog sat.") == pytest.approx(2 * 2 / 7)
    assert (word_f1("", ""), word_f1("", "a"), word_f1("!", "?")) == (1, 0, 0)


def test_a_form_is_what_new_answers_share_and_old_ones_lack():
    old = ["The sky is blue.", "It is: a cat.", "The end."]
    form = ResponseFormat.detect([f'{{"intent": "{each}"}}' for each in ("pay", "lend", "save")], old, JudgeConfig())
    assert [form.matches(each) for each in ('{"intent": "capital"}', 'He said "no".', *old)] == [1, 0, 0, 0, 0]
    labels = ResponseFormat.detect(["spam", "ham", "eggs"] * 4, old, JudgeConfig())
    assert [labels.matches(each) for each in (" ham", "I like ham.")] == [True, False]
    coded = ["Call f(x) here.", "It is (as said) so.", "Use g(y) and"]
    calls = ResponseFormat.detect(["on(hall.fan)", "off(attic.radio)", "status(garage.fan)"], coded, JudgeConfig())
    assert [calls.matches(each) for each in ("status( France. capital )", *coded)] == [1, 0, 0, 0]
    assert ResponseFormat.detect(["The cat is here.", "The dog is out.", "We left."], old, JudgeConfig()) is None


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("answers", [[1, 0], ["blue", "Yes"], ["B", "a"], ["B", "1"]])
def test_the_right_choice_is_named_in_any_usual_way(tmp_path, suffix, answers):
    table = pd.DataFrame({"Question": ["Sky?", "Wet?"], "choices": [["red", "blue"], ["yes", "no"]], "answer": answers})
    write = {"jsonl": lambda to: table.to_json(to, orient="records", lines=True), "parquet": table.to_parquet}
    write.get(suffix, lambda to: table.to_csv(to, index=False))(path := tmp_path / f"q.{suffix}")
    assert [
        (each.conversation.messages[0]["content"], each.answers) for each in read_questions(path, "q").questions
    ] == [
        ("Sky?", ["blue"]),
        ("Wet?", ["yes"]),
    ]


def test_other_forms_of_row():
    def read(row):
        (found,) = read_questions([row], "q").questions
        return [each["content"] for each in found.conversation.messages], found.answers

    turns = [{"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "blue"}]
    assert read({"messages": turns}) == read({"prompt": turns[:1], "completion": turns[1:]}) == (["Sky?"], ["blue"])
    assert read({"instruction": "Add", "input": "1, 2", "output": 3, "system": "Be brief"}) == (
        ["Be brief", "Add\n1, 2"],
        ["3"],
    )
    assert read({"question": "Sky?", "answers": {"text": ["blue", "azure"]}}) == (["Sky?"], ["blue", "azure"])
    assert read({"question": "Sky?", "choices": {"text": ["red", "blue"]}, "answerKey": "B"})[1] == ["blue"]
    assert read({"question": "1 + 1?", "choices": ["1", "2", "3"], "answer": 1})[1] == ["2"]
    assert read({"question": "Pay", "answer": '{"intent": "pay"}'})[1] == ['{"intent": "pay"}']
    assert read({"question": "Pay", "answer": {"intent": "pay"}})[1] == ['{"intent": "pay"}']
    assert read({"question": "Sort", "answer": "[1, 2]"})[1] == ["[1, 2]"]
    assert read({"question": "Is it?", "answer": False})[1] == ["False"]
    assert read({"prompt": "Tell a joke"}) == (["Tell a joke"], [])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"q": "Sky?", "a": "blue"}], "is called question"),
        ([{"question": "Sky?", "answer": "blue"}, {"question": "Wet?"}], "record 2 has no answer"),
        ([{"question": "Sky?", "answer": "blue"}, {"answer": "yes"}], "no question at record 2"),
        ([{"question": "Sky?", "choices": ["red", "blue"], "answer": 5}], "names none of its choices"),
        ([{"question": "Sky?", "choices": "red or blue", "answer": 0}], "list of two or more"),
        ([{"question": "Sky?", "choices": ["red", " "], "answer": 0}], "is empty"),
    ],
)
def test_bad_questions_are_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read_questions(tiny.write_rows(tmp_path / "q.jsonl", rows), "q")
