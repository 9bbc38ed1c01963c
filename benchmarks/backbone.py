"""Record CIFAR-100 in ten tasks on a pretrained ResNet-18, with one head that is replaced as it grows.

    python benchmarks/backbone.py DATA --out runs/backbone

The whole network is fine-tuned at 64 pixels, on 100 images of each class, with the loss over the current classes.
It takes about 20 minutes of one core, and needs Transformers.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel

import pentimento
from pentimento.common.images.loading import read_protocol_data
from pentimento.common.images.splits import split_tasks

MEAN, SPREAD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]  # ImageNet's.


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = AutoModel.from_pretrained("microsoft/resnet-18").to(memory_format=torch.channels_last)
        self.head = nn.Linear(512, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        pixels = F.interpolate(images.permute(0, 3, 1, 2) / 255, size=64, mode="bilinear")
        return self.head(self.backbone((pixels - MEAN) / SPREAD).pooler_output.flatten(1))

    def grow(self, classes: int) -> None:
        old, self.head = self.head, nn.Linear(512, classes)
        self.head.weight.data[: old.out_features], self.head.bias.data[: old.out_features] = old.weight, old.bias


def learn(model: Classifier, images: torch.Tensor, labels: torch.Tensor) -> None:
    rates = [{"params": model.backbone.parameters(), "lr": 2e-4}, {"params": model.head.parameters(), "lr": 2e-3}]
    optimizer = torch.optim.AdamW(rates, fused=True)
    for rows in (rows for _ in range(3) for rows in torch.randperm(len(labels)).split(50)):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(images[rows])[:, -10:], labels[rows]).backward()
        optimizer.step()


def main(data: Path, out: Path) -> None:
    torch.manual_seed(0)
    model, images = Classifier(), read_protocol_data(data, None, pretrain=False)[0]
    recorder = pentimento.Recorder(model, out, layers="head:input")
    for number, task in enumerate(split_tasks(images, tasks=10, seed=0, images_per_class=100)):
        first, shown = 10 * number, np.arange(len(task.test_labels)) % 2 == 0
        train = task.train_images, task.train_labels + first
        test = task.test_images[shown], task.test_labels[shown] + first
        model.grow(first + 10)
        with recorder.task(f"task {number + 1}", train, test, head="head"):
            learn(model, torch.as_tensor(task.train_images), torch.as_tensor(task.train_labels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    main(**vars(parser.parse_args()))
