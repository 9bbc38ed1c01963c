"""One run from start to end: its phases, and what happens at each switch of task. The same for every engine."""

from collections.abc import Mapping

import numpy as np
from scipy.linalg import block_diag

from pentimento.theory.consolidation import compute_penalty_strength
from pentimento.theory.engines.phase import (
    Phase,
    SharedSettings,
    StudentState,
    Trajectory,
    compute_overlaps,
    expand_parts,
    split_into_parts,
)
from pentimento.theory.experiment import Experiment
from pentimento.theory.initialisation import (
    RandomStream,
    draw_heads,
    draw_student,
    initialise,
    orthonormalise,
    pad_coordinates,
)
from pentimento.theory.moments import (
    Moments,
    compute_field_covariances,
    compute_moments,
    get_activation_codes,
    select_own_tasks,
)
from pentimento.theory.validation import Piece


class Run:
    """One seed of one experiment, as it is being trained.

    An engine trains the phase that `build_phase` describes, and `finish_phase` takes in the outcome.

    Args:
        experiment: What to run.
        seed: The seed of all that is random.
        start_arrays: The parts of the start that the user gave.
        full_weights: Whether weights have all D components, as the `weights` engine needs, and not coordinates.

    Attributes:
        steps, trajectories: The recorded steps and what was recorded at them. Each has one entry for step 0, and then
            one for each finished phase.
        diverged_phase: The phase in which the run diverged, if it did.
    """

    def __init__(
        self, experiment: Experiment, seed: int, start_arrays: Mapping[str, np.ndarray], full_weights: bool
    ) -> None:
        self.experiment = experiment
        self.seed = seed
        self.full_weights = full_weights
        self.n_parts = experiment.n_parts

        start = initialise(experiment, seed, start_arrays, full_weights)
        self.frame = start.frame
        self.teachers = start.teachers
        self.teacher_heads = start.teacher_heads
        self.teacher_coordinates = start.teachers @ start.frame.T  # (tasks, M, G·F)

        # One random state for the order of examples, and one for each task's training set.
        rng = RandomStream.EXAMPLES.make_generator(seed)
        rng_states = rng.integers(2**64, size=1 + experiment.tasks, dtype=np.uint64)
        self.train_set_seeds = rng_states[1:]
        path_integral = np.zeros((experiment.student, experiment.dim if experiment.si else 0))
        self.student = StudentState(start.student, start.heads, int(rng_states[0]), path_integral)

        self.anchor = np.zeros_like(start.student)
        self.penalty_strength = np.zeros((experiment.student, self.n_parts))
        self.diverged_phase: int | None = None
        self.steps = [np.zeros(1, np.int64)]
        self.trajectories = [self.build_constant_trajectory(1)]

    @property
    def n_finished_phases(self) -> int:
        """How many phases are done, which is also the index of the next."""
        return len(self.steps) - 1

    @property
    def is_finished(self) -> bool:
        """Whether every phase is done."""
        return self.n_finished_phases == self.experiment.tasks * self.experiment.cycles

    @property
    def current_task(self) -> int:
        """The task of the next phase, counted from 0."""
        return self.n_finished_phases % self.experiment.tasks

    def build_constant_trajectory(self, n_records: int) -> Trajectory:
        """Return the trajectory of the student if it does not move."""
        coordinates, self_overlaps = compute_overlaps(self.student.weights, self.frame, self.n_parts)
        return Trajectory(
            coordinates=np.repeat(coordinates[None], n_records, 0),
            self_overlaps=np.repeat(self_overlaps[None], n_records, 0),
            heads=np.repeat(self.student.heads[None], n_records, 0),
            final_student=self.student,
        )

    def get_task_heads(self, trajectory: Trajectory) -> np.ndarray:
        """Return each task's head (n, tasks, K). A shared head is repeated."""
        shape = (len(trajectory.heads), self.experiment.tasks, self.experiment.student)
        return np.broadcast_to(trajectory.heads, shape)

    def compute_grams(self, trajectory: Trajectory, task: int | None = None) -> np.ndarray:
        """Compute the Gram matrices of all units; or their fields' covariances under one task's inputs."""
        variances = np.ones(self.n_parts) if task is None else self.experiment.variances[task]
        return compute_field_covariances(
            trajectory.coordinates, trajectory.self_overlaps, self.teacher_coordinates, variances
        )

    def compute_moments(self, trajectory: Trajectory) -> Moments:
        """Compute the moments from which a trajectory's errors follow."""
        experiment = self.experiment

        def compute_under_inputs_of(task: int) -> Moments:
            return compute_moments(experiment, self.compute_grams(trajectory, task), self.teacher_heads)

        tasks_share_inputs = not np.ptp(experiment.variances, axis=0).any()
        if tasks_share_inputs:
            return compute_under_inputs_of(0)
        return select_own_tasks([compute_under_inputs_of(task) for task in range(experiment.tasks)])

    def compute_errors(self, trajectory: Trajectory) -> np.ndarray:
        """Compute each task's generalisation error (n, tasks)."""
        return self.compute_moments(trajectory).compute_error(self.get_task_heads(trajectory))

    def build_phase(self, index: int, piece: Piece | None = None) -> Phase:
        """Describe a phase at its full length, for the student as it is, with the rate and mix of any `piece`."""
        experiment = self.experiment
        piece = piece or Piece(0)
        lr = experiment.lr if piece.lr is None else piece.lr
        tasks = self._list_phase_tasks(index, has_mix=bool(piece.mix))
        student_activation, teacher_activations = get_activation_codes(experiment)
        anchor, penalty_strength = self._add_weight_decay()

        replays = len(tasks) > 1
        settings = SharedSettings(
            dim=experiment.dim,
            activation=student_activation,
            replay_period=(experiment.replay_period or 1) if replays else 1,
            replay_duration=experiment.replay_duration if replays else 1,
            sign_labels=experiment.labels == "sign",
            batch_size=experiment.batch_size,
            train_size=experiment.examples or 0,
        )
        return Phase(
            student=self.student,
            settings=settings,
            steps=choose_recorded_steps(experiment, experiment.count_steps(index % experiment.tasks)),
            frame=self.frame,
            teachers=self.teachers[tasks],
            teacher_heads=self.teacher_heads[tasks],
            teacher_activations=teacher_activations[tasks],
            head_indices=tasks % len(self.student.heads),
            label_noise=np.array([experiment.get_for_task("noise", task) for task in tasks]),
            input_noise=np.array([experiment.get_for_task("input_noise", task) for task in tasks]),
            train_set_seeds=self.train_set_seeds[tasks],
            unit_lrs=self._choose_unit_lrs(index, lr),
            head_lr=self._choose_head_lr(lr),
            anchor=anchor,
            penalty_strength=penalty_strength,
            input_variances=experiment.variances[tasks],
            task_shares=np.array(piece.mix)[tasks] / sum(piece.mix) if piece.mix else np.zeros(0),
        )

    def finish_phase(self, phase: Phase, trajectory: Trajectory) -> None:
        """Keep a phase's records, then make the switch: consolidate, re-initialise, copy the head."""
        experiment = self.experiment
        self.steps.append(self.steps[-1][-1] + phase.steps[1:])
        self.trajectories.append(trajectory)
        if self.is_finished:
            return

        next_index = self.n_finished_phases
        weights, heads, rng_state, path_integral = trajectory.final_student
        if experiment.consolidates:
            rng = RandomStream.FISHER.make_generator(self.seed, next_index)
            self._merge_penalty(weights, compute_penalty_strength(experiment, phase, trajectory.final_student, rng))
            if not self.full_weights:
                weights = self._move_anchor_into_frame(weights)
        if experiment.reinitialise:
            weights = self._redraw_weights()
            if experiment.heads != "fixed":
                heads = draw_heads(experiment, self.seed, next_index)
        if experiment.copy_head and next_index < len(heads):
            heads = heads.copy()
            heads[next_index] = heads[next_index - 1]
        self.student = StudentState(weights, heads, rng_state, np.zeros_like(path_integral))

    def _list_phase_tasks(self, index: int, has_mix: bool) -> np.ndarray:
        """List the tasks that supply a phase's examples, the current one first."""
        experiment = self.experiment
        current = index % experiment.tasks
        if has_mix:
            n_available = experiment.tasks
        elif experiment.replay_period:
            n_available = min(index, experiment.tasks)  # Those that have been learned.
        else:
            n_available = 0
        return np.array([current, *(task for task in range(n_available) if task != current)])

    def _choose_unit_lrs(self, index: int, lr: float) -> np.ndarray:
        """Return each unit's learning rate in a phase, which is 0 if it is frozen."""
        experiment = self.experiment
        task = index % experiment.tasks
        freezing_order = np.arange(experiment.student)
        if experiment.freeze == "important" and index > 0:
            last = self.trajectories[-1]
            importance = self.compute_moments(last).compute_importance(self.get_task_heads(last))
            freezing_order = np.argsort(-importance[-1, task - 1], kind="stable")
        unit_lrs = np.full(experiment.student, lr)
        unit_lrs[freezing_order[: experiment.get_for_task("frozen", task)]] = 0
        return unit_lrs

    def _choose_head_lr(self, lr: float) -> float:
        if self.experiment.heads == "fixed":
            return 0.0
        return lr if self.experiment.head_lr is None else self.experiment.head_lr

    def _add_weight_decay(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the anchor and strength of the whole penalty. Weight decay is one more quadratic, centred on zero."""
        if not self.experiment.weight_decay:
            return self.anchor, self.penalty_strength
        total_strength = self.penalty_strength + self.experiment.weight_decay
        anchor = self.anchor * expand_parts(self.penalty_strength / total_strength, self.anchor.shape[1])
        return anchor, total_strength

    def _merge_penalty(self, weights: np.ndarray, added_strength: np.ndarray) -> None:
        """Add a penalty that is centred on `weights`. Two quadratics sum to one, centred on their weighted mean."""
        old_strength = expand_parts(self.penalty_strength, added_strength.shape[1])
        total_strength = old_strength + added_strength
        old_share = np.divide(old_strength, total_strength, out=np.zeros_like(old_strength), where=total_strength > 0)
        self.penalty_strength = total_strength
        self.anchor = weights + expand_parts(old_share, weights.shape[1]) * (self.anchor - weights)

    def _move_anchor_into_frame(self, weights: np.ndarray) -> np.ndarray:
        """Change to a frame whose fixed directions also span the anchor, and return `weights` in that frame."""
        n_teacher_units = len(self.frame) // self.n_parts
        size = n_teacher_units + 2 * len(weights)
        new_parts = []
        for rows in split_into_parts(np.vstack([self.anchor, weights]), self.n_parts):
            # The anchor's rows come first, so they need only the first K of the new directions.
            remainder_coordinates, _ = orthonormalise(rows[:, n_teacher_units:])
            new_parts.append(pad_coordinates(np.hstack([rows[:, :n_teacher_units], remainder_coordinates]), size))

        self.frame = block_diag(*(pad_coordinates(frame, size) for frame in self._get_part_frames()))
        teachers_by_part = pad_coordinates(split_into_parts(self.teachers, self.n_parts), size)
        self.teachers = np.concatenate(list(teachers_by_part), -1)
        self.anchor, weights = np.vsplit(np.hstack(new_parts), 2)
        return weights

    def _redraw_weights(self) -> np.ndarray:
        experiment = self.experiment
        anchors = split_into_parts(self.anchor, self.n_parts)
        parts = []
        for part, frame in enumerate(self._get_part_frames()):
            existing_rows = np.vstack([frame, anchors[part]]) if experiment.consolidates else frame
            parts.append(
                draw_student(experiment, self.seed, self.n_finished_phases, existing_rows, self.full_weights, part)
            )
        return np.hstack(parts) / np.sqrt(self.n_parts)

    def _get_part_frames(self) -> list[np.ndarray]:
        """Return each part's own frame: the blocks on the diagonal of the whole."""
        column_blocks = split_into_parts(self.frame, self.n_parts)
        return [np.vsplit(columns, self.n_parts)[part] for part, columns in enumerate(column_blocks)]


def choose_recorded_steps(experiment: Experiment, n_steps: int) -> np.ndarray:
    """Return 0, and then the steps to record. They are always as many, so a short phase repeats some."""
    n_logarithmic = experiment.points // 2
    n_linear = experiment.points - n_logarithmic
    first_step = max(1, min(experiment.dim / 10, n_steps / 1000))
    logarithmic = np.geomspace(first_step, n_steps, n_logarithmic, endpoint=False)
    linear = np.linspace(n_steps / n_linear, n_steps, n_linear)[:-1]
    steps = np.r_[logarithmic, linear, n_steps, experiment.horizons]
    return np.r_[0, np.sort(steps.round().clip(1, n_steps))].astype(np.int64)
