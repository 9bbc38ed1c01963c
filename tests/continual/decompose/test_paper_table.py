"""What a paper's table needs: joint training, forward transfer, each run once, and a ± that says what it is."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from planted import sequence
from toy_models import Net, accuracy, examples, fit, loader

import pentimento

TASKS = range(3)


def watched(path, seed):
    recorder = pentimento.Recorder(model := Net(), path, layers="body")
    torch.manual_seed(seed)
    for task in TASKS:
        recorder.watch(task, examples(task), examples(task, split=1), head=model.heads[task])
    return model, recorder


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The folder, and for each seed the model's own accuracies: (phase, task) in sequence, and (task,) jointly."""
    folder, matrices, jointly = tmp_path_factory.mktemp("paper"), [], []
    for seed in range(2):
        model, recorder = watched(folder / f"naive λ=0/{seed}", seed)
        matrices.append([[accuracy(model, each) for each in TASKS]])
        for task in TASKS:
            with recorder.task(task, None, None):
                fit(model, loader(task), task)
            matrices[-1].append([accuracy(model, each) for each in TASKS])
        model, recorder = watched(folder / f"joint/{seed}", seed)
        for task in [*TASKS] * 4:
            fit(model, loader(task), task, 1)
        recorder.finish(*TASKS)
        jointly.append([accuracy(model, each) for each in TASKS])
    return folder, np.array(matrices), np.array(jointly)


def test_joint_training_and_forward_transfer_are_the_models_own(recorded, cli):
    folder, matrices, jointly = recorded
    result = pentimento.compare([folder / "naive λ=0", folder / "joint"])
    naive, joint = (each.to_series() for each in result["value"])
    forward = np.mean([matrices[:, task, task] - matrices[:, 0, task] for task in (1, 2)], axis=0)
    assert naive["forward_transfer"] == pytest.approx(forward.mean())
    assert joint.dropna().to_dict() == {"average_accuracy": pytest.approx(jointly.mean())}
    assert result["paired"].all()
    assert cli("diagnose", folder / "naive λ=0/0", "--no-repair", "--json").json["forward_transfer"] == pytest.approx(
        forward[0]
    )
    assert "as in joint training" in cli("diagnose", folder / "joint/0").err


def test_joint_runs_are_compared_with_each_other_but_are_no_seeds_of_another_method(recorded, cli, tmp_path):
    folder = recorded[0]
    assert "has the best mean accuracy" in cli("compare", folder / "joint/0", folder / "joint/1", "--out", tmp_path).out
    with pytest.raises(pentimento.InputError, match="'mixed' has both joint and sequential"):
        pentimento.compare({"joint": folder / "joint/1", "mixed": [folder / "joint/0", folder / "naive λ=0/0"]})


def test_forward_transfer_is_not_made_up():
    assert pentimento.diagnose(sequence(train=80, test=80), repair=False, resamples=20)["forward_transfer"].isnull()


def test_tables_say_what_they_show_and_the_best_rival_is_bold(recorded, cli, tmp_path):
    folder, matrices, _ = recorded
    np.savez(tmp_path / "turned.npz", **sequence(train=80, test=80, spread=1))
    outcome = cli(
        "compare", folder / "naive λ=0", tmp_path / "turned.npz", folder / "joint", "--spread=sd", "--out", tmp_path
    )
    assert "± the standard deviation" in outcome.out
    assert "joint training, “joint”" in outcome.out
    finals, written = matrices[:, -1].mean(1), (tmp_path / "methods.md").read_text("utf-8")
    cell = f"{finals.mean():.1%} ± {100 * finals.std(ddof=1):.1f}"
    assert f"| naive λ=0 | 2 | **{cell}** |" in written
    assert "**" not in next(line for line in written.splitlines() if line.startswith("| joint"))
    assert r"\caption{Means over runs, $\pm$ the standard deviation." in (tmp_path / "methods.tex").read_text("utf-8")
    if shutil.which("pdflatex"):
        inputs = "".join(rf"\input{{{name}.tex}}" for name in ("methods", "split", "differences"))
        paper = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{inputs}\end{{document}}"
        (tmp_path / "paper.tex").write_text(paper)
        subprocess.run(["pdflatex", "-interaction=batchmode", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True)


def test_each_run_counts_once_as_a_run_or_as_a_result(tmp_path):
    (folder := tmp_path / "method").mkdir()
    files = [folder / "0.npz", folder / "1.npz", tmp_path / "2.npz"]
    for seed, file in enumerate(files):
        np.savez(file, **sequence(seed=seed, train=80, test=80))
    shutil.copy(files[0], folder / "copy.npz")
    for name, runs in (("all.nc", files), ("2/result.nc", files[2])):
        pentimento.save_result(pentimento.diagnose(runs, repair=False, resamples=20, seed=1), folder / name)
    result = pentimento.compare({"folder": folder, "files": files})
    assert pentimento.tables(result)["methods"]["runs"].eq(3).all()
    assert abs(result["difference"].sel(measure="average_accuracy")) < 1e-12
