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
from pentimento.finetuning.report.wording import (
    GENERATED_PROMPTS,
    MODEL_LABELS,
    format_count,
    format_count_cell,
    get_label,
)

_EFFECT_KEYS = {"changed": "changed", "formed": "new_form", "endless": "no_longer_stop"}
"""The key of each effect of fine-tuning in the output of `--json`."""

_EFFECT_ROWS = {"changed": "answers changed", "formed": "in the new data's form", "endless": "no longer stop"}
"""The name of each effect's row in `result.csv`."""

_EFFECT_LABELS = {
    "changed": "responses that changed",
    "formed": "responses in the fine-tuning format",
    "endless": "responses that no longer stop",
}
"""The label of each effect in the page's table of scores."""

_TERMINAL_EXAMPLES = 2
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


class ResponsesPart(ReportPart):
    """How the models' responses differ, and whether the fine-tuned model still knows what it no longer says.

    Attributes:
        models: "before", "after", and perhaps "repaired".
        prompts: A row for each prompt, with each model's response. It is empty if only tasks were scored.
        prompts_by_source: The same rows, for each file of questions and for the generated prompts.
        shows_generated: Whether the terminal shows examples of generated prompts. It does not if it shows the skills.
    """

    def __init__(self, result: xr.Dataset, *, shows_generated: bool = True) -> None:
        super().__init__(result)
        self.shows_generated = shows_generated
        self.models = result["model"].values.tolist()
        if "said" in result:
            self.prompts = _build_prompt_table(result)
        else:
            self.prompts = pd.DataFrame(columns=["source", "conversation", "lost", "likeness"])
        self.prompts_by_source = dict(list(self.prompts.groupby("source", sort=False)))
        self.question_files = [source for source in self.prompts_by_source if source != GENERATED_PROMPTS]
        self.harness_scores = _get_harness_scores(result)

    def list_worse(self, model: str) -> list[str]:
        changes = [change for change in self.changes(model) if change.is_old and change.loss > 0]
        return list(dict.fromkeys(change.source for change in changes if change.source != get_label(GENERATED_PROMPTS)))

    def answer(self) -> list[str]:
        lines = [self._describe_questions(name) for name in self.question_files]
        for task, metric, _, by_model in self.harness_scores:
            scores = [f"{score:.3f}" for score in by_model.values()]
            lines.append(f"On {task}, {metric} went from {_join_scores(scores)}.")
        if GENERATED_PROMPTS in self.prompts_by_source:
            lines.append(self._describe_generated_prompts())
        if "exact" in self.result:
            scores = [format_percent(score) for score in self.result["exact"].values]
            lines.append(f"On the new task, exact match went from {_join_scores(scores)}.")
        return lines

    def shown(self) -> list[pd.DataFrame]:
        # A conversation of several messages takes too many lines of a terminal.
        examples = self.prompts[self.prompts["lost"] & (self.prompts["conversation"].map(str.splitlines).map(len) <= 1)]
        if not self.shows_generated:
            examples = examples[examples["source"] != GENERATED_PROMPTS]
        if examples.empty:
            return []
        return [format_side_by_side(_select_worst(examples, _TERMINAL_EXAMPLES), self.models, TERMINAL_TEXT_LENGTH)]

    def sections(self) -> list[Section]:
        sections = [self._build_scores_section()]
        if self.prompts["lost"].any():
            sections.append(self._build_examples_section())

        still_known = self._count_still_known()
        if not still_known.empty:
            explanation = (
                "A lost response counts as still known if the fine-tuned model gives it after a prefix from the base "
                "model's response, or when its final hidden states are realigned with the base model's. Other kinds of "
                "help might recover more, so the last column is an upper bound."
            )
            sections.append(Section("Are the lost responses still in the model?", [explanation, still_known]))

        if self.prompts["likeness"].notna().any():
            caption = (
                "The share of the base model's responses that were lost, against the prompts' similarity to the "
                "training prompts. Similarity is measured on character n-grams. The lines are 95% intervals."
            )
            figure = plot_loss_by_similarity(self.prompts_by_source, self.models[1:])
            sections.append(Section("Which prompts are at risk", [Plot("likeness", figure, caption)]))
        return sections

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"answer_scores": self._build_scores()}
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
            unit = "share of correct answers" if prompts["judged"].all() else "share of unchanged responses"
            paired = prompts.dropna(subset=["right_before", f"right_{model}"])
            base_score = paired["right_before"].sum() / max(len(paired), 1)
            loss = base_score - paired[f"right_{model}"].sum() / max(len(paired), 1)
            changes.append(Change(get_label(source), unit, loss, max_loss=base_score))
            if prompts["endless_before"].count():
                # This can fail the gate. With `max_loss=0`, it cannot be all that a source is judged by.
                share_endless = prompts[f"endless_{model}"].sum() / len(prompts)
                changes.append(Change(get_label(source), "share of responses that stop", share_endless, max_loss=0))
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
        scores = [_format_score_sum(prompts[f"right_{model}"]) for model in self.models]
        subject = "correct answers" if prompts["judged"].all() else "responses that match the base model's"
        text = f"On {name}, {subject} went from {_join_scores(scores)}."
        n_unscored = [str(prompts[f"right_{model}"].isna().sum()) for model in self.models]
        if set(n_unscored) != {"0"}:
            text += (
                f" Responses that were cut off are not scored, and their number went from {_join_scores(n_unscored)}."
            )
        return text + _describe_still_known(prompts)

    def _describe_generated_prompts(self) -> str:
        prompts = self.prompts_by_source[GENERATED_PROMPTS]
        changed = format_count(int(self._get_effect("changed", "after").sum()), len(prompts), "prompts")
        text = f"Fine-tuning changed the responses to {changed} that the base model wrote."

        # The effects are those that the user is left with: the repaired model's, if there is one.
        model = self.models[-1]
        if model == "repaired":
            still_changed = format_count(int(self._get_effect("changed", model).sum()), len(prompts))
            text += f" After repair, {still_changed} differ from the base model's."
        n_in_new_format = int(self._get_effect("formed", model).sum())
        n_endless = int(self._get_effect("endless", model).sum())
        clauses = []
        if n_in_new_format:
            clauses.append(f"answers {n_in_new_format} in the fine-tuning format")
        if n_endless:
            clauses.append(f"fails to stop on {n_endless}")
        if clauses:
            text += f" The {MODEL_LABELS[model]} model {' and '.join(clauses)}."
        return text

    def _get_effect(self, effect: str, model: str) -> pd.Series:
        """Return, for each generated prompt, whether a model's response shows an effect; or NaN if it cannot."""
        prompts = self.prompts_by_source[GENERATED_PROMPTS]
        if effect == "changed":
            return prompts[f"right_{model}"] < 0.5
        return prompts[f"{effect}_{model}"]

    def _record_generated_prompts(self) -> dict[str, object]:
        prompts = self.prompts_by_source[GENERATED_PROMPTS]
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

    def _build_scores(self) -> pd.DataFrame:
        """Build a table of unformatted scores, with a row for each measurement and a column for each model."""
        result = self.result
        shares = {name: result["questions"].sel(file=name) for name in self.question_files}
        if "answers" in result:
            for effect, name in _EFFECT_ROWS.items():
                shares[name] = result["answers"].sel(effect=effect)
        if "exact" in result:
            shares["new task: exact match"] = result["exact"]

        rows = []
        for name, by_model in shares.items():
            if by_model.notnull().any():
                rows.append({"what": name, **by_model.to_series().to_dict()})
        for harness_score in self.harness_scores:
            rows.append({"what": harness_score.label, **harness_score.by_model})
        return pd.DataFrame(rows)

    def _format_scores(self) -> pd.DataFrame:
        """Build the page's table of scores, with counts wherever the responses are stored."""
        rows = []
        for name in self.question_files:
            prompts = self.prompts_by_source[name]
            rows.append([name, *(format_count_cell(prompts[f"right_{model}"]) for model in self.models)])
        if GENERATED_PROMPTS in self.prompts_by_source:
            for effect, label in _EFFECT_LABELS.items():
                if self._get_effect(effect, "after").count():
                    rows.append([label, *(format_count_cell(self._get_effect(effect, model)) for model in self.models)])
        if "exact" in self.result and self.result["exact"].notnull().any():
            rows.append(["exact match on the new task", *map(format_percent, self.result["exact"].values)])
        for harness_score in self.harness_scores:
            rows.append([harness_score.label, *harness_score.by_model.values()])
        return pd.DataFrame(rows, columns=["", *(MODEL_LABELS[model] for model in self.models)])

    def _build_scores_section(self) -> Section:
        method = (
            "Responses are generated by greedy decoding. If a prompt has no reference answer, its response counts as "
            "changed if it is empty, is in the fine-tuning format, or differs from the base model's by more than a "
            "near-tie between tokens. A changed response may still be a good one."
        )
        format_markers = self.result.attrs.get("form_marks")
        if format_markers:
            method += f" The fine-tuning format is recognised by these marks: {format_markers}"
        return Section("Responses", [self._format_scores(), method])

    def _build_examples_section(self) -> Section:
        worst = _select_worst(self.prompts[self.prompts["lost"]], _PAGE_EXAMPLES)
        blocks: list[Block] = [format_side_by_side(worst, self.models, PAGE_TEXT_LENGTH)]
        if "repaired" in self.models:
            missed = self.prompts[(self.prompts["right_before"] >= 0.5) & (self.prompts["right_repaired"] < 0.5)]
            if not missed.empty:
                table = format_side_by_side(missed.head(_MAX_MISSED_EXAMPLES), self.models, PAGE_TEXT_LENGTH)
                blocks.append(CollapsedTable(f"Responses that the repair did not restore ({len(missed):,})", table))
        return Section("Changed responses, side by side", blocks)

    def _count_still_known(self) -> pd.DataFrame:
        """Count the lost responses of each source that was tested, and how many of them each kind of help restores."""
        headers = {
            "lost": "lost",
            "known_opening": "known with a prefix",
            "known_realigned": "known when realigned",
            "known": "known either way",
        }
        counts = {}
        for source, prompts in self.prompts_by_source.items():
            if prompts["known"].notna().any():
                counts[get_label(source)] = prompts.assign(lost=prompts["known"].notna())[list(headers)].sum()
        table = pd.DataFrame(counts, index=list(headers)).T.astype(int)
        table["forgotten, at most"] = table["lost"] - table["known"]
        return table.rename(columns=headers).reset_index(names="")


def _build_prompt_table(result: xr.Dataset) -> pd.DataFrame:
    """Build the table of `answers.csv`, with a row for each generated prompt and each question."""
    files = result["request_file"].values
    columns = {"source": np.where(files == "", GENERATED_PROMPTS, files), "kind": result["request_kind"].values}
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
    """Join the scores of the base model, the fine-tuned one and any repaired one, to follow the words "went from"."""
    text = f"{scores[0]} to {scores[1]}"
    if len(scores) > 2:
        text += f", and after repair to {scores[2]}"
    return text


def _format_score_sum(scores: pd.Series) -> str:
    """Format a model's scores on questions as a count, or as a mean if the user's scorer gave partial credit."""
    if scores.dropna().isin([0, 1]).all():
        return format_count(int(scores.sum()), int(scores.count()))
    return f"a mean score of {format_percent(scores.mean())} on {scores.count():,}"


def _describe_still_known(prompts: pd.DataFrame) -> str:
    """Write a sentence to append, with its leading space. It is empty if no lost response was tested."""
    n_lost = prompts["known"].count()
    if not n_lost:
        return ""
    n_known = int(prompts["known"].sum())
    what = "lost" if n_lost == prompts["lost"].sum() else "lost or cut off"
    return (
        f" Given the start of the response or realigned hidden states, the fine-tuned model still gives {n_known:,} of "
        f"the {n_lost:,} that were {what}."
    )
