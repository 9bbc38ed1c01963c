"""The teacher-student half of the reproduction: a small whole run, and its tests on planted data."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from scipy import stats

from pentimento.common.errors import InputError
from pentimento.common.report.kinds import figures
from pentimento.common.results import get_warnings, load_result, save_result
from pentimento.papers import lee2022
from pentimento.papers.lee2022 import runs
from pentimento.papers.lee2022.theory_claims import compute_hump, compute_trend, judge
from pentimento.theory.simulate import simulate

SHORT = {
    "brisk": replace(runs.SETUPS["set up as stated"], lr=1.0, time=60),
    "brisker": replace(runs.SETUPS["set up as stated"], lr=1.5, time=50, fisher="empirical"),
}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lee2022")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lee2022, "FASHION_MNIST", folder / "absent")
        patch.setattr(runs, "SETUPS", SHORT)
        patch.setattr(runs, "WIDTHS", [(2, 1)])
        patch.setitem(runs.PRESETS, "quick", runs.Seeds(plain=3, remedies=2, marks=1))
        save_result(lee2022.reproduce(preset="quick", workers=1), folder / "result.nc")
    return load_result(folder / "result.nc")


def verdicts(result, start):
    return [claim.verdict for claim in judge(result)[1] if claim.claim.startswith(start)]


def test_the_report_has_every_figure_and_says_what_is_missing(result):
    numbers = ["1b", "3abc", "3de", "3fg", 5, 6, "7a", "7b", *range(9, 18)]
    assert {"joined", *(f"fig{number}" for number in numbers)} <= set(figures(result))
    assert "dataset-fashion-mnist" in get_warnings(result)[0]
    assert np.isfinite(result.claim_value).all()


def test_results_are_filed_under_the_settings_that_made_them(result):
    experiment = replace(SHORT["brisker"], similarity=0.4, ewc=2e3)
    error = simulate(experiment, seeds=[runs.FIRST_SEED, runs.FIRST_SEED + 1]).error.sel(task=1).isel(time=-1).squeeze()
    setup = result.sel(setup="brisker")
    filed = setup.ewc.sel(measure="first error", similarity=0.4).isel(level=list(setup.strength).index(2e3))
    np.testing.assert_allclose(filed, error, rtol=1e-5)
    curve = setup.ewc_curves.sel(engine="ode", curve="first error", drawn_similarity=0.4)
    assert curve[list(setup.drawn_strength).index(2e3)].dropna("step")[-1] == pytest.approx(error[0].item(), rel=1e-5)


def test_verdicts_follow_the_data(result):
    planted, V = result.copy(deep=True), result.similarity
    planted.plain.loc[{"measure": "forgetting soon"}] = V * (1 - V)
    planted.plain.loc[{"measure": "forgetting"}] = V
    planted.plain.loc[{"measure": "reuse cost", "setup": "brisk"}] = V
    assert verdicts(planted, ("Fig. 1b", "Middling", "Fig. 3f")) == [
        "holds",
        "does not hold",
        "holds only when brisker",
    ]


def test_statistics():
    values = xr.DataArray([[1, 4, 2, 2, 3], [5, 4, 3, 2, 1], [1] * 5], {"seed": range(3), "similarity": range(5)})
    np.testing.assert_array_equal(compute_hump(values), [1, -1, 0])
    np.testing.assert_allclose(compute_trend(values), [stats.spearmanr(range(5), values[0])[0], -1, 0])


def test_an_unknown_preset():
    with pytest.raises(InputError, match="'paper' or 'quick'"):
        lee2022.reproduce(preset="fast")
