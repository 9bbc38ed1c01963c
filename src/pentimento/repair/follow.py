"""Following a recorded run from phase to phase, within a budget."""

from collections.abc import Callable

from pentimento.repair.budget import Budget
from pentimento.repair.memory import Memory, advance


def follow(budget: Budget, exemplars: int, progress: Callable[[int, int], None] | None = None) -> dict[str, Memory]:
    """Every old task's memory at the last phase, with `exemplars` stored examples per class."""
    memories: dict[str, Memory] = {}
    for done, phase in enumerate(budget.phases, 1):
        if memories:
            stored = [budget.exemplars(name, memory.rows, phase) for name, memory in memories.items()]
            advance(list(memories.values()), budget.current(phase), stored)
        for onset in budget.onsets(phase):
            memories[onset.name] = Memory(onset.features, onset.labels, onset.head, exemplars)
        if progress:
            progress(done, len(budget.phases))
    return memories
