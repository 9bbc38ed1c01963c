"""Record and diagnose an Avalanche run that learns scikit-learn's digits in five experiences, with a growing head."""

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import IncrementalClassifier
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import pentimento
from pentimento.integrations.avalanche import RecorderPlugin

torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
splits = []
for rows in (slice(1200), slice(1200, None)):
    splits.append(TensorDataset(torch.tensor(images[rows] / 16).float(), torch.tensor(labels[rows])))
    splits[-1].targets = labels[rows].tolist()
benchmark = nc_benchmark(*splits, n_experiences=5, task_labels=False, shuffle=False)

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), IncrementalClassifier(64))
strategy = Naive(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    train_mb_size=32,
    train_epochs=10,
    evaluator=EvaluationPlugin(),
    plugins=[RecorderPlugin("runs/avalanche", benchmark.test_stream)],
)
strategy.train(benchmark.train_stream)

result = pentimento.diagnose("runs/avalanche")
print(result.shared_split.squeeze().to_series().round(2))  # Loss within tasks, and confusion between them.
pentimento.write_report(result, "avalanche.html")
