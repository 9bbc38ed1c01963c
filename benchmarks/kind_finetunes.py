"""A real fine-tune of each kind of model that `kinds.py` mends, and its scores by its own library.

A recipe's `rows` are the old data that Pentimento is given, the rows that are trained on, and a test of each task.
"""

import io
import re

import jiwer
import numpy as np
import pandas as pd
import sacrebleu
import sentence_transformers as st
import soundfile
import torch
import transformers as tf
from datasets import Dataset
from scipy.signal import resample_poly
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from seqeval.metrics import f1_score
from sklearn.feature_extraction.text import TfidfVectorizer

QUIET = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}


def shuffled(file):
    table = pd.read_json(file, lines=True) if file.suffix == ".jsonl" else pd.read_parquet(file)
    return table.sample(frac=1, random_state=0)


def records(table, **columns):
    return pd.DataFrame({name: table[column] for name, column in columns.items()}).to_dict("records")


def in_batches(rows, size=32):
    return (rows[at : at + size] for at in range(0, len(rows), size))


class Recipe:
    """`head` begins the names of the weights that the fine-tune made anew. `options` are for Pentimento."""

    head, options, mixed = (), {}, torch.cpu._is_avx512_bf16_supported()

    def __init__(self, data):
        self.old, self.new, self.old_test, self.new_test = self.rows(data)

    def arguments(self, folder, kind=tf.TrainingArguments):
        steps, batch, rate = self.course
        return kind(
            str(folder),
            max_steps=steps,
            per_device_train_batch_size=batch,
            learning_rate=rate,
            bf16=self.mixed,
            **QUIET,
        )

    def load(self, folder):
        return self.auto.from_pretrained(folder)

    def scores(self, folder):
        model = self.load(folder)
        return [self.score(model, each) for each in (self.old_test, self.new_test)]


class Translation(Recipe):
    """T5 knows English to German, and learns French to English."""

    base, auto, course, units = "google-t5/t5-small", tf.AutoModelForSeq2SeqLM, (150, 16, 1e-3), ("chrF", "chrF")
    mixed = False

    def rows(self, data):
        table = shuffled(data / "text/tatoeba.parquet")
        german, french = (table[table["language"].str.lower().str.match(each)] for each in ("de|ge", "fr"))
        german = german.assign(prompt="translate English to German: " + german["english"])
        french = french.assign(prompt="translate French to English: " + french["translation"])
        old = records(german, prompt="prompt", completion="translation")
        new = records(french, prompt="prompt", completion="english")
        return old[:600], new[:600], old[600:], new[600:]

    def trainer(self, folder):
        tokenizer, model = tf.AutoTokenizer.from_pretrained(self.base), self.load(self.base)
        rows = [tokenizer(each["prompt"], text_target=each["completion"]) for each in self.new]
        collator = tf.DataCollatorForSeq2Seq(tokenizer, model)
        return tf.Trainer(model, self.arguments(folder), collator, rows, processing_class=tokenizer)

    def score(self, model, rows):
        tokenizer, said, rows = (
            tf.AutoTokenizer.from_pretrained(self.base),
            [],
            sorted(rows, key=lambda e: len(e["prompt"])),
        )
        for some in in_batches(rows, 50):
            inputs = tokenizer([each["prompt"] for each in some], padding=True, return_tensors="pt")
            ids = model.generate(**inputs, max_new_tokens=2 * inputs["input_ids"].shape[1])
            said += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return sacrebleu.corpus_chrf(said, [[each["completion"] for each in rows]]).score / 100


class Digits(Recipe):
    """Whisper is tuned on the digits up to four."""

    base, auto, course = "openai/whisper-tiny", tf.AutoModelForSpeechSeq2Seq, (30, 4, 2e-5)
    units = ("word error rate", "word error rate")

    def rows(self, data):
        table = shuffled(data / "speech/digits.parquet").assign(language="en")
        low = table["text"].isin(["zero", "one", "two", "three", "four"])
        old, new = (records(table[each], audio="audio", text="text", language="language") for each in (~low, low))
        self.processor = tf.AutoProcessor.from_pretrained(self.base, language="en", task="transcribe")
        return old[:120], new[:120], old[120:], new[200:]

    def features(self, rows):
        clips = [resample_poly(soundfile.read(io.BytesIO(each["audio"]["bytes"]))[0], 2, 1) for each in rows]
        return self.processor.feature_extractor(clips, sampling_rate=16_000, return_tensors="pt")["input_features"]

    def trainer(self, folder):
        def collate(rows):
            labels = self.processor.tokenizer([each["text"] for each in rows], padding=True, return_tensors="pt")
            labels = labels["input_ids"].masked_fill(labels["attention_mask"] == 0, -100)[:, 1:]
            return {"input_features": self.features(rows), "labels": labels}

        (arguments := self.arguments(folder)).remove_unused_columns = False
        return tf.Trainer(self.load(self.base), arguments, collate, self.new, processing_class=self.processor)

    def score(self, model, rows):
        said, normal = [], self.processor.tokenizer.normalize
        for some in in_batches(rows, 10):
            features = self.features(some)
            with torch.autocast("cpu", enabled=self.mixed):
                ids = model.generate(features, language="en", max_new_tokens=12)
            said += self.processor.batch_decode(ids, skip_special_tokens=True)
        return jiwer.wer([normal(each["text"]) for each in rows], [*map(normal, said)])


class Entities(Recipe):
    """CoNLL is not at hand, so the old task is to find in Wikipedia's sentences what the old model found."""

    base, auto, course = "dslim/bert-base-NER", tf.AutoModelForTokenClassification, (120, 16, 1e-4)
    head, units = ("classifier.",), ("entity F1", "entity F1")

    def rows(self, data):
        table, self.tokenizer = shuffled(data / "text/wnut17.parquet"), tf.AutoTokenizer.from_pretrained(self.base)
        table = table.assign(tokens=table["tokens"].map(list), ner_tags=table["ner_tags"].map(list))
        train = table["split"] == "train"
        new, test = (records(table[each], tokens="tokens", ner_tags="ner_tags") for each in (train, ~train))
        self.names = sorted({tag for each in new for tag in each["ner_tags"]})
        texts = (
            shuffled(data / f"text/wiki-{each}.jsonl")["text"].str.partition(". ")[0] for each in ("valid", "test")
        )
        old, held = ([{"tokens": re.findall(r"\w+|\S", text)} for text in each] for each in texts)
        return old, new, held[:400], test

    def encoded(self, rows, **options):
        return self.tokenizer([each["tokens"] for each in rows], is_split_into_words=True, **options)

    def trainer(self, folder):
        model = self.auto.from_pretrained(self.base, id2label=dict(enumerate(self.names)), ignore_mismatched_sizes=True)
        tokens, rows = self.encoded(self.new), []
        for at, row in enumerate(self.new):
            labels = np.full(len(tokens["input_ids"][at]), -100)
            for word, place in self.firsts(tokens, at).items():
                labels[place] = self.names.index(row["ner_tags"][word])
            rows.append({"input_ids": tokens["input_ids"][at], "labels": labels.tolist()})
        collator = tf.DataCollatorForTokenClassification(self.tokenizer)
        return tf.Trainer(model, self.arguments(folder), collator, rows, processing_class=self.tokenizer)

    def firsts(self, tokens, at):
        return {word: place for place, word in reversed([*enumerate(tokens.word_ids(at))]) if word is not None}

    def tags(self, model, rows):
        for some in in_batches(rows):
            tokens = self.encoded(some, padding=True, return_tensors="pt")
            for at, best in enumerate(model(**tokens).logits.argmax(2).tolist()):
                firsts = self.firsts(tokens, at)
                yield [
                    model.config.id2label[best[firsts[w]]] if w in firsts else "O"
                    for w in range(len(some[at]["tokens"]))
                ]

    def scores(self, folder):
        model, old = self.load(folder), self.load(self.base)
        olds, news = (sorted(each, key=lambda row: len(row["tokens"])) for each in (self.old_test, self.new_test))
        self.wanted = getattr(self, "wanted", None) or [*self.tags(old, olds)]
        old.bert = model.bert
        return f1_score(self.wanted, [*self.tags(old, olds)]), f1_score(
            [e["ner_tags"] for e in news], [*self.tags(model, news)]
        )


class Intents(Recipe):
    """DistilBERT becomes a classifier. Its old head is put back on to fill in Wikipedia's words."""

    base, auto = "distilbert/distilbert-base-uncased", tf.AutoModelForSequenceClassification
    course, head, units = (240, 32, 1.5e-4), ("classifier.", "pre_classifier."), ("masked loss", "accuracy")
    options = {"context": 128}  # noqa: RUF012

    def rows(self, data):
        table, self.tokenizer = shuffled(data / "text/clinc150.parquet"), tf.AutoTokenizer.from_pretrained(self.base)
        new, test = (records(table[table["split"] == each], text="text", label="intent") for each in ("train", "test"))
        old, held = (records(shuffled(data / f"text/wiki-{each}.jsonl"), text="text") for each in ("valid", "test"))
        self.names = sorted(set(table["intent"]))
        return old, new[:7680], held[:160], test[:1500]

    def trainer(self, folder):
        model = self.auto.from_pretrained(self.base, id2label=dict(enumerate(self.names)))
        rows = [dict(self.tokenizer(each["text"]), label=self.names.index(each["label"])) for each in self.new]
        return tf.Trainer(model, self.arguments(folder), None, rows, processing_class=self.tokenizer)

    def scores(self, folder):
        model, old = self.load(folder), tf.AutoModelForMaskedLM.from_pretrained(self.base)
        old.distilbert, collator = model.distilbert, tf.DataCollatorForLanguageModeling(self.tokenizer, seed=1)
        texts = [self.tokenizer(each["text"], truncation=True, max_length=128) for each in self.old_test]
        losses = [(old(**batch).loss, (batch["labels"] >= 0).sum()) for batch in map(collator, in_batches(texts, 16))]
        rows = sorted(self.new_test, key=lambda row: len(row["text"]))
        said = tf.pipeline("text-classification", model, tokenizer=self.tokenizer)(
            [e["text"] for e in rows], batch_size=64
        )
        right = [one["label"] == other["label"] for one, other in zip(said, rows, strict=True)]
        return np.average([each for each, _ in losses], weights=[count for _, count in losses]), np.mean(right)


def passages(file):
    """A paragraph's first words are the query for some later ones. Its neighbours' are the negatives."""
    words = pd.read_json(file, lines=True)["text"].str.split()
    queries, texts = (
        words[words.str.len() > 60].str[part].str.join(" ").tolist() for part in (slice(12), slice(25, 55))
    )
    rows = [
        {"query": queries[at], "positive": [texts[at]], "negative": [texts[at + d] for d in (-6, -3, 3, 6)]}
        for at in range(6, len(texts) - 6)
    ]
    return [rows[at] for at in np.random.default_rng(0).permutation(len(rows))]


class Reranker(Recipe):
    """It learns to find a request with the same intent, among hard negatives that were mined by their words."""

    base, auto = "cross-encoder/ms-marco-MiniLM-L6-v2", tf.AutoModelForSequenceClassification
    course, units = (200, 32, 1e-4), ("MRR", "MRR")

    def rows(self, data):
        table, random = shuffled(data / "text/clinc150.parquet"), np.random.default_rng(0)

        def mined(split, count):
            texts, intents = table[table["split"] == split][["text", "intent"]].to_numpy(object).T
            vectors = TfidfVectorizer().fit_transform(texts)
            for at, near in enumerate((vectors[:count] @ vectors.T).toarray()):
                same = intents == intents[at]
                positive, negatives = random.choice(texts[same & (texts != texts[at])]), np.argsort(same - near)[:4]
                yield {"query": texts[at], "positive": [positive], "negative": texts[negatives].tolist()}

        new, test = [*mined("train", 1280)], [*mined("test", 500)]
        return passages(data / "text/wiki-valid.jsonl"), new, passages(data / "text/wiki-test.jsonl")[:400], test

    def trainer(self, folder):
        rows = [
            {"query": each["query"], "document": text, "label": float(side == "positive")}
            for each in self.new
            for side in ("positive", "negative")
            for text in each[side]
        ]
        arguments = self.arguments(folder, st.CrossEncoderTrainingArguments)
        return st.CrossEncoderTrainer(st.CrossEncoder(self.base), arguments, Dataset.from_list(rows))

    def scores(self, folder):
        model = st.CrossEncoder(str(folder))
        return [CrossEncoderRerankingEvaluator(each)(model)["mrr@10"] for each in (self.old_test, self.new_test)]


class Embedder(Recipe):
    """It learns to find a French sentence's English."""

    base, auto, course, units = "sentence-transformers/all-MiniLM-L6-v2", tf.AutoModel, (150, 32, 2e-4), ("MRR", "MRR")

    def rows(self, data):
        table = shuffled(data / "text/tatoeba.parquet")
        new = records(table[table["language"].str.lower().str.match("fr")], query="translation", document="english")
        texts = (passages(data / f"text/wiki-{each}.jsonl") for each in ("valid", "test"))
        old, held = ([{"query": row["query"], "document": row["positive"][0]} for row in each] for each in texts)
        return old, new[:600], held[:600], new[600:]

    def trainer(self, folder):
        model = st.SentenceTransformer(self.base)
        arguments = self.arguments(folder, st.SentenceTransformerTrainingArguments)
        loss = MultipleNegativesRankingLoss(model)
        return st.SentenceTransformerTrainer(model, arguments, Dataset.from_list(self.new), loss=loss)

    def scores(self, folder):
        model, found = st.SentenceTransformer(str(folder)), []
        for rows in (self.old_test, self.new_test):
            queries, documents = ({str(at): e[key] for at, e in enumerate(rows)} for key in ("query", "document"))
            found.append(InformationRetrievalEvaluator(queries, documents, {at: {at} for at in queries})(model))
        return [each["cosine_mrr@10"] for each in found]


RECIPES = {
    "t5": Translation, "whisper": Digits, "ner": Entities, "distilbert": Intents, "reranker": Reranker,
    "embedder": Embedder,
}  # fmt: skip
