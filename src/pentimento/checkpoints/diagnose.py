"""From a pair of checkpoints and their data files to a diagnosis, whatever the kind of model."""

from pentimento.checkpoints.diagnosis.embedders import diagnose_embedders
from pentimento.checkpoints.diagnosis.predictors import diagnose_predictors
from pentimento.checkpoints.kinds.base import PredictorKind
from pentimento.checkpoints.pair import Job
from pentimento.checkpoints.writers.base import Outcome
from pentimento.core import Code, InputError, Notice, notice


def diagnose_pair(job: Job, by_block: bool | None) -> tuple[Outcome, list[Notice]]:
    """By default the view by block is given wherever there is a head."""
    if isinstance(kind := job.pair.kind, PredictorKind):
        result, notices = diagnose_predictors(job, kind, by_block is None or by_block)
    elif by_block:
        raise InputError(f"--by-block (by_block=) does not apply to a {kind.name}.")
    else:
        result, notices = diagnose_embedders(job)
    chats = [notice(Code.CHATS_DIAGNOSED, [each.name]) for each in job.new if each.chats]
    return Outcome(job, result.assign_attrs(kind.measures[0].terms.attributes())), chats + notices
