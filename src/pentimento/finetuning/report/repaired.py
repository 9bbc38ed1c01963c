"""The report on a repaired checkpoint."""

import json
import math

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import Block, CollapsedTable, Plot, Section, format_percent, format_score_columns
from pentimento.common.report.decomposition import tabulate_with_interval
from pentimento.common.results import get_settings
from pentimento.finetuning.report.figures import plot_candidates
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import CheckpointReport, ReportPart
from pentimento.finetuning.report.retention import RetentionPart
from pentimento.finetuning.report.skills import build_response_parts
from pentimento.finetuning.report.texts import TextsPart

_RUNNER_UP_MIN_LEAD = 0.3
"""A candidate below `keep` is mentioned if it recovers this much more of the loss than the selected one."""

_RUNNER_UP_MIN_RETAINED = 0.8
"""It must also retain this share of the gain on the new task."""


class CheckpointRepair(CheckpointReport):
    """The report on a result of `repair_checkpoints`."""

    title = "What repair wins back"
    headline = (
        "score",
        "share",
        "skills",
        "answers",
        "questions",
        "still_known",
        "exact",
        "harness_score",
        "text_score",
    )

    def _build_parts(self) -> list[ReportPart]:
        result = self.result
        parts = build_response_parts(result)
        parts.append(SelectionPart(result))
        if "task_kind" in result:
            parts.append(RetentionPart(result))
        if "text_score" in result:
            parts.append(TextsPart(result))
        return parts

    def next_steps(self) -> list[Block]:
        attrs = self.result.attrs
        if _changed_no_response(self.result):
            return ["There is no repaired model. If something was lost, give examples of it as --old-data."]
        if not attrs["repaired"]:
            return ["There is no repaired model. Keep the fine-tuned one, or try a lower --keep or more --max-tokens."]

        advice = f"Load the folder {self._describe_loading()}, and run your own evaluations on it."
        if attrs["sampled"] and not attrs.get("by_answers"):
            advice += " Sampled text only stands in for old data, so diagnose it on real text, if you have any."
        return [advice]

    def _describe_loading(self) -> str:
        """Name each folder that was saved, and the call that loads it."""
        written = json.loads(self.result.attrs.get("written", "{}"))
        saved_names = list(written.values()) or ["model"]  # The earliest results do not list their files.
        is_embedder = "embedder" in get_settings(self.result)["model"]
        loaders = {
            "model": "SentenceTransformer" if is_embedder else "from_pretrained",
            "adapter": "PeftModel.from_pretrained",
        }
        return ", or ".join(f"“{name}” with {loader}" for name, loader in loaders.items() if name in saved_names)


class SelectionPart(ReportPart):
    """The candidate that was selected, its scores on the test rows, and the candidates that it was selected from."""

    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(result)
        self.is_repaired = bool(result.attrs["repaired"])
        self.selected = result.attrs["chosen"]
        self.models = result["model"].values.tolist()

    def answer(self) -> list[str]:
        if self.is_repaired:
            lines = [self._describe_recovered(), self._describe_retained(), f"The method: {self.selected}."]
        else:
            lines = [self._describe_failure()]
        lines += self._describe_runner_up()
        if "new_head" in self.result:
            lines.append(self._describe_new_head())
        return lines

    def shown(self) -> list[pd.DataFrame]:
        records = self._build_records()
        old_rows = format_score_columns(records.iloc[:-1], self.terms, self.models)
        new_row = format_score_columns(records.iloc[-1:], self.new_terms, self.models)
        table = pd.concat([old_rows, new_row])
        if self.new_terms != self.terms:
            units = [self.terms.unit] * len(old_rows) + [self.new_terms.unit]
            return [table.assign(unit=units)]
        if "said" in self.result or "text_score" in self.result:  # Another table is beside it, in another unit.
            return [table.rename(columns={"data": f"{self.terms.unit}, on"})]
        return [table]

    def sections(self) -> list[Section]:
        units = " and ".join(dict.fromkeys([self.terms.unit, self.new_terms.unit]))
        method = f"In {units}, on documents that were used neither to fit nor to choose."
        caption = "On the documents that the choice was made on. Lower is better on both axes."
        plot = Plot("candidates", plot_candidates(self.result), caption)
        return [
            Section("Before and after", [method, *self.shown()]),
            Section("Every candidate", [plot, CollapsedTable("Their scores", self._build_candidates())]),
        ]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {
            "records": self._build_records(),
            "shares": self._build_shares().reset_index(),
            "candidates": self._build_candidates(),
        }

    def record(self) -> dict[str, object]:
        result = self.result
        shares = self._build_shares()
        record = {
            **shares["value"].to_dict(),
            "final": {task: result["score"].sel(task=task).to_series().to_dict() for task in ("old", "new")},
            "intervals": dict(zip(shares.index, shares[["low", "high"]].values, strict=True)),
            "chosen": self.selected,
            "kept_in": self._get_retained_unit(),
            "kept_on_validation": result.attrs.get("kept_on_validation"),
            "repaired": self.is_repaired,
            "sampled": bool(result.attrs["sampled"]),
            "by_answers": bool(result.attrs.get("by_answers")),
            "records": self._build_records().to_dict("records"),
            "candidates": self._build_candidates().to_dict("records"),
        }
        if self.new_terms != self.terms:
            record["new_unit"] = self.new_terms.unit
        if "new_head" in result:
            record["new_head"] = self._get_new_head_scores().dropna().to_dict()
        return record

    def changes(self, model: str) -> list[Change]:
        *old_rows, new_row = self._build_records().to_dict("records")
        changes = [Change.from_scores(row["data"], self.terms, row["before"], row[model]) for row in old_rows]
        on_new = Change.from_scores("the new data", self.new_terms, new_row["before"], new_row[model], is_old=False)
        return [*changes, on_new]

    def _build_records(self) -> pd.DataFrame:
        """Build a table of each model's test scores, with a row for each old data set and a last one for the new."""
        result = self.result
        old_names = list(result["data"].values)
        scores = np.vstack([result["old_score"].values, result["score"].sel(task="new").values])
        columns = {"task": ["old"] * len(old_names) + ["new"], "data": [*old_names, result.attrs["new_data"]]}
        for model, model_scores in zip(self.models, scores.T, strict=True):
            columns[model] = model_scores
        return pd.DataFrame(columns)

    def _build_shares(self) -> pd.DataFrame:
        """Build a table of the share of the loss that was recovered and of the gain that was retained."""
        return tabulate_with_interval(self.result, "share").set_axis(["won_back", "kept"]).rename_axis("share")

    def _build_candidates(self) -> pd.DataFrame:
        """Build a table of each candidate's validation scores. The base and the fine-tuned model come first."""
        scores = self.result["tried"].to_pandas().rename_axis(columns=None)
        if "tried_changed" in self.result:  # A repair by loss lacks it, as do earlier results.
            scores = scores.assign(changed=self.result["tried_changed"].values)
        return scores.assign(allowed=self.result["allowed"].values).reset_index()

    def _get_new_head_scores(self) -> pd.Series:
        return self.result["new_head"].mean("data").to_series()

    def _get_retained_unit(self) -> str:
        if self.result.attrs.get("kept_exact"):
            return "exact match"
        return self.new_terms.unit if self.new_terms.higher_is_better else "loss"

    def _describe_recovered(self) -> str:
        attrs = self.result.attrs
        source = "text sampled from the base model" if attrs["sampled"] else "the old data"
        recovered = self._format_share("old")
        if recovered is None:
            return f"On {source}, the repaired model scores {self._format_scores('old')}."
        if attrs.get("by_answers"):
            return f"The repaired model wins back {recovered} of the responses that changed."
        return f"In {self.terms.unit}, the repaired model wins back {recovered} of what was lost on {source}."

    def _describe_retained(self) -> str:
        """Say what was checked of the new task. A share of a loss would promise more than a loss can show."""
        opening = f"On held-out rows of {self.result.attrs['new_data']}"
        unit = self._get_retained_unit()
        if unit == "loss":
            text = f"{opening}, its loss is {self._format_scores('new')}."
            if self.new_terms.group == "token" and not {"text_score", "task_kind"} & set(self.result):
                text += " Only this loss was checked, and no generated response."
            return text

        retained = self._format_share("new")
        if retained is None:
            return f"{opening}, it scores {self._format_scores('new')}."
        text = f"{opening}, it keeps {retained} of the gain in {unit}."
        if self.result.attrs.get("kept_exact") and "task_kind" not in self.result:
            text += " Prompts in other wordings were not checked."
        return text

    def _describe_failure(self) -> str:
        harmed = self.result.attrs.get("harm")
        if harmed:
            return f"Nothing beats the fine-tuned model: on test rows of {harmed}, the best candidate did worse."
        if _changed_no_response(self.result):
            return "Nothing beats the fine-tuned model: it changed none of the validation responses."
        return "Nothing beats the fine-tuned model: no candidate forgets less while it keeps enough of the new task."

    def _describe_runner_up(self) -> list[str]:
        """Mention a candidate that fell short of `keep` but forgets far less, since the user may prefer it."""
        if "tried_kept" not in self.result:
            return []
        candidates = self._build_candidates().set_index("candidate").assign(retained=self.result["tried_kept"].values)
        base_loss, finetuned_loss = candidates["old"].iloc[:2]
        forgetting = finetuned_loss - base_loss
        if forgetting <= 0:
            return []

        lead = candidates.loc[self.selected, "old"] - candidates["old"]
        is_far_ahead = lead > _RUNNER_UP_MIN_LEAD * forgetting
        retains_enough = candidates["retained"] >= _RUNNER_UP_MIN_RETAINED
        alternatives = candidates[is_far_ahead & retains_enough & ~candidates["allowed"]]
        if alternatives.empty:
            return []

        runner_up = alternatives.loc[alternatives["retained"].idxmax()]
        recovered = (finetuned_loss - runner_up["old"]) / forgetting
        # Suggest a whole percentage that the runner-up reaches, and that is below the one that the user gave.
        highest_keep = min(runner_up["retained"], get_settings(self.result)["keep"] - 0.01)
        suggested_keep = math.floor(100 * highest_keep + 1e-9) / 100
        return [
            f"A candidate that fell short of --keep wins back {format_percent(recovered)} of the old loss, and keeps "
            f"{format_percent(runner_up['retained'])} of the gain on the validation rows. For one like it, try "
            f"--keep {suggested_keep:g}. Or give rows that training has not seen, which do not favour the fine-tuned "
            "model."
        ]

    def _describe_new_head(self) -> str:
        scores = self._get_new_head_scores()
        text = f"With a head of its own, the old task scores {self.terms.format_score(scores['after'])} when fine-tuned"
        if self.is_repaired:
            text += f", and {self.terms.format_score(scores['repaired'])} when repaired"
        return f"{text}."

    def _format_share(self, task: str) -> str | None:
        """Format a share with its interval. Return None if there was no clear loss, or gain, to take a share of."""
        row = tabulate_with_interval(self.result, "share").loc[task]
        if not np.isfinite(row).all():
            return None
        return f"{format_percent(row['value'])} ({format_percent(row['low'])} to {format_percent(row['high'])})"

    def _format_scores(self, task: str) -> str:
        terms = self.terms if task == "old" else self.new_terms
        scores = self.result["score"].sel(task=task).to_series().map(terms.format_score)
        return (
            f"{scores['repaired']} ({terms.unit}), against {scores['after']} for the fine-tuned model "
            f"and {scores['before']} for the base model"
        )


def _changed_no_response(result: xr.Dataset) -> bool:
    """Tell whether a chat repair found nothing to undo, and so tried no candidate beside the two given models."""
    return bool(result.attrs.get("by_answers")) and result.sizes["candidate"] == 2
