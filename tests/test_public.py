"""What a release promises to keep. Add to these lists freely; never remove from them."""

import inspect
import subprocess
import sys

import pytest
import typer.main

import pentimento
from pentimento.cli.main import app

SIGNATURES = {
    "Experiment": (
        "* dim student teacher tasks activation teacher_activation similarity relation "
        "shared_units readout_similarity teacher_head init_variance head_variance spare_scale "
        "heads copy_head lr head_lr frozen freeze noise input_noise labels batch_size examples "
        "time steps threshold cycles ewc fisher fisher_samples l2 node si si_damping "
        "replay_period replay_duration reinitialise points horizons"
    ),
    "MixingSettings": (
        "* alpha pairing whiten hidden lr epochs validation seeds seed first_classes second_classes image_size"
    ),
    "Realigner": "model * layer exemplars pool max_examples",
    "Recorder": "model path * layers pool max_examples shared_head resume settings",
    "diagnose": "runs * scaling shared_head repair resamples seed progress",
    "diagnose_finetuning": (
        "before after train test * head new_data model layers classes pool forward max_examples exemplars seed report"
    ),
    "diagnose_trials": "table * phase_column label_column group_column ignore_columns blocks seed progress",
    "figures": "result",
    "load_result": "path",
    "mix": "data settings * store workers scheduler progress",
    "realign": "run * exemplars layer seed progress",
    "save_heads": "result path",
    "save_result": "result path",
    "simulate": "experiment * engine sweep seeds start workers scheduler store progress",
    "write_report": "result path",
    "Recorder.task": "self name train test * head classes forward",
    "Recorder.watch": "self name train test * head classes forward",
    "Recorder.snapshot": "self",
    "Realigner.task": "self name train * head classes forward",
}
OPTIONS = {
    "demo": "--out --seed --json",
    "diagnose": (
        "--scaling --shared-head --repair --seed --phase-column --label-column --group-column "
        "--ignore-columns --blocks --out --json"
    ),
    "repair": "--exemplars --layer --seed --out --json",
    "train": (
        "--data --pretrain-data --preset --width --epochs --pretrain-epochs --batch-size "
        "--task-batch-size --lr --tasks --classes-per-task --images-per-class --validation "
        "--transfer --strategy --strength --memory --seed --device --cache --out --json"
    ),
    "simulate": (
        "--engine --dim --student --teacher --similarity --time --steps --lr --seed --seeds "
        "--ewc --fisher --replay-period --start --set --workers --scheduler --store --out "
        "--json"
    ),
    "mix": (
        "--data --alpha --pairing --whiten --first-classes --second-classes --image-size "
        "--hidden --lr --epochs --validation --seeds --seed --store --workers --scheduler "
        "--out --json"
    ),
    "reproduce": "--preset --data --out --store --workers --scheduler --json",
}


def test_the_public_names():
    assert set(pentimento.__all__) == {name for name in SIGNATURES if "." not in name} | {
        "InputError",
        "__version__",
    }
    assert issubclass(pentimento.InputError, ValueError)


@pytest.mark.parametrize(("name", "promised"), SIGNATURES.items())
def test_arguments_keep_their_names_and_places(name, promised):
    target = pentimento
    for part in name.split("."):
        target = getattr(target, part)
    parameters = inspect.signature(target).parameters
    positional, _, keywords = (part.split() for part in promised.partition("*"))
    assert [key for key, each in parameters.items() if each.kind is not each.KEYWORD_ONLY] == positional
    assert set(keywords) <= set(parameters)


@pytest.mark.parametrize(("command", "promised"), OPTIONS.items())
def test_commands_keep_their_options(command, promised):
    parameters = typer.main.get_command(app).commands[command].params
    assert set(promised.split()) <= {option for each in parameters for option in each.opts}


def python(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, **options)


def test_importing_and_help_load_nothing_heavy():
    found = python("import sys, pentimento.cli.main; print(*{'numpy', 'pandas', 'numba', 'torch'} & set(sys.modules))")
    assert (found.returncode, found.stdout.strip()) == (0, "")


WITHOUT_TORCH = """
import importlib.machinery as machinery
find = machinery.PathFinder.find_spec
machinery.PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
from pentimento.cli.main import main
main()
"""


def test_without_pytorch_the_demo_runs_and_training_names_the_extra(tmp_path):
    demo = python(WITHOUT_TORCH, "demo", cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    html = (tmp_path / "out/demo/report.html").read_text()
    assert all(f"<h2>{part}:" in html for part in ("Explain", "Diagnose", "Repair"))
    assert pentimento.load_result(tmp_path / "out/demo/result.nc")["final_split"].sel(part="lost") > 0.1
    train = python(WITHOUT_TORCH, "train")
    assert train.returncode == 2
    assert "'torch' extra" in train.stderr
