"""Count how often repair makes an old task worse, and how often the order check refuses a sound run.

    python benchmarks/harm.py DATA --store DIR

DATA must hold `text/clinc150.parquet`. The features are recorded once, into DIR. Repair and its check were tuned on the
families marked "tuning", and the order check on all but the third set. This needs PyTorch and Transformers.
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
from pentimento.common.files import atomic_write
from pentimento.continual.runs.options import ReadOptions
from pentimento.continual.runs.run import Run
from pentimento.continual.runs.screening import screen_run
from pentimento.continual.runs.sources import open_runs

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


def digits(
    kind: str, width: int, count: int, rate: float, activation: type[nn.Module], wrong_labels: float = 0.0
) -> Arrays:
    """Train a small network on three tasks. A share of `wrong_labels` can only be learned by heart."""
    tasks = list(digit_tasks(kind, count))
    for _, labels, _, _ in tasks if wrong_labels else ():
        wrong = torch.rand(len(labels)) < wrong_labels
        labels[wrong] = labels[wrong][torch.randperm(int(wrong.sum()))]
    body = nn.Sequential(nn.Linear(64, 128), activation(), nn.Linear(128, width), activation())

    def learn(number: int) -> nn.Linear:
        inputs, labels = tasks[number][:2]
        head = nn.Linear(width, int(labels.max()) + 1)
        optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], rate if number else 5e-3)
        for rows in torch.randint(len(labels), (400 if wrong_labels else 60, 64)):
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


def grid(*axes: tuple) -> list[Callable[[], Arrays]]:
    return [partial(digits, *point) for point in product(*axes)]


def families(data: Path) -> dict[str, list[Callable[[], Arrays]]]:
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
        # These forget for good, with dead or saturated layers, or learn their training examples by heart.
        "wrecked (tuning)": [
            *grid(("split", "permuted"), (8, 64), (100, 600), (0.05, 0.3, 2.0), (nn.ReLU, nn.Tanh)),
            *grid(("split", "permuted"), (32, 256), (100, 300), (5e-3,), (nn.ReLU,), (0.5, 1.0)),
        ],
        "other wrecked": [
            *grid(("split", "turned", "inverted"), (16, 128), (150, 1200), (0.1, 1.0), (nn.ReLU, nn.GELU, nn.Sigmoid)),
            *grid(("split", "shifted"), (64, 128), (150, 400), (1e-2,), (nn.GELU, nn.Tanh), (0.7, 1.0)),
        ],
        "third set": [
            *grid(("split", "shifted", "permuted"), (24, 96), (120, 500), (3e-3, 0.05, 0.5), (nn.SiLU, nn.ELU)),
            *grid(("split", "inverted"), (48, 192), (120, 250), (7e-3,), (nn.SiLU, nn.LeakyReLU), (0.3, 0.9)),
        ],
    }


def stored_runs(data: Path, store: Path) -> Iterator[tuple[str, Path]]:
    for family, makers in families(data).items():
        for seed, make in enumerate(makers):
            if not (file := store / f"{family} {seed}.npz").exists():
                torch.manual_seed(seed)
                with atomic_write(file) as temporary:
                    np.savez(temporary, **make())
            yield family, file


class Replay(nn.Module):
    """A backbone that looks up a recorded run's training features. An input is the number of a task and a row."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        self.tables: dict[int, torch.Tensor] = {}

    def move_to(self, phase: int) -> None:
        tasks = [(number, task) for number, task in enumerate(self.run.learned) if phase in task.phases]
        self.tables = {number: torch.tensor(self.run.features(task, phase, "train")).float() for number, task in tasks}

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.tables[int(inputs[0, 0])][inputs[:, 1]]


def realigner_gains(run: Run, **options: int) -> list[float]:
    """Replay a run under a `Realigner`, and return what each old task gains over the head that training left."""
    backbone = Replay(run)
    realigner = pentimento.Realigner(backbone, **options)
    heads = []
    for number, task in enumerate(run.learned):
        trained = run.head(task, task.onset)
        heads.append(nn.Linear(*trained.weight.shape[::-1]))
        heads[-1].load_state_dict({"weight": torch.tensor(trained.weight), "bias": torch.tensor(trained.bias)})
        labels = task.targets["train"]
        inputs = np.column_stack([np.full(len(labels), number), np.arange(len(labels))])
        backbone.move_to(task.onset - 1)
        with realigner.task(number, (inputs, labels), head=heads[-1], classes=trained.classes):
            backbone.move_to(task.onset)

    def accuracies() -> np.ndarray:
        scores = []
        for task, head in zip(run.old_tasks, heads, strict=False):
            logits = head(torch.tensor(run.features(task, run.phases[-1], "test")).float())
            scores.append(np.mean(run.head(task, task.onset).classes[logits.argmax(1)] == task.targets["test"]))
        return np.array(scores)

    repaired = accuracies()
    realigner.undo()
    return (repaired - accuracies()).tolist()


def with_fewer_tests(arrays: Arrays, step: int) -> Arrays:
    return {key: array[::step] if key.endswith("test") else array for key, array in arrays.items()}


def gains(file: Path) -> dict[str, list[float]]:
    """Return the old tasks' gains under each way to repair a run.

    `realign` sees every other test example, and its saved heads are scored on the rest.
    """
    run = open_runs(file)[0][0]
    seen = with_fewer_tests(dict(np.load(file)), 2)
    by_repair = {}
    for exemplars in (0, 5):
        result = pentimento.realign(seen, exemplars=exemplars)
        if not exemplars:
            by_repair["0 stored, unchecked"] = (result["repaired"] - result["live"]).values.tolist()
        saved = by_repair[f"realign, {exemplars} stored"] = []
        for task in run.old_tasks:
            features = run.features(task, run.phases[-1], "test")[1::2]
            targets = task.targets["test"][1::2]
            live = run.head(task, task.onset)
            head = result.sel(task=task.name).dropna("row", subset=["bias"])
            answers = live.classes[(features @ head["weight"].values.T + head["bias"].values).argmax(1)]
            saved.append(np.mean(answers == targets) - np.mean(live.predict(features) == targets))
    for exemplars in (1, 5, 10):
        by_repair[f"Realigner, {exemplars} stored"] = realigner_gains(run, exemplars=exemplars)
    return by_repair


def refusals(file: Path) -> dict[str, bool]:
    """Tell whether a run is refused or cut as it is, and with the rows of its first task shuffled after its onset."""
    arrays = dict(np.load(file))
    rng = np.random.default_rng(0)
    variants = {"sound": arrays}
    for step in (2, 8):
        variants[f"1/{step} of test"] = with_fewer_tests(arrays, step)
    for name, splits in {"train": ["train"], "test": ["test"], "both": ["train", "test"]}.items():
        variants[name] = arrays | {f"t0/2/{split}": rng.permutation(arrays[f"t0/2/{split}"]) for split in splits}
    refused = {}
    for name, variant in variants.items():
        layers = open_runs(variant)[0]
        try:
            refused[name] = screen_run(layers, ReadOptions())[0] is not layers[0]
        except pentimento.InputError:
            refused[name] = True
    return refused


def outcomes(gains: pd.Series) -> dict[str, float]:
    counts = {"tasks": len(gains), "lose 5": (gains < -0.05).sum(), "gain 5": (gains > 0.05).sum()}
    return counts | {"mean": 100 * gains.mean(), "worst": 100 * gains.min()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--store", type=Path, required=True)
    arguments = parser.parse_args()
    files = list(stored_runs(arguments.data, arguments.store))

    checked = pd.DataFrame([{"family": family, "runs": 1} | refusals(file) for family, file in files])
    print("Runs that are refused: as they are, with fewer test examples, and with one split or both shuffled:")
    print(checked.groupby("family", sort=False).sum().to_string())

    rows = [(family, name, gain) for family, file in files for name, values in gains(file).items() for gain in values]
    table = pd.DataFrame(rows, columns=["family", "repair", "gain"]).groupby(["family", "repair"], sort=False)["gain"]
    print("Old tasks that lose or gain more than 5 points, and the mean and worst change in points:")
    print(pd.DataFrame({key: outcomes(values) for key, values in table}).T.round(1).to_string())
