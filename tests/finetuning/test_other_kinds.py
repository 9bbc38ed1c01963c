"""Diagnosing and repairing classifiers of texts and of images, and sentence embedders."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny_checkpoints as tiny
import torch
from kind_examples import image_classifier
from safetensors.torch import load_file
from sklearn.metrics import top_k_accuracy_score

import pentimento
from pentimento.common.results import get_warnings

CLASSIFIER = "AutoModelForSequenceClassification"
OLD_TASK = 0
NEW_TASK = 1

# The seed of the examples in the data files.
DATA_SEED = 1000

# The seed of examples that no repair has seen.
HELD_OUT_SEED = 5


def compute_accuracy(model, task, seed=DATA_SEED):
    input_ids, labels = tiny.labelled(task, 400, seed)
    predictions = model(input_ids).logits.argmax(1)
    return (predictions == labels).double().mean().item()


def test_a_classifiers_live_scores_are_its_own(classifiers, cli, tmp_path):
    options = ["--old-data", classifiers.old, "--new-data", classifiers.new, "--out", tmp_path, "--json"]
    summary = cli("diagnose", classifiers.before, classifiers.after, *options).json

    before = compute_accuracy(classifiers.first, OLD_TASK)
    after = compute_accuracy(classifiers.second, OLD_TASK)
    assert before > after + 0.1
    assert summary["unit"] == "accuracy"
    assert summary["live"] == pytest.approx({"before": before, "after": after})
    assert summary["head_change"] + summary["final"]["lost"] == pytest.approx(before - after)
    assert summary["new"]["after"] == pytest.approx(compute_accuracy(classifiers.second, NEW_TASK))


def test_classes_are_matched_by_name(classifiers, tmp_path):
    reordered_model = copy.deepcopy(classifiers.first)
    reordered_model.config.id2label = {0: "owl", 1: "dog", 2: "cat"}
    for parameter in reordered_model.classifier.parameters():
        parameter.data = parameter.data.flip(0)

    result = pentimento.diagnose_checkpoints(classifiers.before, tiny.saved(reordered_model, tmp_path), classifiers.old)
    assert abs(result["final_split"]).max() == 0


def test_a_classifier_is_repaired_beside_a_new_head(classifiers, cli, tmp_path):
    command = ["repair", classifiers.before, classifiers.after, "--new-data", classifiers.new, "--out", tmp_path]
    summary = cli(*command, "--old-data", classifiers.old, "--json").json

    repaired_model = tiny.loaded(tmp_path / "model", CLASSIFIER)
    old_task_accuracy = compute_accuracy(repaired_model, OLD_TASK, HELD_OUT_SEED)
    new_task_accuracy = compute_accuracy(repaired_model, NEW_TASK, HELD_OUT_SEED)
    assert old_task_accuracy > compute_accuracy(classifiers.second, OLD_TASK, HELD_OUT_SEED) + 0.1
    assert new_task_accuracy > compute_accuracy(classifiers.second, NEW_TASK, HELD_OUT_SEED) - 0.04
    assert summary["final"]["old"]["repaired"] == pytest.approx(old_task_accuracy, abs=0.1)

    heads = load_file(tmp_path / "heads.safetensors")
    for name, model in {"repaired": repaired_model, "after": copy.deepcopy(classifiers.second)}.items():
        model.classifier.load_state_dict({"weight": heads[f"{name}.weight"], "bias": heads[f"{name}.bias"]})
        assert compute_accuracy(model, OLD_TASK, HELD_OUT_SEED) == pytest.approx(summary["new_head"][name], abs=0.12)

    assert "Give --old-data" in cli(*command).err


def test_a_head_for_other_classes_is_kept_and_the_old_one_stands_in(classifiers, tmp_path):
    model = tiny.built("bert", CLASSIFIER, id2label=dict(enumerate("abcd")))
    model.bert = copy.deepcopy(classifiers.first.bert)
    model = tiny.classifying(model, NEW_TASK, 60, 3e-3)
    after = tiny.saved(model, tmp_path / "after")
    input_ids, labels = tiny.labelled(NEW_TASK, 400, DATA_SEED)
    rows = [{"text": tiny.words(ids), "label": int(label)} for ids, label in zip(input_ids, labels, strict=True)]
    new_data = tiny.write_rows(tmp_path / "new.jsonl", rows)

    repair = pentimento.repair_checkpoints(classifiers.before, after, new_data, tmp_path, old_data=classifiers.old)
    repaired_model = tiny.loaded(tmp_path / "model", CLASSIFIER)
    assert "another head" in get_warnings(repair)[0]
    assert compute_accuracy(repaired_model, NEW_TASK) > compute_accuracy(model, NEW_TASK) - 0.04

    diagnosis = pentimento.diagnose_checkpoints(
        classifiers.before, after, classifiers.old, new_data=new_data, by_block=True
    )
    model.classifier = classifiers.first.classifier
    assert diagnosis["score"].sel(curve="live").item() == pytest.approx(compute_accuracy(model, OLD_TASK))


def test_the_column_of_class_names_is_found_among_blank_rows(classifiers, tmp_path):
    table = pd.read_json(classifiers.old, lines=True).rename(columns={"label": "animal"})
    with_blank_rows = table.to_csv(index=False).replace("\n", "\n\n,\n", 3)
    (tmp_path / "old.csv").write_text(with_blank_rows)

    result = pentimento.diagnose_checkpoints(classifiers.before, classifiers.after, tmp_path / "old.csv")
    assert result["score"].sel(curve="live").item() == pytest.approx(compute_accuracy(classifiers.second, OLD_TASK))


def test_an_unknown_label_is_named(classifiers, tmp_path):
    old_data = tiny.write_rows(tmp_path / "old.jsonl", [{"text": "w1", "label": "emu"}])
    with pytest.raises(pentimento.InputError, match=r"record 1 is 'emu'.*'cat', 'dog', 'owl'"):
        pentimento.diagnose_checkpoints(classifiers.before, classifiers.after, old_data)


def test_a_network_without_linear_blocks_is_diagnosed_and_not_harmed(tmp_path):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    score_checkpoint = image_classifier(tmp_path, "resnet", sizes)
    before = tmp_path / "before"
    after = tmp_path / "after"
    old_data = tmp_path / "old.parquet"

    diagnosis = pentimento.diagnose_checkpoints(before, after, old_data)
    expected_scores = [score_checkpoint(before, OLD_TASK), score_checkpoint(after, OLD_TASK)]
    assert diagnosis["score"].sel(curve=["before", "live"]).values[0].tolist() == expected_scores

    repair = pentimento.repair_checkpoints(before, after, tmp_path / "new.csv", tmp_path, old_data=old_data)
    assert repair["score"].sel(task="old", model="repaired") >= repair["score"].sel(task="old", model="after")
    assert score_checkpoint(tmp_path / "model", NEW_TASK) > 0.9


@pytest.fixture(scope="module")
def embedders(tmp_path_factory):
    """Save two embedders, of which the second flips half of the first's signs. A query is half of its document."""
    folder = tmp_path_factory.mktemp("embedders")
    base_model = tiny.built("bert", "AutoModel")
    base_model.embeddings.word_embeddings.weight.data *= 10
    finetuned_model = copy.deepcopy(base_model)
    finetuned_model.encoder.layer[-1].output.LayerNorm.weight.data[::2] *= -1

    document_ids = torch.tensor(np.random.default_rng(0).integers(4, tiny.VOCABULARY, (150, 8)))
    rows = [{"query": tiny.words(ids[:4]), "document": tiny.words(ids)} for ids in document_ids]
    return SimpleNamespace(
        before=tiny.pooled(base_model, folder / "before"),
        after=tiny.saved(finetuned_model, folder / "after"),
        data=tiny.write_rows(folder / "pairs.jsonl", rows),
        document_ids=document_ids,
        query_ids=document_ids[:, :4],
    )


@torch.no_grad()
def embed(folder, input_ids, pool=torch.mean):
    hidden_states = tiny.loaded(folder, "AutoModel")(input_ids).last_hidden_state
    return torch.nn.functional.normalize(pool(hidden_states, dim=1), dim=1)


def compute_recall(queries, documents):
    """Compute recall@10, where each query should find the document in the same position."""
    return top_k_accuracy_score(np.arange(len(documents)), (queries @ documents.T).numpy(), k=10)


def test_an_embedders_recall_and_its_saved_map(embedders, cli, tmp_path):
    options = ["--old-data", embedders.data, "--new-data", embedders.data, "--out", tmp_path, "--json"]
    summary = cli("diagnose", embedders.before, embedders.after, *options).json

    old_index = embed(embedders.before, embedders.document_ids)
    new_index = embed(embedders.after, embedders.document_ids)
    new_queries = embed(embedders.after, embedders.query_ids)
    saved_map = torch.nn.Linear(32, 32)
    saved_map.load_state_dict(load_file(tmp_path / "map.safetensors"))
    full_recall = compute_recall(new_queries, new_index)
    expected = {
        "before": full_recall,
        "new_index": full_recall,
        "old_index": compute_recall(new_queries, old_index),
        "mapped": compute_recall(saved_map(new_queries).detach(), old_index),
    }
    assert summary["recall"] == pytest.approx(expected, abs=0.01)
    assert expected["mapped"] == pytest.approx(full_recall, abs=0.01)
    assert expected["old_index"] < 0.3 < 0.8 < full_recall
    assert summary["final"]["rigid"] == pytest.approx(-summary["head_change"], abs=0.01)
    assert "nothing clear over the old index through the map" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_embedders_that_do_not_say_how_they_pool_are_refused(embedders, cli):
    outcome = cli("diagnose", embedders.after, embedders.after, "--old-data", embedders.data)
    assert "how its tokens are pooled" in outcome.err


def test_a_map_that_does_not_help_is_not_advised(embedders, cli):
    outcome = cli("diagnose", embedders.before, embedders.before, "--old-data", embedders.data)
    assert "over the old index with no map" in outcome.out


def save_max_pooling(folder):
    """Make a bare checkpoint an embedder with max pooling, in the files of an early Sentence Transformers."""
    modules = [
        {"name": "Transformer", "type": "sentence_transformers.models.Transformer", "path": ""},
        {"name": "Pooling", "type": "sentence_transformers.models.Pooling", "path": "pool"},
    ]
    pooling_config = {
        "word_embedding_dimension": 32,
        "pooling_mode_max_tokens": True,
        "pooling_mode_mean_tokens": False,
        "pooling_mode_cls_token": False,
    }
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text(json.dumps(pooling_config))


def test_an_unrelated_embedder_must_reindex_and_its_pooling_is_read(embedders, cli, tmp_path):
    unrelated_model = tiny.built("bert", "AutoModel", seed=1)
    unrelated_model.embeddings.word_embeddings.weight.data *= 10
    save_max_pooling(tiny.saved(unrelated_model, tmp_path))

    outcome = cli("diagnose", embedders.before, tmp_path, "--old-data", embedders.data)
    queries = embed(tmp_path, embedders.query_ids, torch.amax)
    documents = embed(tmp_path, embedders.document_ids, torch.amax)
    assert f"{compute_recall(queries, documents):.1%} on a new one" in outcome.out
    assert "Re-index your documents. A new index gains" in outcome.out
