"""Reading questions, and telling from its words what an answer is."""

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny_checkpoints as tiny

from pentimento.common import InputError
from pentimento.finetuning import JudgeConfig
from pentimento.finetuning.chat.matching import ResponseFormat, word_f1
from pentimento.finetuning.data.questions import read_questions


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
    assert read({"question": "1 + 1?", "choices": ["1", "2", "3"], "answer": "B"})[1] == ["2"]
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
        ([{"question": "Sky?", "A": "red", "B": text, "C": "blue", "answer": "C"} for text in ("tan", "")], "is empty"),
        ([{"question": "1 + 1?", "choices": [1, 2, 3], "answer": 2}], "may mean '2' or '3'"),
        ([{"question": "1 + 1?", "choices": ["1", "2", "3"], "answer": "2"}], "may mean '2' or '3'"),
        ([{"question": "Type?", "choices": ["B", "A", "O"], "answer": "A"}], "as its number from 0"),
        ([{"question": "Type?", "choices": ["TT", "Tt"], "answer": "tt"}], "names none of its choices"),
        ([{"question": "Sky?", "gold": "blue"}], "may have its answers in 'gold'"),
        ([{"question": "Sky?", "choices": ["red", "blue"], "key": 1}], "may have its answers in 'key'"),
        ([{"question": "Sky?", "answer": [None, " "]}], "has no answer"),
        ([{"question": "Who?", "context": "Nobody.", "answers": {"text": [], "answer_start": []}}], "unanswerable"),
        ([{"question": "Sky?", "text": "It is blue.", "answer": "blue"}], "would not be given 'text'"),
        ([{"messages": [{"role": "user", "content": "Sky?"}], "passage": "Blue."}], "would not be given 'passage'"),
        ([{"question": "Sky?", "first": "red", "second": "blue", "answer": "B"}], "letters, but it has no choices"),
        ([{"question": "Wet?", "answer": 1}, {"question": "Dry?", "answer": 0}], "numbers of classes"),
        ([{"question": "Mood in 1990?", "label": 2}], "numbers of classes"),
        ([{"question": "Mood?", "label": -1}], "numbers of classes"),
    ],
)
def test_bad_questions_are_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read_questions(tiny.write_rows(tmp_path / "q.jsonl", rows), "q")


def read_one(row, **options):
    (question,) = read_questions([row], "q", **options).questions
    return question


def write_table(rows, path):
    table = pd.DataFrame(rows)
    if path.suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
    elif path.suffix == ".csv":
        table.to_csv(path, index=False)
    else:
        table.to_parquet(path)
    return path


TOOL_CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {}}}]}


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"answer": "Because air scatters blue light far more than it scatters red light"}, "too long"),
        (
            {"answer": "因为空气对蓝光的散射比对红光的散射强得多所以我们在白天看到的天空总是呈现出明亮的蓝色"},
            "too long",
        ),
        ({"answer": "The sky is blue."}, "whole sentences"),
        ({"answer": "def f(x): return x"}, "code or a formula"),
        ({"answer": "SELECT name FROM users"}, "code or a formula"),
        ({"answer": "2\\sqrt{2}"}, "code or a formula"),
        ({"answer": "#DIV/0!"}, "missing value"),
        ({"answer": "(7)"}, "negative number"),
        ({"answer": "blue|azure"}, "aliases as a list"),
        ({"answer": "It scatters.\n####"}, "no final result"),
        ({"answer": {"number": "", "spans": ["red", "blue"]}}, "several parts"),
        ({"completion": [TOOL_CALL]}, "tool call"),
    ],
)
def test_answers_that_no_rule_can_judge_need_a_scorer(cells, cause):
    row = {"question": "Why?"} | cells
    with pytest.raises(InputError, match=f"{cause}.*scorer=.*--tasks"):
        read_one(row)
    assert read_one(row, has_scorer=True).row == row


LAYOUTS = {
    "letters": lambda choices, index: dict(zip("ABCD", choices, strict=False)) | {"answer": "ABCD"[index]},
    "prefixed letters": lambda choices, index: (
        {f"op{letter}": choice for letter, choice in zip("abcd", choices, strict=False)} | {"cop": index}
    ),
    "numbers from 1": lambda choices, index: (
        {f"Option {number}": choice for number, choice in enumerate(choices, 1)} | {"Answer": index + 1}
    ),
    "numbers from 1, answers from 0": lambda choices, index: (
        {f"choice{number}": choice for number, choice in enumerate(choices, 1)} | {"label": index}
    ),
    "list": lambda choices, index: {"choices": choices, "answer": index},
    "list and text": lambda choices, index: {"choices": choices, "answer": choices[index]},
    "lettered list": lambda choices, index: {
        "options": [f"{letter}) {choice}" for letter, choice in zip("ABCD", choices, strict=False)],
        "answer": f"({'ABCD'[index]})",
    },
    "ARC": lambda choices, index: {
        "choices": {"text": choices[::-1], "label": list("ABCD"[: len(choices)])[::-1]},
        "answerKey": "ABCD"[index],
    },
    "by letter": lambda choices, index: {
        "options": dict(zip("ABCD", choices, strict=False)),
        "answer": f"{'ABCD'[index]}. {choices[index]}",
    },
    "distractors": lambda choices, index: (
        {f"distractor{number}": choice for number, choice in enumerate(choices[:index] + choices[index + 1 :], 1)}
        | {"correct_answer": choices[index]}
    ),
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_choices_gives_the_same_questions(tmp_path, layout, suffix):
    rng = np.random.default_rng(0)
    pool = ["TT", "Tt", "tt", "None", "it's, red", "12", "3.5", "44 B.C.", "vitamin A"]
    truth = []
    for number in range(24):
        choices = rng.choice(pool, 3 + number % 2, replace=False).tolist()
        truth.append((choices, int(rng.integers(len(choices)))))
    rows = [{"question": "Which?"} | LAYOUTS[layout](choices, index) for choices, index in truth]
    questions = read_questions(write_table(rows, tmp_path / f"q.{suffix}"), "q").questions
    assert [(sorted(question.choices), question.answers) for question in questions] == [
        (sorted(choices), [choices[index]]) for choices, index in truth
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "cells",
    [
        {"answer": ["Old Port", None, "Port Town", ""]},
        {"answer": {"value": "Old Port", "aliases": ["Port Town", "Old Port"], "type": "WikipediaEntity"}},
        {"answers": {"text": ["Old Port", "Port Town"], "answer_start": [3, 9]}},
        {"answers": [{"text": "Old Port", "answer_start": 3}, {"text": "Port Town", "answer_start": 9}]},
        {"answer": "Old Port", "aliases": ["Port Town"]},
    ],
)
def test_aliases_are_read_from_every_format(tmp_path, cells, suffix):
    path = write_table([{"question": "Town?"} | cells], tmp_path / f"q.{suffix}")
    assert read_questions(path, "q").questions[0].answers == ["Old Port", "Port Town"]


def test_choices_within_the_question_record_are_read():
    choices = [{"label": "B", "text": "blue"}, {"label": "A", "text": "red"}]
    question = read_one({"question": {"stem": "Sky?", "choices": choices}, "answerKey": "B"})
    assert (question.text, question.choices, question.answers) == ("Sky?", ["red", "blue"], ["blue"])


def test_choices_are_shown_only_if_they_refer_to_each_other():
    assert read_one({"question": "Sky?", "choices": ["red", "blue"], "answer": 1}).text == "Sky?"
    question = read_one({"question": "Sky?", "choices": ["red", "None of the above"], "answer": 1})
    assert question.text == "Sky?\nA. red\nB. None of the above"


def test_a_passage_comes_before_its_question_unless_it_is_ignored():
    quotation = "by the men and women who had come over the sea in the spring"
    row = {"question": "By whom?", "context": f"It was built {quotation}.", "answer": quotation}
    assert read_one(row).text == f"It was built {quotation}.\n\nBy whom?"
    assert read_one(row | {"answer": "men"}, ignored=["Context"]).text == "By whom?"
    abstract = {"contexts": ["One.", "Two."], "labels": ["AIM", "RESULT"]}
    question = read_one({"question": "Does it?", "context": abstract, "final_decision": "maybe"})
    assert question.text == "One.\nTwo.\n\nDoes it?\nAnswer yes, no or maybe."


def test_the_model_is_told_once_to_answer_yes_or_no():
    assert read_one({"question": "is it wet", "answer": True}).text == "is it wet\nAnswer yes or no."
    assert read_one({"question": "True or false: it is wet.", "answer": True}).text == "True or false: it is wet."
    assert read_one({"question": "is it wet", "answer": True}, has_scorer=True).text == "is it wet"


def test_classes_are_named():
    features = datasets.Features(question=datasets.Value("string"), label=datasets.ClassLabel(names=["False", "True"]))
    labelled = datasets.Dataset.from_dict({"question": ["Wet?", "Dry?"], "label": [1, 0]}, features)
    assert [question.answers for question in read_questions(labelled, "q").questions] == [["True"], ["False"]]
    rows = [{"question": "Wet?", "answer": "Y"}, {"question": "Dry?", "answer": "N"}]
    assert [question.answers for question in read_questions(rows, "q").questions] == [["yes"], ["no"]]


def test_only_rows_with_cells_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("pentimento.finetuning.data.questions.MAX_QUESTIONS", 2)
    path = tmp_path / "q.csv"
    path.write_text("question,answer\n" + "Sky?,blue\n,\n,\n" * 2)
    assert len(read_questions(path, "q").questions) == 2
    path.write_text("question,answer\n" + "Sky?,blue\n,\n,\n" * 3)
    with pytest.raises(InputError, match="It has 3 rows"):
        read_questions(path, "q")
