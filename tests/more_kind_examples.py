"""More rows for `kind_examples.py`. In each, the new task wants another answer for much the same input."""

import io
import json

import numpy as np
import pandas as pd
import soundfile
import tiny_checkpoints as tiny
import torch
import transformers
from scipy.signal import resample_poly
from seqeval.metrics import f1_score
from sklearn.metrics import label_ranking_average_precision_score, matthews_corrcoef, r2_score
from tokenizers.processors import TemplateProcessing

from pentimento.finetuning.pair import CheckpointPair

SCORER = "AutoModelForSequenceClassification"
TAGS = ["O", "B-PER", "I-PER"]
# From BERT's usual 0.02, training rewrites so narrow a model entirely, which fine-tuning does not do to a real one.
WIDE_INIT = {"initializer_range": 0.1}


def spell(task, sorts, random):
    """Turn `sorts`, (n_texts, 6) from 0 to 2, into token ids: a word that tells the task, then a word of each sort.

    In task 1 the first four are synonyms that task 0 never uses. So the tasks share enough words to interfere, and
    differ enough for a tiny model to hold both.
    """
    ids = 4 + 6 * sorts + torch.tensor(random.integers(6, size=sorts.shape))
    ids[:, :4] += 20 * task
    return torch.cat([torch.full((len(ids), 1), 42 + task), ids], 1)


def marked(task, count, seed, n_sorts=2):
    """Draw `n_sorts` sorts for each text, which its words take in turn. Return the token ids and each word's sort."""
    random = np.random.default_rng([task, seed])
    sorts = torch.tensor(random.integers(3, size=(count, n_sorts))).repeat(1, 6 // n_sorts)
    return spell(task, sorts, random), sorts


def both(folder, model, batch, rows, tokenizer=None, steps=(80, 30), rate=5e-3):
    for task, (side, data) in enumerate((("before", "old"), ("after", "new"))):
        model = tiny.trained(model, lambda step, task=task: batch(task, 32, step), steps[task], rate)
        model.save_pretrained(folder / side), (tokenizer or tiny.tokenizer()).save_pretrained(folder / side)
        if rows:
            tiny.write_rows(folder / f"{data}.jsonl", [*rows(task)])


def ending():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A <end>", special_tokens=[("<end>", 0)])
    return tokenizer


def translating(task, count, seed):
    ids, sorts = marked(task, count, seed)
    inputs, labels = (
        torch.nn.functional.pad(each, (0, 1)) for each in (ids, (24 + sorts[:, :1] + 3 * task).repeat(1, 2))
    )
    return {"input_ids": inputs, "labels": labels}


def encoder_decoder(folder, family="t5"):
    auto, own = "AutoModelForSeq2SeqLM", {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1}
    if family != "t5":
        own = {"decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_attention_heads": 2}
        own["init_std"] = WIDE_INIT["initializer_range"]
    model = tiny.built(family, auto, decoder_start_token_id=2, pad_token_id=2, forced_eos_token_id=None, **own)
    if family != "t5":
        model.final_logits_bias.copy_(torch.tensor(np.random.default_rng(0).normal(size=tiny.VOCABULARY)))

    def rows(task):
        for ids, labels in zip(*translating(task, 120, 1000).values(), strict=True):
            yield {"prompt": tiny.words(ids[:-1]), "completion": tiny.words(labels[:-1])}

    both(folder, model, translating, rows, ending(), (80, 130))
    return lambda saved, task: tiny.loaded(saved, auto)(**translating(task, 120, 1000)).loss.item()


# Whisper spreads its mel bins up to 8 kHz at any sampling rate, so it takes many to tell low pitches apart.
EXTRACTOR = {"feature_size": 48, "sampling_rate": 800, "hop_length": 50, "n_fft": 64, "chunk_length": 1}


def tones(task, count, seed):
    """At twice the model's rate. The pitch tells the word, and the new task has a hum too."""
    random, times = np.random.default_rng([task, seed]), np.arange(1200) / 1600
    sorts = random.integers(3, size=count)
    waves = np.sin(2 * np.pi * (150 + 90 * sorts[:, None]) * times) + task * np.sin(2 * np.pi * 40 * times)
    return (0.2 * waves + random.normal(0, 0.002, waves.shape)).astype(np.float32), 4 + sorts + 3 * task


def hearing(task, count, seed):
    (waves, words), extractor = tones(task, count, seed), transformers.WhisperFeatureExtractor(**EXTRACTOR)
    inputs = extractor([*resample_poly(waves, 1, 2, axis=1)], sampling_rate=800, return_tensors="pt")
    return dict(inputs, labels=torch.tensor(np.outer(words, [1, 0])))


def speech(folder):
    """Old clips are bytes in Parquet, and new ones are stereo files that a table names."""
    sizes = {"num_mel_bins": 48, "max_source_positions": 8, "max_target_positions": 16, "decoder_layers": 1}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_attention_heads": 2, "begin_suppress_tokens": None}
    auto = "AutoModelForSpeechSeq2Seq"
    model = tiny.built("whisper", auto, decoder_start_token_id=2, init_std=0.2, **sizes)
    both(folder, model, lambda task, _, seed: hearing(task, 8, seed), None, ending(), (50, 40), rate=3e-3)
    transformers.WhisperFeatureExtractor(**EXTRACTOR).save_pretrained(folder / "before")
    (waves, words), cells = tones(0, 48, 1000), []
    for wave in waves:
        soundfile.write(content := io.BytesIO(), wave, 1600, "FLOAT", format="wav")
        cells.append({"bytes": content.getvalue()})
    pd.DataFrame({"audio": cells, "text": [tiny.words([e]) for e in words]}).to_parquet(folder / "old.parquet")
    waves, words = tones(1, 48, 1000)
    for at, wave in enumerate(waves):
        soundfile.write(folder / f"{at}.wav", np.stack([wave, wave], 1), 1600, "FLOAT")
    table = pd.DataFrame({"path": [f"{at}.wav" for at in range(48)], "sentence": [tiny.words([e]) for e in words]})
    table.to_csv(folder / "new.csv", index=False)
    return lambda saved, task: tiny.loaded(saved, auto)(**hearing(task, 48, 1000)).loss.item()


def tagging(task, count, seed):
    ids, sorts = marked(task, count, seed)
    return {"input_ids": ids, "labels": torch.nn.functional.pad((sorts + task * (sorts == 0)) % 3, (1, 0))}


def token_classifier(folder):
    auto = "AutoModelForTokenClassification"

    def rows(task):
        for ids, tags in zip(*tagging(task, 120, 1000).values(), strict=True):
            yield {"tokens": tiny.words(ids).split(), "ner_tags": [TAGS[at] for at in tags] if task else tags.tolist()}

    def score(saved, task):
        ids, tags = tagging(task, 120, 1000).values()
        return f1_score(*(np.array(TAGS)[e].tolist() for e in (tags, tiny.loaded(saved, auto)(ids).logits.argmax(2))))

    both(folder, tiny.built("bert", auto, id2label=dict(enumerate(TAGS)), **WIDE_INIT), tagging, rows, steps=(30, 30))
    return score


def masking():
    tokenizer = tiny.tokenizer()
    tokenizer.mask_token = "<user>"
    return tokenizer


def topics(task, count, seed):
    """Each text keeps to six words."""
    random = np.random.default_rng([task, seed])
    return torch.tensor(4 + 20 * task + 6 * random.integers(3, size=(count, 1)) + random.integers(6, size=(count, 24)))


def masked_batch(task, count, seed):
    ids = topics(task, count, seed)
    hidden = (torch.arange(24) + seed) % 4 == 0
    return {"input_ids": ids.masked_fill(hidden, 2), "labels": ids.masked_fill(~hidden, -100)}


def masked_loss(model, folder, file):
    """The masks are Pentimento's, and the loss is Transformers'."""
    pair = CheckpointPair.find(folder, folder, "cpu")
    (corpus,) = pair.read_data("before", {"": file}, pair.kind.make_data_config([*pair.configs], seed=0))
    assert 0.12 < corpus.n_targets.sum() / corpus.n_tokens < 0.18
    ids, labels = zip(*((each.inputs["input_ids"], each.targets) for each in corpus.examples), strict=True)
    return model(torch.stack(ids), labels=torch.stack(labels)).loss.item()


def masked_model(folder):
    auto = "AutoModelForMaskedLM"

    def rows(task):
        return ({"text": tiny.words(each)} for each in topics(task, 120, 1000))

    both(folder, tiny.built("bert", auto), masked_batch, rows, masking(), (60, 30))
    files = [folder / "old.jsonl", folder / "new.jsonl"]
    return lambda saved, task: masked_loss(tiny.loaded(saved, auto), folder / "before", files[task])


def scorer(folder, wanted, metric, label=lambda values: values, n_sorts=2, steps=(50, 60), rate=5e-3, **settings):
    """`wanted` takes the count of each sort of word to the labels."""

    def batch(task, count, seed):
        ids, sorts = marked(task, count, seed, n_sorts)
        return {"input_ids": ids, "labels": wanted(torch.nn.functional.one_hot(sorts).sum(1).roll(task, 1)).float()}

    def rows(task):
        for ids, values in zip(*batch(task, 200, 1000).values(), strict=True):
            yield {"text": tiny.words(ids), "label": label(values.tolist())}

    def score(saved, task):
        ids, labels = batch(task, 200, 1000).values()
        return metric(labels.numpy(), tiny.loaded(saved, SCORER)(ids).logits.detach().numpy())

    both(folder, tiny.built("bert", SCORER, **WIDE_INIT, **settings), batch, rows, steps=steps, rate=rate)
    return score


def regressor(folder):
    return scorer(folder, lambda counts: counts[:, 0] / 2, r2_score, num_labels=1)


def multilabel(folder):
    def correlation(labels, logits):
        return np.mean([matthews_corrcoef(*each) for each in zip(labels.T, logits.T > 0, strict=True)])

    def names(values):
        return [name for name, holds in zip("abc", values, strict=True) if holds]

    settings = {"id2label": dict(enumerate("abc")), "problem_type": "multi_label_classification"}
    return scorer(
        folder, lambda counts: counts == 0, correlation, names, n_sorts=1, steps=(40, 40), rate=3e-3, **settings
    )


def lists(task, count, seed):
    """Draw queries with four candidates each. The relevant one is the only one whose words are of the task's sort."""
    random = np.random.default_rng([task, seed])
    is_relevant = torch.nn.functional.one_hot(torch.tensor(random.integers(4, size=count)), 4)
    other_sorts = (task + torch.tensor(random.integers(1, 3, size=(count, 4)))) % 3
    sorts = torch.where(is_relevant == 1, task, other_sorts).view(-1, 1).repeat(1, 6)
    candidates = spell(task, sorts, random)[:, 1:]
    queries = marked(task, count, seed + 1)[0][:, :3]
    return torch.cat([queries.repeat_interleave(4, 0), candidates], 1), is_relevant


def reranker(folder):
    """Old rows are a query with its candidates, and new ones are pairs, in no order, with labels."""

    def batch(task, count, seed):
        ids, best = lists(task, count // 2, seed)
        return {"input_ids": ids, "labels": best.view(-1, 1).float()}

    def rows(task):
        ids, best = lists(task, 100, 1000)
        for at, (some, flags) in enumerate(zip(ids.view(-1, 4, 9), best, strict=True)):
            query, texts = f"{tiny.words(some[0, :3])}{' ' * at}", np.array([tiny.words(each[3:]) for each in some])
            if task:
                yield from ({"query": query, "passage": e, "label": int(f)} for e, f in zip(texts, flags, strict=True))
            else:
                yield {"query": query, "positive": texts[flags == 1].tolist(), "negative": texts[flags == 0].tolist()}

    def score(saved, task):
        ids, best = lists(task, 100, 1000)
        return label_ranking_average_precision_score(best, tiny.loaded(saved, SCORER)(ids).logits.detach().view(-1, 4))

    both(folder, tiny.built("bert", SCORER, num_labels=1, **WIDE_INIT), batch, rows, steps=(40, 40), rate=3e-3)
    lines = (folder / "new.jsonl").read_text().splitlines()
    tiny.write_rows(folder / "new.jsonl", map(json.loads, np.random.default_rng(0).permutation(lines)))
    return score
