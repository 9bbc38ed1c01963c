"""Scores of texts in other scripts, classes that a data set declares by name, and the spaces between tagged words."""

import unicodedata

import datasets
import jiwer
import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
from seqeval.metrics import f1_score

import pentimento
from pentimento.finetuning.data.labelled import LabelEncoder
from pentimento.finetuning.data.options import DataConfig
from pentimento.finetuning.data.records import Records
from pentimento.finetuning.metrics.texts import TargetText
from pentimento.finetuning.tasks.seq2seq import ChrF
from pentimento.finetuning.tasks.speech import WORD_ERROR_RATE


def score(metric, prediction, reference):
    return metric.compute_pseudo_values([prediction] * 2, [TargetText(reference, 0)] * 2).mean()


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("今天 天气很好我们出门", "今天天气很好，他们出门。", 1 / 10),
        ("コーヒーを飲む", "コーヒーも飲む", 1 / 7),
        ("我用 Python 写", "我用python写", 0),
        ("ดูมาก", "ดี\u200bมาก", 1 / 4),
        ("कीलो घर", "काला घर।", 1 / 2),
        ("நான் வந்தான்", "நான் வந்தேன்", 1 / 2),
        ("오늘 날씨", "오늘 날짜", 1 / 2),
        ("istanbul", "İstanbul", 0),
        ("il a ete", "Il a été.", 1 / 3),
        (unicodedata.normalize("NFD", "tiếng việt"), "Tiếng Việt", 0),
        ("twenty", "20", 0),
    ],
)
def test_the_error_rate_counts_words_or_else_characters(prediction, reference, expected):
    assert score(WORD_ERROR_RATE, prediction, reference) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("units", "separator", "judge"),
    [(list("天气很好我们出门かなカナ"), "", jiwer.cer), (["काला", "कीलो", "कुल", "केला", "কাল", "কুল"], " ", jiwer.wer)],
)
def test_the_error_rate_of_random_texts_is_jiwers(units, separator, judge):
    rng = np.random.default_rng(0)
    texts = [separator.join(rng.choice(units, rng.integers(1, 9))) for _ in range(60)]
    predictions = texts[:30]
    references = texts[30:]
    values = WORD_ERROR_RATE.compute_pseudo_values(predictions, [TargetText(text, 0, False) for text in references])
    assert values.mean() == pytest.approx(judge(references, predictions))


def test_chrf_sees_vowel_signs_but_not_how_accents_are_stored():
    assert score(ChrF(), unicodedata.normalize("NFD", "tiếng việt"), "tiếng việt") == 1
    assert score(ChrF(), "今天 天气 很好", "今天天气很好") == 1
    assert score(ChrF(), "कीलो", "काला") < 0.2


def make_dataset(declared_names):
    features = datasets.Features(label=datasets.ClassLabel(names=declared_names))
    return datasets.Dataset.from_dict({"label": range(len(declared_names))}, features)


def make_encoder(source, class_names, labels=None):
    data_config = DataConfig(100, 8, text_column=None, label_column=None, seed=0, max_length=8, labels=labels)
    return LabelEncoder(Records.read(source, "data", []), "label", class_names, data_config)


@pytest.mark.parametrize(
    ("declared_names", "class_names", "labels", "expected"),
    [
        (["dog", "cat", "emu"], ["Cat", "Dog"], None, [1, 0]),
        (["dog", "cat"], ["cat", "dog"], "names", [1, 0]),
        (["dog", "cat"], ["cat", "dog"], "numbers", [0, 1]),
        (["a", "A"], ["A", "a"], None, [1, 0]),
        (["0", "1"], ["1", "0"], None, [1, 0]),
        (["0", "1"], ["cat", "dog"], None, [0, 1]),
        (["dog", "cat"], ["LABEL_0", "LABEL_1"], None, [0, 1]),
        (["neg", "pos"], ["NEGATIVE", "POSITIVE"], None, [0, 1]),
    ],
)
def test_a_declared_number_stands_for_its_name(tmp_path, declared_names, class_names, labels, expected):
    dataset = make_dataset(declared_names)
    dataset.to_parquet(tmp_path / "data.parquet")
    for source in (dataset, tmp_path / "data.parquet", dataset.with_transform(lambda batch: batch)):
        encoder = make_encoder(source, class_names, labels)
        assert [encoder.encode(number, "row 1") for number in (0, 1)] == expected


def test_names_do_not_apply_to_labels_that_a_transform_renumbers():
    dataset = make_dataset(["dog", "cat"]).with_transform(lambda batch: {"label": [1 - n for n in batch["label"]]})
    assert make_encoder(dataset, ["cat", "dog"]).encode(0, "row 1") == 0


@pytest.mark.parametrize("declared_names", [["emu", "cat"], ["do", "ca"]])
def test_a_declared_class_that_the_model_lacks_is_refused_where_it_is_used(declared_names):
    encoder = make_encoder(make_dataset(declared_names), ["cat", "dog"])
    with pytest.raises(pentimento.InputError, match=f"calls '{declared_names[0]}'.*--labels numbers"):
        encoder.encode(0, "row 1")


@pytest.mark.parametrize(("first_space", "space"), [("", " "), (" ", " "), ("", "")])
def test_words_reach_a_tagger_as_it_was_trained_on_them(tmp_path, first_space, space):
    tag_names = ["O", "B-LOC", "B-PER"]
    words = np.array(["and", "rome", "mary"])
    tag_ids = np.random.default_rng(0).integers(3, size=(48, 5))
    pieces = [prefix + word for word in words for prefix in ("", " ")]
    tokenizer = tiny.byte_tokenizer().train_new_from_iterator(pieces, 300)  # Each piece becomes one token.
    rows = [[first_space + row[0], *(space + word for word in row[1:])] for row in words[tag_ids].tolist()]
    input_ids = tokenizer(rows, is_split_into_words=True, return_tensors="pt")["input_ids"]

    model = tiny.built("bert", "AutoModelForTokenClassification", vocab_size=300, id2label=dict(enumerate(tag_names)))
    model = tiny.trained(model, lambda step: {"input_ids": input_ids, "labels": torch.tensor(tag_ids)}, 15, 1e-2)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    true_tags = np.array(tag_names)[tag_ids].tolist()
    assert f1_score(true_tags, np.array(tag_names)[model(input_ids).logits.argmax(2)].tolist()) == 1

    # The data set numbers the tags in another order, and declares one that it never uses.
    tag_feature = datasets.ClassLabel(names=["B-DATE", *reversed(tag_names)])
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=datasets.List(tag_feature))
    dataset = datasets.Dataset.from_dict({"tokens": words[tag_ids].tolist(), "ner_tags": 3 - tag_ids}, features)
    result = pentimento.diagnose_checkpoints(tmp_path, tmp_path, dataset, by_block=False)
    assert result["score"].sel(curve="before").item() == 1
