"""The report of a run's repair."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pentimento.common.commands import format_command
from pentimento.common.report import Block, Plot, Report, Section, format_percent, format_score_columns
from pentimento.common.report.decomposition import describe_recovery
from pentimento.common.report.style import BLUE, GREEN, PURPLE, SKY, VERMILION, escape_label, make_panels, scale_scores
from pentimento.common.terms import NEGLIGIBLE_DIFFERENCE
from pentimento.continual.report.advice import describe_budget
from pentimento.continual.runs.calls import Call

_COLOURS = {"live": PURPLE, "continual": VERMILION, "repaired": BLUE, "saved": SKY, "diagnostic": GREEN}
_FINAL = ("continual", "repaired", "diagnostic")
_COLUMNS = (*_FINAL, "bytes_kept", "examples_kept", "live", "saved", "saved_head", "trust")
_MIN_SUGGESTED_EXEMPLARS = 5
# The headings that people see. Files and JSON have the variables' own names.
_TITLES = {"live": "before", "continual": "old head", "diagnostic": "probe"}
_HEAD_NAMES = {"live": "unchanged"}
_COLUMN_MEANINGS = (
    "“Before” is the model as it is, and “old head” is a task's head as it was at onset. “Repaired” is the new head, "
    "and “saved” is the head that is written, which is the new one only if that is clearly better. “Trust” is the new "
    "head's weight in a blend with the old one. “Bytes kept” is the size of the statistics that repair keeps of a task."
)


class RunRepair(Report):
    title = "What repairing the heads recovers"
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
        if self._has_both_kinds_of_head:  # The result scores the shared head only as a mean over tasks.
            sentences.append(
                "The table gives each task's score among its own classes, and not that of the shared head."
            )
        else:
            sentences += self._count_examples()
        return [*self._give_verdict(), *sentences]

    def terminal_tables(self) -> list[pd.DataFrame]:
        table = self._task_table().rename(columns={"test examples": "examples"})
        before = "before" if "before" in table else "old head"
        return [table.filter(["task", "examples", before, "repaired", "saved", "probe", "saved head"])]

    def sections(self) -> list[Section]:
        caption = (
            f"The bars show the test {self.terms.unit} at the last phase. The probe is a linear classifier or "
            "regression that was fitted on all the old training examples, so its score is what repair aims for."
        )
        plot = Plot("repair", self._plot_scores(), caption)
        return [Section("Task by task", [plot, self._task_table(), _COLUMN_MEANINGS])]

    def next_steps(self) -> list[Block]:
        attributes = self.result.attrs
        name = "shared" if "all_classes" in self.result else "TASK"
        keys = f"{name}.weight and {name}.bias"
        if "not_saved" in attributes:
            advice = f"Not every task has a head in heads.safetensors. {attributes['not_saved']}"
        elif "heads_file" in attributes:
            advice = f"Load {keys} from {attributes['heads_file']} into your model, with safetensors' load_file."
        else:
            advice = f"The option --out and pentimento.save_heads write the heads to a file, as {keys}."
        return [f"{advice} {self._suggest_command()}"]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"records": self.result[[name for name in _COLUMNS if name in self.result]].to_dataframe().reset_index()}

    def record(self) -> dict[str, object]:
        result = self.result
        means = self._compute_means()
        record = {"final": {name: means.pop(name) for name in _FINAL}, "exemplars": result.attrs["exemplars"]}
        if "all_classes" in result:
            record["all_classes"] = result["all_classes"].to_series().to_dict()
        return record | means | {"tasks": self.tables()["records"].to_dict("records")}

    @property
    def _has_both_kinds_of_head(self) -> bool:
        """Whether a model with one head got a new one, and also a head for each task, which it cannot load."""
        return "all_classes" in self.result and "weight" in self.result

    def _give_verdict(self) -> list[str]:
        """Say whether any head is replaced. The first release did not check its heads."""
        if "saved_head" not in self.result:
            return []
        if self._has_both_kinds_of_head:
            scores = self.result["all_classes"].to_series()
            if self.terms.sign * (scores["saved"] - scores["live"]) > 0:
                return ["Repair found a better shared head."]
            return ["Repair found no shared head that is clearly better than the model's own."]
        is_replaced = (self.result["saved_head"] != "live").values
        if not is_replaced.any():
            return ["Repair found no head that is clearly better than the model's own."]
        if self.terms.is_below_constant(self._compute_means()["saved"]):
            return ["Repair did not succeed, because its heads are still worse than a constant answer."]
        if "weight" not in self.result:
            return ["Repair found a better shared head."]
        noun = "task" if len(is_replaced) == 1 else "tasks"
        return [f"Repair found a better head for {is_replaced.sum()} of {len(is_replaced)} earlier {noun}."]

    def _count_examples(self) -> list[str]:
        """Give the accuracies as counts, where the result has the sizes of its test sets."""
        result = self.result
        if "test_examples" not in result or self.terms.objective != "classification":
            return []
        counts = result["test_examples"]
        before = round(float((counts * result["live"]).sum()))
        after = round(float((counts * result["saved"]).sum()))
        total = int(counts.sum())
        return [f"The saved heads get {after:,} of {total:,} test examples right, and the model's own get {before:,}."]

    def _suggest_command(self) -> str:
        """Suggest more exemplars while a gap to the probe remains, and otherwise how to go on."""
        call = Call.from_result(self.result)
        exemplars = int(self.result.attrs["exemplars"])
        means = self._compute_means()
        if self._has_both_kinds_of_head:
            call = replace(call, options=call.options | {"shared_head": True})
            means = self.result["all_classes"].to_series().to_dict()
        if self.terms.sign * (means["diagnostic"] - means["repaired"]) > 2 * NEGLIGIBLE_DIFFERENCE:
            exemplars = max(4 * exemplars, _MIN_SUGGESTED_EXEMPLARS)
            advice = "More stored examples usually close more of the gap. To try that,"
            if not call.paths:
                return f"{advice} pass your run to:\n{call.format_python('realign', 'run', exemplars=exemplars)}"
            out = call.name_output_folder(f"repair-{exemplars}")
            return f"{advice} run:\n{call.format_command('repair', exemplars=exemplars, out=out)}"
        if not call.paths:
            return 'To write them, pass this result to:\npentimento.save_heads(result, "heads.safetensors")'
        if "heads_file" in self.result.attrs:
            folder = Path(self.result.attrs["heads_file"]).parent
            command = format_command("compare", [*call.paths, folder], call.get_read_options())
            return f"To tabulate the repair beside the run, run:\n{command}"
        command = call.format_command("repair", exemplars=exemplars, out=call.name_output_folder("repair"))
        return f"To write them, run:\n{command}"

    def _compute_means(self) -> dict[str, float]:
        """Average over the earlier tasks, or over all under one head. The first release stored no `live` or `saved`."""
        return {name: float(self.result[name].mean()) for name in _COLOURS if name in self.result}

    def _describe_scores(self, subject: str, scores: Mapping[str, float]) -> str:
        terms = self.terms
        after = scores["repaired"]
        repair = f"With {describe_budget(int(self.result.attrs['exemplars']), terms)}, repair"
        span = scores.get("live", scores["continual"]), after, scores["diagnostic"]
        text = describe_recovery(terms, repair, subject, "a linear probe on all the old data", span)
        saved = terms.format_score(scores.get("saved", after))
        if saved != terms.format_score(after):
            text += f" After a check on the old training examples, the saved heads score {saved}."
        return text

    def _task_table(self) -> pd.DataFrame:
        table = format_score_columns(self.tables()["records"], self.terms, _COLOURS)
        if "test_examples" in self.result:
            table.insert(1, "test_examples", self.result["test_examples"].values)
        if "trust" in table:
            table["trust"] = table["trust"].map(format_percent)
        if "saved_head" in table:
            table["saved_head"] = table["saved_head"].replace(_HEAD_NAMES)
        return table.rename(columns=lambda name: _TITLES.get(name, name.replace("_", " ")))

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
            axis.bar(positions + shift, result[name], 0.75 / len(colours), color=colour, label=_TITLES.get(name, name))
        axis.set_xticks(positions, [escape_label(name[:30]) for name in result["task"].values], rotation=30, ha="right")
        axis.set_ylabel(f"test {self.terms.unit}")
        scale_scores(axis, self.terms)
        axis.legend(frameon=False, ncols=5, loc="lower center", bbox_to_anchor=(0.5, 1))
        return figure
