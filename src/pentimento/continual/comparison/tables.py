"""The tables of a comparison as people read them: a row for each method or pair, with ± in the cells."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.results import settings_of
from pentimento.common.terms import terms_of
from pentimento.continual.comparison.typeset import Typeset

SPREADS = {"interval": "half of a 95% interval", "sd": "the standard deviation", "se": "the standard error"}


def is_score(measure: str) -> bool:
    """The other measures are differences of scores."""
    return measure.startswith("average")


def counts(result: xr.Dataset) -> xr.DataArray:
    return (result["source"] != "").sum("repetition")


def sequential(result: xr.Dataset) -> xr.Dataset:
    """Without joint training, which is a reference and no rival; unless there is nothing else."""
    rivals = result["jointly"].values == 0 if "jointly" in result else np.zeros(0, bool)
    return result.isel(method_name=rivals) if rivals.any() else result


def merits(result: xr.Dataset, measure: str) -> pd.Series:
    """The rivals that have this measure, from best to worst, turned so that more is better."""
    sign = terms_of(result).sign if is_score(measure) else 1 if measure in ("gain", "forward_transfer") else -1
    values = sequential(result)["value"].sel(measure=measure).to_series().dropna()
    return (sign * values).sort_values(ascending=False, kind="stable")


@dataclass(frozen=True)
class Tables:
    """`repetitions` is what they are called. Each table takes the headings of its measures."""

    result: xr.Dataset
    repetitions: str

    def methods(self, names: Mapping[str, str], defined: str) -> Typeset:
        result = self.result
        rows = {"method": result["method_name"].values, self.repetitions: counts(result).values}
        table = pd.DataFrame(rows | self._means(result, names))
        ranked = {name: merits(result, measure) for measure, name in names.items()}
        best = {name: each.index[np.isclose(each, each.max(), 0, 1e-12)] for name, each in ranked.items()}
        bold = {
            (row, name)
            for name, methods in best.items()
            for row in table.index[table["method"].isin(methods)]
            if len(methods) < len(ranked[name])
        }
        joint = " Joint training is a reference." * (sequential(result).sizes["method_name"] < len(table))
        return Typeset(table, 1, f"{self._plus_or_minus} {defined}{joint}", frozenset(bold))

    def split(self, names: Mapping[str, str]) -> Typeset:
        result = sequential(self.result)
        table = pd.DataFrame({"method": result["method_name"].values} | self._means(result, names))
        return Typeset(table, 1, f"Where the loss went, in {terms_of(result).measure}. {self._plus_or_minus}")

    def differences(self, names: Mapping[str, str]) -> Typeset:
        result = self.result
        pairs = {"method": result["pair_method"].values, "minus": result["pair_baseline"].values}
        pairs[self.repetitions] = np.where(result["paired"], "paired", "unpaired")
        cells = self._cells(result["difference"], result["difference_high"] - result["difference"], names, False)
        caption = f"Differences of means, in {terms_of(result).measure}, ± {SPREADS['interval']}."
        return Typeset(pd.DataFrame(pairs | cells), 3, caption)

    @property
    def _spread(self) -> str:
        return str(settings_of(self.result).get("spread", "interval"))

    @property
    def _plus_or_minus(self) -> str:
        return f"Means over {self.repetitions}, ± {SPREADS[self._spread]}."

    def _means(self, result: xr.Dataset, names: Mapping[str, str]) -> dict[str, list[str]]:
        deviations = [
            each.to_pandas().std(axis=0) for each in result["value_by_run"].transpose("method_name", ..., "measure")
        ]
        sd = result["value"].copy(data=np.array(deviations))
        spreads = {"interval": result["value_high"] - result["value"], "sd": sd, "se": sd / np.sqrt(counts(result))}
        return self._cells(result["value"], spreads[self._spread], names, True)

    def _cells(
        self, means: xr.DataArray, spreads: xr.DataArray, names: Mapping[str, str], levels: bool
    ) -> dict[str, list[str]]:
        terms, columns = terms_of(self.result), {}
        for measure, name in names.items():
            write = terms.level if levels and is_score(measure) else terms.amount
            columns[name] = [
                "–" if np.isnan(mean) else write(mean).replace("-", "−") + f" ± {terms.amount(half)}" * (half == half)
                for mean, half in zip(
                    *(each.sel(measure=measure).values.tolist() for each in (means, spreads)), strict=True
                )
            ]
        return columns
