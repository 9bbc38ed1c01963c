"""Diagnose class-incremental learning, and separate confusion between tasks from the loss within each task."""

import tempfile

import torch
from sklearn.datasets import load_digits
from torch import nn

import pentimento

torch.manual_seed(0)
pixels, digits = (torch.tensor(array) for array in load_digits(return_X_y=True))
model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))

with tempfile.TemporaryDirectory() as run:
    recorder = pentimento.Recorder(model, run, layers="2:input", shared_head=True)
    for task in range(5):
        x, y = pixels[digits // 2 == task].float() / 16, digits[digits // 2 == task]
        with recorder.task(task, (x[100:], y[100:]), (x[:100], y[:100]), head="2"):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
            for _ in range(100):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[100:]), y[100:]).backward()
                optimizer.step()
    result = pentimento.diagnose(run, repair=False)

pentimento.write_report(result, "shared_head.html")
print(result["shared_split"].squeeze().to_series().round(3).to_string())
