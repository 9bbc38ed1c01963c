"""The command at the end of a report's advice can be pasted from the terminal, the page and a notebook."""

import shlex
from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from pentimento.common.report import Page, Section
from pentimento.continual.report.diagnosis import RunDiagnosis

RUN = Path(__file__).parents[1] / "stored/features-v1.npz"
COMMAND = shlex.join(["pentimento", "repair", "a  <b>'s & " + "long name " * 20, "--out", "repaired"])
ADVICE = {
    "in the first paragraph": [f"Repair it:\n{COMMAND}"],
    "as the last block": ["Repair it:", pd.DataFrame({"a": [1]}), "A note.", COMMAND],
    "in the last paragraph": ["Repair it:", f"A note.\n{COMMAND}"],
    "twice": [f"Repair it:\n{COMMAND}", COMMAND],
}


@pytest.mark.parametrize("name", ADVICE)
def test_the_terminal_ends_with_the_command_on_one_line(name, cli, monkeypatch):
    monkeypatch.setattr(RunDiagnosis, "next_steps", lambda _: ADVICE[name])
    assert cli("diagnose", RUN, "--no-repair").out.splitlines()[-2:] == ["Next: Repair it:", COMMAND]


@pytest.mark.parametrize("name", ADVICE)
def test_the_page_and_the_notebook_end_with_the_command_as_code(name, tmp_path):
    page = Page("Title", ["Verdict."], [], [], {}, Section("What to do next", ADVICE[name]))
    page.write(tmp_path / "report.html")
    for html in ((tmp_path / "report.html").read_text(encoding="utf-8"), page.brief("")):
        last = BeautifulSoup(html, "html.parser").find_all(["p", "pre", "table"])[-1]
        assert (last.name, last.get_text()) == ("pre", COMMAND)


def test_advice_that_only_mentions_a_command_stays_prose():
    page = Page("Title", ["Verdict."], [], [], {}, Section("What to do next", ["Try pentimento repair later."]))
    assert "<pre" not in page.brief("")
