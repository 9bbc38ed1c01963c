"""Count how often a repaired shared head makes a model worse, on small networks that learn digits.

    python benchmarks/harm_shared.py

A `Realigner` repairs the head after each of three tasks, which bring new classes or new inputs. The networks are
trained in three ways, of which replay leaves a head that is hard to beat. The check was tuned on the runs marked
"tuning", and those marked "other" are held out.
"""

from itertools import product

import pandas as pd
import torch
from harm import digit_tasks, outcomes
from torch import nn

import pentimento

LOSSES = ("all classes", "current classes", "replay")
FAMILIES = {
    "tuning": product(LOSSES, ("split", "permuted", "inverted"), (32, 128), (60, 1200), (1e-3, 5e-3), [nn.ReLU]),
    "other": product(LOSSES, ("split", "turned", "shifted"), [64], (150, 600), (2e-3, 1e-2), (nn.GELU, nn.Tanh)),
}


def gain(exemplars: int, loss: str, kind: str, width: int, count: int, rate: float, activation: type) -> float:
    """What repair adds to the mean accuracy of the three tasks at the end."""
    steps = [3 * number * (kind == "split") for number in range(3)]
    tasks = [(x, y + at, tx, ty + at) for (x, y, tx, ty), at in zip(digit_tasks(kind, count), steps, strict=True)]
    model = nn.Sequential(nn.Linear(64, 128), activation(), nn.Linear(128, width), activation(), nn.Linear(width, 10))
    realigner = pentimento.Realigner(model, layer="4:input", exemplars=exemplars)
    for number, (inputs, labels, _, _) in enumerate(tasks):
        with realigner.task(number, (inputs, labels), head=model[4]):
            optimizer = torch.optim.Adam(model.parameters(), rate if number else 5e-3)
            hidden = -1e4 * ~torch.isin(torch.arange(10), labels) * (loss == "current classes")
            for rows in torch.randint(len(labels), (60, 64)):
                replayed = [(x[:50], y[:50]) for x, y, _, _ in tasks[: number * (loss == "replay")]]
                x, y = map(torch.cat, zip((inputs[rows], labels[rows]), *replayed, strict=True))
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x) + hidden, y).backward()
                optimizer.step()

    def accuracy() -> float:
        return sum((model(x).argmax(1) == y).float().mean().item() for _, _, x, y in tasks) / len(tasks)

    repaired = accuracy()
    realigner.undo()
    return repaired - accuracy()


if __name__ == "__main__":
    rows = []
    for family, points in FAMILIES.items():
        for (seed, point), exemplars in product(enumerate(points), (1, 5, 10)):
            torch.manual_seed(seed)
            rows.append((family, exemplars, point[0], gain(exemplars, *point)))
    table = pd.DataFrame(rows, columns=["family", "stored", "loss", "gain"]).groupby(["family", "stored", "loss"])
    print("Runs that lose or gain more than 5 points, and the mean and worst change in points:")
    found = pd.DataFrame({key: outcomes(gains) for key, gains in table["gain"]}).T
    print(found.rename(columns={"tasks": "runs"}).round(1).to_string())
