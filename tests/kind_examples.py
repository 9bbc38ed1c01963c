"""For each kind of checkpoint, a tiny fine-tune that forgets, its data, and a score that owes nothing to Pentimento.

Each function fills a folder with `before`, `after`, and a file of `old` and of `new` data. It gives a function that
scores a saved model on task 0, the old one, or on task 1.
"""

import io
import json
from types import SimpleNamespace

import more_kind_examples as more
import numpy as np
import pandas as pd
import tiny_checkpoints as tiny
import torch
import transformers
from PIL import Image
from sklearn.metrics import top_k_accuracy_score

DATA = ("old", "new")


def language_model(folder):
    first = tiny.speaking(tiny.built("gpt2"), 0, 150, 1e-2)
    tiny.saved(first, folder / "before"), tiny.saved(tiny.speaking(first, 1, 30, 3e-3), folder / "after")
    files = [tiny.write_language(folder / f"{name}.jsonl", task, 60) for task, name in enumerate(DATA)]
    return lambda saved, task: tiny.own_loss(tiny.loaded(saved), files[task])


def accuracy(saved, auto, inputs, labels):
    return (tiny.loaded(saved, auto)(inputs).logits.argmax(1) == labels).double().mean().item()


def classified_texts(task, count, seed):
    """Draw a batch of texts whose words are all of one sort. Each task gives that sort another label."""
    ids, sorts = more.marked(task, count, seed, n_sorts=1)
    return {"input_ids": ids, "labels": (sorts[:, 0] + task) % 3}


def text_classifier(folder):
    def rows(task):
        for ids, label in zip(*classified_texts(task, 200, 1000).values(), strict=True):
            yield {"text": tiny.words(ids), "label": int(label)}

    model = tiny.built("bert", more.SCORER, num_labels=3, **more.WIDE_INIT)
    more.both(folder, model, classified_texts, rows, steps=(40, 40), rate=3e-3)
    return lambda saved, task: accuracy(saved, more.SCORER, *classified_texts(task, 200, 1000).values())


def pictures(task, count, seed):
    """Task 0 asks whether the top or the bottom is red, and task 1, on green, the other way round."""
    random = np.random.default_rng([task, seed])
    labels, images = random.integers(2, size=count), random.integers(90, size=(count, 2, 4, 8, 3))
    images[np.arange(count), labels ^ task, :, :, 0] += 120
    images[..., 1] += 120 * task
    return images.reshape(count, 8, 8, 3).astype(np.uint8), torch.tensor(labels)


def as_batch(task, count, seed):
    images, labels = pictures(task, count, seed)
    return {"pixel_values": torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1, "labels": labels}


def encoded(image):
    Image.fromarray(image).save(content := io.BytesIO(), "png")
    return content.getvalue()


VIT = {
    "image_size": 8,
    "patch_size": 4,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,  # From the usual 0.02, positions are too faint and training stays at chance.
}


def image_classifier(folder, family="vit", sizes=VIT):
    """Old images are bytes in Parquet, and new ones are files that a table names. Only `before` has a processor."""
    auto = "AutoModelForImageClassification"
    model = tiny.from_config(transformers.AutoConfig.for_model(family, **sizes), auto)
    for task, name in enumerate(("before", "after")):
        model = tiny.trained(model, lambda step, task=task: as_batch(task, 32, step), 120, 3e-3)
        model.save_pretrained(folder / name)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (folder / "before/preprocessor_config.json").write_text(json.dumps(processor))
    images, labels = pictures(0, 120, 1000)
    pd.DataFrame({"image": [{"bytes": encoded(x)} for x in images], "label": labels}).to_parquet(folder / "old.parquet")
    images, labels = pictures(1, 120, 1000)
    for at, image in enumerate(images):
        (folder / f"{at}.png").write_bytes(encoded(image))
    table = pd.DataFrame({"file_name": [f"{at}.png" for at in range(120)], "label": labels})
    table.to_csv(folder / "new.csv", index=False)
    return lambda saved, task: accuracy(saved, auto, *as_batch(task, 120, 1000).values())


def queries_and_documents(task, count, seed):
    """Draw token ids. In task 0 a query is half of its document, and in task 1 it is that half in other words."""
    random = np.random.default_rng([task, seed])
    if task == 0:
        documents = torch.tensor(random.integers(4, 24, (count, 8)))
        return {"queries": documents[:, :4], "documents": documents}
    documents = torch.tensor(random.integers(24, 34, (count, 6)))
    return {"queries": documents[:, :5] + 10, "documents": documents}


class Retriever(torch.nn.Module):
    """An encoder with mean pooling, whose loss asks each query to find its own document in the batch."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def embed(self, ids):
        return torch.nn.functional.normalize(self.encoder(ids).last_hidden_state.mean(1))

    def forward(self, queries, documents):
        similarities = self.embed(queries) @ self.embed(documents).T
        loss = torch.nn.functional.cross_entropy(20 * similarities, torch.arange(len(queries)))
        return SimpleNamespace(loss=loss, similarities=similarities)


def embedder(folder):
    """The new model has learned the synonyms of task 1, and has lost much of what told the words of task 0 apart."""
    first = tiny.built("bert", "AutoModel")
    first.embeddings.word_embeddings.weight.data *= 10
    second = tiny.trained(Retriever(first), lambda step: queries_and_documents(1, 32, step), 40, 5e-3).encoder
    second.embeddings.word_embeddings.weight.data[4:24, 3:] = 0
    tiny.pooled(first, folder / "before")
    tiny.saved(second, folder / "after")
    for task, name in enumerate(DATA):
        pairs = zip(*queries_and_documents(task, 200, 1000).values(), strict=True)
        rows = [{"query": tiny.words(query), "document": tiny.words(document)} for query, document in pairs]
        tiny.write_rows(folder / f"{name}.jsonl", rows)

    def score(saved, task):
        retriever = Retriever(tiny.loaded(saved, "AutoModel"))
        similarities = retriever(**queries_and_documents(task, 200, 1000)).similarities
        return top_k_accuracy_score(np.arange(200), similarities.detach().numpy(), k=10)

    return score


EXAMPLES = {
    "causal language model": language_model,
    "sequence classifier": text_classifier,
    "image classifier": image_classifier,
    "sentence embedder": embedder,
    "encoder-decoder": more.encoder_decoder,
    "speech-to-text model": more.speech,
    "token classifier": more.token_classifier,
    "masked language model": more.masked_model,
    "sequence classifier, of a number": more.regressor,
    "sequence classifier, of several labels": more.multilabel,
    "sequence classifier, that ranks": more.reranker,
}
