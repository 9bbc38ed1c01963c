"""Train runs to their ends with an engine: side by side, and piece by piece where they have a schedule."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from itertools import pairwise

import numpy as np

from pentimento.common import InputError
from pentimento.theory.engines.phase import Engine, Phase, Trajectory
from pentimento.theory.run import Run, choose_recorded_steps
from pentimento.theory.validation import Piece

_CHECKS_PER_TAU = 10
"""How often the error is compared with a threshold, as `Experiment` promises."""
_CHECKS_PER_CALL = 200
"""How far ahead the engine is run before those checks are looked at."""


def load_engine(name: str) -> Engine:
    """Import the engine of this name, and return its `train`."""
    return import_module(f"pentimento.theory.engines.{name}").train


def train_runs(
    runs: Sequence[Run], engine: Engine, *, mark_diverged: bool = False, stop_before_phase: int | None = None
) -> None:
    """Train every phase of each run, or those before `stop_before_phase`.

    A run that diverges is an error. With `mark_diverged` it is marked, and stands still from that phase on.
    """
    while True:
        runs = [run for run in runs if not run.is_finished and run.n_finished_phases != stop_before_phase]
        if not runs:
            return
        phases = [_cut_at_threshold(run, run.build_phase(run.n_finished_phases), engine) for run in runs]
        pieces_by_run = [_split_by_schedule(run, phase) for run, phase in zip(runs, phases, strict=True)]
        trajectories = _train_piece_by_piece(pieces_by_run, engine)

        for run, phase, trajectory in zip(runs, phases, trajectories, strict=True):
            if trajectory is None:
                if not mark_diverged:
                    raise _build_divergence_error(run)
                if run.diverged_phase is None:
                    run.diverged_phase = run.n_finished_phases
                trajectory = run.build_constant_trajectory(len(phase.steps) - 1)
            run.finish_phase(phase, trajectory)


def _split_by_schedule(run: Run, phase: Phase) -> list[Phase]:
    """Cut a phase into pieces of one rate and mix. A run that has diverged gets none.

    Each piece records the phase's steps that fall in it, and then its own end.
    """
    if run.diverged_phase is not None:
        return []
    experiment = run.experiment
    first_step = run.steps[-1][-1]
    n_steps = phase.steps[-1]
    schedule = [Piece(0), *(experiment.schedule or ())]
    starts = [round(piece.start * experiment.dim) - first_step for piece in schedule]
    boundaries = np.clip([*starts, n_steps], 0, n_steps)

    pieces = []
    for piece, (begin, end) in zip(schedule, pairwise(boundaries), strict=True):
        if begin < end:
            scheduled_phase = run.build_phase(run.n_finished_phases, piece) if experiment.schedule else phase
            recorded_steps = phase.steps[(phase.steps > begin) & (phase.steps <= end)]
            pieces.append(replace(scheduled_phase, steps=np.r_[begin, recorded_steps, end]))
    return pieces


def _train_piece_by_piece(pieces_by_run: list[list[Phase]], engine: Engine) -> list[Trajectory | None]:
    """Return one trajectory for each run's pieces, or None if it has none or diverges."""
    # The trajectories so far, by the index of each run that has not diverged.
    finished: dict[int, list[Trajectory]] = {index: [] for index, pieces in enumerate(pieces_by_run) if pieces}
    for position in range(max(map(len, pieces_by_run))):
        active = [index for index in finished if position < len(pieces_by_run[index])]
        batch = []
        for index in active:
            piece = pieces_by_run[index][position]
            if position > 0:
                piece = replace(piece, student=finished[index][-1].final_student)
            batch.append(piece)

        for index, trajectory in zip(active, _train_distinct(batch, engine), strict=True):
            if trajectory is None:
                del finished[index]
            else:
                finished[index].append(trajectory)
    return [_join_pieces(finished[index]) if index in finished else None for index in range(len(pieces_by_run))]


def _join_pieces(pieces: list[Trajectory]) -> Trajectory:
    """Concatenate the pieces' records, without the extra one that each has at its end."""
    return Trajectory(
        coordinates=np.concatenate([piece.coordinates[:-1] for piece in pieces]),
        self_overlaps=np.concatenate([piece.self_overlaps[:-1] for piece in pieces]),
        heads=np.concatenate([piece.heads[:-1] for piece in pieces]),
        final_student=pieces[-1].final_student,
    )


def _train_distinct(phases: Sequence[Phase], engine: Engine) -> list[Trajectory | None]:
    """Train phases, but only once those that must turn out the same, such as the first phases of a sweep over V."""
    fingerprints = [phase.fingerprint() for phase in phases]
    distinct_phases = dict(zip(fingerprints, phases, strict=True))
    trajectories = dict(zip(distinct_phases, engine(list(distinct_phases.values())), strict=True))
    return [trajectories[fingerprint] for fingerprint in fingerprints]


def _cut_at_threshold(run: Run, phase: Phase, engine: Engine) -> Phase:
    """Make a trial of a phase to find where its error first meets the threshold, and make the phase end there."""
    experiment = run.experiment
    if experiment.threshold is None or run.diverged_phase is not None:
        return phase
    threshold = experiment.get_for_task("threshold", run.current_task)
    n_steps = phase.steps[-1]
    steps_per_check = max(1, experiment.dim // _CHECKS_PER_TAU)

    student = phase.student
    for begin in range(0, n_steps, steps_per_check * _CHECKS_PER_CALL):
        steps = np.unique(np.minimum(begin + steps_per_check * np.arange(_CHECKS_PER_CALL + 1), n_steps))
        (trajectory,) = engine([replace(phase, student=student, steps=steps)])
        if trajectory is None:
            break
        is_met = run.compute_errors(trajectory)[:, run.current_task] <= threshold
        if is_met.any():
            return replace(phase, steps=choose_recorded_steps(experiment, steps[1 + is_met.argmax()]))
        student = trajectory.final_student
    return phase


def _build_divergence_error(run: Run) -> InputError:
    experiment = run.experiment
    return InputError(
        f"The run diverged in task {run.current_task + 1} (seed {run.seed}, similarity {experiment.similarity:g}, "
        f"lr {experiment.lr:g}). Lower lr or head_lr, or start from smaller weights. "
        "--mark-diverged (mark_diverged=True) marks such runs and carries on."
    )
