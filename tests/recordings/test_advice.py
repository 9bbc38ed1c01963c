"""A report ends with a command that can be pasted, and bad arguments are refused before the solvers are imported."""

import html
import shlex
from pathlib import Path

from simulated_trials import KEYS, ring, trials

from pentimento import diagnose_trials, load_result
from pentimento.common.report.kinds import make_report
from pentimento.common.results import get_settings

COLUMNS = ["--phase-column", "day", "--label-column", "stimulus"]
CODE = ring(4, 6, 3)


def paste(cli, outcome):
    """Run the last line of a command's output."""
    program, *arguments = shlex.split(outcome.out.splitlines()[-1])
    assert program == "pentimento"
    pasted = cli(*arguments)
    assert pasted.code == 0, pasted.err
    return pasted


def test_pasted_commands_lead_from_a_diagnosis_to_predictions_with_the_same_options(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "Jo's <b> mouse.csv"
    trials([CODE, CODE + 5], 20).assign(speed=3, pupil=1).to_csv(name, index=False)
    options = ["--where", "speed > 2", "--where", "speed < 9", "--ignore-columns", "pupil", "--no-scale-channels"]
    diagnosed = cli("diagnose", name, *COLUMNS, *options, "--blocks", 4, "--no-matrix", "--out", "my drift")
    page = Path("my drift/report.html").read_text(encoding="utf-8")
    assert diagnosed.out.splitlines()[-1] in html.unescape(page)
    assert "<b>" not in page

    paste(cli, paste(cli, diagnosed))
    diagnosis = get_settings(load_result("my drift/result.nc"))
    repair = get_settings(load_result("my drift/decoders/result.nc"))
    assert repair == diagnosis | {"exemplars": 1, "allow_unchecked": False}
    assert Path("my drift/decoders/predictions/predictions.csv").exists()


def test_a_repair_that_saved_nothing_says_how_to_and_days_without_a_decoder_get_the_latest(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trials([CODE, CODE, CODE + 5], 20, days=[1, 2, 3]).to_csv("a.csv", index=False)
    saved = paste(cli, cli("repair", "a.csv", *COLUMNS, "--reference", 2, "--exemplars", 2))
    assert get_settings(load_result("decoders/result.nc"))["exemplars"] == 2
    assert "--day latest" in saved.out
    paste(cli, saved)


def test_a_table_in_memory_gets_the_python_call_and_the_last_day_is_not_repaired():
    table = trials([CODE, CODE + 5], 20, days=[1, 2])
    assert "pentimento.repair_trials" in make_report(diagnose_trials(table, **KEYS)).next_steps()[0]
    assert "an earlier reference" in make_report(diagnose_trials(table, reference=2, **KEYS)).next_steps()[0]
