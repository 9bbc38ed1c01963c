"""Teacher-student simulations, data mixing, and the papers' studies."""

import struct
from functools import partial
from pathlib import Path

import numpy as np

import pentimento
from timing_cases import SEED, Workload, case

# Loops in Python are timed over this many steps, and their time is scaled to all the steps.
TIMED_STEPS = 2000
# The defaults of `Experiment` are two tasks of this many steps.
STEPS_PER_TASK = 1_500_000


def list_similarities(count: int) -> list[float]:
    return np.linspace(0.05, 0.95, count).round(3).tolist()


def solve_with_scipy(similarities: list[float]) -> None:
    """Integrate the order parameters of both tasks with `solve_ivp`, at each similarity."""
    from theory import reference

    for similarity in similarities:
        overlaps = np.diag([0.001, 0.0012, 1.0, 1.0])
        overlaps[2, 3] = overlaps[3, 2] = similarity
        overlaps[0, 2] = overlaps[2, 0] = 0.001
        for task in (0, 1):
            overlaps, _ = reference(overlaps, np.array([0.03, -0.02]), task)


@case
def simulate_ode(large: bool, folder: Path) -> Workload:
    similarities = list_similarities(50 if large else 2)
    return Workload(
        f"{len(similarities)} similarities",
        "SciPy's `solve_ivp` at a tolerance of 10⁻¹² (scaled from one similarity)",
        partial(solve_with_scipy, [0.5]),
        partial(pentimento.simulate, sweep={"similarity": similarities}, workers=1),
        ["simulate", "--similarity", ",".join(map(str, similarities)), "--workers", 1, "--out", folder / "out"],
        "import scipy.integrate",
        baseline_factor=len(similarities),
    )


@case
def simulate_sgd(large: bool, folder: Path) -> Workload:
    from theory import autograd_loop

    seeds = 64 if large else 1
    n_steps = 2 * STEPS_PER_TASK * seeds
    return Workload(
        f"{n_steps:,} steps of SGD",
        f"a PyTorch loop (scaled from {TIMED_STEPS:,} steps)",
        partial(autograd_loop, TIMED_STEPS),
        partial(pentimento.simulate, engine="sgd", seeds=seeds, workers=1),
        baseline_factor=n_steps / TIMED_STEPS,
    )


@case
def optimise(large: bool, folder: Path) -> Workload:
    pieces = 15 if large else 2
    periods = [1, 2, 3, 5, 10, 20, 50, 100]
    return Workload(
        f"a schedule of {pieces} pieces",
        f"`simulate` with {len(periods)} fixed replay periods",
        partial(pentimento.simulate, sweep={"replay_period": periods}, workers=1),
        partial(pentimento.optimise, pieces=pieces, workers=1),
    )


def write_images(folder: Path, n_per_class: int) -> Path:
    """Write ten classes of noisy 28 × 28 patterns as IDX files."""
    rng = np.random.default_rng(SEED)
    patterns = rng.integers(128, size=(10, 28, 28), dtype=np.uint8)
    folder.mkdir()
    for split, count in (("train", n_per_class), ("t10k", n_per_class // 5)):
        labels = np.tile(np.arange(10, dtype=np.uint8), count)
        images = patterns[labels] + rng.integers(128, size=(len(labels), 28, 28), dtype=np.uint8)
        for name, array in (("images", images), ("labels", labels)):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (folder / f"{split}-{name}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())
    return folder


def train_sigmoid_network(n_steps: int) -> None:
    """Take steps on one example at a time, on the network that `mix` trains."""
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(1024, 8), torch.nn.Sigmoid(), torch.nn.Linear(8, 1))
    parameters = list(model.parameters())
    inputs = torch.randn(1024)
    target = torch.ones(1)
    for _ in range(n_steps):
        gradients = torch.autograd.grad(torch.nn.functional.mse_loss(model(inputs), target), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.data.sub_(gradient, alpha=0.001)


@case
def mix(large: bool, folder: Path) -> Workload:
    n_per_class, epochs = (2000, 50) if large else (100, 5)
    images = write_images(folder / "images", n_per_class)
    settings = pentimento.MixingSettings(epochs=epochs, validation=0, seeds=1)
    n_steps = 2 * n_per_class * epochs * (1 + len(settings.alpha))
    options = ["--epochs", epochs, "--validation", 0, "--seeds", 1, "--workers", 1]
    return Workload(
        f"{2 * n_per_class:,} images, {epochs} epochs",
        f"a PyTorch loop (scaled from {TIMED_STEPS:,} steps)",
        partial(train_sigmoid_network, TIMED_STEPS),
        partial(pentimento.mix, images, settings, workers=1),
        ["mix", "--data", images, *options, "--out", folder / "out"],
        "import torch",
        baseline_factor=n_steps / TIMED_STEPS,
    )


def train_convolutional_network(n_images: int) -> None:
    """Train the network of `pentimento train`, built from PyTorch's own layers, on this many images."""
    import torch
    from torch import nn

    layers: list[nn.Module] = []
    for n_inputs, n_channels in ((3, 32), (32, 64)):
        layers += [nn.Conv2d(n_inputs, n_channels, 3, padding=1), nn.ReLU(), nn.Conv2d(n_channels, n_channels, 3)]
        layers += [nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2304, 512), nn.ReLU(), nn.Dropout(), nn.Linear(512, 5))
    optimizer = torch.optim.Adam(model.parameters())
    for labels in (torch.arange(n_images) % 5).split(128):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.rand(len(labels), 3, 32, 32)), labels).backward()
        optimizer.step()


@case
def train(large: bool, folder: Path) -> Workload:
    n_per_class, epochs = (300, 3) if large else (30, 1)
    images = write_images(folder / "images", n_per_class)
    options = ["--tasks", 2, "--epochs", epochs, "--pretrain-epochs", 0, "--device", "cpu"]
    return Workload(
        f"{10 * n_per_class:,} images in 2 tasks, for {epochs} epoch{'s' if epochs > 1 else ''}",
        "plain PyTorch training, with no recording or diagnosis",
        partial(train_convolutional_network, 10 * n_per_class * epochs),
        command=["train", "--data", images, *options, "--out", folder / "out"],
        baseline_imports="import torch; torch.optim.Adam([torch.zeros(1)])",
    )


@case
def reproduce(large: bool, folder: Path) -> Workload:
    options = ["--preset", "quick", "--data", write_images(folder / "images", 100), "--workers", 1]
    return Workload(
        "`lee2022 --preset quick`, with 200 images for each task",
        "importing its libraries",
        lambda: None,
        command=["reproduce", "lee2022", *options, "--out", folder / "out"],
        baseline_imports="import matplotlib.figure, numba, scipy.stats, xarray",
        has_sizes=False,
    )
