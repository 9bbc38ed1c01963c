"""Measure what a topic classifier forgets when it is fine-tuned on sentiment. The script needs transformers."""

import copy
import itertools

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import pentimento

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = [
    ["soup", "bread", "cheese", "salad", "curry", "pastry", "risotto", "omelette"],
    ["train", "bus", "ferry", "taxi", "tram", "flight", "subway", "bicycle"],
    ["concert", "song", "opera", "album", "choir", "guitar", "symphony", "band"],
]
MOODS = [["awful", "dull", "a letdown", "dreadful"], ["lovely", "superb", "a delight", "excellent"]]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)


def batches(nouns: slice, label: str) -> list[dict]:
    """Make batches of synthetic sentences, labelled by topic or by mood."""
    rows = [
        {"text": f"{opening} {noun} was {word}.", "topic": topic, "mood": mood}
        for topic, mood in itertools.product(range(3), range(2))
        for opening, noun, word in itertools.product(["The", "I thought that the"], TOPICS[topic][nouns], MOODS[mood])
    ]
    groups = [[rows[index] for index in group] for group in torch.randperm(len(rows)).split(24)]
    return [
        {
            **tokenizer([row["text"] for row in group], padding=True, return_tensors="pt"),
            "labels": torch.tensor([row[label] for row in group]),
        }
        for group in groups
    ]


def fit(model: torch.nn.Module, data: list[dict]) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-4)
    for batch in data * 2:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()


old_train = batches(slice(5), "topic")
old_test = batches(slice(5, 8), "topic")
new_train = batches(slice(5), "mood")

before = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=3)
fit(before, old_train)
after = copy.deepcopy(before)
after.classifier = torch.nn.Linear(after.config.hidden_size, 2)
after.num_labels = 2
fit(after, new_train)

result = pentimento.diagnose_finetuning(
    before, after, old_train, old_test, head="classifier", new_data=new_train, report="finetune_text.html"
)
print(result["final_split"].to_pandas().round(3))
print(result["repaired"].to_series().round(3).to_string())
