"""The claims of Lee et al. about teacher and student, each tested in every set-up.

A statistic is computed for each seed, and a claim holds where the whole 95% interval of its mean is above
the bar. Where the paper says "monotonically", the bar for a rank correlation is 0.8; otherwise it is 0.
"""

from itertools import product

import numpy as np
import xarray as xr
from scipy import stats

from pentimento.common.intervals import interval
from pentimento.common.verdicts import combine_verdicts, judge_above
from pentimento.papers.claims import Claim, ClaimTest, Estimate
from pentimento.papers.lee2022.runs import FIG_5, FIG_7A

_ERROR_FLOOR = 1e-12  # Smaller errors are at the limit of what the solver resolves, and count as equal.
_MIDDLE_SIMILARITIES = slice(0.25, 0.75)
_SPECIALISED_SHARE = 0.9  # Units that hold this much of the importance have specialised.


def compute_trend(values: xr.DataArray, axis: str = "similarity") -> xr.DataArray:
    """Compute Spearman's correlation with `axis`; 0 where the values are constant."""
    ranks = values.copy(data=stats.rankdata(values, axis=values.get_axis_num(axis)))
    return xr.corr(ranks, values[axis].copy(data=stats.rankdata(values[axis])), axis).fillna(0)


def compute_hump(values: xr.DataArray) -> xr.DataArray:
    """Compute the value at the worst inner similarity, less that at the worse end."""
    return _select_inner(values).max("similarity") - _select_ends(values).max("similarity")


def _select_inner(values: xr.DataArray) -> xr.DataArray:
    return values.isel(similarity=slice(1, -1))


def _select_ends(values: xr.DataArray) -> xr.DataArray:
    return values.isel(similarity=[0, -1])


def _get_plain(runs: xr.Dataset, measure: str) -> xr.DataArray:
    return runs.plain.sel(measure=measure, drop=True)


def _log_error(values: xr.DataArray, measure: str = "first error") -> xr.DataArray:
    return xr.apply_ufunc(np.log10, values.sel(measure=measure, drop=True).clip(min=_ERROR_FLOOR))


def _estimate_relative_hump(values: xr.DataArray) -> Estimate:
    return interval(compute_hump(values) / abs(values).max("similarity"))


def _get_matching_plain(runs: xr.Dataset) -> xr.DataArray:
    """Return the plain runs of the seeds that also had remedies."""
    return runs.plain.sel(seed=runs.remedy_seed).drop_vars("seed")


def _estimate_decile_trend(runs: xr.Dataset) -> Estimate:
    """Estimate the lowest trend among the nine deciles, with a bootstrap interval over seeds."""
    overlap = _get_plain(runs, "importance overlap").drop_vars("seed")
    seeds = overlap.sizes["seed"]
    draws = np.vstack([np.arange(seeds), np.random.default_rng(0).integers(seeds, size=(1000, seeds))])
    samples = overlap.isel(seed=xr.DataArray(draws, dims=("draw", "member")))
    lowest = compute_trend(samples.quantile(np.arange(1, 10) / 10, "member", skipna=False)).min("quantile").values
    return float(lowest[0]), float(np.quantile(lowest[1:], 0.025)), float(np.quantile(lowest[1:], 0.975))


def _estimate_collapse(runs: xr.Dataset) -> Estimate:
    """Estimate how much of the spread over similarities strong EWC removes. The paper excepts V = 1."""
    with_ewc = _log_error(runs.ewc.isel(level=FIG_5)).isel(similarity=slice(-1))
    without_ewc = _log_error(_get_matching_plain(runs)).isel(similarity=slice(-1))
    return interval(1 - with_ewc.std("similarity") / without_ewc.std("similarity"))


def _estimate_dissimilar_first(runs: xr.Dataset) -> Estimate:
    """Estimate the trend in the share of forgetting left. Its mean over log λ is like the λ that halves it."""
    left = (runs.ewc / _get_matching_plain(runs)).sel(measure="forgetting").isel(similarity=slice(-1))
    return interval(compute_trend(left.clip(0, 1).mean("level")))


def _log_error_with_replay(runs: xr.Dataset, measure: str = "first error") -> xr.DataArray:
    return _log_error(runs.replay.sel(replay_period=1), measure)


def _compute_ewc_lead(runs: xr.Dataset) -> xr.DataArray:
    """Compute by how many decades EWC at the figure's λ beats replay at T = 1."""
    return _log_error_with_replay(runs) - _log_error(runs.ewc.isel(level=FIG_7A))


def _estimate_ewc_lead_where_replay_is_worst(runs: xr.Dataset) -> Estimate:
    return interval(
        _select_inner(_compute_ewc_lead(runs)).isel(_select_inner(_log_error_with_replay(runs)).argmax(["similarity"]))
    )


def _compute_restart_lead(runs: xr.Dataset, measure: str = "first error") -> xr.DataArray:
    """Compute by how many decades re-initialising beats carrying on, both with replay at T = 1."""
    return _log_error_with_replay(runs, measure) - _log_error(runs.restart, measure)


def _estimate_misaligned_share(runs: xr.Dataset) -> Estimate:
    peak = _get_plain(runs, "forgetting").argmax(["similarity"])
    return interval((_get_plain(runs, "misalignment") / _get_plain(runs, "forgetting")).isel(peak))


_HUMP_STATISTIC = "forgetting at the worst inner V minus that at the worse end, over the largest"
_TESTS = (
    ClaimTest(
        "Fig. 1b: middling similarity is worst, 10,000 steps after the switch",
        _HUMP_STATISTIC,
        0,
        lambda runs: _estimate_relative_hump(_get_plain(runs, "forgetting soon")),
    ),
    ClaimTest(
        "Middling similarity is worst at the end of training",
        _HUMP_STATISTIC,
        0,
        lambda runs: _estimate_relative_hump(_get_plain(runs, "forgetting")),
    ),
    ClaimTest(
        "Fig. 3a-c: one unit specialises and the other stays idle",
        "share of importance in the top unit at the switch",
        _SPECIALISED_SHARE,
        lambda runs: interval(_get_plain(runs, "concentration").isel(similarity=0)),
    ),
    ClaimTest(
        "Fig. 3d: the specialised unit moves faster as similarity rises",
        "rank correlation of V with its |ΔQ| after 10,000 steps",
        0.8,
        lambda runs: interval(compute_trend(_get_plain(runs, "specialised movement soon"))),
    ),
    ClaimTest(
        "Fig. 3e: the spare unit moves more slowly as similarity rises",
        "rank correlation of −V with its ΔQ, once 90% of its growth at V = 0 is done",
        0.8,
        lambda runs: interval(-compute_trend(_get_plain(runs, "spare activation"))),
    ),
    ClaimTest(
        "Beyond Fig. 3e: it does so already in the first 10,000 steps",
        "rank correlation of −V with its |ΔQ| then",
        0.8,
        lambda runs: interval(-compute_trend(_get_plain(runs, "spare movement soon"))),
    ),
    ClaimTest(
        "Fig. 3f: the cost of re-use falls with similarity",
        "rank correlation of −V with eq. 3",
        0.8,
        lambda runs: interval(-compute_trend(_get_plain(runs, "reuse cost"))),
    ),
    ClaimTest(
        "Fig. 3g: I¹·I² rises with similarity",
        "rank correlation with V",
        0,
        lambda runs: interval(compute_trend(_get_plain(runs, "importance overlap"))),
    ),
    ClaimTest(
        "I¹·I² rises with similarity in every decile", "lowest rank correlation with V", 0, _estimate_decile_trend
    ),
    ClaimTest(
        "Fig. 5: strong EWC collapses the curves",
        "share of the spread of log error over V < 1 that λ = 10,000 removes",
        0.5,
        _estimate_collapse,
    ),
    ClaimTest(
        "Fig. 5: EWC reaches dissimilar tasks first",
        "rank correlation of V < 1 with the share of forgetting left, averaged over log λ",
        0,
        _estimate_dissimilar_first,
    ),
    ClaimTest(
        "Fig. 6: more frequent replay forgets less",
        "rank correlation of T with log error, averaged over V",
        0,
        lambda runs: interval(compute_trend(_log_error(runs.replay).mean("similarity"), "replay_period")),
    ),
    ClaimTest(
        "Fig. 6: replay leaves middling similarity worst",
        "decades of error at the worst inner V above the worse end, at T = 1",
        0,
        lambda runs: interval(compute_hump(_log_error_with_replay(runs))),
    ),
    ClaimTest(
        "Fig. 7a: EWC beats replay at middling similarity",
        "decades by which λ = 1,000 beats T = 1, at the inner V that is worst for replay",
        0,
        _estimate_ewc_lead_where_replay_is_worst,
    ),
    ClaimTest(
        "Fig. 7a: replay beats EWC at both extremes",
        "decades by which T = 1 beats λ = 1,000, at the closer of V = 0 and 1",
        0,
        lambda runs: interval(-_select_ends(_compute_ewc_lead(runs)).max("similarity")),
    ),
    ClaimTest(
        "Fig. 7b: catastrophic slowing; re-initialising beats replay alone at middling similarity",
        "decades of the first task's error gained, averaged over V = 0.3 to 0.7",
        0,
        lambda runs: interval(_compute_restart_lead(runs).sel(similarity=_MIDDLE_SIMILARITIES).mean("similarity")),
    ),
    ClaimTest(
        "Fig. 16: re-initialising there is also better for the second task",
        "decades of the second task's error gained, averaged over V = 0.3 to 0.7",
        0,
        lambda runs: interval(
            _compute_restart_lead(runs, "second error").sel(similarity=_MIDDLE_SIMILARITIES).mean("similarity")
        ),
    ),
    ClaimTest(
        "Fig. 7b: re-initialising is worse at both extremes",
        "decades of the first task's error lost, at the closer of V = 0 and 1",
        0,
        lambda runs: interval(-_select_ends(_compute_restart_lead(runs)).max("similarity")),
    ),
    ClaimTest(
        "Fig. 17: early transfer rises with similarity",
        "rank correlation of V with transfer after 10,000 steps",
        0,
        lambda runs: interval(compute_trend(_get_plain(runs, "transfer soon"))),
    ),
    ClaimTest(
        "Both papers: most of the hump is misalignment",
        "misalignment's share of forgetting at the worst V",
        0.5,
        _estimate_misaligned_share,
    ),
)


def judge(runs: xr.Dataset) -> tuple[xr.Dataset, list[Claim]]:
    """Run every test in every set-up, and give a claim for each, whose value is that of the first set-up."""
    setups = runs.setup.values.tolist()
    estimates = np.array([[test.estimate(runs.sel(setup=setup)) for setup in setups] for test in _TESTS])
    claims = []
    for test, test_estimates in zip(_TESTS, estimates, strict=True):
        statistic = f"{test.statistic}; above {test.threshold}"
        claims.append(test.judge_all(setups, test_estimates, statistic, number_format=".2f"))

    # These have set-ups of their own. They go after the first claim about Fig. 7b, and after that about Fig. 3a-c.
    claims.insert(16, _judge_slowing(runs.slowing_default, "their default heads"))
    claims.insert(17, _judge_slowing(runs.slowing_drawn, "any heads"))
    claims.insert(3, _judge_specialisation(runs.concentration))
    coordinates = {"test": [test.claim for test in _TESTS], "setup": setups, "bound": ["value", "low", "high"]}
    return xr.Dataset({"estimate": (list(coordinates), estimates)}, coordinates), claims


def _judge_slowing(runs: xr.DataArray, start: str) -> Claim:
    lead = _log_error(runs.sel(reinitialise=False)) - _log_error(runs.sel(reinitialise=True))
    value, low, high = interval(lead.sel(similarity=_MIDDLE_SIMILARITIES).mean("similarity"))
    return Claim(
        f"Fig. 7b in the authors' set-up at the length of Fig. 3, from {start}",
        "decades of the first task's error gained, averaged over V = 0.3 to 0.7; above 0",
        value,
        low,
        high,
        judge_above(low, high),
    )


def _judge_specialisation(concentration: xr.DataArray) -> Claim:
    """Judge Appendix B. The value is that of the worst case. An activation and width pass if they do at every noise."""
    estimates = []
    verdicts = {}
    for activation, width in product(concentration.activation.values, concentration.width.values):
        case = concentration.sel(activation=activation, width=width)
        estimates_by_noise = [interval(case.sel(noise=noise)) for noise in case.noise]
        estimates += estimates_by_noise
        _, low, high = np.min(estimates_by_noise, axis=0)
        verdicts[f"it is {activation} with {width} units"] = judge_above(low, high, _SPECIALISED_SHARE)

    ranges = []
    for activation in concentration.activation.values:
        means = concentration.sel(activation=activation).mean("remedy_seed").values
        ranges.append(f"{activation}: {means.min():.2f} to {means.max():.2f}")
    return Claim(
        "Appendix B: the student specialises whatever the activation, width or noise",
        f"share of importance in the top M units, worst of {len(estimates)} cases; above {_SPECIALISED_SHARE}",
        *min(estimates),
        combine_verdicts(verdicts),
        f"Range over widths (student:teacher) and noise. {'; '.join(ranges)}.",
    )
