"""Group the runs of a simulation into the cells of a sweep.

A cell's content is its key in a store. So the grouping, with the constants here and the estimate of time behind it, is
part of the stored format: any change to it means that stored cells are no longer found.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pentimento.theory.engines.sgd import MAX_LANES

Cell = dict[str, Any]
RunSettings = tuple[int, dict[str, Any]]
"""A seed, and the settings of an `Experiment`."""

_CELL_SECONDS = 2.0
"""About how long a cell should take: long enough to be worth a file, and short enough to lose little in a kill."""
_SAMPLER = "box-muller"
"""How the `sgd` engine draws its examples. Its cells and results say so."""
_ZIGGURAT_LANES = 8
"""A store may hold `sgd` cells that name no sampler. The ziggurat method drew those, in groups of this many runs."""


def plan_cells(
    runs: Sequence[RunSettings],
    engine: str,
    mark_diverged: bool,
    n_similarities: int,
    total_seconds: float,
    find_stored: Callable[[Sequence[Cell]], list[bool]],
) -> list[Cell]:
    """Cut the runs, in order, into cells.

    Args:
        runs: Every run of the simulation, with the similarity varying fastest.
        engine: The engine's name.
        mark_diverged: Whether a run that diverges is marked, and not an error.
        n_similarities: How many similarities are swept. The ODE solves their common first phase once.
        total_seconds: The estimated time of all the runs.
        find_stored: Tells, for each of some cells, whether the store holds it.
    """
    options: Cell = {"engine": engine}
    if mark_diverged:
        options["mark_diverged"] = True

    def cut(multiple: int, options: Cell) -> list[Cell]:
        size = multiple * max(1, int(_CELL_SECONDS * len(runs) / total_seconds / multiple))
        return [options | {"runs": runs[first : first + size]} for first in range(0, len(runs), size)]

    if engine == "ode":
        return cut(n_similarities, options)
    if engine == "weights":
        return cut(1, options)

    cells = cut(MAX_LANES, options | {"sampler": _SAMPLER})
    ziggurat_cells = cut(_ZIGGURAT_LANES, options)
    ziggurat_stored = find_stored(ziggurat_cells)
    if not any(ziggurat_stored) or all(find_stored(cells)):
        return cells
    # Both samplers draw from one distribution, so the stored runs are kept and only the missing ones are made.
    return [
        cell if is_stored else cell | {"sampler": _SAMPLER}
        for cell, is_stored in zip(ziggurat_cells, ziggurat_stored, strict=True)
    ]


def name_sampler(cells: Sequence[Cell]) -> str:
    """Say what drew the examples of these `sgd` cells, for the settings of a result."""
    samplers = {cell.get("sampler", "ziggurat") for cell in cells}
    return " and ".join(sorted(samplers))
