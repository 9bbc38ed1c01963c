"""Rows for taggers, scores, rankings and speech, as users save them; and the intervals of scores that are not means."""

import json

import more_kind_examples as more
import numpy as np
import pandas as pd
import pytest
import tiny_checkpoints as tiny
import torch
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax
from seqeval.metrics import f1_score
from sklearn.metrics import r2_score

import pentimento
from pentimento.finetuning.data.conversations import as_list
from pentimento.finetuning.data.corpus import Corpus, Example
from pentimento.finetuning.metrics import metrics_for
from pentimento.finetuning.pair import CheckpointPair


def read(case, source, folder=None):
    pair = CheckpointPair.find(folder or case.models[0], folder or case.models[0], "cpu")
    return pair.read("before", {"data": source}, pair.kind.make_data_config([*pair.configs], seed=0))[0]


def table_of(file):
    return pd.read_json(file, lines=True)


@pytest.mark.parametrize(
    "write", [json.dumps, str, lambda each: str(np.array(each)), lambda each: " ".join(map(str, each))]
)
def test_words_and_tags_in_a_csv_file(kind_case, tmp_path, write):
    case = kind_case("token classifier")
    table_of(case.old).map(write).to_csv(tmp_path / "a.csv")
    assert read(case, tmp_path / "a.csv").checksum == read(case, case.old).checksum


def test_only_a_list_is_taken_for_one():
    assert as_list("""['a b', "it's", '\\'', -1.5, True]""") == ["a b", "it's", "'", -1.5, True]
    assert [as_list(each) for each in ("[1] is a note", "[see above]", "{}", 3, "[" + "1" * 99)] == [None] * 5


def test_several_labels_in_each_form(kind_case):
    case = kind_case("sequence classifier, of several labels")
    table, own = table_of(case.old), read(case, case.old).wanted
    flags = table["label"].map(lambda names: [int(each in names) for each in "abc"])
    columns = pd.DataFrame([*flags], columns=[*"abc"]).astype(bool).assign(text=table["text"])
    others = flags, flags.map(lambda each: np.flatnonzero(each).tolist()), table["label"].map("; ".join)
    for each in (columns, *(table.assign(label=each) for each in others)):
        np.testing.assert_array_equal(read(case, each.to_dict("records")).wanted, own)


def test_one_score_goes_through_a_sigmoid_unless_it_is_a_regression(kind_case, tmp_path):
    case = kind_case("sequence classifier, of a number")
    table, model = table_of(case.old), tiny.loaded(case.models[0], more.SCORER)
    logits = model(more.marked(0, 200, 1000)[0]).logits.detach()[:, 0]
    rows = table.assign(label=expit(table["label"])).to_dict("records")
    model.config.problem_type = None
    result = pentimento.diagnose_checkpoints(tiny.saved(model, tmp_path), tmp_path, rows)
    assert result["score"][0, 0] == pytest.approx(r2_score(expit(table["label"]), expit(logits)), abs=1e-4)
    assert r2_score(expit(table["label"]), logits) < 0
    model.config.problem_type = "regression"
    with pytest.raises(pentimento.InputError, match="worse than a constant"):
        pentimento.diagnose_checkpoints(tiny.saved(model, tmp_path / "raw"), tmp_path / "raw", rows)
    table["label"] /= 3
    assert read(case, table.assign(label=table["label"] > 0.3).to_dict("records"), tmp_path).task == "labels"


def test_rankings_in_each_form(kind_case):
    case = kind_case("sequence classifier, that ranks")
    table = table_of(case.old).assign(positive=lambda each: each["positive"].str[0])
    wide = table[["query", "positive"]].assign(**{f"negative_{at + 1}": table["negative"].str[at] for at in range(3)})
    listed = table[["query"]].assign(
        docs=[[*r.negative, r.positive] for r in table.itertuples()], labels="[0, 0, 0, 1]"
    )
    for each in (wide, listed, table.explode("negative")):
        assert read(case, each.to_dict("records")).checksum == read(case, case.old).checksum
    drawn = read(case, table[["query", "positive"]].to_dict("records"))
    assert (len(drawn), drawn.wanted.sum(), "no negatives" in str(drawn.notices[0])) == (800, 100, True)


def test_a_reward_models_pairs_are_trls(kind_case, tmp_path):
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    model, texts = tiny.built("llama", more.SCORER, num_labels=1), [*map(tiny.words, tiny.chains(0, 150, 0, 5))]
    turns = [
        [{"role": role, "content": each}]
        for role, each in zip(["user", "assistant", "assistant"] * 50, texts, strict=True)
    ]
    for cells in (turns, [f"{each} " for each in texts]):
        rows = [dict(zip(("prompt", "chosen", "rejected"), cells[at : at + 3], strict=True)) for at in range(0, 150, 3)]
        settings, data = RewardConfig(tmp_path, use_cpu=True, bf16=False, report_to=[]), Dataset.from_list(rows)
        own = RewardTrainer(model, settings, None, data, data, tiny.tokenizer()).eval_dataset
        found = {
            (*each.inputs["input_ids"].tolist(),) for each in read(None, rows, tiny.saved(model, tmp_path)).examples
        }
        assert found == {(*ids,) for row in own for key, ids in row.items() if key.endswith("_ids")}


@pytest.mark.parametrize(
    ("kind", "row", "cause"),
    [
        ("token classifier", {"tokens": ["w1", "w2"], "ner_tags": ["O"]}, "2 words and 1 tags at row 1"),
        ("token classifier", {"tokens": ["w1"], "ner_tags": ["B-LOC"]}, "'B-LOC'"),
        ("token classifier", {"tokens": ["w1"], "entities": ["O"]}, "which of 'entities' holds the tags"),
        ("sequence classifier, of a number", {"text": "w1", "label": "high"}, "number was expected at row 1"),
        ("sequence classifier, of a number", {"text": "w1", "label": 2}, "nothing to predict"),
        ("sequence classifier, that ranks", {"query": "w1", "docs": ["w2", "w3"], "labels": [1]}, "2 documents and 1"),
        ("sequence classifier, that ranks", {"query": "w1", "passage": "w2", "good": 0}, "'good' holds the relevance"),
        ("token classifier", {"ner_tags": ["O"]}, "only the column 'ner_tags'"),
        ("encoder-decoder", {"completion": "w1"}, "only the column 'completion'"),
        ("encoder-decoder", {"prompt": "w1", "german": "w2"}, "which of 'german' holds the text to be written"),
        ("speech-to-text model", {"audio": {"bytes": b"RIFF"}, "text": "w1"}, "sound at row 1 cannot be read"),
        ("speech-to-text model", {"audio": {"array": [0.0] * 900, "sampling_rate": 800}}, "longer than 1 seconds"),
    ],
)
def test_a_bad_row_is_named(kind_case, kind, row, cause):
    with pytest.raises(pentimento.InputError, match=cause):
        read(kind_case(kind), [row])


def test_new_data_needs_labels_and_old_files_one_measure(kind_case):
    case, other = kind_case("sequence classifier, that ranks"), kind_case("sequence classifier, of a number")
    with pytest.raises(pentimento.InputError, match="has no labels"):
        pentimento.diagnose_checkpoints(
            *case.models, case.old, new_data=table_of(other.old)[["text"]].to_dict("records")
        )
    with pytest.raises(pentimento.InputError, match="not be scored alike"):
        pentimento.diagnose_checkpoints(*case.models, [case.old, other.old])


def test_the_interval_of_a_difference_in_f1_is_the_bootstraps():
    random, names = np.random.default_rng(0), np.array(more.TAGS)
    true = random.choice(3, (150, 6), p=[0.6, 0.3, 0.1])
    said = [np.where(random.random(true.shape) < each, true, 0) for each in (0.9, 0.6)]
    corpus = Corpus(
        "", [Example(None, torch.tensor(e), at) for at, e in enumerate(true)], task="entities", classes=more.TAGS
    )
    one, other = (metrics_for(corpus)[0].sums(corpus, np.arange(900) // 6, each.ravel()) for each in said)

    def difference(rows):
        return np.subtract(*(f1_score(names[true[rows]].tolist(), names[each[rows]].tolist()) for each in said))

    found = corpus.mean([one - other], 0)
    assert found.value == pytest.approx(difference(np.arange(150)))
    assert found.error == pytest.approx(np.std([*map(difference, random.integers(150, size=(150, 150)))]), rel=0.15)


def test_sound_is_prepared_alike_in_mixed_precision(kind_case):
    corpus = read(case := kind_case("speech-to-text model"), case.old)
    with torch.autocast("cpu"):
        mixed = corpus.probe_batch()
    torch.testing.assert_close(mixed.inputs, corpus.probe_batch().inputs)


def test_the_loss_of_a_ranking_is_at_its_best_scale(kind_case):
    corpus = read(case := kind_case("sequence classifier, that ranks"), case.old)
    scores = corpus.wanted + np.random.default_rng(0).normal(size=corpus.wanted.shape)
    lists = [(scores[each, 0], corpus.wanted[each, 0].argmax()) for each in corpus.by_document]
    best = minimize_scalar(lambda scale: -np.mean([log_softmax(scale * own)[right] for own, right in lists])).fun
    for each in (scores, 30 * scores - 7):
        assert metrics_for(corpus)[-1].sums(corpus, np.arange(len(corpus)), each).mean() == pytest.approx(
            best, abs=2e-3
        )
