"""The manual's snippets, and the examples, run as a new user would run them."""

import re
import runpy
import shlex
import sys

import pytest
import reference
import torch
import typer.main
from manual import ROOT, blocks, run_fragment
from toy_models import examples

import pentimento
from pentimento.cli.main import app
from pentimento.common.objectives import OBJECTIVES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CIFAR100 = ROOT.parent / "shared/data/cifar100"


def commands(text):
    lines = (re.sub(r"^(\$ |\.venv/bin/)", "", line) for line in text.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("pentimento ")]


def runnable(page):
    return any(language in ("python", "console") or commands(text) for language, text in blocks(page))


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: str(page.relative_to(ROOT)))
def test_snippets(page, cli, tmp_path, monkeypatch):
    """`python` and `console` blocks are run in order. `sh` blocks need data or hours, so they are only parsed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(OBJECTIVES, "rmse", None)  # The page for contributors registers it.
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


def test_every_fragment_has_a_test_that_runs_it():
    """They are the next test, one in each file of `integrations/`, `test_seams.py` and `test_protect.py`."""
    pages = [page.name for page in PAGES for language, _ in blocks(page) if language == "py"]
    assert pages == ["README.md", *["integrations.md"] * 2, *["contributing.md"] * 3, "protect.md", "trainer.md"]


def test_the_readmes_fragment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Module()
    model.backbone, model.heads = torch.nn.Flatten(), {name: torch.nn.Linear(16, 3) for name in "ab"}
    model.forward = lambda x: model.backbone(x)
    tasks = {name: (examples(at), examples(at, split=1)) for at, name in enumerate("ab")}
    run_fragment("README.md", "Recorder", pentimento=pentimento, model=model, tasks=tasks, fit=lambda *_: None)
    assert "Earlier tasks lost no accuracy" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_reference_is_up_to_date_and_whole():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert page == reference.page(), "Run `make reference`."
    assert set(re.findall(r"^#+ `(.*)`$", page, re.MULTILINE)) == set(reference.public())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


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
