"""How often repair makes an old task worse, on runs whose tasks are unlike each other.

    python benchmarks/harm.py DATA --store DIR

DATA holds `text/clinc150.parquet`. Features are recorded once, into DIR. Repair's judgement was settled on the
families marked "tuning"; the others are the test. Needs PyTorch, and Transformers for the text classifiers.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import nn

import pentimento
from pentimento.core.files import atomic
from pentimento.repair.budget import Budget
from pentimento.repair.carry import Carry
from pentimento.repair.carry.tuning import Tuning
from pentimento.repair.score import final_score
from pentimento.repair.tracker import Tracker
from pentimento.runs.sources import open_runs

MINILM, DISTILBERT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
Arrays = dict[str, np.ndarray]
Task = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]  # training inputs and labels, then test


def recorded(
    tasks: list[Task], features: Callable[[torch.Tensor], torch.Tensor], learn: Callable[[int], nn.Linear]
) -> Arrays:
    """Learn each task in turn, and return the run under the keys of the `.npz` format."""
    run = {}
    for phase in range(len(tasks) + 1):
        if phase:
            head, name, task = learn(phase - 1), f"t{phase - 1}", tasks[phase - 1]
            run |= {f"{name}/{part}": value.numpy().copy() for part, value in head.state_dict().items()}
            run |= {f"{name}/onset": phase, f"{name}/labels_train": task[1], f"{name}/labels_test": task[3]}
        with torch.no_grad():
            for number, task in enumerate(tasks[: phase + 1]):
                run |= {f"t{number}/{phase}/train": features(task[0]), f"t{number}/{phase}/test": features(task[2])}
    return {key: np.asarray(value) for key, value in run.items()}


def digit_tasks(kind: str, count: int) -> Iterator[Task]:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    images, labels = pixels[order].float().reshape(-1, 8, 8) / 16, labels[order]
    for number in range(3):
        rows = labels // 3 == number if kind == "split" else labels >= 0
        shown = {
            "split": images,
            "permuted": images.flatten(1)[:, torch.randperm(64)] if number else images,
            "inverted": [images, 1 - images, images.flip(1, 2)][number],
            "turned": images.rot90(number, (1, 2)),
            "shifted": images.roll(2 * number, 2),
        }[kind].flatten(1)[rows]
        answers, cut = labels[rows] % (3 if kind == "split" else 10), 2 * len(shown) // 3
        rows = torch.tensor(pd.Series(answers[:cut]).groupby(answers[:cut].numpy()).cumcount().argsort().values[:count])
        yield shown[rows], answers[rows], shown[cut:], answers[cut:]


def digits(kind: str, width: int, count: int, rate: float, activation: type[nn.Module]) -> Arrays:
    tasks = list(digit_tasks(kind, count))
    body = nn.Sequential(nn.Linear(64, 128), activation(), nn.Linear(128, width), activation())

    def learn(number: int) -> nn.Linear:
        inputs, labels = tasks[number][:2]
        head = nn.Linear(width, int(labels.max()) + 1)
        optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], rate if number else 5e-3)
        for rows in torch.randint(len(labels), (60, 64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(body(inputs[rows])), labels[rows]).backward()
            optimizer.step()
        return head

    return recorded(tasks, body, learn)


def text(data: Path, name: str, domains: tuple[str, str], rate: float) -> Arrays:
    """One head of 15 rows learns one domain's intents for three epochs, and then another's for two."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    table, tokenizer = pd.read_parquet(data / "text/clinc150.parquet"), AutoTokenizer.from_pretrained(name)
    model, received = AutoModelForSequenceClassification.from_pretrained(name, num_labels=15), []
    model.classifier.register_forward_pre_hook(lambda _, given: received.__setitem__(slice(None), given))

    def examples(domain: str, split: str) -> tuple[torch.Tensor, torch.Tensor]:
        rows = table[(table.domain == domain) & (table.split == split)].groupby("intent").head(30)
        tokens = tokenizer(list(rows.text), padding=True, truncation=True, max_length=24, return_tensors="pt")
        return tokens.input_ids, torch.tensor(pd.factorize(rows.intent, sort=True)[0])

    def features(tokens: torch.Tensor) -> torch.Tensor:
        model.eval()(tokens, tokens != tokenizer.pad_token_id)
        return received[0]

    def learn(number: int) -> nn.Linear:
        (tokens, labels), optimizer = tasks[number][:2], torch.optim.AdamW(model.train().parameters(), rate)
        for rows in (rows for _ in range(3 - number) for rows in torch.randperm(len(labels)).split(16)):
            optimizer.zero_grad()
            model(tokens[rows], tokens[rows] != tokenizer.pad_token_id, labels=labels[rows]).loss.backward()
            optimizer.step()
        return model.classifier

    tasks = [(*examples(domain, "train"), *examples(domain, "test")) for domain in domains]
    return recorded(tasks, features, learn)


def families(data: Path) -> dict[str, list[Callable[[], Arrays]]]:
    def grid(*axes: tuple) -> list[Callable[[], Arrays]]:
        return [partial(digits, *point) for point in product(*axes)]

    first = grid(("split", "permuted", "inverted"), (32, 256), (60, 1200), (1e-3, 5e-3), (nn.ReLU,))
    pairs = [("home", "work"), ("utility", "credit_cards"), ("kitchen_and_dining", "auto_and_commute")]
    return {
        "digits (tuning)": 2 * first,
        "MiniLM (tuning)": [partial(text, data, MINILM, ("banking", "travel"), rate) for rate in (3e-4, 1e-4)],
        "other digits": grid(("turned", "shifted", "split"), (64, 128), (150, 600), (2e-3, 1e-2), (nn.GELU, nn.Tanh)),
        "other text": [
            *(partial(text, data, MINILM, pair, rate) for pair, rate in zip(pairs, (3e-4, 2e-4, 5e-4), strict=True)),
            *(partial(text, data, DISTILBERT, pair, rate) for pair, rate in zip(pairs, (1e-4, 2e-4), strict=False)),
        ],
    }


def stored_runs(data: Path, store: Path) -> Iterator[tuple[str, Path]]:
    for family, makers in families(data).items():
        for seed, make in enumerate(makers):
            if not (file := store / f"{family} {seed}.npz").exists():
                torch.manual_seed(seed)
                with atomic(file) as temporary:
                    np.savez(temporary, **make())
            yield family, file


def outcomes(gains: pd.Series) -> dict[str, float]:
    counts = {"tasks": len(gains), "lose 5": (gains < -0.05).sum(), "gain 5": (gains > 0.05).sum()}
    return counts | {"mean": 100 * gains.mean(), "worst": 100 * gains.min()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--store", type=Path, required=True)
    arguments = parser.parse_args()
    rows = []
    for family, file in stored_runs(arguments.data, arguments.store):
        budget = Budget(open_runs(file)[0][0])
        unguarded = budget.follow(Tracker(0, Carry(Tuning(near=np.inf, far=np.inf)))).readouts()
        found = {count: pentimento.realign(file, exemplars=count) for count in (0, 1, 5)}
        for task in budget.run.old_tasks:
            scores = {f"{count} stored": each["repaired"].sel(task=task.name) for count, each in found.items()}
            scores["0, without judgement"] = final_score(budget.run, task, unguarded[task.name])
            scores["0, checked and saved"] = found[0]["saved"].sel(task=task.name)
            live = found[0]["live"].sel(task=task.name)
            rows += [(family, name, float(score - live)) for name, score in scores.items()]
    table = pd.DataFrame(rows, columns=["family", "repair", "gain"]).groupby(["family", "repair"], sort=False)["gain"]
    print("Old tasks that lose or gain more than 5 points, and the mean and worst change in points:")
    print(pd.DataFrame({key: outcomes(gains) for key, gains in table}).T.round(1).to_string())
