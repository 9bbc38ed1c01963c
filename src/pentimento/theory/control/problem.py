"""The final error as a function of a schedule, and its gradient through the ODE.

A *plan* is a schedule as an array (pieces, tasks): for each piece the learning rate, then the share of each task but
the last. The current task has the share that is left. For state y, derivative f and controls u, the adjoint
p = ∂error/∂y runs backwards by dp/dτ = −(∂f/∂y)ᵀ p, and a piece's gradient is the integral of pᵀ ∂f/∂u over it.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.linalg import expm

from pentimento.common.kernels import kernel
from pentimento.theory.engines import ode
from pentimento.theory.engines.ode import compute_derivative
from pentimento.theory.engines.phase import Phase
from pentimento.theory.run import Run
from pentimento.theory.training import train_runs
from pentimento.theory.validation import Piece

_ADJOINT_EDGES = (1 - np.cos(np.linspace(0, np.pi, 17))) / 2
"""The adjoint's intervals, as fractions of a piece. They are short at its start, where the state jumps, and at its end,
where p does."""
_DIFFERENCE_STEP = 1e-6
"""The step of central differences."""


@dataclass(frozen=True)
class Segment:
    """The span of one piece of the schedule, in steps since the run began, and its phase at a learning rate of 1."""

    begin: int
    end: int
    task: int
    phase: Phase
    constants: ode.Constants


class ControlProblem:
    """One run, whose first task is learned as usual and whose later ones follow a plan.

    Attributes:
        segments: One for each row of a plan. Each later task is cut into at most `n_pieces`.
        lengths: Their numbers of steps.
        is_replayable: Which tasks each piece can replay (pieces, tasks − 1). They are those before its own.
    """

    def __init__(self, run: Run, n_pieces: int) -> None:
        experiment = run.experiment
        train_runs([run], ode.train, stop_before_phase=1)
        self.run = run
        self.dim = experiment.dim

        self.segments: list[Segment] = []
        every_task_at_unit_lr = Piece(0, 1.0, (1.0,) * experiment.tasks)
        first_step = experiment.count_steps(0)
        for task in range(1, experiment.tasks):
            phase = run.build_phase(task, every_task_at_unit_lr)
            constants = ode.get_constants(phase)
            n_steps = experiment.count_steps(task)
            boundaries = first_step + np.unique(np.linspace(0, n_steps, n_pieces + 1).round())
            for begin, end in pairwise(boundaries):
                self.segments.append(Segment(int(begin), int(end), task, phase, constants))
            first_step += n_steps
        self.lengths = np.array([segment.end - segment.begin for segment in self.segments])
        self.is_replayable = np.arange(experiment.tasks - 1) < np.array([[segment.task] for segment in self.segments])

        first_phase = self.segments[0].phase
        self.initial_state = ode.pack_state(first_phase)
        # The head's learning rate is the slope times the plan's, plus the offset.
        head_follows_plan = experiment.head_lr is None and experiment.heads != "fixed"
        self.head_lr_slope = 1.0 if head_follows_plan else 0.0
        self.head_lr_offset = 0.0 if head_follows_plan else first_phase.head_lr

    @property
    def length_shares(self) -> np.ndarray:
        """Each piece's share of all steps after the first task."""
        return self.lengths / self.lengths.sum()

    def to_schedule(self, plan: np.ndarray) -> tuple[Piece, ...]:
        """Convert a plan to the form that an experiment takes."""
        pieces = []
        for segment, (lr, *shares) in zip(self.segments, plan.tolist(), strict=True):
            mix = [*shares, 0.0]
            mix[segment.task] = max(1 - sum(shares), 0.0)
            pieces.append(Piece(segment.begin / self.dim, lr, tuple(mix)))
        return tuple(pieces)

    def compute_error(self, plan: np.ndarray) -> float:
        """Compute the mean of the tasks' final errors. It is infinite if the run diverges."""
        states_by_piece = self._solve_forward(plan, np.zeros(0))
        if states_by_piece is None:
            return np.inf
        return float(self._compute_mean_errors(states_by_piece[-1][-1:])[0])

    def compute_gradient(self, plan: np.ndarray) -> tuple[float, np.ndarray]:
        """Compute the same error, and its gradient. Between two edges the Jacobian is held at its value midway."""
        gradient = np.zeros_like(plan)
        midpoints = (_ADJOINT_EDGES[1:] + _ADJOINT_EDGES[:-1]) / 2
        states_by_piece = self._solve_forward(plan, midpoints)
        if states_by_piece is None:
            return np.inf, gradient
        error, adjoint = self._differentiate_final_error(states_by_piece[-1][-1])

        state_size = len(adjoint)
        for index, segment in reversed(list(enumerate(self.segments))):
            jacobians = _compute_jacobians(
                states_by_piece[index][1:-1],
                self._get_controls(segment, plan[index]),
                self.head_lr_slope,
                self.head_lr_offset,
                segment.phase.unit_lrs,
                tuple(segment.constants),
            )
            durations = np.diff(_ADJOINT_EDGES) * (segment.end - segment.begin) / self.dim
            # The controls are treated as more state that stands still, so their adjoint gathers the gradient.
            extended_adjoint = np.r_[adjoint, np.zeros(plan.shape[1])]
            for propagator in expm(jacobians * durations[:, None, None])[::-1]:
                extended_adjoint = extended_adjoint @ propagator
            adjoint = extended_adjoint[:state_size]
            n_controls = 1 + segment.task
            gradient[index, :n_controls] = extended_adjoint[state_size : state_size + n_controls]
        return error, gradient

    def _differentiate_final_error(self, state: np.ndarray) -> tuple[float, np.ndarray]:
        """Compute the mean error of a final state, and its gradient by central differences."""
        size = len(state)
        directions = np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])
        errors = self._compute_mean_errors(state + _DIFFERENCE_STEP * directions)
        errors_above = errors[1 : 1 + size]
        errors_below = errors[1 + size :]
        return float(errors[0]), (errors_above - errors_below) / (2 * _DIFFERENCE_STEP)

    def _get_controls(self, segment: Segment, row: np.ndarray) -> np.ndarray:
        """Return the rate, and the shares of the phase's replayed tasks. The earlier ones come first."""
        n_controls = 1 + segment.task
        return np.r_[row[:n_controls], np.zeros(len(row) - n_controls)]

    def _solve_forward(self, plan: np.ndarray, fractions: np.ndarray) -> list[np.ndarray] | None:
        """Return each piece's states at its start, at these fractions of it, and at its end. None if it diverges."""
        states_by_piece = []
        state = self.initial_state
        for segment, row in zip(self.segments, plan, strict=True):
            lr, *replay_shares = self._get_controls(segment, row)
            states = ode.integrate(
                state,
                times=np.r_[0, fractions, 1] * (segment.end - segment.begin) / self.dim,
                task_shares=np.array([1 - sum(replay_shares), *replay_shares]),
                unit_lrs=lr * segment.phase.unit_lrs,
                head_lr=lr * self.head_lr_slope + self.head_lr_offset,
                constants=segment.constants,
            )
            if states is None:
                return None
            states_by_piece.append(states)
            state = states[-1]
        return states_by_piece

    def _compute_mean_errors(self, states: np.ndarray) -> np.ndarray:
        trajectory = ode.unpack_states(self.segments[-1].phase, states)
        if trajectory is None:
            return np.full(len(states), np.inf)
        return self.run.compute_errors(trajectory).mean(1)


@kernel()
def _compute_jacobians(
    states: np.ndarray,
    controls: np.ndarray,
    head_lr_slope: float,
    head_lr_offset: float,
    unit_lrs: np.ndarray,
    constants: Any,
) -> np.ndarray:
    """Compute, at each state, the Jacobian of the derivative with respect to the state and the controls.

    They are central differences of closed forms. The controls' own rows are zero, since they stand still.
    """
    state_size = states.shape[1]
    full_size = state_size + len(controls)
    jacobians = np.zeros((len(states), full_size, full_size))
    point = np.empty(full_size)  # The state, then the learning rate, then the shares of replay.
    task_shares = np.empty(len(controls))
    for index in range(len(states)):
        for column in range(full_size):
            for sign in (-1.0, 1.0):
                for row in range(full_size):
                    point[row] = states[index, row] if row < state_size else controls[row - state_size]
                point[column] += sign * _DIFFERENCE_STEP

                lr = float(point[state_size])
                head_lr = lr * head_lr_slope + head_lr_offset
                task_shares[0] = 1.0
                for task in range(1, len(task_shares)):
                    task_shares[task] = point[state_size + task]
                    task_shares[0] -= task_shares[task]

                derivative = compute_derivative(
                    point[:state_size], 0.0, task_shares, lr * unit_lrs, head_lr, *constants
                )
                for row in range(state_size):
                    jacobians[index, row, column] += sign * derivative[row] / (2 * _DIFFERENCE_STEP)
    return jacobians
