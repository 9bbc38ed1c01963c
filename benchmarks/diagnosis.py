"""Time the diagnosis of a run, compared with scikit-learn's LogisticRegression with SciPy's Procrustes.

    python benchmarks/diagnosis.py RUN        a run recorded by `pentimento train`
    python benchmarks/diagnosis.py --memory   peak memory on synthetic runs of growing size
    python benchmarks/diagnosis.py --many     the whole command's peak memory on 100 small tasks
    python benchmarks/diagnosis.py --wide     what repair adds to a diagnosis of few examples and many units

The baseline solves the same problems, with the same scaled features, validation examples, penalties and search. It
uses warm starts and drops dead units. Its first guess of the penalty is not timed, and it does not compute the
bootstrap, CKA, MDS or unit importances. Times are CPU seconds on one thread.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import cache

import numpy as np
from scipy.linalg import orthogonal_procrustes
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import pentimento
from pentimento.common.linear import search
from pentimento.common.linear.features import PreparedFeatures
from pentimento.common.linear.softmax import SoftmaxLoss
from pentimento.common.objectives import CLASSIFICATION
from pentimento.continual.runs.keys import Key
from pentimento.continual.runs.manifest import Manifest
from pentimento.continual.runs.sources import open_runs
from pentimento.continual.runs.store import Store


def cross_entropy(logits: np.ndarray, targets: np.ndarray) -> float:
    return -log_softmax(logits.astype(float), axis=1)[np.arange(len(targets)), targets].mean()


def peer_probe(train: np.ndarray, targets: np.ndarray, guess: int, tolerance: float, dtype: str) -> tuple:
    alive = train.std(0) > 0
    mean, scale = train[:, alive].mean(0), np.sqrt(train.var(0, dtype=float).sum())
    x, held = ((train[:, alive] - mean) / scale).astype(dtype), search.draw_validation_mask(targets, 0)
    fit, model, solved = x[~held], LogisticRegression(warm_start=True, max_iter=10_000), {}

    @cache
    def loss(index: int) -> float:
        if start := solved.get(index - 1, solved.get(index + 1)):
            model.coef_, model.intercept_ = start
        model.set_params(C=1 / (search.STRENGTHS[index] * len(fit)), tol=30 * tolerance).fit(fit, targets[~held])
        solved[index] = model.coef_.copy(), model.intercept_.copy()
        return SoftmaxLoss(targets[held], len(model.coef_)).held_out_loss(model.decision_function(x[held]).T)

    best = search.search_strengths(lambda new, old: loss(old) - loss(new) > search.MIN_IMPROVEMENT, guess)
    model.coef_, model.intercept_ = solved[best]
    model.set_params(C=1 / (search.STRENGTHS[best] * len(x)), tol=tolerance).fit(x, targets)
    weight = np.zeros((len(model.coef_), train.shape[1]))
    weight[:, alive] = model.coef_ / scale
    return weight, model.intercept_ - weight[:, alive] @ mean, search.STRENGTHS[best]


def objective(weight: np.ndarray, bias: np.ndarray, strength: float, train: np.ndarray, targets: np.ndarray) -> float:
    return (
        cross_entropy(train @ weight.T + bias, targets)
        + strength / 2 * (weight**2).sum() * train.var(0, dtype=float).sum()
    )


def peer_procrustes(now: np.ndarray, onset: np.ndarray, test: np.ndarray) -> np.ndarray:
    x, y = now - now.mean(0, dtype=float), onset - onset.mean(0, dtype=float)
    rotation, overlap = orthogonal_procrustes(x, y)
    return overlap / (x**2).sum() * (test - now.mean(0)) @ rotation + onset.mean(0)


def synthetic(tasks: int, examples: int, units: int) -> dict[str, np.ndarray]:
    """Task k is learned in phase k + 1 and recorded from the phase before. Each phase adds noise under a ReLU."""
    rng, run = np.random.default_rng(0), {}
    for task in range(tasks):
        means, labels = 3 * rng.normal(size=(4, units)) / np.sqrt(units), np.arange(examples) % 4
        run |= {f"{task}/onset": np.array(task + 1), f"{task}/weight": means}
        for split in ("train", "test"):
            run[f"{task}/labels_{split}"], inputs = labels, means[labels] + rng.normal(size=(examples, units))
            for phase in range(task, tasks + 1):
                inputs = 0.98 * inputs + 0.2 * rng.normal(size=inputs.shape)
                run[f"{task}/{phase}/{split}"] = inputs.clip(min=-1).astype(np.float32)
    return run


def many() -> None:
    """The resident memory of the whole process, with repair and the report."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/run.npz", **synthetic(100, 100, 16))
        command = [sys.executable, "-m", "pentimento", "diagnose", f"{folder}/run.npz", "--out", folder]
        subprocess.run(command, check=True, capture_output=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"100 tasks of 100 examples and 16 units: {usage.ru_maxrss / 1024:.0f} MB, {usage.ru_utime:.0f} s")


def wide() -> None:
    for tasks in (2, 5):
        run, times = synthetic(tasks, 100, 2048), {False: np.inf, True: np.inf}
        for repair in 3 * [False, True]:
            started = time.process_time()
            pentimento.diagnose(run, repair=repair)
            times[repair] = min(times[repair], time.process_time() - started)
        print(
            f"{tasks} tasks of 100 examples and 2,048 units: {times[False]:.2f} s alone, {times[True]:.2f} s with "
            f"repair, which is {times[True] / times[False]:.1f} times"
        )


def speed(path: str, tolerance: float, dtype: str, tasks: int | None) -> None:
    ((run,),) = open_runs(path)
    chosen = run.tasks[:tasks]
    names = {task.name for task in chosen}
    subset = {str(key): run.arrays[key] for key in run.arrays if key.task in names} if tasks else path
    pentimento.diagnose(synthetic(2, 20, 4), repair=False)  # Imports are not timed.
    our_times, peer_time, differences, gaps = [], 0.0, [], []
    for number, task in enumerate(chosen):
        if number % 3 == 0:  # Ours is timed all through the peer's long turn, so that both meet the same machine.
            started = time.process_time()
            ours = pentimento.diagnose(subset, repair=False).squeeze(["run", "layer"])
            our_times.append(time.process_time() - started)
        targets, truth, head = task.targets["train"], task.targets["test"], run.head(task, task.onset)
        for phase in task.phases:
            train, test = run.load_splits(task, phase)
            guess = search.guess_strength_index(
                search.build_principal_design(PreparedFeatures(train))[0], SoftmaxLoss(targets, len(task.labels))
            )
            started = time.process_time()
            weight, bias, strength = peer_probe(train, targets, guess, tolerance, dtype)
            predicted = {"diagnostic": (test @ weight.T + bias).argmax(1)}
            if phase > task.onset:
                predicted["continual"] = head.predict(test)
                predicted["procrustes"] = head.predict(
                    peer_procrustes(train, run.features(task, task.onset, "train"), test)
                )
            peer_time += time.process_time() - started
            cell = ours.sel(task=task.name, phase=phase)
            differences += [abs(np.mean(labels == truth) - float(cell[name])) for name, labels in predicted.items()]
            if phase in (task.onset, task.phases[-1]):
                own = CLASSIFICATION.fit_probe(train, targets, strength=strength)
                gaps.append(
                    objective(weight, bias, strength, train, targets)
                    / objective(own.weight, own.bias, strength, train, targets)
                    - 1
                )
    our_time = np.mean(our_times)
    print(f"{len(chosen)} tasks, {len(run.phases)} phases, {train.shape[1]} features, {len(train)} examples")
    print(f"pentimento {our_time:.1f} s, peer {peer_time:.1f} s: {peer_time / our_time:.1f} times faster")
    print(f"pentimento's time is the mean of {np.round(our_times, 1)}")
    print(f"accuracies differ by {np.mean(differences):.5f} on average and {max(differences):.4f} at most")
    print(f"the peer's objective is above ours by a fraction {np.median(gaps):.1e} (median), {min(gaps):.1e} (least)")


def memory() -> None:
    """Peak allocated memory. Pages of the memory-mapped store belong to the system's cache, and are not counted."""
    rng = np.random.default_rng(0)
    pentimento.diagnose  # noqa: B018 (imports are not counted)
    for tasks, examples in ((2, 5000), (5, 5000), (2, 50_000)):
        with tempfile.TemporaryDirectory() as folder:
            store = Store.create(folder, Manifest({"features": {}}))
            with store.transaction():
                for task in range(tasks):
                    store.put("features", Key(str(task), "onset"), task)
                    means = rng.normal(0, 0.1, (10, 512)).astype(np.float32)
                    for split, count in (("train", examples), ("test", examples // 5)):
                        labels = np.arange(count) % 10
                        store.put("features", Key.targets(str(task), split), labels)
                        for phase in range(tasks):
                            features = means[labels] + rng.standard_normal((count, 512), np.float32)
                            store.put("features", Key(str(task), split, phase), features)
            tracemalloc.start()
            pentimento.diagnose(folder, repair=False)
            peak, one = tracemalloc.get_traced_memory()[1] / 1e6, 1.2 * examples * 512 * 4 / 1e6
            tracemalloc.stop()
        print(
            f"{tasks} tasks and phases, {examples} examples: run {tasks**2 * one:.0f} MB, "
            f"peak {peak:.0f} MB, which is {peak / one:.1f} times one task in one phase"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", nargs="?")
    for flag in ("--memory", "--many", "--wide"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--tasks", type=int, help="use only the first tasks")
    parser.add_argument("--tolerance", type=float, default=1e-6, help="of the peer's final fit")
    parser.add_argument("--dtype", default="float32", help="of the peer's features")
    arguments = parser.parse_args()
    with threadpool_limits(1):
        if arguments.run:
            speed(arguments.run, arguments.tolerance, arguments.dtype, arguments.tasks)
        for measure in (many, memory, wide):
            if getattr(arguments, measure.__name__):
                measure()
