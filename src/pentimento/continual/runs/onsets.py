"""Find the onsets of tasks that a run does not mark, as in a stream that was recorded by snapshots alone."""

from collections.abc import Mapping, Sequence

from pentimento.common import InputError, format_list
from pentimento.common.checks import check_integer
from pentimento.continual.runs.keys import Key
from pentimento.continual.runs.manifest import Manifest
from pentimento.continual.runs.options import Onsets


def infer_onsets(
    source: str, keys: Mapping[str, Sequence[Key]], manifest: Manifest | None, onsets: Onsets
) -> dict[str, int]:
    """Return the `onsets` that the user gave, or the only possible ones of a stream. `keys` has each task's keys."""
    if isinstance(onsets, Mapping):
        return _check_given_onsets(source, keys, onsets)
    if onsets not in (None, "best"):
        raise InputError(f"onsets is {onsets!r}. Pass a dictionary from tasks to phases, or 'best'.")
    if manifest is None or not manifest.is_stream:
        if onsets is not None:
            raise InputError(f"{source} is not a stream of snapshots, so onsets='best' does not apply to it.")
        return {}

    inferred = {}
    for name, task_keys in keys.items():
        candidates = sorted({key.phase for key in task_keys if key.phase is not None})[:-1]
        train_scores = manifest.tasks[name].merits
        candidate_scores = {phase: train_scores[str(phase)] for phase in candidates if str(phase) in train_scores}
        if onsets == "best" and candidate_scores:
            inferred[name] = max(candidate_scores, key=candidate_scores.__getitem__)
        elif len(candidates) == 1:
            inferred[name] = candidates[0]
        elif candidates:
            hint = ""
            if candidate_scores:
                hint = " Or give --onsets best, for the phase in which its head did best in training."
            raise InputError(
                f"{source} has only snapshots, so it does not say when '{name}' had just been learned. Give one of "
                f"the phases {format_list(candidates)} as --onsets '{name}=PHASE' (onsets={{{name!r}: PHASE}}).{hint}"
            )
    return inferred


def _check_given_onsets(
    source: str, keys: Mapping[str, Sequence[Key]], user_onsets: Mapping[str, int]
) -> dict[str, int]:
    onsets = {str(name): phase for name, phase in user_onsets.items()}
    for name, phase in onsets.items():
        if name not in keys:
            raise InputError(f"{source} has no task '{name}', which onsets names. Its tasks are {format_list(keys)}.")
        if Key(name, "onset") in keys[name]:
            raise InputError(f"{source} marks the onset of '{name}' itself. Leave that task out of onsets.")
        first_phase = min((key.phase for key in keys[name] if key.phase is not None), default=0)
        onsets[name] = check_integer(f"The onset of '{name}'", phase, first_phase)
    return onsets
