"""Rows for taggers, scores, rankings and speech, as users save them; and the intervals of scores that are not means."""

import json
import subprocess
import sys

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
from pentimento.common import MissingExtraError
from pentimento.finetuning.data.conversations import parse_list
from pentimento.finetuning.data.corpus import Corpus, Example
from pentimento.finetuning.metrics import get_metrics
from pentimento.finetuning.pair import CheckpointPair

# The names of rows in `kind_examples.py`.
TAGGER = "token classifier"
REGRESSOR = "sequence classifier, of a number"
MULTILABEL = "sequence classifier, of several labels"
RERANKER = "sequence classifier, that ranks"
SEQ2SEQ = "encoder-decoder"
SPEECH = "speech-to-text model"


def read_corpus(model_folder, source):
    """Read a file, a list of rows or a table as old data for a model."""
    if isinstance(source, pd.DataFrame):
        source = source.to_dict("records")
    pair = CheckpointPair.find(model_folder, model_folder, "cpu")
    data_config = pair.kind.make_data_config(list(pair.configs), seed=0)
    (corpus,) = pair.read_data("before", {"data": source}, data_config)
    return corpus


def read_table(file):
    return pd.read_json(file, lines=True)


@pytest.mark.parametrize(
    "format_list",
    [json.dumps, str, lambda items: str(np.array(items)), lambda items: " ".join(map(str, items))],
    ids=["json", "python", "numpy", "spaces"],
)
def test_words_and_tags_in_a_csv_file(kind_case, tmp_path, format_list):
    case = kind_case(TAGGER)
    read_table(case.old).map(format_list).to_csv(tmp_path / "old.csv")
    assert read_corpus(case.models[0], tmp_path / "old.csv").checksum == read_corpus(case.models[0], case.old).checksum


def test_only_a_list_is_taken_for_one():
    assert parse_list("""['a b', "it's", '\\'', -1.5, True]""") == ["a b", "it's", "'", -1.5, True]
    for cell in ("[1] is a note", "[see above]", "{}", 3, "[" + "1" * 99):
        assert parse_list(cell) is None


def test_several_labels_in_each_form(kind_case):
    case = kind_case(MULTILABEL)
    table = read_table(case.old)
    multi_hot = table["label"].map(lambda labels: [int(name in labels) for name in "abc"])
    label_ids = multi_hot.map(lambda flags: np.flatnonzero(flags).tolist())
    forms = [
        pd.DataFrame(list(multi_hot), columns=list("abc")).astype(bool).assign(text=table["text"]),
        table.assign(label=multi_hot),
        table.assign(label=label_ids),
        table.assign(label=table["label"].map("; ".join)),
    ]
    expected = read_corpus(case.models[0], case.old).all_targets
    for form in forms:
        np.testing.assert_array_equal(read_corpus(case.models[0], form).all_targets, expected)


def test_one_score_goes_through_a_sigmoid_unless_it_is_a_regression(kind_case, tmp_path):
    case = kind_case(REGRESSOR)
    table = read_table(case.old)
    probabilities = expit(table["label"])
    rows = table.assign(label=probabilities).to_dict("records")
    model = tiny.loaded(case.models[0], more.SCORER)
    input_ids, _ = more.marked(0, 200, 1000)
    logits = model(input_ids).logits.detach()[:, 0].numpy()

    model.config.problem_type = None
    with_sigmoid = tiny.saved(model, tmp_path / "sigmoid")
    result = pentimento.diagnose_checkpoints(with_sigmoid, with_sigmoid, rows)
    assert result["score"][0, 0] == pytest.approx(r2_score(probabilities, expit(logits)), abs=1e-4)
    assert read_corpus(with_sigmoid, table.assign(label=table["label"] / 3 > 0.3)).task == "labels"

    model.config.problem_type = "regression"
    without_sigmoid = tiny.saved(model, tmp_path / "raw")
    assert r2_score(probabilities, logits) < 0
    with pytest.raises(pentimento.InputError, match="worse than a constant"):
        pentimento.diagnose_checkpoints(without_sigmoid, without_sigmoid, rows)


def test_rankings_in_each_form(kind_case):
    case = kind_case(RERANKER)
    table = read_table(case.old)
    table["positive"] = table["positive"].str[0]
    negative_columns = {f"negative_{index + 1}": table["negative"].str[index] for index in range(3)}
    candidate_lists = [[*row.negative, row.positive] for row in table.itertuples()]
    forms = [
        table[["query", "positive"]].assign(**negative_columns),
        table[["query"]].assign(docs=candidate_lists, labels="[0, 0, 0, 1]"),
        table.explode("negative"),
    ]
    expected = read_corpus(case.models[0], case.old).checksum
    for form in forms:
        assert read_corpus(case.models[0], form).checksum == expected

    with_sampled_negatives = read_corpus(case.models[0], table[["query", "positive"]])
    assert len(with_sampled_negatives) == 800
    assert with_sampled_negatives.all_targets.sum() == 100
    assert "no negatives" in str(with_sampled_negatives.notices[0])


@pytest.mark.parametrize("conversational", [True, False])
def test_a_reward_models_pairs_are_trls(tmp_path, conversational):
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    def make_cell(role, token_ids):
        text = tiny.words(token_ids)
        return [{"role": role, "content": text}] if conversational else f"{text} "

    rows = []
    for prompt_ids, chosen_ids, rejected_ids in tiny.chains(0, 150, 0, 5).split(3):
        rows.append(
            {
                "prompt": make_cell("user", prompt_ids),
                "chosen": make_cell("assistant", chosen_ids),
                "rejected": make_cell("assistant", rejected_ids),
            }
        )
    model = tiny.built("llama", more.SCORER, num_labels=1)
    dataset = Dataset.from_list(rows)
    args = RewardConfig(tmp_path, use_cpu=True, bf16=False, report_to=[])
    trainer = RewardTrainer(model, args, train_dataset=dataset, eval_dataset=dataset, processing_class=tiny.tokenizer())
    expected = {tuple(ids) for row in trainer.eval_dataset for key, ids in row.items() if key.endswith("_ids")}

    corpus = read_corpus(tiny.saved(model, tmp_path), rows)
    assert {tuple(example.inputs["input_ids"].tolist()) for example in corpus.examples} == expected


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        (TAGGER, {"tokens": ["w1", "w2"], "ner_tags": ["O"]}, "2 words and 1 tags at row 1"),
        (TAGGER, {"tokens": ["w1"], "ner_tags": ["B-LOC"]}, "'B-LOC'"),
        (TAGGER, {"tokens": ["w1"], "entities": ["O"]}, "which of 'entities' holds the tags"),
        (TAGGER, {"ner_tags": ["O"]}, "only the column 'ner_tags'"),
        (REGRESSOR, {"text": "w1", "label": "high"}, "number was expected at row 1"),
        (REGRESSOR, {"text": "w1", "label": 2}, "nothing to predict"),
        (RERANKER, {"query": "w1", "docs": ["w2", "w3"], "labels": [1]}, "2 documents and 1"),
        (RERANKER, {"query": "w1", "passage": "w2", "good": 0}, "'good' holds the relevance"),
        (SEQ2SEQ, {"completion": "w1"}, "only the column 'completion'"),
        (SEQ2SEQ, {"prompt": "w1", "german": "w2"}, "which of 'german' holds the target text"),
        (SPEECH, {"audio": {"bytes": b"RIFF"}, "text": "w1"}, "audio at row 1 cannot be read"),
        (SPEECH, {"audio": {"array": [0.0] * 900, "sampling_rate": 800}}, "longer than 1 seconds"),
    ],
)
def test_a_bad_row_is_named(kind_case, kind, row, message):
    with pytest.raises(pentimento.InputError, match=message):
        read_corpus(kind_case(kind).models[0], [row])


@pytest.mark.parametrize(
    ("kind", "library"), [(TAGGER, "seqeval"), (SEQ2SEQ, "sacrebleu"), (SPEECH, "jiwer"), (SPEECH, "soundfile")]
)
def test_a_missing_library_is_named_as_soon_as_the_data_is_read(kind_case, monkeypatch, kind, library):
    case = kind_case(kind)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(MissingExtraError, match=f"needs {library}"):
        read_corpus(case.models[0], case.old)


def test_the_kinds_are_imported_without_the_libraries_that_only_some_need():
    libraries = ["jiwer", "sacrebleu", "seqeval", "soundfile", "sentence_transformers"]
    # A module that is None in `sys.modules` counts as not installed.
    program = f"import sys; sys.modules.update(dict.fromkeys({libraries})); import pentimento.finetuning.tasks"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


def test_new_data_needs_labels_and_old_files_one_measure(kind_case):
    reranker = kind_case(RERANKER)
    regression_data = kind_case(REGRESSOR).old
    unlabelled_rows = read_table(regression_data)[["text"]].to_dict("records")
    with pytest.raises(pentimento.InputError, match="has no labels"):
        pentimento.diagnose_checkpoints(*reranker.models, reranker.old, new_data=unlabelled_rows)
    with pytest.raises(pentimento.InputError, match="scored by different metrics"):
        pentimento.diagnose_checkpoints(*reranker.models, [reranker.old, regression_data])


def test_the_interval_of_a_difference_in_f1_is_the_bootstraps():
    rng = np.random.default_rng(0)
    n_examples = 150
    n_words = 6
    true_ids = rng.choice(3, (n_examples, n_words), p=[0.6, 0.3, 0.1])
    better_ids = np.where(rng.random(true_ids.shape) < 0.9, true_ids, 0)
    worse_ids = np.where(rng.random(true_ids.shape) < 0.6, true_ids, 0)

    examples = [Example(None, torch.tensor(label_ids), document) for document, label_ids in enumerate(true_ids)]
    corpus = Corpus("", examples, task="entities", class_names=more.TAGS)
    metric = get_metrics(corpus)[0]
    example_indices = np.arange(n_examples).repeat(n_words)
    better_sums = metric.sum_by_example(corpus, example_indices, better_ids.ravel())
    worse_sums = metric.sum_by_example(corpus, example_indices, worse_ids.ravel())
    estimate = corpus.estimate_mean([better_sums - worse_sums], 0)

    def compute_difference(rows):
        tags = np.array(more.TAGS)
        true_tags = tags[true_ids[rows]].tolist()
        better_f1 = f1_score(true_tags, tags[better_ids[rows]].tolist())
        worse_f1 = f1_score(true_tags, tags[worse_ids[rows]].tolist())
        return better_f1 - worse_f1

    resampled_differences = [compute_difference(rows) for rows in rng.integers(n_examples, size=(150, n_examples))]
    assert estimate.value == pytest.approx(compute_difference(np.arange(n_examples)))
    assert estimate.error == pytest.approx(np.std(resampled_differences), rel=0.15)


def test_sound_is_prepared_alike_in_mixed_precision(kind_case):
    case = kind_case(SPEECH)
    corpus = read_corpus(case.models[0], case.old)
    with torch.autocast("cpu"):
        mixed_precision_batch = corpus.make_trial_batch()
    torch.testing.assert_close(mixed_precision_batch.inputs, corpus.make_trial_batch().inputs)


def test_the_loss_of_a_ranking_is_at_its_best_scale(kind_case):
    case = kind_case(RERANKER)
    corpus = read_corpus(case.models[0], case.old)
    scores = corpus.all_targets + np.random.default_rng(0).normal(size=corpus.all_targets.shape)

    def compute_loss(scale):
        losses = []
        for indices in corpus.examples_by_document:
            relevant_position = corpus.all_targets[indices, 0].argmax()
            losses.append(-log_softmax(scale * scores[indices, 0])[relevant_position])
        return np.mean(losses)

    lowest_loss = minimize_scalar(compute_loss).fun
    metric = get_metrics(corpus)[-1]
    for rescaled_scores in (scores, 30 * scores - 7):
        sums = metric.sum_by_example(corpus, np.arange(len(corpus)), rescaled_scores)
        assert sums.mean() == pytest.approx(lowest_loss, abs=2e-3)
