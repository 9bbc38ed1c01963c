"""Reports on runs open with a verdict, give counts, and end with a command that works when it is pasted."""

import html
import shlex

import numpy as np
import pytest
import torch
from planted import bend, one_task, rotation, sequence

import pentimento
from pentimento.cli import compare, runs, train
from pentimento.common.linear.procrustes import SCALINGS
from pentimento.common.objectives import OBJECTIVES
from pentimento.common.report.kinds import make_report
from pentimento.continual.comparison.tables import SPREADS
from pentimento.continual.runs.calls import Call

AWKWARD_NAME = "it's <my> run.npz"


def paste(cli, outcome):
    """Run the last line that a command printed, and return its words."""
    assert outcome.code == 0, outcome.err
    program, *words = shlex.split(outcome.out.splitlines()[-1])
    assert program == "pentimento"
    pasted = cli(*words)
    assert pasted.code == 0, pasted.err
    return words


@pytest.mark.parametrize("line", ["diagnose", "diagnose --no-repair", "diagnose --shared-head"])
def test_the_last_line_can_be_pasted(line, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez(AWKWARD_NAME, **sequence(bend), **{"t0/biases": 0})  # This key is refused unless it is ignored.
    command, *options = line.split()
    outcome = cli(command, AWKWARD_NAME, *options, "--ignore-keys", "*/biases", "--out", "first")
    words = paste(cli, outcome)
    assert words[:2] == ["repair", AWKWARD_NAME]
    assert (tmp_path / words[-1] / "heads.safetensors").exists()
    page = (tmp_path / "first/report.html").read_text(encoding="utf-8")
    assert "<my>" not in page
    assert outcome.out.splitlines()[-1] in html.unescape(page.partition("What to do next")[2])


@pytest.mark.parametrize("exemplars", [0, 150])
def test_a_repair_without_a_folder_leads_to_saved_heads(exemplars, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez(AWKWARD_NAME, **sequence(bend), **{"t0/biases": 0})
    words = paste(cli, cli("repair", AWKWARD_NAME, "--exemplars", exemplars, "--ignore-keys", "*/biases"))
    assert words[:2] == ["repair", AWKWARD_NAME]
    assert (tmp_path / words[-1] / "heads.safetensors").exists()


def test_a_saved_repair_that_left_a_gap_leads_to_more_exemplars_in_another_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez(AWKWARD_NAME, **sequence(bend))
    saved = cli("repair", AWKWARD_NAME, "--exemplars", 1, "--out", "first")
    first_heads = (tmp_path / "first/heads.safetensors").read_bytes()
    words = paste(cli, saved)
    assert int(words[words.index("--exemplars") + 1]) > 1
    assert (tmp_path / words[-1] / "heads.safetensors").read_bytes() != first_heads
    assert (tmp_path / "first/heads.safetensors").read_bytes() == first_heads


def test_a_saved_repair_that_closed_the_gap_leads_to_a_comparison(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez(AWKWARD_NAME, **sequence(bend), **{"t0/biases": 0})
    saved = cli("repair", AWKWARD_NAME, "--exemplars", 150, "--ignore-keys", "*/biases", "--out", "first")
    assert paste(cli, saved)[:3] == ["compare", AWKWARD_NAME, "first"]
    page = (tmp_path / "first/report.html").read_text(encoding="utf-8")
    assert "<my>" not in page
    assert saved.out.splitlines()[-1] in html.unescape(page.partition("What to do next")[2])


def test_a_comparison_ends_with_the_command_that_writes_its_tables(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez(AWKWARD_NAME, **sequence(bend))
    np.savez("other.npz", **sequence())
    words = paste(cli, cli("compare", AWKWARD_NAME, "other.npz", "--spread", "sd"))
    assert words == ["compare", AWKWARD_NAME, "other.npz", "--spread", "sd", "--out", "out/comparison"]
    assert (tmp_path / "out/comparison/methods.tex").exists()


def test_a_run_in_memory_gets_a_python_call():
    run = sequence(bend)
    advice = make_report(pentimento.diagnose(run, resamples=20, seed=np.int64(3))).next_steps()[0]
    repaired = eval(advice.splitlines()[-1], {"pentimento": pentimento, "run": run})
    assert repaired.attrs["kind"] == "repair"
    assert "seed=3" in advice


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda x: x, "did not get worse"),
        (lambda x: x @ rotation(12), "recovers most of the loss"),
        (lambda x: 0 * x, "most of the loss remains"),
    ],
)
def test_a_diagnosis_opens_with_a_verdict_and_counts_the_examples(change, verdict):
    run = one_task(change)
    answer = make_report(pentimento.diagnose(run, repair=False, resamples=20)).answer()
    labels = run["a/labels_test"]
    logits = [run[f"a/{phase}/test"] @ run["a/weight"].T + run.get("a/bias", 0) for phase in (0, 1)]
    at_onset, at_end = [(values.argmax(1) == labels).sum() for values in logits]
    assert verdict in answer[0]
    assert f"{len(labels):,} test examples, {at_onset:,} were" in answer[-1]
    assert f"and {at_end:,} are" in answer[-1]


def test_a_repair_opens_with_a_verdict_and_counts_the_examples():
    run = sequence()
    result = pentimento.realign(run)
    answer = make_report(result).answer()
    n_examples = len(run["t0/labels_test"]) + len(run["t1/labels_test"])
    assert answer[0] == "Repair found a better head for 2 of 2 earlier tasks."
    assert f"get {round(n_examples * float(result['saved'].mean())):,} of {n_examples:,} test" in answer[-1]


def test_the_command_lines_choices_are_the_librarys():
    settings = pytest.importorskip("pentimento.papers.training.settings")
    assert set(runs.SCALINGS) == set(SCALINGS)
    assert set(runs.OBJECTIVES) == set(OBJECTIVES)
    assert set(compare.SPREADS) == set(SPREADS)
    known = settings._CHOICES | {"preset": settings.PRESETS}
    assert all(set(choices) == set(known[name]) for name, choices in train.CHOICES.items())


@pytest.mark.parametrize(
    ("path", "folder"),
    [
        ("runs/digits", "out/digits-repair"),
        ("features.npz", "out/features-repair"),
        ("runs/naive/seed0", "out/naive-repair/seed0"),
        ("runs/class/naive/seed0.npz", "out/class/naive-repair/seed0"),
        ("runs/a/naive", "out/a/naive-repair"),
        ("/data/replay/3", "out/replay-repair/3"),
        ("../elsewhere/run.npz", "out/run-repair"),
        (".", "out/run-repair"),
    ],
)
def test_each_method_and_seed_gets_its_own_suggested_folder(path, folder):
    assert Call([path], {}).name_output_folder("repair") == folder


@pytest.mark.parametrize(
    ("gains", "outlook"), [([0, 0.05, 0.1, 0.2], "More were not tried"), ([0, 0.2, 0.2, 0.2], "up to 20 adds at most")]
)
def test_advice_bounds_only_the_numbers_of_exemplars_that_were_tried(gains, outlook):
    result = pentimento.diagnose(sequence(bend), resamples=20)
    result["repaired"].values[:] = result["final_accuracy"].sel(curve="live").item() + np.array(gains)
    assert outlook in make_report(result).next_steps()[0]


def test_a_comparison_says_what_a_repair_stores_and_promises_no_missing_interval():
    run = sequence(bend)
    result = pentimento.compare({"naive": run, "repaired": pentimento.realign(run, exemplars=3)})
    caption = make_report(result).format_tables()["methods"].caption
    assert "statistics" in caption
    assert "(3 for repaired)" in caption
    assert "±" not in caption


def test_a_folder_of_runs_is_named_as_such(tmp_path):
    (tmp_path / "seed0").mkdir()
    (tmp_path / "seed0/manifest.json").touch()
    with pytest.raises(pentimento.InputError, match=r"a folder of runs.*seed0"):
        pentimento.realign(tmp_path)


def test_an_error_of_the_model_says_how_it_was_called(tmp_path):
    recorder = pentimento.Recorder(torch.nn.Linear(4, 3), tmp_path / "run")
    train, test = [(torch.randn(20, 4, dtype=torch.float64), torch.arange(20) % 2) for _ in range(2)]
    with pytest.raises(RuntimeError, match=r"model\(<torch.float64.*forward="), recorder.task("a", train, test):
        pass
