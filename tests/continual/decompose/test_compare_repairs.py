"""A run's repair as a row of a comparison, checked against scores that are computed here from the heads."""

import numpy as np
import pytest
from planted import codes, one_head_run, rotation, sequence

import pentimento
from pentimento import InputError

SMALL = {"train": 80, "test": 100}


def drifting(seed):
    return sequence(lambda x, phase: x @ rotation(12, 50 + seed + phase) if phase else x, seed=seed, **SMALL)


def accuracy(run, task, phase, weight, bias):
    return np.mean((run[f"{task}/{phase}/test"] @ weight.T + bias).argmax(1) == run[f"{task}/labels_test"])


def row(result, method):
    return result["value"].sel(method_name=method).to_series()


@pytest.fixture(scope="module")
def repairs():
    return [pentimento.realign(drifting(seed), exemplars=5) for seed in range(3)]


def test_the_row_has_the_repairs_scores_and_those_of_the_last_task(repairs):
    run, repair = drifting(0), repairs[0]
    onsets = [accuracy(run, f"t{n}", n + 1, run[f"t{n}/weight"], run[f"t{n}/bias"]) for n in range(3)]
    result = pentimento.compare({"naive": run, "naive + repair": repair})
    found = row(result, "naive + repair")
    assert found["average_accuracy"] == pytest.approx(np.mean([*repair["repaired"].values, onsets[2]]))
    assert found["forgetting_from_onset"] == pytest.approx(np.mean(onsets[:2] - repair["repaired"].values))
    assert found[["average_incremental_accuracy", "forgotten"]].isna().all()

    gain = float((repair["repaired"] - repair["live"]).mean())
    assert gain > 0.2
    assert row(result, "naive")["forgetting_from_best"] - found["forgetting_from_best"] == pytest.approx(gain)


def test_one_head_is_scored_among_all_classes_as_its_run_is():
    run = one_head_run(keep=0.2, **SMALL)
    repair = pentimento.realign(run, exemplars=5)
    result = pentimento.compare({"naive": run, "repaired": repair}, shared_head=True)
    live, repaired = repair["all_classes"].sel(score=["live", "repaired"]).values
    assert repaired > live + 0.1
    assert [row(result, name)["average_accuracy"] for name in ("naive", "repaired")] == pytest.approx([live, repaired])
    assert "mixed_heads" not in codes(result)


def test_heads_that_were_joined_have_no_forgetting_and_are_marked_as_a_harder_problem(repairs):
    joined = pentimento.realign(drifting(0), exemplars=5, shared_head=True, same_classes=False)
    result = pentimento.compare({"separate": repairs[0], "joined": joined})
    assert row(result, "joined").dropna().to_dict() == {"average_accuracy": pytest.approx(joined["repaired"].mean())}
    assert "mixed_heads" in codes(result)


def test_the_command_pairs_a_folder_of_repairs_with_their_runs(repairs, cli, tmp_path):
    for name in ("naive", "repaired"):
        (tmp_path / name).mkdir()
    for seed, repair in enumerate(repairs):
        np.savez(tmp_path / f"naive/seed{seed}.npz", **drifting(seed))
        pentimento.save_result(repair, tmp_path / f"repaired/seed{seed}.nc")
    pentimento.save_result(repairs[0], tmp_path / "repaired/copy.nc")
    assert cli("compare", tmp_path / "naive", tmp_path / "repaired", "--out", tmp_path / "paper").code == 0
    tables = pentimento.tables(pentimento.load_result(tmp_path / "paper/result.nc"))
    assert tables["differences"]["paired"].all()
    assert set(tables["methods"]["runs"]) == {3}
    assert "repaired" in (tmp_path / "paper/methods.tex").read_text()
    assert "repaired" not in (tmp_path / "paper/split.tex").read_text()


def test_repairs_alone_are_compared_without_a_decomposition(repairs, tmp_path):
    result = pentimento.compare({"five": repairs[0], "none": pentimento.realign(drifting(0))}, out=tmp_path)
    pentimento.write_report(result, tmp_path / "report.html")
    assert {file.stem for file in tmp_path.glob("*.tex")} == {"methods", "differences"}


def test_what_is_not_one_method_is_refused(repairs):
    for method, cause in (
        ([repairs[0], drifting(1)], "both repaired and unrepaired"),
        ([repairs[0], pentimento.realign(drifting(1))], "exemplars = 5"),
        (repairs[0].drop_vars("repaired_matrix"), "Repair that run again"),
    ):
        with pytest.raises(InputError, match=cause):
            pentimento.compare({"naive": drifting(0), "other": method})
