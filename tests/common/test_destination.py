"""The rule for output folders, and the terminal."""

import json
import random
from pathlib import Path

import pytest

from pentimento import InputError
from pentimento.cli.common import escape_control_characters
from pentimento.common import output_folder as destination
from pentimento.common.output_folder import RECORD, check_output_folder, stage_output


def run(out, files, kind="kind", **options):
    check_output_folder(out, kind, names={Path(name).parts[0] for name in files})
    with stage_output(out, kind, **options) as folder:
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)


def contents(out):
    files = (path for path in out.rglob("*") if path.is_file() and path.name != RECORD)
    return {path.relative_to(out).as_posix(): path.read_text() for path in files}


def test_a_run_replaces_all_that_the_last_one_wrote_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run(tmp_path, {"a.csv": "1", "model/weights": "1", "adapter/weights": "1"})
    run(tmp_path, {"p.csv": "other"}, "another kind")
    run(tmp_path, {"model/shard": "2"})
    run(tmp_path, {"report.html": "2"}, keep=["model"])
    assert contents(tmp_path) == {"notes.txt": "mine", "p.csv": "other", "model/shard": "2", "report.html": "2"}


@pytest.mark.parametrize("seed", range(20))
def test_no_sequence_of_runs_and_edits_loses_what_a_user_wrote(tmp_path, seed):
    rng = random.Random(seed)
    names = ["a.csv", "b.csv", "model/weights", "model/notes"]
    own = {}
    for step in range(12):
        if rng.random() < 0.25:
            name = rng.choice(names)
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(own.setdefault(name, f"mine {step}"))
            continue
        before = contents(tmp_path)
        files = dict.fromkeys(rng.sample(names, rng.randint(1, 3)), f"run {step}")
        try:
            run(tmp_path, files)
        except InputError:
            assert own
            assert contents(tmp_path) == before
        else:
            assert contents(tmp_path) == files | own
            assert not files.keys() & own.keys()


def test_a_file_that_appears_during_the_run_is_kept(tmp_path):
    def slow_run():
        with stage_output(tmp_path, "kind") as folder:
            (folder / "a.csv").write_text("run")
            (tmp_path / "a.csv").write_text("mine")

    with pytest.raises(InputError, match="is there already"):
        slow_run()
    assert contents(tmp_path) == {"a.csv": "mine"}


def test_an_earlier_output_is_not_replaced_while_it_is_an_input(tmp_path):
    run(tmp_path, {"a.csv": "1", "model/weights": "1"})
    (tmp_path / "link.csv").symlink_to(tmp_path / "a.csv")
    for name in ("a.csv", "link.csv", "model", "model/weights"):
        with pytest.raises(InputError, match="holds an input"):
            check_output_folder(tmp_path, "kind", [tmp_path / name], names=[])


@pytest.mark.parametrize("renames", range(4))
def test_a_run_that_is_killed_while_it_moves_its_files_can_be_run_again(tmp_path, monkeypatch, renames):
    run(tmp_path, {"a.csv": "1", "b.csv": "1"})
    rename, allowed = Path.rename, iter(range(renames))

    def dying(path, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", dying)
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, {"a.csv": "2", "c.csv": "2"})
    run(tmp_path, {"a.csv": "3"})
    assert contents(tmp_path) == {"a.csv": "3"}


def test_a_record_cannot_reach_outside_its_folder(tmp_path):
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "out").mkdir()
    written = {"kind": {"../mine": [destination._checksum(tmp_path / "mine")]}}
    (tmp_path / "out" / RECORD).write_text(json.dumps({"format_version": 1, "written": written}))
    with pytest.raises(InputError, match="outside its folder"):
        run(tmp_path / "out", {"a.csv": "1"})
    assert contents(tmp_path) == {"mine": "mine"}


def test_version_1_of_the_record_opens(tmp_path):
    (tmp_path / RECORD).write_bytes((Path(__file__).parents[1] / "stored/files-v1.json").read_bytes())
    (tmp_path / "a.csv").write_text("1")
    run(tmp_path, {"b.csv": "2"})
    assert contents(tmp_path) == {"b.csv": "2"}


def test_text_from_a_file_cannot_command_the_terminal(cli, tmp_path):
    assert escape_control_characters("\x1b[2Jup\x9b\r\u202e é\n") == "\\x1b[2Jup\\x9b\\r\\u202e é\n"
    rng, names = random.Random(0), ["left", "right", "\x1b[2Jup"]
    rows = [
        f"{day},{names[trial % 3]},{trial % 3 + rng.random()},{rng.random()}" for day in (1, 2) for trial in range(60)
    ]
    table = tmp_path / "trials.csv"
    table.write_text("\n".join(["day,s,n1,n2", *rows]))
    repaired = cli("repair", table, "--phase-column", "day", "--label-column", "s", "--out", tmp_path / "out")
    decoded = cli("decode", tmp_path / "out", table, "--out", tmp_path / "out")
    assert (repaired.code, decoded.code) == (0, 0)
    assert "\x1b" not in repaired.out + repaired.err + decoded.out + decoded.err
    assert "\\x1b[2Jup" in decoded.out
