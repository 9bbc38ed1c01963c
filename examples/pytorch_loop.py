"""Record, diagnose and repair a plain PyTorch training loop. Needs the `torch` extra."""

import tempfile

import torch
from sklearn.datasets import load_digits
from torch import nn

import pentimento

torch.manual_seed(0)
pixels, digits = (torch.tensor(array) for array in load_digits(return_X_y=True))
pixels = pixels.float() / 16
backbone = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU())

with tempfile.TemporaryDirectory() as run:
    recorder = pentimento.Recorder(backbone, run)
    realigner = pentimento.Realigner(backbone)
    for first in range(0, 10, 2):
        in_task = digits // 2 == first // 2
        x = pixels[in_task]
        y = digits[in_task] - first
        name = f"{first} or {first + 1}"
        train = (x[100:], y[100:])
        test = (x[:100], y[:100])
        head = nn.Linear(32, 2)
        # The recorder is outermost, so that its live accuracy is that of the repaired heads.
        with recorder.task(name, train, test, head=head), realigner.task(name, train, head=head):
            optimizer = torch.optim.Adam([*backbone.parameters(), *head.parameters()], lr=0.02)
            for _ in range(60):
                optimizer.zero_grad()
                nn.functional.cross_entropy(head(backbone(train[0])), train[1]).backward()
                optimizer.step()
    result = pentimento.diagnose(run)

pentimento.write_report(result, "pytorch_loop.html")
end = result["final_accuracy"].squeeze().to_series()
print(f"Earlier tasks at the end: {end['continual']:.1%} with their old heads, {end['live']:.1%} repaired.")
