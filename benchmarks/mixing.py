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

N_EXAMPLES = 10_800
DIM = 1024
N_UNITS = 8
LR = 0.001


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    examples = Examples(rng.standard_normal((N_EXAMPLES, DIM), np.float32), rng.random(N_EXAMPLES, np.float32))
    x = torch.from_numpy(examples.x)
    y = torch.from_numpy(examples.y[:, None])
    model = torch.nn.Sequential(torch.nn.Linear(DIM, N_UNITS), torch.nn.Sigmoid(), torch.nn.Linear(N_UNITS, 1))
    parameters = list(model.parameters())
    weight, bias, head, offset = (p.detach().numpy().copy() for p in parameters)
    network = Network(weight, bias, np.append(head, offset))
    network.train(examples, np.arange(1), LR)

    pentimento_speeds = []
    torch_speeds = []
    for _ in range(5):
        order = rng.permutation(N_EXAMPLES)
        start = time.process_time()
        network = network.train(examples, order, LR)
        pentimento_speeds.append(N_EXAMPLES / (time.process_time() - start))
        start = time.process_time()
        for row in order.tolist():
            gradients = torch.autograd.grad(torch.nn.functional.mse_loss(model(x[row]), y[row]), parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.data.sub_(gradient, alpha=LR)
        torch_speeds.append(N_EXAMPLES / (time.process_time() - start))

    pentimento_speed = statistics.median(pentimento_speeds)
    torch_speed = statistics.median(torch_speeds)
    gap = np.abs(network.weight - model[0].weight.detach().numpy()).max()
    print(f"Pentimento {pentimento_speed:12,.0f} steps/s")
    print(f"PyTorch    {torch_speed:12,.0f} steps/s")
    print(f"ratio      {pentimento_speed / torch_speed:12.0f}")
    print(f"largest difference in a weight after {5 * N_EXAMPLES:,} steps: {gap:.1e}")
    if gap > 1e-4 or pentimento_speed < 30 * torch_speed:
        raise SystemExit("The trainer must match PyTorch's weights, and be at least 30 times as fast.")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
