"""Our repair method: fit each phase's drift, carry the old tasks' statistics through it, and rebuild their heads."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pentimento.common.linear import FORMS, Readout, calm
from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.carry.drift import fit_drift
from pentimento.continual.heads.carry.fitting import in_form, with_unused_rows
from pentimento.continual.heads.carry.reach import Region, trust
from pentimento.continual.heads.carry.rebuild import hedged, new_head
from pentimento.continual.heads.carry.shared import shared_head
from pentimento.continual.heads.carry.statistics import Statistics
from pentimento.continual.heads.carry.tuning import Tuning
from pentimento.continual.heads.method import Current, Moved, Onset, Repaired, State, Stored


@dataclass(frozen=True)
class Carry:
    """The `Method` that `realign` and `Realigner` use."""

    tuning: Tuning = field(default_factory=Tuning)

    def learn(self, onset: Onset, rows: np.ndarray) -> State:
        return Statistics.at_onset(onset, rows, self.tuning)._asdict()

    def advance(self, states: Sequence[State], current: Current, moved: Sequence[Moved]) -> list[State]:
        groups = current.groups
        current = current.only(calm(current.before, groups)[0] & calm(current.after, groups)[0])
        drift, region = fit_drift(current, moved, self.tuning), Region(current, self.tuning)
        return [Statistics(**state).after(drift, region, self.tuning)._asdict() for state in states]

    def readout(self, objective: Objective, state: State, stored: Stored | None) -> Repaired:
        statistics = Statistics(**state)
        belief, scale = statistics.belief(objective, stored, self.tuning), statistics.scale

        def unscaled(head: Readout) -> Readout:
            return Readout(head.weight * scale.reshape(-1, 1), head.bias * scale, head.classes)

        old, new = unscaled(statistics.head), new_head(belief, self.tuning)
        if new is belief.old_head:
            return Repaired(**vars(old))
        share = trust(float(statistics.reach), len(stored.targets) if stored else 0, objective.exclusive, self.tuning)
        if not share:
            return Repaired(**vars(old), trust=0.0)
        whole = unscaled(with_unused_rows(hedged(new, belief, share), belief, share))
        return Repaired(**vars(in_form(whole, old, FORMS[statistics.form.item()], belief)), trust=share)

    def shared_readout(
        self, objective: Objective, states: Sequence[State], labels: Sequence[np.ndarray], stored: Stored | None
    ) -> Repaired:
        tasks = [Statistics(**state) for state in states]
        least = trust(max(float(each.reach) for each in tasks), len(stored.targets) if stored else 0, True, self.tuning)
        return Repaired(**vars(shared_head(objective, tasks, labels, stored, self.tuning)), trust=least)
