"""A repair's scores on the test split, and the candidates that were tried, as the variables of a result."""

from typing import Any

import numpy as np
import xarray as xr

from pentimento.common.resampling import independent_mean
from pentimento.finetuning.distill.scoring import (
    EXACT_MATCH,
    REPORTED,
    Scores,
    Split,
    estimate_share,
    estimate_share_of_counts,
    has_exact_answers,
    is_clearly_positive,
    share_variables,
    subtract,
)
from pentimento.finetuning.distill.select import Candidate, Selector


def summarise_repair(
    selector: Selector, selected: Candidate, test: Split, scores: list[Scores], responses: xr.Dataset | None
) -> xr.Dataset:
    """Describe a repair.

    Args:
        scores: The test scores of the base, the fine-tuned and the repaired model.
        responses: If the repair was selected by its responses, their comparison on the test prompts.
    """
    metrics = test.metrics(REPORTED)
    means = []  # (models, corpora)
    for model_scores in scores:
        values = [corpus_scores[metric.key] for corpus_scores, metric in zip(model_scores, metrics, strict=True)]
        means.append(test.means(values))
    old_means = np.array(means)[:, :-1].T
    new_means = np.array(means)[:, -1]
    variables: dict[str, Any] = {
        "score": (("task", "model"), [old_means.mean(0), new_means]),
        "old_score": (("data", "model"), old_means),
    }

    base, finetuned, repaired = [test.costs(model_scores, REPORTED) for model_scores in scores]
    recovered = estimate_share(test.old_mean, subtract(finetuned, repaired), subtract(finetuned, base))
    retained = estimate_share(test.new_mean, subtract(base, repaired), subtract(base, finetuned))
    if responses is not None:
        own_prompts = (responses["request_file"] == "").values
        base_kept, finetuned_kept, repaired_kept = responses["right"].values[:, own_prompts]
        recovered = estimate_share_of_counts(repaired_kept - finetuned_kept, base_kept - finetuned_kept)
        recovered = recovered._replace(low=np.minimum(recovered.low, 1), high=np.minimum(recovered.high, 1))

    # A clear gain in exact match says more than the gain in loss, and is reported in its place.
    is_by_exact_match = False
    if has_exact_answers(scores[1][-1]):
        base_exact, finetuned_exact, repaired_exact = [model_scores[-1][EXACT_MATCH] for model_scores in scores]
        variables["exact"] = ("model", [base_exact.mean(), finetuned_exact.mean(), repaired_exact.mean()])
        retained_exact = estimate_share_of_counts(repaired_exact - base_exact, finetuned_exact - base_exact)
        is_by_exact_match = bool(np.isfinite(retained_exact.value))
        if is_by_exact_match:
            retained = retained_exact
    variables |= share_variables("share", recovered, retained)

    candidates = list(selector.candidates.values())
    losses = [(selector.old_loss(candidate), selector.new_loss(candidate)) for candidate in candidates]
    variables["tried"] = (("candidate", "task"), losses)
    variables["family"] = ("candidate", [candidate.family for candidate in candidates])
    variables["tried_kept"] = ("candidate", [selector.retained(candidate) for candidate in candidates])
    variables["allowed"] = ("candidate", [selector.meets_keep(candidate) for candidate in candidates])
    if responses is not None:  # Not by `selector.generate_once`, which would have every candidate generate.
        changed = [candidate.generated.changed if candidate.generated else np.nan for candidate in candidates]
        variables["tried_changed"] = ("candidate", changed)

    coords = {
        "task": ["old", "new"],
        "model": ["before", "after", "repaired"],
        "data": [corpus.name for corpus in test.old],
        "candidate": [candidate.name for candidate in candidates],
    }
    attrs = {
        "chosen": selected.name,
        "repaired": int(selected is not selector.finetuned),
        "limit": selector.new_loss_limit,
        "new_data": test.new.name,
        "kept_exact": int(is_by_exact_match),
        "kept_on_validation": selector.retained(selected),
        **metrics[0].terms.attributes(new=metrics[-1].terms),
    }
    if responses is not None:
        attrs["by_answers"] = 1
    return xr.Dataset(variables, coords, attrs)


def find_harmed_prompts(responses: xr.Dataset, keep: float) -> list[str]:
    """Name the sets of prompts that the repair answers clearly worse than the fine-tuned model does.

    Questions on which fine-tuning gained belong to the new task, so they may lose what `keep` allows.
    """
    if "right" not in responses:
        return []
    harmed = []
    for name, scores in responses["right"].groupby(responses["request_file"]):
        scored = scores.dropna("asked")
        if not scored.size:
            continue
        base, finetuned, repaired = scored.transpose("model", ...).values
        allowed_loss = (1 - keep) * max((finetuned - base).mean(), 0)
        if is_clearly_positive(independent_mean(finetuned - repaired - allowed_loss)):
            harmed.append(str(name) or "the base model's own prompts")
    return harmed
