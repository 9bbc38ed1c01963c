"""The progress that a command shows on a terminal and in a log."""

from pentimento.cli import common
from pentimento.cli.common import progress_bar


def test_a_log_gets_a_line_per_tenth_of_each_stage(capsys, monkeypatch):
    monkeypatch.setattr(common, "QUIET_SECONDS", -1)
    with progress_bar("Repairing") as progress:
        assert progress.shows_stages
        progress(50, 100)
        progress(51, 100)
        progress(4, 4, "sampling")
        progress(1, 2, stage="distilling")
    assert capsys.readouterr().err.strip().splitlines() == [
        "Repairing: 50 of 100",
        "Repairing (sampling): 4 of 4",
        "Repairing (distilling): 1 of 2",
    ]


def test_a_quick_command_logs_no_progress(capsys):
    with progress_bar("Repairing") as progress:
        progress(1, 1, "sampling")
    assert not capsys.readouterr().err.strip()


def test_a_terminal_shows_the_stage_beside_the_label(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("Repairing") as progress:
        progress(1, 2, "sampling")
    assert "Repairing (sampling)" in capsys.readouterr().err
