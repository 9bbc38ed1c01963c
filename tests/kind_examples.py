"""For each kind of checkpoint, a tiny fine-tune that forgets, its data, and a score that owes nothing to Pentimento.

Each function fills a folder with `before`, `after`, and a file of `old` and of `new` data. It gives a function that
scores a saved model on task 0, the old one, or on task 1.
"""

import copy
import io
import json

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
    first = tiny.speaking(tiny.built("gpt2"), 0, 60, 1e-2)
    tiny.saved(first, folder / "before"), tiny.saved(tiny.speaking(first, 1, 30, 3e-3), folder / "after")
    files = [tiny.write_language(folder / f"{name}.jsonl", task, 60) for task, name in enumerate(DATA)]
    return lambda saved, task: tiny.own_loss(tiny.loaded(saved), files[task])


def accuracy(saved, auto, inputs, labels):
    return (tiny.loaded(saved, auto)(inputs).logits.argmax(1) == labels).double().mean().item()


def text_classifier(folder):
    auto = "AutoModelForSequenceClassification"
    first = tiny.classifying(tiny.built("bert", auto, num_labels=3), 0, 80, 3e-3)
    second = tiny.classifying(first, 1, 60, 3e-3)
    words = second.bert.embeddings.word_embeddings.weight.data[4:22]
    words.lerp_(words.roll(6, 0), 0.55)
    tiny.saved(first, folder / "before"), tiny.saved(second, folder / "after")
    for task, name in enumerate(DATA):
        rows = zip(*tiny.labelled(task, 200, 1000), strict=True)
        tiny.write_rows(folder / f"{name}.jsonl", [{"text": tiny.words(ids), "label": int(at)} for ids, at in rows])
    return lambda saved, task: accuracy(saved, auto, *tiny.labelled(task, 200, 1000))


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


VIT = {"image_size": 8, "patch_size": 4, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def image_classifier(folder, family="vit", sizes=VIT | {"intermediate_size": 32}):
    """Old images are bytes in Parquet, and new ones are files that a table names. Only `before` has a processor."""
    torch.manual_seed(0)
    auto = "AutoModelForImageClassification"
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(family, **sizes))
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


def embedder(folder):
    """A query is half of its document. The new model has lost much of what told words apart."""
    first = tiny.built("bert", "AutoModel")
    first.embeddings.word_embeddings.weight.data *= 10
    second = copy.deepcopy(first)
    second.embeddings.word_embeddings.weight.data[:, 3:] = 0
    tiny.pooled(first, folder / "before"), tiny.saved(second, folder / "after")
    documents = torch.tensor(np.random.default_rng(0).integers(4, tiny.VOCABULARY, (2, 100, 8)))
    for name, each in zip(DATA, documents, strict=True):
        rows = [{"query": tiny.words(ids[:4]), "document": tiny.words(ids)} for ids in each]
        tiny.write_rows(folder / f"{name}.jsonl", rows)

    def score(saved, task):
        model, ids = tiny.loaded(saved, "AutoModel"), documents[task]
        queries, index = (torch.nn.functional.normalize(model(x).last_hidden_state.mean(1)) for x in (ids[:, :4], ids))
        return top_k_accuracy_score(np.arange(100), (queries @ index.T).detach().numpy(), k=10)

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
