"""Embedders and cross-encoders give what Sentence Transformers gives, and the advice on re-indexing."""

import copy

import datasets
import numpy as np
import pytest
import sentence_transformers as st
import tiny_checkpoints as tiny
import torch
from sentence_transformers.sentence_transformer import losses, modules

import pentimento
from pentimento.integrations.transformers import ForgettingCallback


def pairs(first, last, seed=0):
    """A query is half of its document."""
    documents = np.random.default_rng(seed).integers(first, last, (120, 8))
    return [{"query": tiny.words(each[:4]), "document": tiny.words(each)} for each in documents]


OLD, NEW = pairs(4, 24), pairs(24, 44)


def network():
    model = tiny.built("bert", "AutoModel")
    model.embeddings.word_embeddings.weight.data *= 10
    return model


def embedder(folder, model=None, pooling="mean", after=(), **settings):
    parts = [modules.Transformer(str(tiny.saved(model or network(), folder))), modules.Pooling(32, pooling), *after]
    return st.SentenceTransformer(modules=parts, device="cpu", **settings)


def ranks(model, rows):
    queries, documents = ([row[key] for row in rows] for key in ("query", "document"))
    near = model.similarity(model.encode_query(queries), model.encode_document(documents))
    return (near >= near.diag()[:, None]).sum(1).numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {"pooling": "max", "prompts": {"query": "w1 w2 ", "document": "w3 "}},
        {"after": [modules.Dense(32, 6)], "similarity_fn_name": "euclidean"},
        {"similarity_fn_name": "dot", "truncate_dim": 5},
    ],
    ids=["prompts", "dense", "truncated"],
)
def test_the_scores_are_its_own_and_saving_again_changes_nothing(tmp_path, cli, settings):
    model = embedder(tmp_path / "raw", **settings)
    model.max_seq_length = 6
    model.save(str(tmp_path / "a"))
    (model := st.SentenceTransformer(str(tmp_path / "a"), device="cpu")).save(str(tmp_path / "b"))
    file = tiny.write_rows(tmp_path / "old.jsonl", OLD)
    outcome = cli("diagnose", tmp_path / "a", tmp_path / "b", "--old-data", file, "--out", tmp_path)
    assert "did not clearly change" in outcome.out
    assert "gains nothing clear over the old index with no map" in outcome.out
    found, own = pentimento.load_result(tmp_path / "result.nc")["search"].sel(option="live")[0], ranks(model, OLD)
    assert found.values == pytest.approx([np.mean(own <= 1), np.mean(own <= 10), np.mean(1 / own)], abs=0.01)


def test_the_old_index_is_not_advised_where_it_fails_the_new_domain(tmp_path, cli):
    """The old model could not tell the new words apart, and nothing else has changed."""
    blind = copy.deepcopy(tuned := network())
    blind.embeddings.word_embeddings.weight.data[24:] = blind.embeddings.word_embeddings.weight.data[24]
    given = [tiny.pooled(blind, tmp_path / "a"), tiny.saved(tuned, tmp_path / "b")]
    given += ["--old-data", tiny.write_rows(tmp_path / "old.jsonl", OLD)]
    assert "Give --new-data before you decide" in cli("diagnose", *given).out
    advice = cli("diagnose", *given, "--new-data", tiny.write_rows(tmp_path / "new.jsonl", NEW)).out.split("Next: ")[1]
    assert advice.startswith("Re-index: that gains")
    assert "on new.jsonl (new)" in advice


def test_a_pickled_layer_is_never_opened(tmp_path):
    embedder(tmp_path / "raw", after=[modules.Dense(32, 6)]).save(str(tmp_path / "a"))
    (tmp_path / "a/2_Dense/model.safetensors").rename(tmp_path / "a/2_Dense/pytorch_model.bin")
    with pytest.raises(pentimento.InputError, match="pickle, which is never opened"):
        pentimento.diagnose_checkpoints(tmp_path / "a", tmp_path / "a", OLD)


def test_a_cross_encoder_is_a_classifier_with_its_own_limit_and_prompt(classifiers, tmp_path):
    settings = {"max_length": 7, "prompts": {"all": "w17 w16 "}, "default_prompt_name": "all", "device": "cpu"}
    (model := st.CrossEncoder(str(classifiers.before), **settings)).save(str(tmp_path))
    ids, labels = tiny.labelled(0, 90, 0)
    texts = [(tiny.words(each[:3]), tiny.words(each[3:])) for each in ids]
    rows = [{"sentence1": a, "sentence2": b, "label": int(at)} for (a, b), at in zip(texts, labels, strict=True)]
    result = pentimento.diagnose_checkpoints(tmp_path, tmp_path, rows)
    assert result["score"][0, 0] == pytest.approx(np.mean(model.predict(texts).argmax(1) == labels.numpy()))


def test_the_callback_watches_an_embedder(tmp_path):
    model, data = embedder(tmp_path / "raw"), datasets.Dataset.from_list(NEW)
    settings = {"max_steps": 4, "learning_rate": 0.05, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    arguments = st.SentenceTransformerTrainingArguments(str(tmp_path), save_strategy="no", **settings)
    trainer = st.SentenceTransformerTrainer(model, arguments, data, data, losses.MultipleNegativesRankingLoss(model))
    trainer.add_callback(ForgettingCallback(trainer, OLD))
    before = np.mean(ranks(model, OLD) <= 10)
    trainer.train()
    with torch.no_grad():
        found, after = trainer.evaluate(), np.mean(ranks(model, OLD) <= 10)
    assert found["eval_forgetting_live"] == pytest.approx(after, abs=0.01)
    assert found["eval_forgetting_total"] == pytest.approx(before - after, abs=0.01)
    assert before > after + 0.05


@pytest.mark.parametrize("labelled", [True, False])
def test_a_repaired_embedder_loads_with_its_prompts_and_layers_and_finds_more(tmp_path, labelled):
    """Each task's words have their own units, of which a dense layer passes on only two for the other task's sake."""
    words = (inner := network()).embeddings.word_embeddings.weight.data
    words[:24, 16:] = words[24:, :16] = 0
    for half in (words[:, :16], words[:, 16:]):
        half -= half.mean(1, keepdim=True)
    model = embedder(tmp_path / "raw", inner, after=[modules.Dense(32, 32, False)], prompts={"query": "w1 "})
    for side, units in (("before", torch.arange(32) < 18), ("after", torch.arange(32) > 13)):
        model[2].linear.weight.data = torch.diag(units / 2)
        model.save(str(tmp_path / side))
    new = pairs(24, 44, 1) + pairs(24, 44, 2)
    old = pairs(4, 24, 1) + pairs(4, 24, 2)
    old = old if labelled else [{"text": text} for row in old for text in row.values()]
    pentimento.repair_checkpoints(tmp_path / "before", tmp_path / "after", new, tmp_path, old_data=old)
    models = [st.SentenceTransformer(str(tmp_path / each), device="cpu") for each in ("before", "after", "model")]
    (first, after, ours), (start, tuned, kept) = ([np.mean(1 / ranks(m, e)) for m in models] for e in (OLD, NEW))
    assert ours - after > 0.7 * (first - after) > 0
    assert kept - start > 0.85 * (tuned - start)
    assert (models[2].prompts, len(models[2])) == (model.prompts, 3)
