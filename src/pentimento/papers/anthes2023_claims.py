"""The claims of Anthes et al. (2023) as tests on the raw curves.

`runs` has `accuracy` by (run, curve, task, t), a `width` for each run, and the attribute `main_width`.
"""

import numpy as np
import xarray as xr
from scipy import stats

from pentimento.common.decomposition import DECOMPOSITION_CURVES, decompose_loss
from pentimento.common.intervals import half_width, interval, t_critical_value
from pentimento.common.verdicts import FAILS, HOLDS, UNDECIDED, combine_verdicts, judge_above, only_when
from pentimento.papers.claims import Claim, Estimate

ABOUT_HALF = (1 / 3, 2 / 3)
"""The range of shares that the paper's "about half" is taken to mean."""
SAME_ACCURACY = 0.03
"""Accuracies this close count as the same."""


def judge(runs: xr.Dataset) -> list[Claim]:
    """Judge every claim. Those about width use all runs, and the others those at the main width."""
    main = runs["accuracy"].isel(run=runs["width"].values == runs.attrs["main_width"])
    continual, procrustes, diagnostic = (compute_accuracy_losses(runs).sel(curve=name) for name in DECOMPOSITION_CURVES)
    parts = decompose_loss(continual, procrustes, diagnostic)
    losses = {
        "the loss of continual accuracy": continual,
        "the loss of Procrustes accuracy": procrustes,
        "the loss of diagnostic accuracy, which is true forgetting": diagnostic,
        "rigid misalignment": parts["rigid"],
        "deformation": parts["deformation"],
    }
    claims = [_judge_misalignment(main), _judge_half_of_gap(main), _judge_stays_above(main), _judge_onset(runs)]
    return claims + [_judge_shrinks(name, loss) for name, loss in losses.items()]


def compute_accuracy_losses(runs: xr.Dataset) -> xr.DataArray:
    """Compute Figure 1D's measure (run, curve): accuracy at t = 0 minus its mean over t > 0, averaged over tasks."""
    return _average_after_onset(runs["accuracy"].sel(t=0, drop=True) - runs["accuracy"])


def _average_after_onset(values: xr.DataArray) -> xr.DataArray:
    return values.sel(t=slice(1, None)).mean("t").mean("task")


def _judge_misalignment(accuracy: xr.DataArray) -> Claim:
    probe = accuracy.sel(curve="diagnostic", drop=True)
    gap = _average_after_onset(probe - accuracy.sel(curve="continual"))
    forgotten = _average_after_onset(probe.sel(t=0, drop=True) - probe)
    gap_at_onset = (probe - accuracy.sel(curve="continual")).sel(t=0).mean()
    value, low, high = interval(gap - forgotten)
    note = (
        f"Misalignment {gap.mean():.3f}, of which {gap_at_onset:.3f} is the probe's edge at onset; true "
        f"forgetting {forgotten.mean():.3f}."
    )
    statistic = (
        "(diagnostic − continual) minus the loss of diagnostic accuracy, over t > 0; its interval must lie above 0"
    )
    return Claim(
        "Misalignment is the largest part of the loss", statistic, value, low, high, judge_above(low, high), note
    )


def _judge_half_of_gap(accuracy: xr.DataArray) -> Claim:
    gains = accuracy - accuracy.sel(curve="continual", drop=True)
    closed = gains.sel(curve="procrustes", drop=True)
    gap = gains.sel(curve="diagnostic", drop=True)
    value, low, high = interval(_average_after_onset(closed) / _average_after_onset(gap))
    by_t = (closed.mean(["run", "task"]) / gap.mean(["run", "task"])).sel(t=slice(1, None))
    inside = (ABOUT_HALF[0] <= by_t) & (by_t <= ABOUT_HALF[1])
    verdict = HOLDS if ABOUT_HALF[0] <= low and high <= ABOUT_HALF[1] else UNDECIDED
    if high < ABOUT_HALF[0] or low > ABOUT_HALF[1]:
        verdict = only_when(f"t is {_format_numbers(by_t['t'][inside].values)}") if inside.any() else FAILS
    statistic = "(Procrustes − continual) / (diagnostic − continual), over t > 0; its interval must lie in 1/3 to 2/3"
    note = "By t, from 1: " + ", ".join(f"{share:.2f}" for share in by_t.values) + "."
    return Claim("Procrustes closes about half of the gap", statistic, value, low, high, verdict, note)


def _judge_stays_above(accuracy: xr.DataArray) -> Claim:
    probe = accuracy.sel(curve="diagnostic", drop=True)
    gain = (probe - probe.sel(t=-1, drop=True)).sel(t=slice(1, None)).mean("task")
    by_t = {int(t): interval(gain.sel(t=t)) for t in gain["t"]}
    steps_by_verdict: dict[str, list[int]] = {}
    for t, (_, low, high) in by_t.items():
        steps_by_verdict.setdefault(judge_above(low, high), []).append(t)
    verdict = combine_verdicts(
        {f"t is {_format_numbers(steps)}": verdict for verdict, steps in steps_by_verdict.items()}
    )
    statistic = (
        "diagnostic at t minus diagnostic at t = −1, at its weakest t; the interval must lie above 0 at every t > 0"
    )
    note = "Means by t, from 1: " + ", ".join(f"{mean:.3f}" for mean, _, _ in by_t.values()) + "."
    weakest = min(by_t.values(), key=lambda bounds: bounds[1])
    return Claim("Diagnostic accuracy stays above its value just before learning", statistic, *weakest, verdict, note)


def _judge_onset(runs: xr.Dataset) -> Claim:
    onset = runs["accuracy"].sel(curve="continual", t=0).mean("task")
    means = onset.groupby("width").mean()
    at_main_width = onset.values[runs["width"].values == runs.attrs["main_width"]]
    uncertainty = half_width(at_main_width) * np.sqrt(2 * len(at_main_width))  # Of the difference of two single runs.

    # Test all widths, and then again with the narrowest ones left out, one by one.
    verdicts = {}
    for width in means["width"].values[:-1]:
        margin = SAME_ACCURACY - np.ptp(means.sel(width=slice(width, None)).values)
        verdicts[f"the width is {width} or more"] = judge_above(margin - uncertainty, margin + uncertainty)
    verdict = next(iter(verdicts.values()))
    not_failing = [condition for condition in verdicts if verdicts[condition] != FAILS]
    if verdict == FAILS and not_failing:
        widest_condition = not_failing[0]
        verdict = combine_verdicts({widest_condition: verdicts[widest_condition], "it is less": FAILS})
    statistic = (
        f"change in onset accuracy for each doubling of width; the widths' means must lie within {SAME_ACCURACY}"
    )
    return Claim("Width leaves onset accuracy alone", statistic, *_fit_slope(onset), verdict, _describe_by_width(onset))


def _judge_shrinks(name: str, loss: xr.DataArray) -> Claim:
    value, low, high = _fit_slope(loss)
    statistic = "change for each doubling of width, by least squares over runs; its interval must lie below 0"
    return Claim(
        f"Width shrinks {name}", statistic, value, low, high, judge_above(-high, -low), _describe_by_width(loss)
    )


def _fit_slope(values: xr.DataArray) -> Estimate:
    """Estimate the change for each doubling of width."""
    line = stats.linregress(np.log2(values["width"].values), values.values)
    half = line.stderr * t_critical_value(values.size - 2)
    return float(line.slope), float(line.slope - half), float(line.slope + half)


def _describe_by_width(values: xr.DataArray) -> str:
    means = values.groupby("width").mean().to_series()
    return "By width: " + ", ".join(f"{mean:.3f} at {width}" for width, mean in means.items()) + "."


def _format_numbers(values: "np.ndarray | list[int]") -> str:
    numbers = [int(value) for value in values]
    is_range = len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1))
    return f"{numbers[0]} to {numbers[-1]}" if is_range else ", ".join(map(str, numbers))
