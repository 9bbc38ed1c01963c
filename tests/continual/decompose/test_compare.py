from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from planted import bend, codes, one_head_run, rotation, sequence
from scipy import stats

import pentimento
from pentimento.continual.comparison.typeset import FormattedTable

SMALL, STORED = {"train": 80, "test": 100}, Path(__file__).parents[2] / "stored"


def drifting(seed, rate):
    run = sequence(lambda x, phase: x + rate * phase * x @ rotation(12, 50 + seed), seed=seed, **SMALL)
    order = np.random.default_rng(seed).permutation(100)  # Each seed has its own test examples.
    return {key: each[order] if key.endswith("test") else each for key, each in run.items()}


def diagnosed(run, **options):
    return pentimento.diagnose(run, repair=False, resamples=20, **options)


@pytest.fixture(scope="module")
def results():
    return {name: [diagnosed(drifting(seed, rate)) for seed in range(3)] for name, rate in (("a", 0.8), ("b", 0.3))}


def finals(results):
    return [each["metrics"].sel(metric="average_accuracy").item() for each in results]


def difference(result):
    return pentimento.tables(result)["differences"].set_index("measure").loc["average_accuracy"]


def test_runs_are_paired_by_their_test_examples_and_the_interval_is_scipys(results):
    result = pentimento.compare({"a": results["a"], "b": results["b"][::-1]})
    found, truth = difference(result), stats.ttest_rel(finals(results["b"]), finals(results["a"]))
    assert found["paired"]
    np.testing.assert_allclose([found["low"], found["high"]], truth.confidence_interval())
    assert not codes(result)


def test_other_test_examples_are_compared_by_welch_with_a_warning(results):
    result = pentimento.compare({"a": results["a"], "b": results["b"][1:]})
    found, truth = difference(result), stats.ttest_ind(finals(results["b"][1:]), finals(results["a"]), equal_var=False)
    np.testing.assert_allclose([found["low"], found["high"]], truth.confidence_interval())
    assert (found["paired"], codes(result)) == (False, {"other_examples"})


def test_the_measures_are_those_of_the_diagnosis_and_of_the_definition(results):
    run = one_head_run(keep=0.5, change=bend, **SMALL)
    own = diagnosed(run, shared_head=True)
    result = pentimento.compare({"one head": own, "separate": results["a"][0]})
    found, main = result["value"].sel(method_name="one head").to_series(), own.squeeze()
    for name in ("metrics", "final_split"):
        np.testing.assert_allclose(found[main[name].to_series().index], main[name])
    assert found["confusion"] == pytest.approx(main["shared_split"].sel(shared_part="confusion"))
    so_far = [main["live"].sel(phase=phase)[:phase].mean() for phase in (1, 2, 3)]
    assert found["average_incremental_accuracy"] == pytest.approx(np.mean(so_far))
    assert "mixed_heads" in codes(result)
    assert result["value_low"].isnull().all()


def test_the_command_takes_runs_results_and_folders_and_writes_for_a_paper(results, cli, tmp_path):
    (tmp_path / "runs").mkdir()
    for seed in range(3):
        np.savez(tmp_path / f"runs/{seed}.npz", **drifting(seed, 0.8))
        pentimento.save_result(results["b"][seed], tmp_path / f"=$saved_&/{seed}/result.nc")
    pentimento.save_result(diagnosed([drifting(seed, 0.8) for seed in range(3)]), tmp_path / "joined.nc")
    given, out = [tmp_path / name for name in ("runs", "=$saved_&", "joined.nc")], tmp_path / "out"
    found = cli("compare", *given, "--out", out, "--json").json
    assert list(found["methods"]) == ["runs", "=$saved_&", "joined"]
    assert found["methods"]["runs"] == found["methods"]["joined"]
    assert found["methods"]["runs"]["metrics"]["average_accuracy"] == pytest.approx(np.mean(finals(results["a"])))
    assert all(each["paired"] for each in found["differences"])
    assert r"=\$saved\_\& & 3 & " in (out / "methods.tex").read_text(encoding="utf-8")
    assert "'=$saved_&" in pd.read_csv(out / "methods.csv")["method"].values
    assert all(b"/FontFile2" in (out / f"{name}.pdf").read_bytes() for name in ("curves", "split", "differences"))
    assert pentimento.summary(pentimento.load_result(out / "result.nc"))["value/runs/lost"] > 0.1


def test_recorded_runs_are_paired_by_their_inputs_in_any_order(tmp_path):
    def record(name, seed):
        inputs = torch.randn(80, 2, generator=torch.Generator().manual_seed(seed))
        data, model = torch.utils.data.TensorDataset(inputs, torch.arange(80) % 2), torch.nn.Identity()
        recorder = pentimento.Recorder(model, tmp_path / name, allow_overlap=True)
        with recorder.task("a", data, torch.utils.data.DataLoader(data, 16, shuffle=name == "shuffled")):
            pass
        recorder.snapshot()
        return recorder.path

    result = pentimento.compare([record("plain", 0), record("shuffled", 0), record("other", 1)])
    assert result["paired"].values.tolist() == [1, 0, 0]


def test_a_result_of_the_last_release_is_compared_unpaired():
    result = pentimento.compare([STORED / "result-v1.nc", STORED / "features-v1.npz"])
    assert result["value"].sel(measure="lost").values.tolist() == [1, 1]
    assert (result["paired"].item(), "not_identified" in codes(result)) == (0, True)


def test_what_cannot_be_compared_is_refused(results, tmp_path):
    first = {"a": results["a"]}
    for methods, message in (
        (first, "at least two"),
        (first | {"b": sequence(tasks=2, **SMALL)}, "has 3 tasks"),
        (first | {"b": STORED / "regression-v1.npz"}, "scored by"),
        (first | {"b": tmp_path}, "has no run"),
        (first | {"b": xr.Dataset()}, "Only diagnoses"),
        ([tmp_path, tmp_path], "given twice"),
        (results["a"], "need names"),
    ):
        with pytest.raises(pentimento.InputError, match=message):
            pentimento.compare(methods)


def test_text_stays_text_in_markdown_and_latex():
    table = pd.DataFrame({"method": ["[a|b]\n\\c_<i>"], "final": ["−1.0 ± 2.0"]})
    assert FormattedTable(table, 1, "").markdown().splitlines()[2] == r"| \[a\|b\] \\c\_\<i\> | −1.0 ± 2.0 |"
    row = r"{[}a\textbar{}b] \textbackslash{}c\_\textless{}i\textgreater{} & $-$1.0 $\pm$ 2.0 \\"
    assert row in FormattedTable(table, 1, "").latex("").splitlines()
