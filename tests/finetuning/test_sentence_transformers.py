"""Embedders and cross-encoders, compared with Sentence Transformers itself; and the advice on re-indexing."""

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

# Each task has its own words.
OLD_TOKEN_IDS = range(4, 24)
NEW_TOKEN_IDS = range(24, 44)


def make_pairs(token_ids, seed=0):
    """Make rows of random documents, each with its first half as the query."""
    documents = np.random.default_rng(seed).integers(token_ids.start, token_ids.stop, (120, 8))
    return [{"query": tiny.words(document[:4]), "document": tiny.words(document)} for document in documents]


OLD_ROWS = make_pairs(OLD_TOKEN_IDS)
NEW_ROWS = make_pairs(NEW_TOKEN_IDS)


def build_encoder():
    """Build an untrained BERT whose output depends mostly on which words it reads."""
    encoder = tiny.built("bert", "AutoModel")
    encoder.embeddings.word_embeddings.weight.data *= 10
    return encoder


def build_embedder(folder, encoder=None, pooling="mean", extra_modules=(), **kwargs):
    """Build a `SentenceTransformer` around an encoder, which is saved in `folder` first."""
    transformer = modules.Transformer(str(tiny.saved(encoder or build_encoder(), folder)))
    all_modules = [transformer, modules.Pooling(32, pooling), *extra_modules]
    return st.SentenceTransformer(modules=all_modules, device="cpu", **kwargs)


def load_embedder(folder):
    return st.SentenceTransformer(str(folder), device="cpu")


def compute_ranks(model, rows):
    """Compute the rank of each query's document, counted from 1, by the model's own similarity."""
    queries = model.encode_query([row["query"] for row in rows])
    documents = model.encode_document([row["document"] for row in rows])
    similarities = model.similarity(queries, documents)
    return (similarities >= similarities.diag()[:, None]).sum(1).numpy()


def compute_recall(model, rows, k=10):
    return np.mean(compute_ranks(model, rows) <= k)


def compute_mrr(model, rows):
    return np.mean(1 / compute_ranks(model, rows))


@pytest.mark.parametrize(
    "settings",
    [
        {"pooling": "max", "prompts": {"query": "w1 w2 ", "document": "w3 "}},
        {"extra_modules": [modules.Dense(32, 6)], "similarity_fn_name": "euclidean"},
        {"similarity_fn_name": "dot", "truncate_dim": 5},
    ],
    ids=["prompts", "dense", "truncated"],
)
def test_the_scores_are_its_own_and_saving_again_changes_nothing(tmp_path, cli, settings):
    model = build_embedder(tmp_path / "encoder", **settings)
    model.max_seq_length = 6
    model.save(str(tmp_path / "before"))
    model = load_embedder(tmp_path / "before")
    model.save(str(tmp_path / "after"))
    old_data = tiny.write_rows(tmp_path / "old.jsonl", OLD_ROWS)

    outcome = cli("diagnose", tmp_path / "before", tmp_path / "after", "--old-data", old_data, "--out", tmp_path)
    assert "did not clearly change" in outcome.out
    assert "gains nothing clear over the old index with no map" in outcome.out
    scores = pentimento.load_result(tmp_path / "result.nc")["search"].sel(option="live")[0]
    expected = [compute_recall(model, OLD_ROWS, k=1), compute_recall(model, OLD_ROWS), compute_mrr(model, OLD_ROWS)]
    assert scores.values == pytest.approx(expected, abs=0.01)


def test_the_old_index_is_not_advised_where_it_fails_the_new_domain(tmp_path, cli):
    """The base model could not tell the new words apart, and nothing else has changed."""
    finetuned_encoder = build_encoder()
    base_encoder = copy.deepcopy(finetuned_encoder)
    word_embeddings = base_encoder.embeddings.word_embeddings.weight.data
    word_embeddings[NEW_TOKEN_IDS.start :] = word_embeddings[NEW_TOKEN_IDS.start]
    before = tiny.pooled(base_encoder, tmp_path / "before")
    after = tiny.saved(finetuned_encoder, tmp_path / "after")
    old_data = tiny.write_rows(tmp_path / "old.jsonl", OLD_ROWS)
    new_data = tiny.write_rows(tmp_path / "new.jsonl", NEW_ROWS)

    assert "Give --new-data before you decide" in cli("diagnose", before, after, "--old-data", old_data).out
    outcome = cli("diagnose", before, after, "--old-data", old_data, "--new-data", new_data)
    advice = outcome.out.split("Next: ")[1]
    assert advice.startswith("Re-index your documents. A new index gains")
    assert "on new.jsonl (new)" in advice


def test_a_pickled_layer_is_never_opened(tmp_path):
    folder = tmp_path / "model"
    build_embedder(tmp_path / "encoder", extra_modules=[modules.Dense(32, 6)]).save(str(folder))
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(pentimento.InputError, match="pickle, which is never opened"):
        pentimento.diagnose_checkpoints(folder, folder, OLD_ROWS)


def test_a_cross_encoder_is_a_classifier_with_its_own_limit_and_prompt(classifiers, tmp_path):
    model = st.CrossEncoder(
        str(classifiers.before), max_length=7, prompts={"all": "w17 w16 "}, default_prompt_name="all", device="cpu"
    )
    model.save(str(tmp_path))
    input_ids, labels = tiny.labelled(0, 90, 0)
    text_pairs = [(tiny.words(ids[:3]), tiny.words(ids[3:])) for ids in input_ids]
    rows = [
        {"sentence1": first, "sentence2": second, "label": int(label)}
        for (first, second), label in zip(text_pairs, labels, strict=True)
    ]

    result = pentimento.diagnose_checkpoints(tmp_path, tmp_path, rows)
    predictions = model.predict(text_pairs).argmax(1)
    assert result["score"][0, 0] == pytest.approx(np.mean(predictions == labels.numpy()))


def test_the_callback_watches_an_embedder(tmp_path):
    model = build_embedder(tmp_path / "encoder")
    dataset = datasets.Dataset.from_list(NEW_ROWS)
    args = st.SentenceTransformerTrainingArguments(
        str(tmp_path),
        max_steps=4,
        learning_rate=0.05,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    loss = losses.MultipleNegativesRankingLoss(model)
    trainer = st.SentenceTransformerTrainer(model, args, train_dataset=dataset, eval_dataset=dataset, loss=loss)
    trainer.add_callback(ForgettingCallback(trainer, OLD_ROWS))

    recall_before = compute_recall(model, OLD_ROWS)
    trainer.train()
    with torch.no_grad():
        metrics = trainer.evaluate()
        recall_after = compute_recall(model, OLD_ROWS)
    assert recall_before > recall_after + 0.05
    assert metrics["eval_forgetting_live"] == pytest.approx(recall_after, abs=0.01)
    assert metrics["eval_forgetting_total"] == pytest.approx(recall_before - recall_after, abs=0.01)


def save_embedders_for_one_task_each(folder):
    """Save the embedders `before` and `after` in `folder`, and return their prompts.

    Each task's words use their own half of the hidden dimensions. A dense layer passes on all those of its own task,
    and only two of the other's.
    """
    encoder = build_encoder()
    word_embeddings = encoder.embeddings.word_embeddings.weight.data
    word_embeddings[: NEW_TOKEN_IDS.start, 16:] = 0
    word_embeddings[NEW_TOKEN_IDS.start :, :16] = 0
    for half in (word_embeddings[:, :16], word_embeddings[:, 16:]):
        half -= half.mean(1, keepdim=True)

    dense = modules.Dense(32, 32, bias=False)
    model = build_embedder(folder / "encoder", encoder, extra_modules=[dense], prompts={"query": "w1 "})
    for name, is_passed_on in {"before": torch.arange(32) < 18, "after": torch.arange(32) > 13}.items():
        dense.linear.weight.data = torch.diag(is_passed_on / 2)
        model.save(str(folder / name))
    return model.prompts


@pytest.mark.parametrize("labelled", [True, False])
def test_a_repaired_embedder_loads_with_its_prompts_and_layers_and_finds_more(tmp_path, labelled):
    prompts = save_embedders_for_one_task_each(tmp_path)
    new_rows = make_pairs(NEW_TOKEN_IDS, seed=1) + make_pairs(NEW_TOKEN_IDS, seed=2)
    old_rows = make_pairs(OLD_TOKEN_IDS, seed=1) + make_pairs(OLD_TOKEN_IDS, seed=2)
    if not labelled:
        old_rows = [{"text": text} for row in old_rows for text in row.values()]

    pentimento.repair_checkpoints(tmp_path / "before", tmp_path / "after", new_rows, tmp_path, old_data=old_rows)
    models = {
        "before": load_embedder(tmp_path / "before"),
        "after": load_embedder(tmp_path / "after"),
        "repaired": load_embedder(tmp_path / "model"),
    }
    old_mrr = {name: compute_mrr(model, OLD_ROWS) for name, model in models.items()}
    new_mrr = {name: compute_mrr(model, NEW_ROWS) for name, model in models.items()}
    assert old_mrr["repaired"] - old_mrr["after"] > 0.7 * (old_mrr["before"] - old_mrr["after"]) > 0
    assert new_mrr["repaired"] - new_mrr["before"] > 0.85 * (new_mrr["after"] - new_mrr["before"])
    assert models["repaired"].prompts == prompts
    assert len(models["repaired"]) == 3
