"""The report of a run's repair."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pentimento.common.report import Block, Plot, Report, Section, format_percent, format_score_columns
from pentimento.common.report.decomposition import describe_recovery
from pentimento.common.report.style import BLUE, GREEN, PURPLE, SKY, VERMILION, escape_label, make_panels, scale_scores
from pentimento.common.terms import NEGLIGIBLE_DIFFERENCE
from pentimento.continual.report.advice import describe_budget

_COLOURS = {"live": PURPLE, "continual": VERMILION, "repaired": BLUE, "saved": SKY, "diagnostic": GREEN}
_FINAL = ("continual", "repaired", "diagnostic")
_COLUMNS = (*_FINAL, "bytes_kept", "examples_kept", "live", "saved", "saved_head", "trust")


class RunRepair(Report):
    title = "What realigning the readouts wins back"
    headline = (*_COLOURS, "all_classes")
    averaged = ("task",)

    def answer(self) -> list[str]:
        """Describe one head over all classes, a head for each task, or both."""
        result = self.result
        sentences = []
        if "all_classes" in result:
            subject = f"all tasks, choosing among {result.attrs['classes_seen']} classes,"
            sentences.append(self._describe_scores(subject, result["all_classes"].to_series().to_dict()))
        if "weight" in result:
            subject = "the earlier tasks, each among its own classes," if sentences else "the earlier tasks"
            sentences.append(self._describe_scores(subject, self._compute_means()))
        return sentences

    def terminal_tables(self) -> list[pd.DataFrame]:
        return [self._task_table()[["task", *_COLOURS, "saved head"]]]

    def sections(self) -> list[Section]:
        caption = (
            f"Test {self.terms.unit} at the last phase. "
            "The probe, fitted on all the old training examples, is the mark to reach."
        )
        return [Section("Task by task", [Plot("repair", self._plot_scores(), caption), self._task_table()])]

    def next_steps(self) -> list[Block]:
        means = self._compute_means()
        advice = "Load the new heads from heads.safetensors, which --out and save_heads write."
        if "not_saved" in self.result.attrs:
            advice = f"Not every task has a head in heads.safetensors. {self.result.attrs['not_saved']}"
        if self.terms.sign * (means["diagnostic"] - means["repaired"]) > 2 * NEGLIGIBLE_DIFFERENCE:
            advice += " More stored examples (--exemplars) usually close more of the gap."
        return [advice]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"records": self.result[[name for name in _COLUMNS if name in self.result]].to_dataframe().reset_index()}

    def record(self) -> dict[str, object]:
        result = self.result
        means = self._compute_means()
        record = {"final": {name: means.pop(name) for name in _FINAL}, "exemplars": result.attrs["exemplars"]}
        if "all_classes" in result:
            record["all_classes"] = result["all_classes"].to_series().to_dict()
        return record | means | {"tasks": self.tables()["records"].to_dict("records")}

    def _compute_means(self) -> dict[str, float]:
        """Average over the earlier tasks, or over all under one head. The first release stored no `live` or `saved`."""
        return {name: float(self.result[name].mean()) for name in _COLOURS if name in self.result}

    def _describe_scores(self, subject: str, scores: Mapping[str, float]) -> str:
        terms = self.terms
        after = scores["repaired"]
        repair = f"With {describe_budget(int(self.result.attrs['exemplars']), terms)}, repair"
        span = scores.get("live", scores["continual"]), after, scores["diagnostic"]
        text = describe_recovery(terms, repair, subject, "a probe with all the old data", span)
        saved = terms.format_score(scores.get("saved", after))
        if saved != terms.format_score(after):
            text += f" After a check on the old training examples, the saved heads score {saved}."
        return text

    def _task_table(self) -> pd.DataFrame:
        table = format_score_columns(self.tables()["records"], self.terms, _COLOURS)
        if "trust" in table:
            table["trust"] = table["trust"].map(format_percent)
        return table.rename(columns=lambda name: name.replace("_", " "))

    def _plot_scores(self) -> Figure:
        figure, (axis,) = make_panels(size=(7.5, 3.4))
        result = self.result
        colours = dict(_COLOURS)
        positions = np.arange(self.result.sizes["task"])
        for name, twin in (("live", "continual"), ("saved", "repaired")):
            if name not in result or np.allclose(result[name], result[twin]):
                del colours[name]
        for index, (name, colour) in enumerate(colours.items()):
            shift = 0.8 * ((index + 0.5) / len(colours) - 0.5)
            axis.bar(positions + shift, result[name], 0.75 / len(colours), color=colour, label=name)
        axis.set_xticks(positions, [escape_label(name[:30]) for name in result["task"].values], rotation=30, ha="right")
        axis.set_ylabel(f"test {self.terms.unit}")
        scale_scores(axis, self.terms)
        axis.legend(frameon=False, ncols=5, loc="lower center", bbox_to_anchor=(0.5, 1))
        return figure
