"""Record and diagnose three Lightning fits on scikit-learn's digits. Run it again to resume after an interruption."""

from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pentimento
from pentimento.integrations.lightning import RecorderCallback

TASKS = {"low": [0, 1, 2], "middle": [3, 4, 5], "high": [6, 7, 8]}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16), nn.Tanh())
        self.heads = nn.ModuleDict({name: nn.Linear(16, 3) for name in TASKS})
        self.task = "low"

    def forward(self, x):
        return self.heads[self.task](self.body(x))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
model = Model()
recorder = RecorderCallback("runs/lightning", layers="body", resume=True)

for name, digits in TASKS.items():
    chosen = torch.isin(labels, torch.tensor(digits))
    x, y = images[chosen].float() / 16, labels[chosen] - digits[0]
    train = DataLoader(TensorDataset(x[:350], y[:350]), batch_size=32, shuffle=True)
    model.task = name
    recorder.set_task(name, train, (x[350:], y[350:]), head=f"heads.{name}")

    last = Path("checkpoints", name, "last.ckpt")
    callbacks = [recorder, ModelCheckpoint(last.parent, save_last=True)]
    trainer = lightning.Trainer(max_epochs=5, devices=1, callbacks=callbacks, logger=False)
    trainer.fit(model, train, ckpt_path=last if last.exists() else None)

result = pentimento.diagnose("runs/lightning")
print(result.final_split.squeeze().to_series().round(2))
pentimento.write_report(result, "lightning.html")
