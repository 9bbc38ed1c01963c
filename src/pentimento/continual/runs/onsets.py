"""Find the onsets of tasks that a run does not mark, as in a stream that was recorded by snapshots alone."""

from collections.abc import Mapping, Sequence

from pentimento.common import InputError, listed
from pentimento.common.checks import whole_number
from pentimento.continual.runs.keys import Key
from pentimento.continual.runs.manifest import Manifest
from pentimento.continual.runs.options import Onsets


def unmarked_onsets(
    source: str, keys: Mapping[str, Sequence[Key]], manifest: Manifest | None, given: Onsets
) -> dict[str, int]:
    """Return the onsets that are `given`, or the only possible ones of a stream. `keys` has each task's keys."""
    if isinstance(given, Mapping):
        return _checked(source, keys, given)
    if given not in (None, "best"):
        raise InputError(f"onsets is {given!r}; give a dictionary from tasks to phases, or 'best'.")
    if manifest is None or not manifest.is_stream:
        if given is not None:
            raise InputError(f"{source} is not a stream of snapshots, so onsets='best' does not apply to it.")
        return {}

    onsets = {}
    for name, task_keys in keys.items():
        candidates = sorted({key.phase for key in task_keys if key.phase is not None})[:-1]
        merits = manifest.tasks[name].merits
        scored = {phase: merits[str(phase)] for phase in candidates if str(phase) in merits}
        if given == "best" and scored:
            onsets[name] = max(scored, key=scored.__getitem__)
        elif len(candidates) == 1:
            onsets[name] = candidates[0]
        elif candidates:
            by_head = " Or give --onsets best, for the phase in which its head did best in training." if scored else ""
            raise InputError(
                f"{source} has only snapshots, so it does not say when '{name}' had just been learned. Give one of "
                f"the phases {listed(candidates)} as --onsets '{name}=PHASE' (onsets={{{name!r}: PHASE}}).{by_head}"
            )
    return onsets


def _checked(source: str, keys: Mapping[str, Sequence[Key]], given: Mapping[str, int]) -> dict[str, int]:
    onsets = {str(name): phase for name, phase in given.items()}
    for name, phase in onsets.items():
        if name not in keys:
            raise InputError(f"{source} has no task '{name}', which onsets names. Its tasks are {listed(keys)}.")
        if Key(name, "onset") in keys[name]:
            raise InputError(f"{source} marks the onset of '{name}' itself. Leave that task out of onsets.")
        first = min((key.phase for key in keys[name] if key.phase is not None), default=0)
        onsets[name] = whole_number(f"The onset of '{name}'", phase, first)
    return onsets
