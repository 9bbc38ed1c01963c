"""The report on optimised schedules of replay and learning rate."""

from itertools import product

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from pentimento.common.report import Block, CollapsedTable, Plot, Report, Section, format_percent, format_setting
from pentimento.common.report.style import BLUE, GREY, ORANGE, VERMILION, make_panels, percent_format
from pentimento.common.results import get_settings
from pentimento.theory.report.advice import advise_on_schedule
from pentimento.theory.report.simulation import ERROR_FLOOR, add_similarity_colourbar

_HUMP_RATIO = 1.5  # An inner similarity makes a hump if it has this many times the worse end's error.
_MIN_REPLAY_SHARE = 1e-3  # A schedule with less is said not to replay.
_LATE_REPLAY_TIME = 0.55  # Replay is late if its mean time, from 0 to 1, is clearly past the middle.
_LOWERED_LR_RATIO = 0.9  # The rate counts as lowered if it ends below this share of its peak.
_SHARE_COLUMNS = {"replayed": "examples replayed", "replayed_learning": "learning replayed"}
_ERRORS_CAPTION = (
    "The final error, averaged over tasks. Lines show the ODE, and crosses show SGD from the same initialisation. "
    "'Best period' replays at a fixed period with the experiment's learning rate. 'Best constant' may use another "
    "learning rate, but keeps that rate and its share of replay constant."
)
_REUSE = (
    "To run one of these schedules again, pass it from the --json output to Experiment(schedule=...). Its start times "
    "count from the beginning of the run, so keep the tasks' lengths as they are."
)
_TUNED = (
    "Each schedule is tuned to the initial weights of its own seed, and from other weights it may be no better than "
    "a fixed period. The table gives final errors."
)


class Schedule(Report):
    """The report of `optimise`."""

    title = "Optimised schedules of replay and learning rate"
    headline = ("final_error", "replayed", "replayed_learning")

    def answer(self) -> list[str]:
        """Say how much the schedule helps, whether intermediate similarity is still worst, and what its shape is."""
        errors = compute_typical_errors(self.result).sortby("similarity")
        sentences = _describe_gains(self.result, errors)
        if self.result.sizes["similarity"] > 2:
            sentences.append(_describe_hump(errors.sel(plan="optimised", engine="ode")))
        return [*sentences, _describe_shapes(self.result), _TUNED]

    def terminal_tables(self) -> list[pd.DataFrame]:
        if self.result.sizes["similarity"] * self.result.sizes["seed"] > 1:
            return [build_summary_table(self.result)]
        pieces = _format_pieces(self.result).drop(columns=["similarity", "seed"])
        return [build_summary_table(self.result), pieces]

    def sections(self) -> list[Section]:
        result = self.result
        schedules_caption = f"The optimised schedules of seed {int(result.seed[0])}."
        schedules_plot = Plot("schedules", _plot_schedules(result), schedules_caption)
        errors_plot = Plot("errors", _plot_errors(result), _ERRORS_CAPTION)
        pieces = _format_pieces(result)
        return [
            Section("Final error of each schedule", [errors_plot, build_summary_table(result)]),
            Section("The schedules", [schedules_plot, CollapsedTable("Every piece", pieces), _REUSE]),
        ]

    def next_steps(self) -> list[Block]:
        return [advise_on_schedule(self.result)]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"records": build_pieces_table(self.result)}

    def record(self) -> dict[str, object]:
        """Make a record for each similarity and seed. Its `schedule` can be given to an experiment as it is."""
        result = self.result
        records = []
        for similarity, seed in product(result.similarity.values.tolist(), result.seed.values.tolist()):
            run = result.sel(similarity=similarity, seed=seed)
            pieces = zip(run.start.values, run.lr.values, run.mix.values, strict=True)
            record = {
                "similarity": similarity,
                "seed": seed,
                "schedule": [{"start": start, "lr": lr, "mix": mix} for start, lr, mix in pieces],
                "final_error": run.final_error.mean("task", skipna=False).to_pandas().to_dict(),
            }
            record |= {name: run[name].to_series().to_dict() for name in _SHARE_COLUMNS if name in run}
            record["period"] = int(run.period) or None
            records.append(record)
        return {"runs": records}


def compute_typical_errors(result: xr.Dataset) -> xr.DataArray:
    """Compute the mean error over tasks (similarity, plan, engine), as a geometric mean over seeds."""
    errors = result.final_error.mean("task", skipna=False).clip(ERROR_FLOOR)
    return 10 ** xr.apply_ufunc(np.log10, errors).mean("seed", skipna=False)


def build_summary_table(result: xr.Dataset) -> pd.DataFrame:
    """Make a row for each similarity, with every plan's error by the ODE, and two plans' errors by SGD."""
    errors = compute_typical_errors(result)
    table = errors.sel(engine="ode").to_pandas()
    for plan in ("best period", "optimised"):
        table[f"{plan}, SGD"] = errors.sel(plan=plan, engine="sgd")
    table = table.map(lambda error: "–" if np.isnan(error) else f"{error:.1e}").rename(index=format_setting)
    for name, column in _SHARE_COLUMNS.items():
        if name in result:
            table[column] = [format_percent(value) for value in result[name].sel(plan="optimised").mean("seed").values]
    return table.reset_index()


def build_pieces_table(result: xr.Dataset) -> pd.DataFrame:
    """Make a row for each piece of each schedule."""
    shares = {f"share of task {task}": result.mix.sel(task=task, drop=True) for task in result.task.values}
    table = xr.Dataset({"lr": result.lr} | shares).to_dataframe(["similarity", "seed", "piece"]).reset_index()
    return table[["similarity", "seed", "start", "end", "lr", *shares]]


def _format_pieces(result: xr.Dataset) -> pd.DataFrame:
    pieces = build_pieces_table(result)
    return pieces.assign(**{name: pieces[name].map(format_percent) for name in pieces if name.startswith("share")})


def _describe_gains(result: xr.Dataset, errors: xr.DataArray) -> list[str]:
    settings = get_settings(result)
    gains = errors / errors.sel(plan="optimised", drop=True)
    over_period = _format_ratios(gains.sel(plan="best period", engine="ode"))
    over_constant = _format_ratios(gains.sel(plan="best constant", engine="ode"))
    sentences = [
        f"The optimised schedule reduces the final error by a factor of {over_period} compared with the best fixed "
        f"replay period, and by a factor of {over_constant} compared with the best constant learning rate and replay.",
        f"Replay was limited to {format_percent(settings['budget'])} of the {settings.get('budget_of', 'examples')}, "
        f"and the learning rate to {settings['max_lr']:g}.",
    ]
    if "replayed_learning" in result:  # A stored result may lack it.
        optimised = result.sel(plan="optimised")
        of_examples = format_percent(float(optimised.replayed.max()))
        of_learning = format_percent(float(optimised.replayed_learning.max()))
        sentences[-1] += (
            f" The schedules replay up to {of_examples} of their examples, or {of_learning} of the learning, which "
            "weights each example by its learning rate."
        )
    sgd_gains = gains.sel(plan="best period", engine="sgd")
    if sgd_gains.notnull().all():
        sgd_factors = _format_ratios(sgd_gains)
        sentences.append(f"In one run of SGD from each seed, the factor over the best fixed period is {sgd_factors}.")
    elif result.final_error.sel(engine="sgd").notnull().any():
        sentences.append("With SGD, some schedules diverged. A larger dim or a lower max_lr may keep them stable.")
    return sentences


def _describe_hump(errors: xr.DataArray) -> str:
    """Say whether a middling similarity is worst, given errors in order of similarity."""
    inner = errors[1:-1]
    ratio = float(inner.max() / errors[[0, -1]].max())
    if ratio > _HUMP_RATIO:
        worst = inner.idxmax().item()
        return (
            f"Intermediate similarity is still worst: the final error at {worst:g} is {_format_ratios(ratio)} times "
            "that at the worse of the two extremes."
        )
    return "No intermediate similarity has a clearly higher final error than both extremes."


def _describe_shapes(result: xr.Dataset) -> str:
    replays = result.replayed.sel(plan="optimised") > _MIN_REPLAY_SHARE
    replays_late = replays & (_compute_mean_replay_time(result) > _LATE_REPLAY_TIME)
    lowers_lr = result.lr[..., -1] < _LOWERED_LR_RATIO * result.lr.max("piece")
    if replays.size == 1:
        replay = "puts most of its replay late" if replays_late.all() else "does not save its replay for the end"
        rate = "lowers" if lowers_lr.all() else "does not lower"
        return f"The schedule {replay if replays.all() else 'uses no replay'}, and {rate} the learning rate at the end."
    return (
        f"Of the {replays.size} schedules, {int(replays.sum())} used replay, {int(replays_late.sum())} put most of it "
        f"late, and {int(lowers_lr.sum())} lowered the learning rate at the end."
    )


def _compute_replay_shares(result: xr.Dataset) -> xr.DataArray:
    return result.mix.where(result.task != result.current).sum("task")


def _compute_mean_replay_time(result: xr.Dataset) -> xr.DataArray:
    """Compute when the mean replayed example comes, from 0 at the first switch to 1 at the end."""
    midpoints = ((result.start + result.end) / 2 - result.start.min()) / (result.end.max() - result.start.min())
    amounts = _compute_replay_shares(result) * (result.end - result.start)
    return (amounts * midpoints).sum("piece") / amounts.sum("piece").clip(1e-300)


def _format_ratios(ratios: xr.DataArray | float) -> str:
    """Write the range of some ratios to two digits, or one number if its ends read the same."""
    ends = []
    for ratio in np.quantile(ratios, [0, 1]):
        two_digits = f"{ratio:.2g}"
        ends.append(two_digits if ratio < 10 else f"{float(two_digits):,.0f}")
    return " to ".join(dict.fromkeys(ends))


def _plot_errors(result: xr.Dataset) -> Figure:
    figure, (axis,) = make_panels(size=(6.0, 3.6))
    errors = compute_typical_errors(result).sortby("similarity")
    for plan, colour in zip(errors.plan.values, (GREY, BLUE, ORANGE, VERMILION), strict=True):
        axis.semilogy(errors.similarity, errors.sel(plan=plan, engine="ode"), ".-", color=colour, label=plan)
        axis.semilogy(errors.similarity, errors.sel(plan=plan, engine="sgd"), "x", color=colour)
    axis.set(xlabel="teacher similarity V", ylabel="final error")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _plot_schedules(result: xr.Dataset) -> Figure:
    figure, axes = make_panels(1, 2, (4.2, 3.2))
    colour = add_similarity_colourbar(figure, axes, result.similarity.values)
    edges = np.r_[result.start, result.end[-1]]
    quantities = {"share replayed": _compute_replay_shares(result), "learning rate": result.lr}
    for axis, (title, values) in zip(axes, quantities.items(), strict=True):
        for similarity in result.similarity.values:
            axis.stairs(values.sel(similarity=similarity)[0], edges, baseline=None, color=colour(similarity))
        axis.set(xlabel="time τ", ylabel=title, ylim=(-0.03 * float(values.max()), None))
    axes[0].yaxis.set_major_formatter(percent_format())
    return figure
