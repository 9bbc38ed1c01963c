"""The final error as a function of a schedule, and its gradient through the ODE.

A plan is (pieces, tasks): for each piece the learning rate, then the share of each task but the last. The current task
has the share that is left. For state y, velocity f and controls u, the adjoint p = ∂error/∂y runs backwards by
dp/dτ = −(∂f/∂y)ᵀ p, and a piece's gradient is the integral of pᵀ ∂f/∂u over it.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.linalg import expm

from pentimento.common.kernels import kernel
from pentimento.theory.course import Course
from pentimento.theory.engines import ode
from pentimento.theory.engines.lesson import Lesson
from pentimento.theory.engines.ode import velocity
from pentimento.theory.running import run_courses
from pentimento.theory.values import Piece

# The adjoint's intervals in a piece. They are short at its start, where the state jumps, and at its end, where p does.
_EDGES = (1 - np.cos(np.linspace(0, np.pi, 17))) / 2
_NUDGE = 1e-6


@dataclass(frozen=True)
class Stretch:
    """One piece of the schedule, in steps since the run began, and the lesson of its phase at a rate of 1."""

    begin: int
    end: int
    task: int
    lesson: Lesson


class Problem:
    """One run, whose first task is learned as usual and whose later ones follow a plan."""

    def __init__(self, course: Course, pieces: int) -> None:
        e = course.experiment
        run_courses([course], ode.train, until=1)
        self.course, self.stretches, self.dim = course, list[Stretch](), e.dim
        for task in range(1, e.tasks):
            lesson = course.lesson_of(task, Piece(0, 1.0, (1.0,) * e.tasks))
            bounds = sum(map(e.length, range(task))) + np.unique(np.linspace(0, e.length(task), pieces + 1).round())
            self.stretches += [Stretch(int(a), int(b), task, lesson) for a, b in pairwise(bounds)]
        self.start = ode.state_of(self.stretches[0].lesson)
        self.constants = {each.task: ode.constants_of(each.lesson) for each in self.stretches}
        self.head_rates = (1.0, 0.0) if e.head_lr is None and e.heads != "fixed" else (0.0, lesson.head_rate)
        self.lengths = np.array([each.end - each.begin for each in self.stretches])
        self.earlier = np.arange(e.tasks - 1) < np.array([[each.task] for each in self.stretches])

    def schedule(self, plan: np.ndarray) -> tuple[Piece, ...]:
        """A plan as an experiment takes it."""
        pieces = []
        for each, (lr, *shares) in zip(self.stretches, plan.tolist(), strict=True):
            mix = [*shares, 0.0]
            mix[each.task] = max(1 - sum(shares), 0.0)
            pieces.append(Piece(each.begin / self.dim, lr, tuple(mix)))
        return tuple(pieces)

    def error(self, plan: np.ndarray) -> float:
        """The mean of the tasks' final errors; infinite if the run diverges."""
        states = self._forward(plan, np.zeros(0))
        return np.inf if states is None else float(self._errors(states[-1][-1:])[0])

    def gradient(self, plan: np.ndarray) -> tuple[float, np.ndarray]:
        """The same error, and its gradient. Between two edges the Jacobian is held at its value midway."""
        if (states := self._forward(plan, (_EDGES[1:] + _EDGES[:-1]) / 2)) is None:
            return np.inf, np.zeros_like(plan)
        end, size = states[-1][-1], len(self.start)
        errors = self._errors(end + _NUDGE * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)]))
        adjoint, gradient = (errors[1 : 1 + size] - errors[1 + size :]) / (2 * _NUDGE), np.zeros_like(plan)
        for at, each in reversed(list(enumerate(self.stretches))):
            arguments = self._controls(each, plan[at]), *self.head_rates, each.lesson.rate, self.constants[each.task]
            widths = np.diff(_EDGES) * (each.end - each.begin) / self.dim
            total = np.r_[adjoint, np.zeros(plan.shape[1])]
            for flow in expm(_jacobians(states[at][1:-1], *arguments) * widths[:, None, None])[::-1]:
                total = total @ flow
            adjoint, gradient[at, 0] = total[:size], total[size]
            gradient[at, 1 : 1 + each.task] = total[size + 1 :][: each.task]
        return float(errors[0]), gradient

    def _controls(self, each: Stretch, row: np.ndarray) -> np.ndarray:
        """The rate, and the shares of the lesson's tasks after its first, of which the earlier ones come first."""
        return np.r_[row[: 1 + each.task], np.zeros(len(row) - 1 - each.task)]

    def _forward(self, plan: np.ndarray, inside: np.ndarray) -> list[np.ndarray] | None:
        """For each piece, the states at its start, at these fractions of it, and at its end."""
        states, state = [], self.start
        for each, row in zip(self.stretches, plan, strict=True):
            lr, *shares = self._controls(each, row)
            rates = lr * each.lesson.rate, lr * self.head_rates[0] + self.head_rates[1]
            arguments = np.array([1 - sum(shares), *shares]), *rates, *self.constants[each.task]
            times = np.r_[0, inside, 1] * (each.end - each.begin) / self.dim
            if (found := ode.integrate(state, times, arguments)) is None:
                return None
            states.append(found)
            state = found[-1]
        return states

    def _errors(self, states: np.ndarray) -> np.ndarray:
        trace = ode.trace_at(self.stretches[-1].lesson, states)
        if trace is None:
            return np.full(len(states), np.inf)
        return self.course.moments(trace).error(self.course.heads_of(trace)).mean(1)


@kernel()
def _jacobians(
    states: np.ndarray, controls: np.ndarray, head_slope: float, head_rate: float, rate: np.ndarray, constants: Any
) -> np.ndarray:
    """At each state, that of the velocity with respect to the state and the controls, which themselves stand still.

    They are central differences of closed forms.
    """
    size, width = states.shape[1], states.shape[1] + len(controls)
    found, point, shares = np.zeros((len(states), width, width)), np.empty(width), np.empty(len(controls))
    for at in range(len(states)):
        for column in range(width):
            for side in (-1.0, 1.0):
                for row in range(width):
                    point[row] = states[at, row] if row < size else controls[row - size]
                point[column] += side * _NUDGE
                lr, shares[0] = float(point[size]), 1.0
                for task in range(1, len(shares)):
                    shares[task] = point[size + task]
                    shares[0] -= shares[task]
                change = velocity(point[:size], 0.0, shares, lr * rate, lr * head_slope + head_rate, *constants)
                for row in range(size):
                    found[at, row, column] += side * change[row] / (2 * _NUDGE)
    return found
