"""From a pair of checkpoints and their data files to a diagnosis, whatever the kind of model."""

from collections.abc import Mapping
from functools import partial

import xarray as xr

from pentimento.checkpoints.answers.diagnosis import NEEDS_OLD_DATA, AnswerDiagnosis
from pentimento.checkpoints.answers.hearing import can_answer
from pentimento.checkpoints.answers.interview import Asking
from pentimento.checkpoints.diagnosis.embedders import diagnose_embedders
from pentimento.checkpoints.diagnosis.predictors import diagnose_predictors
from pentimento.checkpoints.diagnosis.steps import steps_summary
from pentimento.checkpoints.kinds.base import PredictorKind
from pentimento.checkpoints.pair import Job, Pair
from pentimento.checkpoints.work import Work
from pentimento.checkpoints.writers.base import Outcome
from pentimento.core import Code, InputError, Notice, Stretches, notice


def diagnose_pair(
    job: Job, by_block: bool | None, asking: Asking, steps: Mapping[int, Pair]
) -> tuple[Outcome, list[Notice]]:
    """By default the view by block is given wherever there is a head. `steps` are other checkpoints of the run."""
    kind, chats = job.pair.kind, [each.name for each in job.new if each.chats]
    speaks = can_answer(job, asking)
    if not job.old and (by_block or not speaks):
        raise InputError(f"{NEEDS_OLD_DATA}. {'--by-block' if speaks else f'A {kind.name}'} cannot do without.")
    if by_block and not isinstance(kind, PredictorKind):
        raise InputError(f"--by-block (by_block=) does not apply to a {kind.name}.")
    asks, others = speaks and bool(asking or chats or not job.old), {n: p for n, p in steps.items() if p != job.pair}
    sizes = {"old answers": 100 * asks, "data": 200 * bool(job.old), "answers": 100 * asks, "steps": 100 * len(others)}
    stretches = Stretches(job.progress, sizes)
    answers = AnswerDiagnosis.begun(job, asking, stretches.steps("old answers")(2)) if asks else None

    on_data = job._replace(progress=partial(stretches.advance, "data") if asks or others else job.progress)
    result, notices = _on_data(on_data, by_block is None or by_block, job.work)
    if answers:
        result = xr.merge(
            [result, answers.of(job, job.work, probing=True)],
            compat="no_conflicts",
            combine_attrs="no_conflicts",
            join="exact",
        )
        notices = answers.notices(job) + notices
    elif chats:
        notices = [notice(Code.LOSS_ALONE, chats), *notices]
    stretches.steps("answers")(1)()

    found, step = dict.fromkeys(steps, result), stretches.steps("steps")(len(others))
    for number, pair in others.items():
        earlier, work = job._replace(pair=pair, progress=None), job.work / f"step {number}"
        found[number] = _on_data(earlier, False, work)[0]
        found[number] = found[number].assign(answers.of(earlier, work, probing=False)) if answers else found[number]
        step()
    terms = kind.measures[0].terms
    if steps:
        result = result.assign(over_run := steps_summary(found, terms.unit)).assign_attrs(over_run.attrs)
    return Outcome(job, result.assign_attrs(terms.attributes())), notices


def _on_data(job: Job, by_block: bool, tuned: Work) -> tuple[xr.Dataset, list[Notice]]:
    if not job.old:
        return xr.Dataset(), []
    if isinstance(kind := job.pair.kind, PredictorKind):
        return diagnose_predictors(job, kind, by_block, tuned)
    return diagnose_embedders(job, tuned)
