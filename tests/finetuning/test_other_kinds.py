"""Classifiers of texts and of images, and sentence embedders."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import tiny_checkpoints as tiny
import torch
from kind_examples import image_classifier
from safetensors.torch import load_file
from sklearn.metrics import top_k_accuracy_score

import pentimento
from pentimento.common.results import warnings_of

CLASSIFIER = "AutoModelForSequenceClassification"


def accuracy(model, task, seed=1000):
    ids, labels = tiny.labelled(task, 400, seed)
    return (model(ids).logits.argmax(1) == labels).double().mean().item()


def test_a_classifiers_live_scores_are_its_own(classifiers, cli, tmp_path):
    files = ["--old-data", classifiers.old, "--new-data", classifiers.new, "--out", tmp_path]
    found = cli("diagnose", classifiers.before, classifiers.after, *files, "--json").json
    before, after = (accuracy(each, 0) for each in (classifiers.first, classifiers.second))
    assert (found["unit"], found["live"]) == ("accuracy", pytest.approx({"before": before, "after": after}))
    assert found["head_change"] + found["final"]["lost"] == pytest.approx(before - after)
    assert before > after + 0.1
    assert found["new"]["after"] == pytest.approx(accuracy(classifiers.second, 1))


def test_classes_are_matched_by_name(classifiers, tmp_path):
    model = copy.deepcopy(classifiers.first)
    model.config.id2label = {0: "owl", 1: "dog", 2: "cat"}
    for each in model.classifier.parameters():
        each.data = each.data.flip(0)
    result = pentimento.diagnose_checkpoints(classifiers.before, tiny.saved(model, tmp_path), classifiers.old)
    assert abs(result["final_split"]).max() == 0


def test_a_classifier_is_repaired_beside_a_new_head(classifiers, cli, tmp_path):
    files = ["--old-data", classifiers.old, "--new-data", classifiers.new, "--out", tmp_path]
    found = cli("repair", classifiers.before, classifiers.after, *files, "--json").json
    model = tiny.loaded(tmp_path / "model", CLASSIFIER)
    assert accuracy(model, 0, 5) > accuracy(classifiers.second, 0, 5) + 0.1
    assert accuracy(model, 1, 5) > accuracy(classifiers.second, 1, 5) - 0.04
    assert found["final"]["old"]["repaired"] == pytest.approx(accuracy(model, 0, 5), abs=0.1)
    heads = load_file(tmp_path / "heads.safetensors")
    for name, network in (("repaired", model), ("after", copy.deepcopy(classifiers.second))):
        network.classifier.load_state_dict({key: heads[f"{name}.{key}"] for key in ("weight", "bias")})
        assert accuracy(network, 0, 5) == pytest.approx(found["new_head"][name], abs=0.12)
    assert "Give --old-data" in cli("repair", classifiers.before, classifiers.after, *files[2:]).err


def test_a_head_for_other_classes_is_kept_and_the_old_one_stands_in(classifiers, tmp_path):
    model = tiny.built("bert", CLASSIFIER, id2label=dict(enumerate("abcd")))
    model.bert = copy.deepcopy(classifiers.first.bert)
    model = tiny.classifying(model, 1, 60, 3e-3)
    rows = zip(*tiny.labelled(1, 400, 1000), strict=True)
    new = tiny.write_rows(tmp_path / "new.jsonl", [{"text": tiny.words(ids), "label": int(at)} for ids, at in rows])
    folders = classifiers.before, tiny.saved(model, tmp_path / "after")
    result = pentimento.repair_checkpoints(*folders, new, tmp_path, old_data=classifiers.old)
    assert "another head" in warnings_of(result)[0]
    assert accuracy(tiny.loaded(tmp_path / "model", CLASSIFIER), 1) > accuracy(model, 1) - 0.04
    model.classifier = classifiers.first.classifier
    result = pentimento.diagnose_checkpoints(*folders, classifiers.old, new_data=new, by_block=True)
    assert result["score"].sel(curve="live").item() == pytest.approx(accuracy(model, 0))


def test_the_column_of_class_names_is_found_among_blank_rows(classifiers, tmp_path):
    table = pd.read_json(classifiers.old, lines=True).rename(columns={"label": "animal"})
    (tmp_path / "a.csv").write_text(table.to_csv(index=False).replace("\n", "\n\n,\n", 3))
    result = pentimento.diagnose_checkpoints(classifiers.before, classifiers.after, tmp_path / "a.csv")
    assert result["score"].sel(curve="live").item() == pytest.approx(accuracy(classifiers.second, 0))


def test_an_unknown_label_is_named(classifiers, tmp_path):
    file = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "w1", "label": "emu"}])
    with pytest.raises(pentimento.InputError, match=r"record 1 is 'emu'.*'cat', 'dog', 'owl'"):
        pentimento.diagnose_checkpoints(classifiers.before, classifiers.after, file)


def test_a_network_without_linear_blocks_is_diagnosed_and_not_harmed(tmp_path):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    score, folders = image_classifier(tmp_path, "resnet", sizes), (tmp_path / "before", tmp_path / "after")
    result = pentimento.diagnose_checkpoints(*folders, tmp_path / "old.parquet")
    assert result["score"].sel(curve=["before", "live"]).values[0].tolist() == [score(each, 0) for each in folders]
    result = pentimento.repair_checkpoints(*folders, tmp_path / "new.csv", tmp_path, old_data=tmp_path / "old.parquet")
    assert result["score"].sel(task="old", model="repaired") >= result["score"].sel(task="old", model="after")
    assert score(tmp_path / "model", 1) > 0.9


@pytest.fixture(scope="module")
def embedders(tmp_path_factory):
    """The new model's vectors are the old one's with half of their signs flipped. A query is half of its document."""
    folder, random = tmp_path_factory.mktemp("embedders"), np.random.default_rng(0)
    first = tiny.built("bert", "AutoModel")
    first.embeddings.word_embeddings.weight.data *= 10
    second = copy.deepcopy(first)
    second.encoder.layer[-1].output.LayerNorm.weight.data[::2] *= -1
    documents = torch.tensor(random.integers(4, tiny.VOCABULARY, (150, 8)))
    tiny.write_rows(
        folder / "pairs.jsonl", [{"query": tiny.words(d[:4]), "document": tiny.words(d)} for d in documents]
    )
    before, after = tiny.pooled(first, folder / "before"), tiny.saved(second, folder / "after")
    return before, after, folder / "pairs.jsonl", documents


def vectors(folder, ids, pooling=lambda states: states.mean(1)):
    with torch.no_grad():
        return torch.nn.functional.normalize(pooling(tiny.loaded(folder, "AutoModel")(ids).last_hidden_state), dim=1)


def recall(queries, index):
    return top_k_accuracy_score(np.arange(len(index)), (queries @ index.T).numpy(), k=10)


def test_an_embedders_recall_and_its_saved_map(embedders, cli, tmp_path):
    before, after, file, documents = embedders
    found = cli("diagnose", before, after, "--old-data", file, "--new-data", file, "--out", tmp_path, "--json").json
    index, queries, linear = vectors(before, documents), vectors(after, documents[:, :4]), torch.nn.Linear(32, 32)
    linear.load_state_dict(load_file(tmp_path / "map.safetensors"))
    fresh = recall(queries, vectors(after, documents))
    truth = {
        "before": fresh,
        "new_index": fresh,
        "old_index": recall(queries, index),
        "mapped": recall(linear(queries).detach(), index),
    }
    assert found["recall"] == pytest.approx(truth, abs=0.01)
    assert truth["mapped"] == pytest.approx(fresh, abs=0.01)
    assert truth["old_index"] < 0.3 < 0.8 < fresh
    assert found["final"]["rigid"] == pytest.approx(-found["head_change"], abs=0.01)
    assert "nothing clear over the old index through the map" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "how its tokens are pooled" in cli("diagnose", after, after, "--old-data", file).err


def test_a_map_that_does_not_help_is_not_advised(embedders, cli):
    before, _, file, _ = embedders
    assert "over the old index with no map" in cli("diagnose", before, before, "--old-data", file).out


def test_an_unrelated_embedder_must_reindex_and_its_pooling_is_read(embedders, cli, tmp_path):
    before, _, file, documents = embedders
    other = tiny.built("bert", "AutoModel", seed=1)
    other.embeddings.word_embeddings.weight.data *= 10
    (tiny.saved(other, tmp_path) / "pool").mkdir()
    parts = {"Transformer": "", "Pooling": "pool"}.items()
    modules = [{"name": name, "type": f"sentence_transformers.models.{name}", "path": path} for name, path in parts]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "pool/config.json").write_text(
        json.dumps(
            {
                "word_embedding_dimension": 32,
                "pooling_mode_max_tokens": True,
                "pooling_mode_mean_tokens": False,
                "pooling_mode_cls_token": False,
            }
        )
    )
    outcome = cli("diagnose", before, tmp_path, "--old-data", file)
    own = recall(*(vectors(tmp_path, each, lambda states: states.amax(1)) for each in (documents[:, :4], documents)))
    assert f"{own:.1%} on a new one" in outcome.out
    assert "Re-index: that gains" in outcome.out
