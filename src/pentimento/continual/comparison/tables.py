"""The tables of a comparison as people read them: a row for each method or pair, with ± in the cells."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.results import get_settings
from pentimento.common.terms import get_terms
from pentimento.continual.comparison.typeset import FormattedTable

SPREADS = {"interval": "half of a 95% interval", "sd": "the standard deviation", "se": "the standard error"}


def is_score(measure: str) -> bool:
    """Tell whether a measure is a score. The others are differences of scores."""
    return measure.startswith("average")


def count_repetitions(result: xr.Dataset) -> xr.DataArray:
    """Count each method's repetitions."""
    return (result["source"] != "").sum("repetition")


def drop_joint_training(result: xr.Dataset) -> xr.Dataset:
    """Leave out joint training, which is only a reference, unless there is nothing else."""
    is_sequential = result["jointly"].values == 0 if "jointly" in result else np.zeros(0, bool)
    return result.isel(method_name=is_sequential) if is_sequential.any() else result


def select_decomposed(result: xr.Dataset) -> xr.Dataset:
    """Leave out joint training and repairs, which have no decomposition."""
    result = drop_joint_training(result)
    return result.isel(method_name=result["is_repair"].values == 0) if "is_repair" in result else result


def rank_methods(result: xr.Dataset, measure: str) -> pd.Series:
    """Rank the sequential methods that have this measure from best to worst, signed so that higher is better."""
    if is_score(measure):
        sign = get_terms(result).sign
    elif measure in ("gain", "forward_transfer"):
        sign = 1
    else:
        sign = -1
    values = drop_joint_training(result)["value"].sel(measure=measure).to_series().dropna()
    return (sign * values).sort_values(ascending=False, kind="stable")


@dataclass(frozen=True)
class TableBuilder:
    """A builder of a comparison's tables. `repetitions` is the word for them, and `headings` names the measures."""

    result: xr.Dataset
    repetitions: str

    def methods(self, headings: Mapping[str, str], definitions: str) -> FormattedTable:
        """Tabulate each method's measures. The best is in bold, unless all are tied."""
        result = self.result
        columns = {"method": result["method_name"].values, self.repetitions: count_repetitions(result).values}
        table = pd.DataFrame(columns | self._format_means(result, headings))

        bold_cells = set()
        for measure, heading in headings.items():
            ranking = rank_methods(result, measure)
            best_methods = ranking.index[np.isclose(ranking, ranking.max(), rtol=0, atol=1e-12)]
            if len(best_methods) < len(ranking):
                bold_cells |= {(row, heading) for row in table.index[table["method"].isin(best_methods)]}

        caption = f"{self._plus_or_minus} {definitions}"
        if drop_joint_training(result).sizes["method_name"] < len(table):
            caption += " Joint training is a reference."
        if "is_repair" in result:
            caption += f" A repair is scored only at the end. {self._describe_repair_memory()}"
        return FormattedTable(table, 1, caption, frozenset(bold_cells))

    def split(self, headings: Mapping[str, str]) -> FormattedTable:
        result = select_decomposed(self.result)
        table = pd.DataFrame({"method": result["method_name"].values} | self._format_means(result, headings))
        return FormattedTable(table, 1, f"Where the loss went, in {get_terms(result).measure}. {self._plus_or_minus}")

    def differences(self, headings: Mapping[str, str]) -> FormattedTable:
        result = self.result
        pairs = {"method": result["pair_method"].values, "minus": result["pair_baseline"].values}
        pairs["pairing"] = np.where(result["paired"], "paired", "unpaired")
        cells = self._format_cells(
            result["difference"], result["difference_high"] - result["difference"], headings, False
        )
        caption = f"Differences of means, in {get_terms(result).measure}, ± {SPREADS['interval']}."
        if result["difference_high"].isnull().all():
            caption = f"Differences, in {get_terms(result).measure}."
        return FormattedTable(pd.DataFrame(pairs | cells), 3, caption)

    @property
    def _spread(self) -> str:
        return str(get_settings(self.result).get("spread", "interval"))

    @property
    def _plus_or_minus(self) -> str:
        if self.result["value_high"].isnull().all():
            return f"Scores of single {self.repetitions}, with no intervals."
        return f"Means over {self.repetitions}, ± {SPREADS[self._spread]}."

    def _describe_repair_memory(self) -> str:
        """Say what the repairs store, so that a reader can set that beside the memory of the other methods."""
        text = "It keeps statistics of each task's features"
        if "repair_exemplars" not in self.result:
            return f"{text}, and its stored examples."
        repairs = self.result["repair_exemplars"].isel(method_name=self.result["is_repair"].values == 1).to_series()
        counts = ", ".join(f"{count} for {name}" for name, count in repairs.items())
        return f"{text}, and old examples of each {get_terms(self.result).group} ({counts})."

    def _format_means(self, result: xr.Dataset, headings: Mapping[str, str]) -> dict[str, list[str]]:
        deviations = [
            method_values.to_pandas().std(axis=0)
            for method_values in result["value_by_run"].transpose("method_name", ..., "measure")
        ]
        sd = result["value"].copy(data=np.array(deviations))
        spreads = {
            "interval": result["value_high"] - result["value"],
            "sd": sd,
            "se": sd / np.sqrt(count_repetitions(result)),
        }
        return self._format_cells(result["value"], spreads[self._spread], headings, True)

    def _format_cells(
        self, means: xr.DataArray, spreads: xr.DataArray, headings: Mapping[str, str], as_scores: bool
    ) -> dict[str, list[str]]:
        """Format each measure's column as "mean ± spread". Scores are written as such only `as_scores`."""
        terms = get_terms(self.result)
        columns = {}
        for measure, heading in headings.items():
            format_mean = terms.format_score if as_scores and is_score(measure) else terms.format_difference
            mean_values = means.sel(measure=measure).values.tolist()
            spread_values = spreads.sel(measure=measure).values.tolist()
            cells = []
            for mean, spread in zip(mean_values, spread_values, strict=True):
                if np.isnan(mean):
                    cells.append("–")
                    continue
                text = format_mean(mean).replace("-", "−")
                cells.append(text if np.isnan(spread) else f"{text} ± {terms.format_difference(spread)}")
            columns[heading] = cells
        return columns
