"""Our repair method: fit each phase's drift, carry the old tasks' statistics through it, and rebuild their heads."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pentimento.linear.readout import Readout
from pentimento.objectives.base import Objective
from pentimento.repair.carry.drift import fit_drift
from pentimento.repair.carry.rebuild import new_head
from pentimento.repair.carry.statistics import Statistics
from pentimento.repair.carry.tuning import Tuning
from pentimento.repair.method import Current, Moved, Onset, State, Stored


@dataclass(frozen=True)
class Carry:
    """The `Method` that `realign` and `Realigner` use."""

    tuning: Tuning = field(default_factory=Tuning)

    def learn(self, onset: Onset, rows: np.ndarray) -> State:
        return Statistics.at_onset(onset, rows, self.tuning)._asdict()

    def advance(self, states: Sequence[State], current: Current, moved: Sequence[Moved]) -> list[State]:
        drift = fit_drift(current, moved, self.tuning)
        return [Statistics(**state).after(drift, self.tuning)._asdict() for state in states]

    def readout(self, objective: Objective, state: State, stored: Stored | None) -> Readout:
        statistics = Statistics(**state)
        head = new_head(statistics.belief(objective.exclusive, stored), self.tuning)
        return Readout(head.weight * statistics.scale.reshape(-1, 1), head.bias * statistics.scale, head.classes)
