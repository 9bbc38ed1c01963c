"""SGD steps per second of the data-mixing trainer, against a per-step PyTorch loop on the same network.

    python benchmarks/mixing.py

Both get 10,800 random inputs of 1,024 numbers, 8 sigmoid units, one thread and batches of one. Times are
process CPU time, the median of five alternating rounds, after compiling. The PyTorch loop updates its
weights by hand, which is faster than `torch.optim.SGD` on so small a network.
"""

import statistics
import time

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from pentimento.theory.mixing.network import Examples, Network

COUNT, DIM, UNITS, LR = 10_800, 1024, 8, 0.001


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    examples = Examples(rng.standard_normal((COUNT, DIM), np.float32), rng.random(COUNT, np.float32))
    x, y = torch.from_numpy(examples.x), torch.from_numpy(examples.y[:, None])
    model = torch.nn.Sequential(torch.nn.Linear(DIM, UNITS), torch.nn.Sigmoid(), torch.nn.Linear(UNITS, 1))
    parameters = list(model.parameters())
    weight, bias, head, offset = (p.detach().numpy().copy() for p in parameters)
    network = Network(weight, bias, np.append(head, offset))
    network.train(examples, np.arange(1), LR)

    ours, theirs = [], []
    for _ in range(5):
        order = rng.permutation(COUNT)
        start = time.process_time()
        network = network.train(examples, order, LR)
        ours.append(COUNT / (time.process_time() - start))
        start = time.process_time()
        for row in order.tolist():
            gradients = torch.autograd.grad(torch.nn.functional.mse_loss(model(x[row]), y[row]), parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.data.sub_(gradient, alpha=LR)
        theirs.append(COUNT / (time.process_time() - start))

    fast, slow = statistics.median(ours), statistics.median(theirs)
    gap = np.abs(network.weight - model[0].weight.detach().numpy()).max()
    print(f"Pentimento {fast:12,.0f} steps/s\nPyTorch    {slow:12,.0f} steps/s\nratio      {fast / slow:12.0f}")
    print(f"largest difference in a weight after {5 * COUNT:,} steps: {gap:.1e}")
    if gap > 1e-4 or fast < 30 * slow:
        raise SystemExit("The trainer must match PyTorch's weights, and be at least 30 times as fast.")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
