"""Measure diagnosis and repair on regression and multi-label tasks, in trained networks that forget them.

    python benchmarks/objectives.py DATA --store DIR

DATA must hold `cifar100/` in Parquet and `text/clinc150.parquet`. The features are recorded once, into DIR. Repair was
tuned on all three networks. This needs PyTorch, and Transformers for `MiniLM`.
"""

import argparse
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import nn

import pentimento
from pentimento.common.images.loading import read_protocol_data

LOSSES = {"regression": nn.functional.mse_loss, "multilabel": nn.functional.binary_cross_entropy_with_logits}
Pair = tuple[torch.Tensor, torch.Tensor]
Setup = tuple[nn.Module, int, Iterator[tuple[Pair, Pair]], float, int]  # body, width, tasks, rate, epochs


def scenes(images: torch.Tensor, labels: torch.Tensor, count: int, objective: str) -> Pair:
    """Two images side by side. The labels say which classes are there; the regression, how much of each is."""
    rows, strength = torch.randint(len(labels), (2, count)), 0.4 + 0.6 * torch.rand(2, count)
    shown = images[rows] * strength[..., None, None, None]
    present = nn.functional.one_hot(labels.unique(return_inverse=True)[1][rows])
    targets = (present * strength[..., None]).sum(0) if objective == "regression" else present.amax(0).float()
    return torch.cat([*shown], dim=-1), targets


def image_tasks(
    images: torch.Tensor, labels: torch.Tensor, groups: list, objective: str
) -> Iterator[tuple[Pair, Pair]]:
    for classes in groups:
        rows = torch.isin(labels, torch.as_tensor(classes)).nonzero()[:, 0]
        train, test = rows[len(rows) // 4 :], rows[: len(rows) // 4]
        yield scenes(images[train], labels[train], 3000, objective), scenes(images[test], labels[test], 1500, objective)


def digits(data: Path, objective: str) -> Setup:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    body = nn.Sequential(nn.Flatten(), nn.Linear(128, 96), nn.ReLU(), nn.Linear(96, 64), nn.ReLU())
    groups = torch.randperm(10)[:9].reshape(3, 3)
    return body, 64, image_tasks(pixels.float().reshape(-1, 1, 8, 8) / 16, labels, groups, objective), 3e-3, 8


def cifar(data: Path, objective: str) -> Setup:
    images = read_protocol_data(data / "cifar100", None, pretrain=False)[0]
    pixels, labels = torch.tensor(images.train_images).permute(0, 3, 1, 2) / 128 - 1, torch.tensor(images.train_labels)
    convolutions = [
        layer for shape in ((3, 32), (32, 64), (64, 128)) for layer in (nn.Conv2d(*shape, 3, 2, 1), nn.ReLU())
    ]
    body = nn.Sequential(*convolutions, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(128, 128), nn.ReLU())
    return body, 128, image_tasks(pixels, labels, torch.randperm(100)[:25].reshape(5, 5), objective), 2e-3, 8


def minilm(data: Path, objective: str) -> Setup:
    """One to three requests in a row. The labels say which intents are there; the regression, what share each has."""
    from transformers import AutoModel, AutoTokenizer

    name, table = "sentence-transformers/all-MiniLM-L6-v2", pd.read_parquet(data / "text/clinc150.parquet")
    tokenizer = AutoTokenizer.from_pretrained(name)

    class Body(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = AutoModel.from_pretrained(name).train()

        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            real = tokens != tokenizer.pad_token_id
            return (self.encoder(tokens, real).last_hidden_state * real[..., None]).sum(1) / real.sum(1, keepdim=True)

    def messages(rows: pd.DataFrame, count: int) -> Pair:
        chosen = [rows.iloc[torch.randint(len(rows), (1 + at % 3,)).tolist()] for at in range(count)]
        shares = np.array([[(each.intent == intent).mean() for intent in sorted(set(rows.intent))] for each in chosen])
        texts = [". ".join(each.text) for each in chosen]
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=40, return_tensors="pt").input_ids
        return tokens, torch.tensor(shares * 4 if objective == "regression" else shares > 0).float()

    domains = (table[table.domain == domain] for domain in ("banking", "travel", "kitchen_and_dining"))
    tasks = (
        (messages(rows[rows.split == "train"], 1200), messages(rows[rows.split == "test"], 600)) for rows in domains
    )
    return Body(), 384, tasks, 3e-4, 3


def record(make: Callable[[Path, str], Setup], data: Path, objective: str, seed: int, folder: Path) -> None:
    torch.manual_seed(seed)
    body, width, tasks, rate, epochs = make(data, objective)
    recorder = pentimento.Recorder(body, folder.with_suffix(".partial"))
    for number, ((inputs, targets), test) in enumerate(tasks):
        head = nn.Linear(width, targets.shape[1])
        optimizer = torch.optim.Adam([{"params": body.parameters()}, {"params": head.parameters(), "lr": 5e-3}], rate)
        with recorder.task(number, (inputs, targets), test, head=head, objective=objective):
            for rows in (rows for _ in range(epochs) for rows in torch.randperm(len(inputs)).split(32)):
                optimizer.zero_grad()
                LOSSES[objective](head(body(inputs[rows])), targets[rows]).backward()
                optimizer.step()
    recorder.path.rename(folder)


def figures(folder: Path) -> dict[str, float]:
    result = pentimento.diagnose(folder).squeeze(["run", "layer"])
    end, probe = (float(result["final_accuracy"].sel(curve=curve)) for curve in ("continual", "diagnostic"))
    split = result["final_split"].to_series().to_dict()
    repaired = {f"repair {count}": score for count, score in result["repaired"].to_series().items()}
    return {"onset": end + split.pop("lost"), "end": end} | split | repaired | {"probe": probe}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--store", type=Path, required=True)
    parser.add_argument("--networks", nargs="+", default=["digits", "cifar", "minilm"])
    arguments = parser.parse_args()
    table = {}
    for network in arguments.networks:
        make, seeds = {"digits": (digits, 4), "cifar": (cifar, 2), "minilm": (minilm, 1)}[network]
        for objective in LOSSES:
            for seed in range(seeds):
                folder = arguments.store / f"{network}-{objective}-{seed}"
                if not folder.exists():
                    shutil.rmtree(folder.with_suffix(".partial"), ignore_errors=True)
                    record(make, arguments.data, objective, seed, folder)
                table[network, objective, seed] = figures(folder)
    runs = pd.DataFrame(table).T
    print(runs.round(3).to_string(), runs.groupby(level=[0, 1], sort=False).mean().round(2).to_string(), sep="\n\n")
