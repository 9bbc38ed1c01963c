"""Fine-tune a pretrained ResNet-18 on new classes, then diagnose and repair the task that it had before.

    python examples/finetune_resnet.py FOLDER

FOLDER holds CIFAR-100 as Parquet, as at huggingface.co/datasets/uoft-cs/cifar100. The script needs timm.
"""

import copy
import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from torch import nn

import pentimento


def load(split: str, first: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Load `count` images of each of the ten classes from `first` on, enlarged to 64 × 64 and normalised."""
    table = pd.concat(map(pd.read_parquet, sorted(Path(sys.argv[1]).rglob(f"{split}*.parquet"))))
    table = table[table.fine_label.between(first, first + 9)].groupby("fine_label").head(count)
    images = np.stack([Image.open(io.BytesIO(cell["bytes"])).convert("RGB").resize((64, 64)) for cell in table.img])
    pixels = torch.tensor(images).permute(0, 3, 1, 2) / 255
    labels = torch.tensor(table.fine_label.values - first)
    return (pixels - 0.45) / 0.225, labels


def fit(model: nn.Module, x: torch.Tensor, y: torch.Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(y)).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()


torch.manual_seed(0)
old_train = load("train", first=0, count=100)
old_test = load("test", first=0, count=50)
new_train = load("train", first=10, count=100)

before = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
fit(before, *old_train, epochs=2)
after = copy.deepcopy(before)
after.reset_classifier(10)
fit(after, *new_train, epochs=3)

result = pentimento.diagnose_finetuning(
    before, after, old_train, old_test, head="fc", new_data=new_train, report="finetune_resnet.html"
)
pentimento.save_heads(result, "repaired_head.safetensors")
print(result["final_split"].to_pandas().round(3))
print(result["final_accuracy"].isel(layer=-1).to_series().round(3).to_string())
print(result["repaired"].to_series().round(3).to_string())
