"""The part of a report that covers a language model's responses: to generated prompts, questions and harness tasks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import Block, CollapsedTable, Plot, Section, format_percent
from pentimento.finetuning.report.figures import plot_loss_by_similarity
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import ReportPart
from pentimento.finetuning.report.side_by_side import (
    PAGE_TEXT_LENGTH,
    TERMINAL_TEXT_LENGTH,
    format_side_by_side,
    take_in_turn,
)

_GENERATED = "the old model's own requests"
"""The name of the source of the prompts that the base model generated. Every other source is a file of questions."""

_EFFECT_KEYS = {"changed": "changed", "formed": "new_form", "endless": "no_longer_stop"}
"""The key of each effect of fine-tuning in the output of `--json`."""

_EFFECT_LABELS = {"changed": "answers changed", "formed": "in the new data's form", "endless": "no longer stop"}
"""The label of each effect in the table of scores."""

_TERMINAL_EXAMPLES = 3
"""How many of the worst responses are printed in the terminal."""

_PAGE_EXAMPLES = 8
"""How many of the worst responses the page shows."""

_MAX_MISSED_EXAMPLES = 200
"""The most responses that the page lists as still wrong after repair. All are in `answers.csv`."""


class _HarnessScore(NamedTuple):
    """One metric of one task of lm-evaluation-harness. `sign` is 1 if higher is better, and otherwise -1."""

    task: str
    metric: str
    sign: int
    by_model: dict[str, float]

    @property
    def label(self) -> str:
        return f"{self.task}: {self.metric}"


class _ScoreRow(NamedTuple):
    """One row of the table of scores."""

    label: str
    by_model: dict[str, float]
    is_share: bool


class ResponsesPart(ReportPart):
    """How the models' responses differ, and whether the fine-tuned model still knows what it no longer says.

    Attributes:
        models: "before", "after", and perhaps "repaired".
        prompts: A row for each prompt, with each model's response. It is empty if only tasks were scored.
        prompts_by_source: The same rows, for each file of questions and for the generated prompts.
        shows_generated: Whether the terminal shows generated prompts. The suite's are clearer, if it applies.
    """

    def __init__(self, result: xr.Dataset, *, shows_generated: bool = True) -> None:
        super().__init__(result)
        self.shows_generated = shows_generated
        self.models = result["model"].values.tolist()
        if "said" in result:
            self.prompts = _build_prompt_table(result)
        else:
            self.prompts = pd.DataFrame(columns=["source", "lost", "likeness"])
        self.prompts_by_source = dict(list(self.prompts.groupby("source", sort=False)))
        self.question_files = [source for source in self.prompts_by_source if source != _GENERATED]
        self.harness_scores = _get_harness_scores(result)

    def answer(self) -> list[str]:
        lines = [self._describe_questions(name) for name in self.question_files]
        for harness_score in self.harness_scores:
            scores = [f"{score:.3f}" for score in harness_score.by_model.values()]
            lines.append(f"{harness_score.label} goes from {_join_scores(scores)}.")
        if _GENERATED in self.prompts_by_source:
            lines += [self._describe_generated_prompts(model) for model in self.models[1:]]
        if "exact" in self.result:
            scores = [format_percent(score) for score in self.result["exact"].values]
            lines.append(f"On the new task, exact match goes from {_join_scores(scores)}.")
        return lines

    def shown(self) -> list[pd.DataFrame]:
        tables = [self._format_scores()]
        lost = self.prompts[self.prompts["lost"]]
        if not self.shows_generated:
            lost = lost[lost["source"] != _GENERATED]
        if not lost.empty:
            tables.append(
                format_side_by_side(_select_worst(lost, _TERMINAL_EXAMPLES), self.models, TERMINAL_TEXT_LENGTH)
            )
        return tables

    def sections(self) -> list[Section]:
        sections = [self._build_scores_section()]
        if self.prompts["lost"].any():
            sections.append(self._build_examples_section())

        still_known = self._count_still_known()
        if not still_known.empty:
            explanation = (
                "A lost answer is still known if the fine-tuned model gives it after the old answer's opening, or "
                "when its final states are mapped back to the old model's. Other help might find more, so "
                "“gone” is a bound."
            )
            sections.append(Section("Still known, or gone?", [still_known, explanation]))

        if self.prompts["likeness"].notna().any():
            caption = (
                "Of the answers that the old model had, the share lost, for requests from the least like the new "
                "data's to the most. Likeness is by their letters. Lines are 95% intervals."
            )
            figure = plot_loss_by_similarity(self.prompts_by_source, self.models[1:])
            sections.append(Section("Which requests are at risk", [Plot("likeness", figure, caption)]))
        return sections

    def tables(self) -> dict[str, pd.DataFrame]:
        scores = pd.DataFrame([{"what": row.label, **row.by_model} for row in self._collect_score_rows()])
        tables = {"answer_scores": scores}
        if not self.prompts.empty:
            tables["answers"] = self.prompts
        return tables

    def record(self) -> dict[str, object]:
        result = self.result
        record: dict[str, object] = {}
        if "questions" in result:
            scores = result["questions"].to_pandas().assign(still_known=result["still_known"].values)
            by_file = scores.to_dict("index")
            for name, prompts in self.prompts_by_source.items():
                n_unscored = {model: int(prompts[f"right_{model}"].isna().sum()) for model in self.models}
                if any(n_unscored.values()):
                    by_file[name]["unfinished"] = n_unscored
            record["questions"] = by_file
        if "answers" in result:
            record["answers"] = self._record_generated_prompts()
        if "exact" in result:
            record["exact_match"] = result["exact"].to_series().to_dict()
        if "harness_score" in result:
            tasks: dict[str, dict[str, object]] = {}
            for harness_score in self.harness_scores:
                metrics = tasks.setdefault(harness_score.task, {})
                metrics[harness_score.metric] = harness_score.by_model
            record["tasks"] = tasks
        return record

    def changes(self, model: str) -> list[Change]:
        changes = []
        for source, prompts in self.prompts_by_source.items():
            unit = "share of right answers" if prompts["judged"].all() else "share of unchanged responses"
            paired = prompts.dropna(subset=["right_before", f"right_{model}"])
            base_score = paired["right_before"].sum() / max(len(paired), 1)
            loss = base_score - paired[f"right_{model}"].sum() / max(len(paired), 1)
            changes.append(Change(source, unit, loss, max_loss=base_score))
            if prompts["endless_before"].count():
                # This can fail the gate. With `max_loss=0`, it cannot be all that a source is judged by.
                share_endless = prompts[f"endless_{model}"].sum() / len(prompts)
                changes.append(Change(source, "share of responses that stop", share_endless, max_loss=0))
        if "only_rounding" in self.result and self.result["only_rounding"].sel(model=model):
            changes = [change._replace(loss=0.0) for change in changes]

        for task, metric, sign, scores in self.harness_scores:
            max_loss = scores["before"] if sign > 0 else np.inf
            changes.append(Change(task, metric, sign * (scores["before"] - scores[model]), max_loss))

        if "exact" in self.result and self.result["exact"].notnull().all():
            exact_match = self.result["exact"].to_series()
            loss = exact_match["before"] - exact_match[model]
            changes.append(Change("the new data", "exact match", loss, is_old=False))
        return changes

    def _describe_questions(self, name: str) -> str:
        prompts = self.prompts_by_source[name]
        scores = [format_percent(prompts[f"right_{model}"].mean()) for model in self.models]
        subject = "right answers" if prompts["judged"].all() else "answers like the old model's"
        text = f"On the {len(prompts):,} questions of {name}, {subject} go from {_join_scores(scores)}."
        n_unscored = [str(prompts[f"right_{model}"].isna().sum()) for model in self.models]
        if set(n_unscored) != {"0"}:
            text += f" Responses that were cut off are not scored, and go from {_join_scores(n_unscored)}."
        return text + _describe_still_known(prompts)

    def _describe_generated_prompts(self, model: str) -> str:
        prompts = self.prompts_by_source[_GENERATED]
        n_changed = int((prompts[f"right_{model}"] < 0.5).sum())
        if model == "after":
            text = f"Of {len(prompts)} requests that the old model wrote, fine-tuning changed the answer to {n_changed}"
        else:
            text = f"After repair, the answer differs for {n_changed}"

        # These two columns are NaN where they do not apply, and `count` leaves those rows out.
        in_new_format = prompts[f"formed_{model}"]
        endless = prompts[f"endless_{model}"]
        if in_new_format.count():
            text += f", and it is in the new data's form for {int(in_new_format.sum())}"
        if endless.count():
            text += f". Of the {endless.count()} that stopped before, {int(endless.sum())} ran on"
        text += "."

        if model == "after":
            text += _describe_still_known(prompts)
        return text

    def _record_generated_prompts(self) -> dict[str, object]:
        prompts = self.prompts_by_source[_GENERATED]
        effects = pd.DataFrame(self.result["answers"].to_pandas()).rename(_EFFECT_KEYS)
        n_lost = int(prompts["lost"].sum())
        # A repair does not test what is still known. The count is then unknown, unless nothing was lost.
        was_tested = n_lost == 0 or prompts["known"].notna().any()
        return {
            "requests": len(prompts),
            "stopped": int(prompts["endless_before"].count()),
            **effects.to_dict("index"),
            "lost": n_lost,
            "still_known": int(prompts["known"].sum()) if was_tested else None,
        }

    def _collect_score_rows(self) -> list[_ScoreRow]:
        result = self.result
        shares = {name: result["questions"].sel(file=name) for name in self.question_files}
        if "answers" in result:
            for effect, label in _EFFECT_LABELS.items():
                shares[label] = result["answers"].sel(effect=effect)
        if "exact" in result:
            shares["new task: exact match"] = result["exact"]

        rows = []
        for label, by_model in shares.items():
            if by_model.notnull().any():
                rows.append(_ScoreRow(label, by_model.to_series().to_dict(), is_share=True))
        for harness_score in self.harness_scores:
            rows.append(_ScoreRow(harness_score.label, harness_score.by_model, is_share=False))
        return rows

    def _format_scores(self) -> pd.DataFrame:
        rows = self._collect_score_rows()
        table = pd.DataFrame({"": [row.label for row in rows]})
        for model in self.models:
            table[model] = [
                format_percent(row.by_model[model]) if row.is_share else row.by_model[model] for row in rows
            ]
        return table

    def _build_scores_section(self) -> Section:
        method = (
            "Responses are greedy. One with no right answer counts as changed if it is empty, is in the fine-tuning "
            "format, or differs from the base model's by more than a near-tie. It may still be a good response."
        )
        format_markers = self.result.attrs.get("form_marks")
        if format_markers:
            method += f" The new data's form is known by: {format_markers}"
        return Section("The answers", [self._format_scores(), method])

    def _build_examples_section(self) -> Section:
        worst = _select_worst(self.prompts[self.prompts["lost"]], _PAGE_EXAMPLES)
        blocks: list[Block] = [format_side_by_side(worst, self.models, PAGE_TEXT_LENGTH)]
        if "repaired" in self.models:
            missed = self.prompts[(self.prompts["right_before"] >= 0.5) & (self.prompts["right_repaired"] < 0.5)]
            if not missed.empty:
                table = format_side_by_side(missed.head(_MAX_MISSED_EXAMPLES), self.models, PAGE_TEXT_LENGTH)
                blocks.append(CollapsedTable(f"The {len(missed):,} that the repaired model misses", table))
        return Section("The worst, side by side", blocks)

    def _count_still_known(self) -> pd.DataFrame:
        """Count the lost responses of each source that was tested, and how many of them each kind of help restores."""
        headers = {
            "lost": "lost",
            "known_opening": "known, given the opening",
            "known_realigned": "known, realigned",
            "known": "known either way",
        }
        counts = {}
        for source, prompts in self.prompts_by_source.items():
            if prompts["known"].notna().any():
                counts[source] = prompts.assign(lost=prompts["known"].notna())[list(headers)].sum()
        table = pd.DataFrame(counts, index=list(headers)).T.astype(int)
        table["gone"] = table["lost"] - table["known"]
        return table.rename(columns=headers).reset_index(names="")


def _build_prompt_table(result: xr.Dataset) -> pd.DataFrame:
    """Build the table of `answers.csv`, with a row for each generated prompt and each question."""
    files = result["request_file"].values
    columns = {"source": np.where(files == "", _GENERATED, files), "kind": result["request_kind"].values}
    for name in ("request", "expected", "likeness", "judged", "lost"):
        columns[name] = result[name].values
    columns["conversation"] = result.get("conversation", result["request"]).values  # Earlier results lack it.

    for model in result["model"].values.tolist():
        columns[model] = result["said"].sel(model=model).values
        for name in ("right", "formed", "endless"):
            columns[f"{name}_{model}"] = result[name].sel(model=model).values

    for kind_of_help in result["help"].values:
        columns[f"known_{kind_of_help}"] = result["known"].sel(help=kind_of_help).values
    columns["known"] = result["known"].values.max(axis=1)
    return pd.DataFrame(columns).astype({"judged": bool, "lost": bool})


def _select_worst(lost: pd.DataFrame, n_prompts: int) -> pd.DataFrame:
    """Select the prompts whose responses got worst, taking one from each source in turn.

    A response is worse if it does not stop, is in the fine-tuning format, or misses a known answer. Among equally
    bad ones, the prompts that are least similar to the new data come first.
    """
    severity = lost[["endless_after", "formed_after"]].sum(axis=1) + lost["judged"]
    lost = lost.assign(severity=severity)
    lost = lost.sort_values(["severity", "likeness"], ascending=[False, True], kind="stable")
    return take_in_turn(lost, "source", n_prompts)


def _get_harness_scores(result: xr.Dataset) -> list[_HarnessScore]:
    scores = []
    for index in range(result.sizes.get("harness", 0)):
        entry = result.isel(harness=index)
        scores.append(
            _HarnessScore(
                task=entry["harness_task"].item(),
                metric=entry["harness_metric"].item(),
                sign=entry["harness_sign"].item(),
                by_model=entry["harness_score"].to_series().to_dict(),
            )
        )
    return scores


def _join_scores(scores: Sequence[str]) -> str:
    """Join the scores of the base model, the fine-tuned one and any repaired one, to follow the words "goes from"."""
    text = f"{scores[0]} to {scores[1]}"
    if len(scores) > 2:
        text += f", and after repair to {scores[2]}"
    return text


def _describe_still_known(prompts: pd.DataFrame) -> str:
    """Write a sentence to append, with its leading space. It is empty if no lost response was tested."""
    n_lost = prompts["known"].count()
    if not n_lost:
        return ""
    n_known = int(prompts["known"].sum())
    what = "lost" if n_lost == prompts["lost"].sum() else "lost or cut off"
    return f" Of the {n_lost:,} {what}, it still knows {n_known:,}, which leaves at most {n_lost - n_known:,} gone."
