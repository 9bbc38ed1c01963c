"""Runs of two tasks whose similarity is known, as the dictionaries that `pentimento.diagnose` reads."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional

from pentimento.theory.mixing.settings import MixingSettings
from pentimento.theory.mixing.sources import pair_examples, read_images
from pentimento.theory.mixing.tasks import blend

N_RECORDED = 500
INPUT_SIZE = 50


class Erf(nn.Module):
    def forward(self, fields):
        return torch.erf(fields / 2**0.5)


def draw_teacher_tasks(similarity, seed):
    """Draw two tasks from teachers of one unit, whose weights have this cosine. Each is its train and test examples."""
    generator = torch.Generator().manual_seed(seed)
    first, orthogonal = torch.linalg.qr(torch.randn(INPUT_SIZE, 2, generator=generator)).Q.T
    second = similarity * first + (1 - similarity**2) ** 0.5 * orthogonal
    tasks = []
    for teacher in (first, second):
        inputs = torch.randn(20_000, INPUT_SIZE, generator=generator)
        targets = Erf()(inputs @ teacher)
        tasks.append([(inputs[N_RECORDED:], targets[N_RECORDED:]), (inputs[:N_RECORDED], targets[:N_RECORDED])])
    return tasks


@cache
def read_image_pairs(first_classes, second_classes):
    settings = MixingSettings(first_classes=first_classes, second_classes=second_classes, image_size=28)
    pairs, _ = pair_examples(*read_images(None, settings), "label")
    return pairs


def mix_image_tasks(alpha, first_classes, second_classes):
    """Make two tasks of Fashion-MNIST. The second one's images have the share `alpha` of the first one's."""
    tasks = []
    for share in (1.0, alpha):
        task = blend(read_image_pairs(first_classes, second_classes), share, n_validation=0, whiten=False)
        tasks.append(
            [(torch.tensor(split.x), torch.tensor(split.y).round().long()) for split in (task.train, task.test)]
        )
    return tasks


def make_student(n_units, weight_std=1e-4):
    """Make a student. From small weights, one of its units learns the teacher, and the others stay idle."""
    layer = nn.Linear(INPUT_SIZE, n_units, bias=False)
    nn.init.normal_(layer.weight, std=weight_std)
    return nn.Sequential(layer, Erf())


def train(body, head, inputs, targets, learning_rate, n_steps):
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], learning_rate)
    for rows in torch.randint(len(inputs), (n_steps, 32)):
        outputs = head(body(inputs[rows]))
        if targets.is_floating_point():
            loss = functional.mse_loss(outputs[:, 0], targets[rows])
        else:
            loss = functional.cross_entropy(outputs, targets[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def record_run(make_body, tasks, seed, *, learning_rate=0.1, n_steps=1000, head_std=None, restart=False):
    """Learn two tasks in turn, each with its own head.

    With `restart`, the second task is learned by a new network, so that any overlap of units is chance.
    """
    torch.manual_seed(seed)
    body = make_body()
    run = {}
    for phase, (name, (training, _)) in enumerate(zip(("first", "second"), tasks, strict=True)):
        body = make_body() if restart else body
        is_regression = training[1].is_floating_point()
        head = nn.Linear(body(training[0][:1]).shape[1], 1 if is_regression else 2)
        if head_std:
            nn.init.normal_(head.weight, std=head_std)
        train(body, head, *training, learning_rate, n_steps)

        run[f"{name}/onset"] = phase
        run[f"{name}/objective"] = "regression" if is_regression else "classification"
        run[f"{name}/weight"] = head.weight.detach().numpy()
        run[f"{name}/bias"] = head.bias.detach().numpy()
        for recorded, splits in zip(("first", "second")[: phase + 1], tasks, strict=False):
            for split, (inputs, targets) in zip(("train", "test"), splits, strict=True):
                run[f"{recorded}/{phase}/{split}"] = body(inputs[:N_RECORDED]).detach().numpy()
                run[f"{recorded}/labels_{split}"] = targets[:N_RECORDED].numpy()
    return run
