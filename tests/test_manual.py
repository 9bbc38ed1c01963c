"""The manual's snippets, and the examples, run as a new user would run them."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import typer.main

from pentimento.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CIFAR100 = ROOT.parent / "shared/data/cifar100"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(text):
    lines = (re.sub(r"^(\$ |\.venv/bin/)", "", line) for line in text.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("pentimento ")]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_snippets(page, cli, tmp_path, monkeypatch):
    """`python` and `console` blocks are run in order. `sh` blocks need data or hours, so they are only parsed."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text, str(page), "exec"), names)
        for name, *arguments in commands(text):
            if language == "console":
                outcome = cli(name, *arguments)
                assert outcome.code == 0, outcome.err
            else:
                parameters = typer.main.get_command(app).commands[name].params
                known = {option for each in parameters for option in each.opts + each.secondary_opts}
                assert {word for word in arguments if word.startswith("--")} <= known | {"--help"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.fixture
def example(tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        result = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["result"]
        assert (tmp_path / f"{name}.html").exists()
        return result.sel(layer=result.readout_layer)

    return run


def test_the_pytorch_example_repairs(example):
    end = example("pytorch_loop")["final_accuracy"]
    assert end.sel(curve="live") > end.sel(curve="continual") + 0.05


def test_the_shared_head_example_confuses_tasks(example):
    assert example("shared_head")["shared_split"].sel(shared_part="confusion") > 0.3


@pytest.mark.heavy
@pytest.mark.skipif(not CIFAR100.exists(), reason="CIFAR-100 is not beside the checkout")
def test_a_pretrained_resnet_is_diagnosed_and_repaired(example):
    result = example("finetune_resnet", CIFAR100)
    assert result["repaired"].min() > result["final_accuracy"].sel(curve="continual")


@pytest.mark.heavy
def test_a_transformers_model_is_diagnosed(example):
    result = example("finetune_text")
    assert result["continual"].sel(phase=0) > 0.8
    assert result["repaired"].sel(exemplars=20) >= result["final_accuracy"].sel(curve="continual")
