"""Decide which candidates to make. A search returns one only if the rule in `select.py` finds it better."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pentimento.finetuning.config import ChatRepairConfig, LossConfig, RepairConfig
from pentimento.finetuning.distill.scoring import EXACT_MATCH
from pentimento.finetuning.distill.select import Candidate, GenerationScores, Selector
from pentimento.finetuning.distill.train import Distiller
from pentimento.finetuning.models.weights import Blend

# The families of candidates.
REGMEAN = "RegMean"
REGRESSION = "block-wise regression"
DISTILLED = "RegMean and distillation"
INTERPOLATION = "weight interpolation"


def search_by_responses(selector: Selector, distiller: Distiller, repair_config: RepairConfig) -> Candidate:
    """Repair a chat model in rounds, each of which leans towards the task that fell short in the one before."""
    config = repair_config.chat
    has_changed = selector.generate_once(selector.finetuned).old_costs.any()
    # A repair must lower the old loss, and returning to the base model does not if fine-tuning has not raised it.
    if not has_changed or selector.old_loss(selector.finetuned) <= selector.old_loss(selector.base):
        return selector.finetuned

    budget = distiller.budget
    regressed = distiller.regress()
    blend = regressed or distiller.merge(round(budget * config.regmean_tokens))
    method = REGRESSION if regressed else REGMEAN
    distilled = f"{method} and distillation"
    merged = selector.add(method, method, blend)
    if not distiller.trainable_layers:
        search_line(selector, merged)
        return selector.select()

    # The loss is quick to measure, and mostly shows already that the merge is not enough.
    may_be_enough = selector.recovered(merged) >= repair_config.selection.little_recovered
    strictness = max(budget, 1)
    old_strictness = max(min(budget, 1) * config.merge_strictness, 1)
    if may_be_enough and selector.is_better(merged):
        if _is_good_enough(selector, merged, config, strictness, old_strictness):
            return merged
    else:
        selector.set_aside(merged)

    rounds = []
    round_config = config.refining_round if regressed else config.first_round
    weight_factor = 1.0

    for number in range(1, config.max_rounds + 1):
        weighted = replace(round_config, old_weight=weight_factor * round_config.old_weight)
        if not selector.has_exact_answers:
            weighted = replace(weighted, new_loss=_soften(weighted.new_loss, config.open_task_share))
        blend = distiller.distil(blend, number, weighted)
        latest = selector.add(distilled if number == 1 else f"{distilled} in {number} rounds", distilled, blend)
        rounds.append(latest)
        if number > 1 and selector.select() is selector.finetuned:
            # Nothing has won after two rounds, so `keep` need no longer be met with a margin. The validation rows are
            # often training rows, which favour the fine-tuned model.
            selector.keep_margin = 0

        meets_keep = selector.meets_keep(latest)
        if meets_keep and _harms_new_task(selector, latest, rounds[:-1], config):
            selector.set_aside(latest)
            break
        if meets_keep and _is_good_enough(selector, latest, config, strictness):
            # Earlier rounds were not good enough, though so few prompts may not tell them apart from this one.
            return latest if selector.is_better(latest) else selector.select()
        if number >= config.usual_rounds and selector.select() is not selector.finetuned:
            break
        if not meets_keep and _is_stuck(selector, rounds):
            break

        leans_old = meets_keep and _old_task_is_further_behind(selector.generate_once(latest), config)
        weight_factor *= repair_config.reweighting if leans_old else 1 / repair_config.reweighting
        if meets_keep:
            round_config = config.later_round
        elif selector.has_exact_answers:
            round_config = config.catch_up_round
        else:
            round_config = config.light_round
            blend = _mix(blend, selector.finetuned.blend, config.light_step_back)

    if selector.select() is selector.finetuned:
        search_line(selector, min(rounds, key=selector.new_task_costs))
    return selector.select()


def search_by_loss(selector: Selector, distiller: Distiller, config: RepairConfig) -> Candidate:
    """Try RegMean, distillation and then interpolation, until one recovers enough of the old loss."""

    def best_recovered() -> float:
        return selector.recovered(selector.select())

    def total_loss(candidate: Candidate) -> float:
        return float(np.nan_to_num(selector.old_loss(candidate) + selector.new_loss(candidate), nan=np.inf))

    enough = config.selection.enough_recovered
    little = config.selection.little_recovered
    merged = selector.add(REGMEAN, REGMEAN, distiller.merge())
    latest = merged
    round_config = distiller.fit_round_to_data(config.loss_round)
    if best_recovered() < enough and distiller.trainable_layers:
        latest = selector.add(DISTILLED, DISTILLED, distiller.distil(merged.blend, 1, round_config))
    if best_recovered() < enough:
        search_line(selector, min([merged, latest], key=total_loss))

    # Stepping back towards the fine-tuned model can cost most of what was recovered. More training may not.
    if best_recovered() < little and latest is not merged and not selector.meets_keep(latest):
        leaning = replace(round_config, old_weight=round_config.old_weight / config.reweighting)
        latest = selector.add(f"{DISTILLED} in 2 rounds", DISTILLED, distiller.distil(latest.blend, 2, leaning))
        search_line(selector, latest)
    if best_recovered() < little:
        search_interpolations(selector)
    return selector.select()


def pick_finalists(selector: Selector) -> list[Candidate]:
    """Return the few candidates whose texts are worth generating: the best by loss, and the best interpolation.

    Distillation follows the base model, mistakes and all, and so can undo what fine-tuning taught about the old task.
    Interpolation does not, which only the texts show.
    """
    best = selector.select()
    search_interpolations(selector)
    interpolations = [candidate for candidate in selector.candidates.values() if candidate.family == INTERPOLATION]
    finalists = dict.fromkeys([best, selector.select(interpolations)])
    return [candidate for candidate in finalists if candidate is not selector.finetuned]


def search_by_texts(selector: Selector, finalists: list[Candidate]) -> Candidate:
    """Take the finalist that writes best, and move it towards the fine-tuned model until its texts pass the rule."""
    if not finalists:
        return selector.finetuned
    start = selector.least_forgetting(finalists)
    candidate = start
    step = selector.config.step_back
    fraction = 0.0
    while not selector.is_better(candidate):
        fraction += step
        step *= 1.5
        if fraction >= 1:
            return selector.finetuned
        candidate = add_between(selector, start, selector.finetuned, fraction)
    return candidate


def search_line(selector: Selector, start: Candidate) -> None:
    """Try points towards the base model if `start` has gain to spare, and otherwise towards the fine-tuned model."""
    if selector.meets_keep(start):
        line = {0.0: start, 1.0: selector.base}
        _approach_limit(selector, line, lambda point: add_between(selector, start, selector.base, point))
    else:
        line = {0.0: selector.finetuned, 1.0: start}
        _approach_limit(selector, line, lambda point: add_between(selector, start, selector.finetuned, 1 - point))


def search_interpolations(selector: Selector) -> None:
    """Try shares of the whole fine-tuning update, unless that was done."""
    if any(candidate.family == INTERPOLATION for candidate in selector.candidates.values()):
        return

    def add_interpolation(undone: float) -> Candidate:
        return selector.add(f"{INTERPOLATION} at {1 - undone:.2f}", INTERPOLATION, {"after": 1 - undone})

    line = {0.0: selector.finetuned, 0.5: add_interpolation(0.5), 1.0: selector.base}
    _approach_limit(selector, line, add_interpolation)


def add_between(selector: Selector, start: Candidate, end: Candidate, fraction: float) -> Candidate:
    """Try the weights that lie this fraction of the way from `start` to `end`."""
    blend = _mix(start.blend, end.blend, fraction)
    return selector.add(f"{start.name}, then {fraction:.0%} of the way to {end.name}", start.family, blend)


def find_lost_exact_matches(selector: Selector, candidate: Candidate) -> list[np.ndarray]:
    """For each of the user's old data sets with short responses, mark the base model's exact matches that are lost."""
    lost = []
    users_corpora = slice(len(selector.data.old) - 1)  # The last old corpus is the base model's own conversations.
    for base_scores, scores in zip(selector.base.scores[users_corpora], candidate.scores[users_corpora], strict=True):
        if EXACT_MATCH in base_scores and base_scores[EXACT_MATCH].any():
            lost.append(1 - scores[EXACT_MATCH][base_scores[EXACT_MATCH] > 0])
    return lost


def _soften(loss: LossConfig, share: float) -> LossConfig:
    return replace(loss, label_weight=share * loss.label_weight, parting_weight=share * loss.parting_weight)


def _mix(start: Blend, end: Blend, fraction: float) -> Blend:
    versions = {**start, **end}
    return {
        version: (1 - fraction) * start.get(version, 0.0) + fraction * end.get(version, 0.0) for version in versions
    }


def _is_good_enough(
    selector: Selector, candidate: Candidate, config: ChatRepairConfig, strictness: float, old_strictness: float = 1.0
) -> bool:
    """Tell whether so few responses are still lost that another round is not worth its time.

    `strictness` divides every limit, and `old_strictness` further divides those on old data.
    """
    generated = selector.generate_once(candidate)
    lost_shares = [lost.mean() for lost in find_lost_exact_matches(selector, candidate)]
    return bool(
        strictness * old_strictness * max(lost_shares, default=0) <= config.max_lost_matches
        and strictness * old_strictness * generated.changed <= config.max_changed
        and strictness * generated.task_changed <= config.max_task_changed
    )


def _harms_new_task(selector: Selector, latest: Candidate, earlier: list[Candidate], config: ChatRepairConfig) -> bool:
    """Tell whether a round changes too many of the new task's responses, and more than one that could be saved.

    `keep` does not notice that, since it is measured on rows that are worded as the training data is.
    """
    best = selector.select(earlier)
    if best is selector.finetuned:
        return False
    allowed = max(selector.generate_once(best).task_changed, config.max_task_changed)
    return selector.generate_once(latest).task_changed > allowed


def _old_task_is_further_behind(generated: GenerationScores, config: ChatRepairConfig) -> bool:
    """Tell whether the share of changed responses exceeds its limit at least as far on old prompts as on new ones."""
    task_excess = generated.task_changed - config.max_task_changed
    return task_excess <= max(generated.changed - config.max_changed, 0)


def _is_stuck(selector: Selector, rounds: list[Candidate]) -> bool:
    """Tell whether more weight on the new task in the last round improved neither its exact match nor its loss."""
    if len(rounds) < 2 or selector.meets_keep(rounds[-2]):
        return False
    pairs = zip(selector.new_task_costs(rounds[-1]), selector.new_task_costs(rounds[-2]), strict=True)
    return all(latest_cost >= earlier_cost for latest_cost, earlier_cost in pairs)


def _approach_limit(selector: Selector, line: dict[float, Candidate], add_at: Callable[[float], Candidate]) -> None:
    """Try points from 0 to 1 on a line, closing in on the furthest one that meets `keep`. Point 0 meets it."""
    n_points = selector.config.line_search_points
    for n_tried in range(2 * n_points):
        low = max(point for point, candidate in line.items() if point == 0 or selector.meets_keep(candidate))
        beyond = [point for point in line if point > low]
        if not beyond or (low > 0 and n_tried >= n_points):
            return
        excesses = {point: selector.excess_new_loss(candidate) for point, candidate in line.items()}
        limit = _estimate_limit(excesses, low, min(beyond))
        just_short = math.floor(100 * limit - 0.5) / 100
        if just_short < low + 0.02:  # So small a step is not worth scoring.
            return
        line[just_short] = add_at(just_short)


def _estimate_limit(excesses: dict[float, float], low: float, high: float) -> float:
    """Estimate where the excess loss crosses 0 between two points. Near a good model it is about quadratic."""
    points = sorted(excesses, key=lambda point: (point not in (low, high), abs(point - low)))[:3]
    values = [excesses[point] for point in points]
    if len(points) == 2:  # Halfway, a parabola that starts almost flat has risen by this much.
        points.append(0.5)
        values.append(0.7 * excesses[0] + 0.3 * excesses[1])
    midpoint = (low + high) / 2
    if not np.isfinite(values).all() or max(values) >= 1e9:
        return midpoint
    roots = np.roots(np.polyfit(points, values, 2))
    return max((root.real for root in roots if not root.imag and low < root.real < high), default=midpoint)
