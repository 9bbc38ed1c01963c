"""From a pair of checkpoints and their data files to a diagnosis, whatever the kind of model."""

from pathlib import Path

from pentimento.checkpoints.data.options import Sampling
from pentimento.checkpoints.diagnosis.embedders import diagnose_embedders
from pentimento.checkpoints.diagnosis.predictors import diagnose_predictors
from pentimento.checkpoints.kinds.base import PredictorKind
from pentimento.checkpoints.pair import Pair
from pentimento.checkpoints.work import Work
from pentimento.checkpoints.writers.base import Outcome
from pentimento.core.errors import InputError
from pentimento.core.notices import Code, Notice, notice
from pentimento.core.progress import Progress


def diagnose_pair(
    pair: Pair,
    old_files: dict[str, Path],
    new_file: dict[str, Path],
    how: Sampling,
    by_block: bool | None,
    work: Work,
    progress: Progress | None,
) -> tuple[Outcome, list[Notice]]:
    """`new_file` may be empty."""
    kind = pair.kind
    if by_block and not isinstance(kind, PredictorKind):
        raise InputError(f"--by-block (by_block=) does not apply to a {kind.name}.")
    old, new = pair.read("before", old_files, how), pair.read("after", new_file, how)
    if isinstance(kind, PredictorKind):
        by_block = by_block is None or by_block
        result, notices = diagnose_predictors(pair, kind, old, new, work, by_block, how.seed, progress)
    else:
        result, notices = diagnose_embedders(pair, old, new, how, work, progress)
    chats = [notice(Code.CHATS_DIAGNOSED, [each.name]) for each in new if each.chats]
    return Outcome(pair, work, result.assign_attrs(kind.measures[0].terms.attributes())), chats + notices
