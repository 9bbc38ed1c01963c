import numpy as np
import pytest

import pentimento
from pentimento.continual.report.pairs import ABOVE, BELOW, UNCLEAR, judge_measure, pair_table, sections

UNITS = 40


def linear_run(heads, seed=0, scales=1.0, n_examples=400):
    """Make a run of regression tasks that all read the same independent features, each by its own head."""
    rng = np.random.default_rng(seed)
    run = {}
    for onset, (name, head) in enumerate(heads.items()):
        weight = np.atleast_2d(head)
        run |= {f"{name}/onset": onset, f"{name}/weight": weight, f"{name}/objective": "regression"}
        for split in ("train", "test"):
            features = scales * rng.normal(size=(n_examples, weight.shape[1]))
            run[f"{name}/labels_{split}"] = features @ weight.T + 0.1 * rng.normal(size=(n_examples, len(weight)))
            run |= {f"{name}/{phase}/{split}": features for phase in range(onset, len(heads))}
    return run


def on_units(*units):
    return np.isin(np.arange(UNITS), units).astype(float)


def diagnose(runs):
    return pentimento.diagnose(runs, repair=False, resamples=50)


def first_pair(result):
    return result.isel(layer=0).sel(task="a", later_task="b")


@pytest.mark.parametrize("cosine", [0.0, 0.3, -0.6, 1.0])
def test_similarity_is_the_correlation_of_the_two_tasks_outputs(cosine, monkeypatch):
    monkeypatch.setattr("pentimento.continual.decompose.pairs._N_SHUFFLES", 3999)
    first = on_units(0)
    second = cosine * first + np.sqrt(1 - cosine**2) * on_units(1)
    run = linear_run({"a": first, "b": 5 * second})
    pair = first_pair(diagnose(run))
    correlation = np.corrcoef(run["a/0/test"] @ first, run["a/1/test"] @ second)[0, 1]
    assert pair["similarity"].item() == pytest.approx(abs(correlation))
    assert pair["similarity"].item() == pytest.approx(abs(cosine), abs=0.1)
    assert pair["similarity_null"].item() == pytest.approx(np.sqrt(2 / np.pi / 400), rel=0.05)
    assert judge_measure(pair, "similarity") == (ABOVE if cosine else UNCLEAR)


def test_similarity_ignores_the_order_and_rotation_of_many_outputs():
    rng = np.random.default_rng(1)
    first = rng.normal(size=(24, UNITS))
    rotation = np.linalg.qr(rng.normal(size=(24, 24))).Q
    assert first_pair(diagnose(linear_run({"a": first, "b": rotation @ first})))["similarity"] == pytest.approx(1)


def test_reuse_and_activation_are_the_planted_shares():
    """The third task takes a quarter of its units from each earlier task, and half from idle ones."""
    heads = {"a": on_units(*range(8)), "b": on_units(*range(8, 16)), "c": on_units(0, 1, 8, 9, 20, 21, 22, 23)}
    layer = diagnose(linear_run(heads, n_examples=3000)).isel(layer=0, run=0)
    third = layer.sel(later_task="c")
    np.testing.assert_allclose(third["reused"].sel(task=["a", "b"]), 0.25, atol=0.02)
    np.testing.assert_allclose(third["reused_null"].sel(task=["a", "b"]), 8 / UNITS)
    assert third["activated"] == pytest.approx(0.5, abs=0.02)
    assert third["activated_null"] == pytest.approx(24 / UNITS)
    assert layer["activated"].sel(later_task="b") == pytest.approx(1)
    assert layer["reused"].sel(task="c").isnull().all()


def test_a_unit_counts_by_its_contribution_and_not_by_its_weight():
    scales = np.where(np.arange(UNITS) < 4, 1.0, 1e-4)
    pair = first_pair(diagnose(linear_run({"a": np.ones(UNITS), "b": np.ones(UNITS)}, scales=scales)))
    assert pair["reused"] == pytest.approx(1, abs=1e-3)
    assert pair["reused_null"] == pytest.approx(4 / UNITS)
    assert judge_measure(pair, "reused") == ABOVE
    assert judge_measure(pair, "activated") == BELOW


def test_unrelated_heads_seldom_get_a_verdict():
    rng = np.random.default_rng(0)
    verdicts = []
    for seed in range(40):
        heads = dict(zip("ab", rng.normal(size=(2, UNITS)) ** 3, strict=True))
        verdicts.append(judge_measure(first_pair(diagnose(linear_run(heads, seed, n_examples=60))), "reused").item())
    assert verdicts.count(UNCLEAR) >= 35  # At the stated rate of 5%, six verdicts have a probability of 1.4%.


def test_repetitions_decide_where_one_run_of_few_units_cannot():
    heads = {"a": np.eye(4)[0], "b": np.array([1, 0.2, 0, 0])}
    runs = [linear_run(heads, seed) for seed in range(3)]
    assert judge_measure(first_pair(diagnose(runs[0])), "reused") == UNCLEAR
    result = diagnose(runs)
    assert judge_measure(first_pair(result), "reused") == ABOVE
    assert pair_table(result)["re-used units"].item().endswith(f"against 0.25: {ABOVE}")


@pytest.mark.parametrize(("head", "claim"), [(on_units(0, 1), "are specialised"), (np.ones(UNITS), "not specialised")])
def test_the_report_says_whether_the_units_are_specialised(head, claim):
    (section,) = sections(diagnose(linear_run({"a": head, "b": on_units(2)})))
    assert claim in section.blocks[1]


def test_units_are_not_judged_by_a_probe_that_stands_in_for_the_head():
    run = linear_run({"a": on_units(0), "b": on_units(0)})
    del run["a/weight"]
    row = pair_table(diagnose(run)).iloc[0]
    assert row["re-used units"] == row["activated units"] == "not measured"
    assert row["similarity"].endswith(ABOVE)
