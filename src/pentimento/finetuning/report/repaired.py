"""The report on a repaired checkpoint."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.commands import format_command
from pentimento.common.report import Block, CollapsedTable, Plot, Section, format_percent, format_score_columns
from pentimento.common.report.decomposition import tabulate_with_interval
from pentimento.common.results import get_settings
from pentimento.common.terms import get_new_task_terms
from pentimento.finetuning.report.commands import Options, advise, get_command_options
from pentimento.finetuning.report.figures import plot_candidates
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import CheckpointReport, ReportPart
from pentimento.finetuning.report.retention import RetentionPart
from pentimento.finetuning.report.skills import build_response_parts
from pentimento.finetuning.report.texts import TextsPart
from pentimento.finetuning.report.wording import MODEL_LABELS, format_share_with_interval, get_label, join_words

_RUNNER_UP_MIN_LEAD = 0.3
"""A candidate below `keep` is mentioned if it recovers this much more of the loss than the selected one."""

_RUNNER_UP_MIN_RETAINED = 0.8
"""It must also retain this share of the gain on the new task."""

_NOTABLE_EXTRA_GAIN = 0.1
"""The report explains a repaired model that beats the fine-tuned one by this share of the gain."""

_KEEP_STEP = 0.05
"""How far `keep` is lowered in the command that follows a failed repair, if there is no such candidate."""

_LOSS_DID_NOT_RISE = "Some responses changed, but fine-tuning did not raise the loss on the base model's responses."

_CANDIDATES = (
    "A candidate meets --keep if it retains that share of the gain on the validation rows, both in loss and in the new "
    "task's own metric. The selected one is the candidate that forgets least among those. On the test rows, it can "
    "retain more or less."
)


class CheckpointRepair(CheckpointReport):
    """The report on a result of `repair_checkpoints`."""

    title = "What the repair recovered"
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

    def _state_verdict(self) -> str:
        selection = SelectionPart(self.result)
        if not selection.is_repaired:
            return selection.describe_failure()
        verdict = selection.describe_recovered()
        worse = self._list_worse("repaired")
        if worse:
            verdict += f" The repaired model still does worse than the base model on {join_words(worse)}."
        return verdict

    def next_steps(self) -> list[Block]:
        if _found_nothing_to_undo(self.result):
            return ["There is no repaired model. If you know of something that was lost, give examples as --old-data."]
        if self.result.attrs["repaired"]:
            return self._advise_diagnosis()
        return self._advise_lower_keep()

    def _advise_diagnosis(self) -> list[Block]:
        """Say how to load what was saved, and how to check it."""
        attrs = self.result.attrs
        settings = get_settings(self.result)
        options = get_command_options(self.result)
        out = _pop_out(options)

        written = json.loads(attrs.get("written", "{}"))
        saved_names = list(written.values()) or ["model"]  # The earliest results do not list their files.
        loaders = {
            "model": "SentenceTransformer" if "embedder" in settings["model"] else "from_pretrained",
            "adapter": "PeftModel.from_pretrained",
        }
        ways = []
        for name, loader in loaders.items():
            if name in saved_names:
                folder = out / name if out else f"the output folder's {name}/"
                ways.append(f"{folder} with {loader}")
        advice = f"Load {', or '.join(ways)}, and run your own evaluations."

        has_only_sampled_text = attrs["sampled"] and not attrs.get("by_answers")
        if has_only_sampled_text:
            advice += " Sampled text only stands in for old data, so check the model on real text if you have any."
        if out is None:
            return [advice]

        missing = []
        if "old_data" not in options and (has_only_sampled_text or settings["old_data"]):
            missing.append("--old-data with a file of old data")
        saved_name = "model" if "model" in saved_names else "adapter"
        if saved_name == "model":
            options.pop("adapter_base", None)
        options["out"] = [str(out / "diagnosis")]
        command = format_command("diagnose", [settings["before"], out / saved_name], options)
        if "old_data" in options or "new_data" in options:
            advice += " The repair trained on part of your data files, so only other files give an independent check."
        return advise(f"{advice} To diagnose the repaired model", command, missing)

    def _advise_lower_keep(self) -> list[Block]:
        """Suggest the same repair, with less of the gain to retain."""
        settings = get_settings(self.result)
        options = get_command_options(self.result)
        advice = "There is no repaired model. Keep the fine-tuned one, or try more --max-tokens or a lower --keep."
        lacks_old_data = settings["old_data"] and "old_data" not in options
        if "new_data" not in options or lacks_old_data or settings["keep"] == 0:
            return [advice]

        keep = SelectionPart(self.result).suggest_keep()
        options["keep"] = [f"{keep:g}"]
        for name, default in {"scope": "similar", "budget": 1, "max_rank": None}.items():
            if settings.get(name, default) != default:
                options[name] = [str(settings[name])]
        command = format_command("repair", [settings["before"], settings["after"]], options)
        return advise(f"{advice} To retain only {format_percent(keep)} of the gain", command)


class SelectionPart(ReportPart):
    """The candidate that was selected, its scores on the test rows, and the candidates that it was selected from."""

    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(result)
        self.is_repaired = bool(result.attrs["repaired"])
        self.selected = result.attrs["chosen"]
        self.models = result["model"].values.tolist()

    def answer(self) -> list[str]:
        lines = [self._describe_retained()] if self.is_repaired else []
        lines += self._describe_runner_up()
        if "new_head" in self.result:
            lines.append(self._describe_new_head())
        return lines

    def shown(self) -> list[pd.DataFrame]:
        attrs = self.result.attrs
        if attrs.get("by_answers") and attrs["sampled"]:
            return []  # The loss on the model's own responses says less than the responses do.
        return [self._format_records()]

    def sections(self) -> list[Section]:
        units = " and ".join(dict.fromkeys([self.terms.unit, self.new_terms.unit]))
        method = f"The table gives {units} on the test rows, which the repair neither trained nor selected on."
        if "embedder" in get_settings(self.result)["model"]:
            method += (
                " Each query is ranked among only the test rows' documents, so scores are higher than a diagnosis's."
            )
        caption = "Each candidate's loss on the validation rows. Lower is better on both axes."
        blocks: list[Block] = [
            Plot("candidates", plot_candidates(self.result), caption),
            _CANDIDATES,
            CollapsedTable("The candidates' scores", self._format_candidates()),
        ]
        if self.is_repaired:
            blocks.insert(0, f"The selected candidate is: {self.selected}.")
        return [Section("Scores on held-out data", [method, self._format_records()]), Section("Candidates", blocks)]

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
            record["new_unit"] = get_new_task_terms(result).unit
        if "new_head" in result:
            record["new_head"] = self._get_new_head_scores().dropna().to_dict()
        return record

    def changes(self, model: str) -> list[Change]:
        *old_rows, new_row = self._build_records().to_dict("records")
        changes = [
            Change.from_scores(get_label(row["data"]), self.terms, row["before"], row[model]) for row in old_rows
        ]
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

    def _format_records(self) -> pd.DataFrame:
        records = self._build_records()
        records["data"] = records["data"].map(get_label)
        old_rows = format_score_columns(records.iloc[:-1], self.terms, self.models)
        new_row = format_score_columns(records.iloc[-1:], self.new_terms, self.models)
        table = pd.concat([old_rows, new_row]).rename(columns=MODEL_LABELS)
        if self.new_terms != self.terms:
            return table.assign(unit=[self.terms.unit] * len(old_rows) + [self.new_terms.unit])
        return table.rename(columns={"data": f"{self.terms.unit} on"})

    def _build_shares(self) -> pd.DataFrame:
        """Build a table of the share of the loss that was recovered and of the gain that was retained."""
        return tabulate_with_interval(self.result, "share").set_axis(["won_back", "kept"]).rename_axis("share")

    def _build_candidates(self) -> pd.DataFrame:
        """Build a table of each candidate's validation scores. The base and the fine-tuned model come first."""
        scores = self.result["tried"].to_pandas().rename_axis(columns=None)
        if "tried_changed" in self.result:  # A repair by loss lacks it, as do earlier results.
            scores = scores.assign(changed=self.result["tried_changed"].values)
        return scores.assign(allowed=self.result["allowed"].values).reset_index()

    def _format_candidates(self) -> pd.DataFrame:
        table = self._build_candidates()
        table["candidate"] = table["candidate"].map(get_label)
        if "tried_kept" in self.result:
            retained = [format_percent(share) for share in self.result["tried_kept"].values]
            table.insert(table.columns.get_loc("allowed"), "gain retained", retained)
        return table.rename(columns={"old": "loss on old data", "new": "loss on new data", "allowed": "meets --keep"})

    def _get_new_head_scores(self) -> pd.Series:
        return self.result["new_head"].mean("data").to_series()

    def _get_retained_unit(self) -> str:
        if self.result.attrs.get("kept_exact"):
            return "exact match"
        return self.new_terms.unit if self.new_terms.higher_is_better else "loss"

    def describe_recovered(self) -> str:
        """Say how much of what fine-tuning lost the repair recovered."""
        attrs = self.result.attrs
        source = "text sampled from the base model" if attrs["sampled"] else "the old data"
        recovered = self._format_share("old")
        if recovered is None:
            return f"On {source}, the repaired model's {self._format_scores('old')}."
        if attrs.get("by_answers"):
            return f"The repair recovered {recovered} of the responses that fine-tuning changed."
        return f"The repair recovered {recovered} of what was lost on {source}, measured by {self.terms.unit}."

    def _describe_retained(self) -> str:
        """Say what was checked of the new task. A share of a loss would promise more than a loss can show."""
        opening = f"On rows of {self.result.attrs['new_data']} that the repair held out"
        unit = self._get_retained_unit()
        if unit == "loss":
            text = f"{opening}, the repaired model's {self._format_scores('new')}."
            scores = self.new_terms.sign * self.result["score"].sel(task="new").to_series()
            if scores["repaired"] - scores["after"] > _NOTABLE_EXTRA_GAIN * abs(scores["after"] - scores["before"]):
                text += " It can beat the fine-tuned model there, because the repair trains on other rows of that file."
            if self.new_terms.group == "token" and not {"text_score", "task_kind"} & set(self.result):
                text += " Only this loss was checked, and no responses were generated for the new task."
            return text

        retained = self._format_share("new")
        if retained is None:
            return f"{opening}, the repaired model's {self._format_scores('new')}."
        text = f"{opening}, the repaired model retains {retained} of the gain in {unit}."
        if self.result["share"].sel(task="new") < get_settings(self.result)["keep"]:
            text += " That is below --keep, which the model met on the separate validation rows."
        if self.result.attrs.get("kept_exact") and "task_kind" not in self.result:
            text += " Reworded prompts were not checked."
        return text

    def describe_failure(self) -> str:
        """Say why no model was saved."""
        harmed = self.result.attrs.get("harm")
        if harmed:
            reason = f"The best candidate did worse on test rows of {harmed}."
        elif _found_nothing_to_undo(self.result):
            share_changed = self._build_candidates().get("changed", [0, 0])[1]
            reason = _LOSS_DID_NOT_RISE if share_changed else "Fine-tuning changed none of the validation responses."
        else:
            reason = "No candidate forgets less while retaining enough of the new task."
        return f"Nothing beats the fine-tuned model, so no model was saved. {reason}"

    def suggest_keep(self) -> float:
        """Suggest a `keep` below the user's: a whole percentage that any runner-up reaches."""
        keep = get_settings(self.result)["keep"]
        runner_up = self._find_runner_up()
        highest_keep = keep - _KEEP_STEP if runner_up is None else min(runner_up["retained"], keep - 0.01)
        return max(math.floor(100 * highest_keep + 1e-9) / 100, 0.0)

    def _find_runner_up(self) -> pd.Series | None:
        """Find a candidate that fell short of `keep` but forgets far less. It has `recovered` and `retained` shares."""
        if "tried_kept" not in self.result:
            return None
        candidates = self._build_candidates().set_index("candidate").assign(retained=self.result["tried_kept"].values)
        base_loss, finetuned_loss = candidates["old"].iloc[:2]
        forgetting = finetuned_loss - base_loss
        if forgetting <= 0:
            return None

        candidates["recovered"] = (finetuned_loss - candidates["old"]) / forgetting
        lead = candidates.loc[self.selected, "old"] - candidates["old"]
        is_far_ahead = lead > _RUNNER_UP_MIN_LEAD * forgetting
        retains_enough = candidates["retained"] >= _RUNNER_UP_MIN_RETAINED
        alternatives = candidates[is_far_ahead & retains_enough & ~candidates["allowed"]]
        if alternatives.empty:
            return None
        return alternatives.loc[alternatives["retained"].idxmax()]

    def _describe_runner_up(self) -> list[str]:
        runner_up = self._find_runner_up()
        if runner_up is None:
            return []
        return [
            f"Another candidate fell short of --keep. On the validation rows, it recovers "
            f"{format_percent(runner_up['recovered'])} of what was lost, and retains "
            f"{format_percent(runner_up['retained'])} of the gain. To get one like it, try --keep "
            f"{self.suggest_keep():g}. If the model was fine-tuned on these very rows, they favour it, so give "
            "rows that were held out from training."
        ]

    def _describe_new_head(self) -> str:
        scores = self._get_new_head_scores().map(self.terms.format_score)
        text = f"With a new head for the old task, the fine-tuned model scores {scores['after']}"
        if self.is_repaired:
            text += f", and the repaired model {scores['repaired']}"
        return f"{text}."

    def _format_share(self, task: str) -> str | None:
        """Format a share with its interval. Return None if there was no clear loss, or gain, to take a share of."""
        row = tabulate_with_interval(self.result, "share").loc[task]
        if not np.isfinite(row).all():
            return None
        return format_share_with_interval(row)

    def _format_scores(self, task: str) -> str:
        terms = self.terms if task == "old" else self.new_terms
        scores = self.result["score"].sel(task=task).to_series().map(terms.format_score)
        return (
            f"{terms.unit} is {scores['repaired']}, against {scores['after']} for the fine-tuned model "
            f"and {scores['before']} for the base model"
        )


def _pop_out(options: Options) -> Path | None:
    """Remove the output folder from a repair's options, and return it if it is known."""
    values = options.pop("out", None)
    return Path(values[0]) if isinstance(values, list) else None


def _found_nothing_to_undo(result: xr.Dataset) -> bool:
    """Tell whether a chat repair found nothing to undo, and so tried no candidate beside the two given models."""
    return bool(result.attrs.get("by_answers")) and result.sizes["candidate"] == 2
