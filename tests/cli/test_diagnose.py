import pickle
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from planted import one_task, sequence

import pentimento


def saved(tmp_path, run, name="run.npz"):
    np.savez(tmp_path / name, **run)
    return tmp_path / name


def test_json_follows_the_contract(cli, tmp_path):
    found = cli("diagnose", saved(tmp_path, sequence()), saved(tmp_path, sequence(seed=1), "b.npz"), "--json").json
    assert len(found["records"]) == 2 * 3 * 4
    first = found["records"][0]
    assert list(first) == ["run", "layer", "task", "phase", "live", "continual", "procrustes", "diagnostic"]
    assert (first["task"], first["phase"], first["continual"]) == ("t0", 0, None)
    for split in (found["final"], found["mean"]):
        assert list(split) == ["lost", "rigid", "deformation", "forgotten"]
        assert split["rigid"] == pytest.approx(split["lost"])
    assert found["warnings"] == []


def test_outputs_are_offline_and_keep_text_as_text(cli, tmp_path):
    name = "=<script>$\\frac$[red]"
    run = {key.replace("t0", name): value for key, value in sequence().items()}
    outcome = cli("diagnose", saved(tmp_path, run), "--out", tmp_path / "out")
    assert outcome.out.splitlines()[1].startswith("Earlier tasks lost")
    html = (tmp_path / "out/report.html").read_text()
    assert "<script>" not in html
    assert "&lt;script&gt;" in html
    assert set(re.findall(r'(?:src|href)="(\w+)', html)) == {"data"}
    assert re.findall("<h2>(.*)</h2>", html)[-2:] == ["Settings", "What to do next"]
    assert pd.read_csv(tmp_path / "out/result.csv")["task"][0] == f"'{name}"
    result = pentimento.load_result(tmp_path / "out/result.nc")
    assert result["task"][0] == name
    assert {type(figure) for figure in pentimento.figures(result).values()} == {Figure}


def with_nan(array):
    array = array.copy()
    array[5, 2] = np.nan
    return array


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("a/1/train", with_nan, "NaN or infinite values, first at index [5, 2]"),
        ("a/weight", lambda x: x * np.nan, "NaN"),
        ("a/1/test", lambda x: x[:-1], "shape (599, 12)"),
        ("a/1/test", lambda x: x[:, :-1], "11 units"),
        ("a/1/test", lambda x: x.astype(str), "real numbers"),
        ("a/weight", lambda x: x[:, :5], "5 columns"),
        ("a/bias", lambda x: x[:3], "4 rows"),
        ("a/1/test", None, "missing"),
        ("a/labels_train", None, "missing"),
        ("a/onset", None, "missing"),
        ("a/onset", lambda _: 1, "last phase"),
        ("a/onset", lambda _: 0.5, "one integer"),
        ("a/labels_test", lambda x: x + 1, "label 4, unseen in training"),
        ("a/labels_train", lambda x: x + 0.5, "integers or text"),
        ("a/labels_train", lambda x: x.astype(object), "pickled"),
        ("a/classes", lambda _: np.array([0, 1, 2, 9]), "lacks the label 3"),
        ("format_version", lambda _: 3, "Upgrade"),
    ],
)
def test_bad_arrays_are_named_with_their_cause(cli, tmp_path, key, change, cause):
    run = one_task(lambda x: x)
    old = run.pop(key, None)
    outcome = cli("diagnose", saved(tmp_path, run | ({key: change(old)} if change else {})))
    assert (outcome.code, outcome.out) == (2, "")
    assert key in outcome.err
    assert cause in outcome.err


def test_a_missing_onset_phase_and_unexplained_rows(cli, tmp_path):
    run = one_task(lambda x: x)
    assert "'a/7/train' is missing" in cli("diagnose", saved(tmp_path, run | {"a/onset": 7})).err
    shifted = {key: value + 1 for key, value in run.items() if "labels" in key}
    assert "'a/classes' is needed" in cli("diagnose", saved(tmp_path, run | shifted)).err


def test_a_task_may_skip_a_phase_but_not_the_last(cli, tmp_path):
    def without(prefix):
        return saved(tmp_path, {key: value for key, value in sequence().items() if not key.startswith(prefix)})

    whole = cli("diagnose", saved(tmp_path, sequence()), "--no-repair", "--json").json
    assert cli("diagnose", without("t0/2/"), "--no-repair", "--json").json["final"] == whole["final"]
    refused = cli("diagnose", without("t0/3/"))
    assert (refused.code, "'t0/3/train' is missing" in refused.err) == (2, True)
    options = ["--ignore-keys", "*/3/*", "--ignore-keys", "t2/*", "--no-repair", "--json"]
    records = {(record["task"], record["phase"]): record["continual"] for record in whole["records"]}
    lost = cli("diagnose", without("t0/3/"), *options).json["final"]["lost"]
    assert lost == pytest.approx(records["t0", 1] - records["t0", 2])


def test_onsets_are_given_on_the_command_line(cli, tmp_path):
    run = one_task(lambda x: -x, name="a=b")
    expected = cli("diagnose", saved(tmp_path, run), "--json").json["final"]
    del run["a=b/onset"]
    assert cli("diagnose", saved(tmp_path, run), "--onsets", "a=b=0", "--json").json["final"] == expected
    for wrong, cause in (("a=b", "TASK=PHASE"), ("c=0", "no task 'c'"), ("best", "not a stream")):
        assert cause in cli("diagnose", saved(tmp_path, run), "--onsets", wrong).err


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:9000],
        lambda data: b"",
        lambda _: pickle.dumps({}),
        lambda data: data[:9000] + bytes(99) + data[9099:],
    ],
)
def test_damaged_files(cli, tmp_path, damage):
    path = saved(tmp_path, one_task(lambda x: x))
    path.write_bytes(damage(path.read_bytes()))
    outcome = cli("diagnose", path)
    assert outcome.code == 2
    assert "run.npz" in outcome.err
    assert "truncated" in outcome.err
