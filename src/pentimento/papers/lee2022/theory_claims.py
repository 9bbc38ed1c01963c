"""The claims of Lee et al. about teacher and student, each tested in every set-up.

A statistic is computed for each seed, and a claim holds where the whole 95% interval of its mean is above
the bar. Where the paper says "monotonically", the bar for a rank correlation is 0.8; otherwise it is 0.
"""

import numpy as np
import xarray as xr
from scipy import stats

from pentimento.common.intervals import interval
from pentimento.common.verdicts import above, over
from pentimento.papers.claims import Claim, Estimate, Test
from pentimento.papers.lee2022.runs import FIG_5, FIG_7A

_FLOOR = 1e-12  # Smaller errors are at the limit of what the solver resolves, and count as equal.
_MIDDLE = slice(0.25, 0.75)
_SPECIALISED = 0.9


def trend(values: xr.DataArray, axis: str = "similarity") -> xr.DataArray:
    """Spearman's correlation with `axis`; 0 where the values are constant."""
    ranks = values.copy(data=stats.rankdata(values, axis=values.get_axis_num(axis)))
    return xr.corr(ranks, values[axis].copy(data=stats.rankdata(values[axis])), axis).fillna(0)


def hump(values: xr.DataArray) -> xr.DataArray:
    """The value at the worst inner similarity, less that at the worse end."""
    return _inner(values).max("similarity") - _ends(values).max("similarity")


def _inner(values: xr.DataArray) -> xr.DataArray:
    return values.isel(similarity=slice(1, -1))


def _ends(values: xr.DataArray) -> xr.DataArray:
    return values.isel(similarity=[0, -1])


def _plain(runs: xr.Dataset, measure: str) -> xr.DataArray:
    return runs.plain.sel(measure=measure, drop=True)


def _log(values: xr.DataArray, measure: str = "first error") -> xr.DataArray:
    return xr.apply_ufunc(np.log10, values.sel(measure=measure, drop=True).clip(min=_FLOOR))


def _relative_hump(values: xr.DataArray) -> Estimate:
    return interval(hump(values) / abs(values).max("similarity"))


def _unremedied(runs: xr.Dataset) -> xr.DataArray:
    """The plain runs of the seeds that also had remedies."""
    return runs.plain.sel(seed=runs.remedy_seed).drop_vars("seed")


def _deciles(runs: xr.Dataset) -> Estimate:
    """The lowest trend among the nine deciles, with a bootstrap interval over seeds."""
    overlap = _plain(runs, "importance overlap").drop_vars("seed")
    seeds = overlap.sizes["seed"]
    draws = np.vstack([np.arange(seeds), np.random.default_rng(0).integers(seeds, size=(1000, seeds))])
    samples = overlap.isel(seed=xr.DataArray(draws, dims=("draw", "member")))
    lowest = trend(samples.quantile(np.arange(1, 10) / 10, "member", skipna=False)).min("quantile").values
    return float(lowest[0]), float(np.quantile(lowest[1:], 0.025)), float(np.quantile(lowest[1:], 0.975))


def _collapse(runs: xr.Dataset) -> Estimate:
    """The paper excepts V = 1."""
    strong, none = (_log(each).isel(similarity=slice(-1)) for each in (runs.ewc.isel(level=FIG_5), _unremedied(runs)))
    return interval(1 - strong.std("similarity") / none.std("similarity"))


def _dissimilar_first(runs: xr.Dataset) -> Estimate:
    """The share of forgetting left, averaged over log λ, is a smooth form of the λ that halves it."""
    left = (runs.ewc / _unremedied(runs)).sel(measure="forgetting").isel(similarity=slice(-1))
    return interval(trend(left.clip(0, 1).mean("level")))


def _replay(runs: xr.Dataset, measure: str = "first error") -> xr.DataArray:
    return _log(runs.replay.sel(replay_period=1), measure)


def _ewc_lead(runs: xr.Dataset) -> xr.DataArray:
    """By how many decades EWC at the figure's λ beats replay at T = 1."""
    return _replay(runs) - _log(runs.ewc.isel(level=FIG_7A))


def _ewc_where_replay_is_worst(runs: xr.Dataset) -> Estimate:
    return interval(_inner(_ewc_lead(runs)).isel(_inner(_replay(runs)).argmax(["similarity"])))


def _restart_lead(runs: xr.Dataset, measure: str = "first error") -> xr.DataArray:
    """By how many decades re-initialising beats carrying on, both with replay at T = 1."""
    return _replay(runs, measure) - _log(runs.restart, measure)


def _misaligned_share(runs: xr.Dataset) -> Estimate:
    peak = _plain(runs, "forgetting").argmax(["similarity"])
    return interval((_plain(runs, "misalignment") / _plain(runs, "forgetting")).isel(peak))


_HUMP = "forgetting at the worst inner V minus that at the worse end, over the largest"
_TESTS = (
    Test("Fig. 1b: middling similarity is worst, 10,000 steps after the switch",
         _HUMP, 0, lambda runs: _relative_hump(_plain(runs, "forgetting soon"))),
    Test("Middling similarity is worst at the end of training",
         _HUMP, 0, lambda runs: _relative_hump(_plain(runs, "forgetting"))),
    Test("Fig. 3a-c: one unit specialises and the other stays idle",
         "share of importance in the top unit at the switch", _SPECIALISED,
         lambda runs: interval(_plain(runs, "concentration").isel(similarity=0))),
    Test("Fig. 3d: the specialised unit moves faster as similarity rises",
         "rank correlation of V with its |ΔQ| after 10,000 steps", 0.8,
         lambda runs: interval(trend(_plain(runs, "specialised movement soon")))),
    Test("Fig. 3e: the spare unit moves more slowly as similarity rises",
         "rank correlation of −V with its ΔQ, once 90% of its growth at V = 0 is done", 0.8,
         lambda runs: interval(-trend(_plain(runs, "spare activation")))),
    Test("Beyond Fig. 3e: it does so already in the first 10,000 steps",
         "rank correlation of −V with its |ΔQ| then", 0.8,
         lambda runs: interval(-trend(_plain(runs, "spare movement soon")))),
    Test("Fig. 3f: the cost of re-use falls with similarity",
         "rank correlation of −V with eq. 3", 0.8, lambda runs: interval(-trend(_plain(runs, "reuse cost")))),
    Test("Fig. 3g: I¹·I² rises with similarity",
         "rank correlation with V", 0, lambda runs: interval(trend(_plain(runs, "importance overlap")))),
    Test("I¹·I² rises with similarity in every decile",
         "lowest rank correlation with V", 0, _deciles),
    Test("Fig. 5: strong EWC collapses the curves",
         "share of the spread of log error over V < 1 that λ = 10,000 removes", 0.5, _collapse),
    Test("Fig. 5: EWC reaches dissimilar tasks first",
         "rank correlation of V < 1 with the share of forgetting left, averaged over log λ", 0, _dissimilar_first),
    Test("Fig. 6: more frequent replay forgets less",
         "rank correlation of T with log error, averaged over V", 0,
         lambda runs: interval(trend(_log(runs.replay).mean("similarity"), "replay_period"))),
    Test("Fig. 6: replay leaves middling similarity worst",
         "decades of error at the worst inner V above the worse end, at T = 1", 0,
         lambda runs: interval(hump(_replay(runs)))),
    Test("Fig. 7a: EWC beats replay at middling similarity",
         "decades by which λ = 1,000 beats T = 1, at the inner V that is worst for replay", 0,
         _ewc_where_replay_is_worst),
    Test("Fig. 7a: replay beats EWC at both extremes",
         "decades by which T = 1 beats λ = 1,000, at the closer of V = 0 and 1", 0,
         lambda runs: interval(-_ends(_ewc_lead(runs)).max("similarity"))),
    Test("Fig. 7b: catastrophic slowing; re-initialising beats replay alone at middling similarity",
         "decades of the first task's error gained, averaged over V = 0.3 to 0.7", 0,
         lambda runs: interval(_restart_lead(runs).sel(similarity=_MIDDLE).mean("similarity"))),
    Test("Fig. 16: re-initialising there is also better for the second task",
         "decades of the second task's error gained, averaged over V = 0.3 to 0.7", 0,
         lambda runs: interval(_restart_lead(runs, "second error").sel(similarity=_MIDDLE).mean("similarity"))),
    Test("Fig. 7b: re-initialising is worse at both extremes",
         "decades of the first task's error lost, at the closer of V = 0 and 1", 0,
         lambda runs: interval(-_ends(_restart_lead(runs)).max("similarity"))),
    Test("Fig. 17: early transfer rises with similarity",
         "rank correlation of V with transfer after 10,000 steps", 0,
         lambda runs: interval(trend(_plain(runs, "transfer soon")))),
    Test("Both papers: most of the hump is misalignment",
         "misalignment's share of forgetting at the worst V", 0.5, _misaligned_share),
)  # fmt: skip


def judge(runs: xr.Dataset) -> tuple[xr.Dataset, list[Claim]]:
    """Every test in every set-up, and a claim for each, whose value is that of the first set-up."""
    setups = runs.setup.values.tolist()
    estimates = np.array([[test.estimate(runs.sel(setup=setup)) for setup in setups] for test in _TESTS])
    both = zip(_TESTS, estimates, strict=True)
    claims = [test.judged(setups, found, f"{test.statistic}; above {test.bar}", ".2f", ", or ") for test, found in both]
    claims[16:16] = _slowing(runs.slowing_default, "their default heads"), _slowing(runs.slowing_drawn, "any heads")
    claims.insert(3, _always_specialises(runs.concentration))
    coordinates = {"test": [test.claim for test in _TESTS], "setup": setups, "bound": ["value", "low", "high"]}
    return xr.Dataset({"estimate": (list(coordinates), estimates)}, coordinates), claims


def _slowing(runs: xr.DataArray, start: str) -> Claim:
    lead = _log(runs.sel(reinitialise=False)) - _log(runs.sel(reinitialise=True))
    found = interval(lead.sel(similarity=_MIDDLE).mean("similarity"))
    return Claim(
        f"Fig. 7b in the authors' set-up at the length of Fig. 3, from {start}",
        "decades of the first task's error gained, averaged over V = 0.3 to 0.7; above 0",
        *found,
        above(*found[1:]),
    )


def _always_specialises(concentration: xr.DataArray) -> Claim:
    """The value is that of the worst case. An activation and width pass if they do at every noise."""
    estimates, holds = [], {}
    for activation in concentration.activation.values:
        for width in concentration.width.values:
            case = concentration.sel(activation=activation, width=width)
            found = [interval(case.sel(noise=noise)) for noise in case.noise]
            estimates += found
            _, low, high = np.min(found, axis=0)
            holds[f"it is {activation} with {width} units"] = above(low, high, _SPECIALISED)
    means = concentration.mean("remedy_seed")
    spans = (
        f"{name}: {values.min():.2f} to {values.max():.2f}"
        for name, values in zip(means.activation.values, means.transpose("activation", ...).values, strict=True)
    )
    return Claim(
        "Appendix B: the student specialises whatever the activation, width or noise",
        f"share of importance in the top M units, worst of {len(estimates)} cases; above {_SPECIALISED}",
        *min(estimates),
        over(holds),
        f"Range over widths (student:teacher) and noise. {'; '.join(spans)}.",
    )
