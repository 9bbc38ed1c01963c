"""The report on optimised schedules of replay and learning rate."""

from itertools import product

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from pentimento.common.report import Block, Folded, Plot, Report, Section, share, typed
from pentimento.common.report.style import BLUE, GREY, ORANGE, VERMILION, panels, percent_format
from pentimento.common.results import settings_of
from pentimento.theory.report.simulation import FLOOR, similarity_colours

_HUMP = 1.5  # How many times the worse end's error an inner similarity's must be.
_SHARES = {"replayed": "replayed", "replayed_learning": "of the learning"}
_ERRORS = (
    "The mean of the tasks' final errors. Lines are the ODE, and crosses are SGD from the same start. The best period "
    "keeps the experiment's rate. The best constant plan may choose another, but changes neither it nor its mix."
)


class Schedule(Report):
    title = "The best way to learn"
    headline = ("final_error", "replayed", "replayed_learning")

    def answer(self) -> list[str]:
        """By how much the schedule wins, whether a hump is left, and what shape it has."""
        result = self.result
        errors, settings = typical(result).sortby("similarity"), settings_of(result)
        gains = errors / errors.sel(plan="optimised", drop=True)
        period, constant = (_times(gains.sel(plan=f"best {plan}", engine="ode")) for plan in ("period", "constant"))
        said = [
            f"With replay as at most {share(settings['budget'])} of the {settings.get('budget_of', 'examples')}, at "
            f"rates up to {settings['max_lr']:g}, the schedule ends with {period} times less error than the best fixed "
            f"period, and {constant} times less than the best constant rate and mix."
        ]
        if "replayed_learning" in result:
            most = (share(float(result[name].sel(plan="optimised").max())) for name in _SHARES)
            said.append(
                "Replay is up to {} of its examples, and {} of its learning, which counts each by its rate.".format(
                    *most
                )
            )
        if gains.sel(plan="best period", engine="sgd").notnull().all():
            factor = _times(gains.sel(plan="best period", engine="sgd"))
            said.append(f"Run in SGD, it gains a factor of {factor} on the period.")
        elif result.final_error.sel(engine="sgd").notnull().any():
            said.append("Run in SGD, some plans diverged. A larger dim or a lower max_lr may keep them stable.")
        if result.sizes["similarity"] > 2:
            values = errors.sel(plan="optimised", engine="ode")
            inner, ratio = values[1:-1].idxmax().item(), float(values[1:-1].max() / values[[0, -1]].max())
            hump = f"A hump is left: similarity {inner:g} ends with {_times(ratio)} times the error of the worse end."
            said.append(hump if ratio > _HUMP else "No middling similarity ends clearly worse than both ends.")
        replaying = result.replayed.sel(plan="optimised") > 1e-3
        late, slowing = replaying & (_replay_time(result) > 0.55), result.lr[..., -1] < 0.9 * result.lr.max("piece")
        said.append(
            f"Schedules: {replaying.size}. Replaying: {int(replaying.sum())}. Doing so mostly late: {int(late.sum())}. "
            f"Lowering the rate at the end: {int(slowing.sum())}."
        )
        return said

    def shown(self) -> list[pd.DataFrame]:
        return [summary(self.result)]

    def sections(self) -> list[Section]:
        result, table = self.result, pieces(self.result)
        plot = Plot("schedules", _schedules(result), f"The optimised schedules of seed {int(result.seed[0])}.")
        table = table.assign(**{name: table[name].map(share) for name in table if name.startswith("share")})
        return [
            Section("What a schedule wins", [Plot("errors", _errors(result), _ERRORS), summary(result)]),
            Section("The schedules", [plot, Folded("Every piece", table)]),
        ]

    def next_steps(self) -> list[Block]:
        return ["To try a schedule in another set-up, give the one that --json prints to Experiment(schedule=…)."]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"records": pieces(self.result)}

    def record(self) -> dict[str, object]:
        """A record for each similarity and seed. Its `schedule` can be given to an experiment as it is."""
        result = self.result
        records = []
        for similarity, seed in product(result.similarity.values.tolist(), result.seed.values.tolist()):
            run = result.sel(similarity=similarity, seed=seed)
            schedule = zip(run.start.values, run.lr.values, run.mix.values, strict=True)
            pieces = [{"start": start, "lr": lr, "mix": mix} for start, lr, mix in schedule]
            errors = run.final_error.mean("task", skipna=False).to_pandas().to_dict()
            record = {"similarity": similarity, "seed": seed, "schedule": pieces, "final_error": errors}
            record |= {name: run[name].to_series().to_dict() for name in _SHARES if name in run}
            records.append(record | {"period": int(run.period) or None})
        return {"runs": records}


def typical(result: xr.Dataset) -> xr.DataArray:
    """(similarity, plan, engine): the mean error over tasks, as a geometric mean over seeds."""
    errors = result.final_error.mean("task", skipna=False).clip(FLOOR)
    return 10 ** xr.apply_ufunc(np.log10, errors).mean("seed", skipna=False)


def summary(result: xr.Dataset) -> pd.DataFrame:
    """A row for each similarity, with every plan's error by the ODE, and the optimised one's by SGD."""
    errors = typical(result)
    table = errors.sel(engine="ode").to_pandas().assign(**{"in SGD": errors.sel(plan="optimised", engine="sgd")})
    table = table.map(lambda error: "–" if np.isnan(error) else f"{error:.1e}").rename(index=typed)
    means = result[[name for name in _SHARES if name in result]].sel(plan="optimised").mean("seed")
    return table.assign(
        **{_SHARES[str(name)]: [*map(share, each.values)] for name, each in means.items()}
    ).reset_index()


def pieces(result: xr.Dataset) -> pd.DataFrame:
    """A row for each piece of each schedule."""
    shares = {f"share of task {task}": result.mix.sel(task=task, drop=True) for task in result.task.values}
    table = xr.Dataset({"lr": result.lr} | shares).to_dataframe(["similarity", "seed", "piece"]).reset_index()
    return table[["similarity", "seed", "start", "end", "lr", *shares]]


def _replayed(result: xr.Dataset) -> xr.DataArray:
    return result.mix.where(result.task != result.current).sum("task")


def _replay_time(result: xr.Dataset) -> xr.DataArray:
    """When the mean replayed example comes, from 0 at the first switch to 1 at the end."""
    middle = ((result.start + result.end) / 2 - result.start.min()) / (result.end.max() - result.start.min())
    amounts = _replayed(result) * (result.end - result.start)
    return (amounts * middle).sum("piece") / amounts.sum("piece").clip(1e-300)


def _times(ratios: xr.DataArray | float) -> str:
    ends = (f"{end:.2g}" if end < 10 else f"{float(f'{end:.2g}'):,.0f}" for end in np.quantile(ratios, [0, 1]))
    return " to ".join(dict.fromkeys(ends))


def _errors(result: xr.Dataset) -> Figure:
    figure, (axis,) = panels(size=(6.0, 3.6))
    errors = typical(result).sortby("similarity")
    for plan, colour in zip(errors.plan.values, (GREY, BLUE, ORANGE, VERMILION), strict=True):
        axis.semilogy(errors.similarity, errors.sel(plan=plan, engine="ode"), ".-", color=colour, label=plan)
        axis.semilogy(errors.similarity, errors.sel(plan=plan, engine="sgd"), "x", color=colour)
    axis.set(xlabel="teacher similarity V", ylabel="final error")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _schedules(result: xr.Dataset) -> Figure:
    figure, axes = panels(1, 2, (4.2, 3.2))
    colour, edges = similarity_colours(figure, axes, result.similarity.values), np.r_[result.start, result.end[-1]]
    drawn = {"share replayed": _replayed(result), "learning rate": result.lr}
    for axis, (title, values) in zip(axes, drawn.items(), strict=True):
        for similarity in result.similarity.values:
            axis.stairs(values.sel(similarity=similarity)[0], edges, baseline=None, color=colour(similarity))
        axis.set(xlabel="time τ", ylabel=title, ylim=(-0.03 * float(values.max()), None))
    axes[0].yaxis.set_major_formatter(percent_format())
    return figure
