"""What each engine can run, and roughly how long it takes."""

from typing import Any

from pentimento.common import InputError
from pentimento.theory.experiment import Experiment
from pentimento.theory.validation import Range

ENGINES = ("ode", "sgd", "weights")
_MAX_OPTIMISED_EQUATIONS = 200  # Each gradient of a schedule takes exponentials of many dense matrices of this size.
_MAX_EQUATIONS = 10_000  # The stiff solver keeps a dense Jacobian.
_MAX_WEIGHTS = 2 * 10**8  # This is 1.6 GB for each copy.


def check_engine(engine: str, experiment: Experiment) -> None:
    """Refuse a setting that `engine` cannot run, and name an engine that can."""
    if engine not in ENGINES:
        raise InputError(f"engine must be one of {', '.join(ENGINES)}, not {engine!r}.")
    if engine != "weights":
        _check_needs_no_weights(engine, experiment)
    if engine == "sgd":
        _check_sgd(experiment)
    _check_fisher(experiment)
    if engine == "ode":
        _check_ode(experiment)
    if engine == "weights":
        _check_weights(experiment)


def check_optimisable(experiment: Experiment) -> None:
    """Refuse an experiment whose schedule cannot be optimised."""
    check_engine("ode", experiment)
    has_schedule = experiment.replay_period or experiment.schedule
    # The adjoint is not carried through such a change, so only the first switch may make one.
    changes_at_switches = (
        experiment.consolidates or experiment.reinitialise or experiment.copy_head or experiment.freeze == "important"
    )
    changes_at_later_switches = experiment.tasks > 2 and changes_at_switches
    n_equations = count_equations(experiment)
    is_too_large = n_equations > _MAX_OPTIMISED_EQUATIONS
    is_used = {
        "a single task, since there is nothing to replay": experiment.tasks == 1,
        "a replay_period or a schedule, since the search chooses the replay itself": has_schedule,
        "a threshold, or several cycles": experiment.threshold is not None or experiment.cycles > 1,
        "a learning rate (lr) of 0": not experiment.lr,
        "three or more tasks together with a penalty, or another change at each switch": changes_at_later_switches,
        f"more than {_MAX_OPTIMISED_EQUATIONS} equations, and this experiment has {n_equations:,}": is_too_large,
    }
    for setting, used in is_used.items():
        if used:
            raise InputError(f"A schedule cannot be optimised with {setting}.")


def check_search_options(
    experiment: Experiment, budget: float, budget_of: str, max_lr: float | None, pieces: int
) -> dict[str, Any]:
    """Check the options of the search, and return them as a cell has them."""
    if max_lr is None:
        max_lr = 10 * experiment.lr
    options = {
        "budget": Range(float, 0, 1).check("budget is a share, and", budget),
        "max_lr": Range(float, experiment.lr, 1e7).check("max_lr", max_lr),
        "pieces": Range(int, 1, 200).check("pieces", pieces),
    }
    if budget_of not in ("examples", "learning"):
        raise InputError(f"budget_of is {budget_of!r}; choose examples or learning.")
    if budget_of == "learning":
        if experiment.head_lr is not None:
            raise InputError(
                "With a separate head_lr, the heads keep learning whatever the scheduled rate is, so the budget must "
                "be a share of examples (budget_of='examples')."
            )
        options["budget_of"] = budget_of  # The default is left out, as it is in the keys of stored cells.
    return options


def count_equations(experiment: Experiment) -> int:
    """Estimate how many equations the ODE has."""
    n_anchors = experiment.student if experiment.consolidates else 0
    n_per_unit = experiment.tasks * (experiment.teacher + 1) + experiment.student + n_anchors
    return experiment.n_parts * experiment.student * n_per_unit


def estimate_seconds(engine: str, experiment: Experiment) -> float:
    """Estimate the order of magnitude of one run's time.

    It decides only how a sweep is shared out. But that sets the keys of stored cells, so leave these numbers alone.
    """
    overhead_seconds = 2e-3
    n_units = experiment.student + experiment.teacher
    if engine == "ode":
        seconds_per_integral = 2e-3 if experiment.activation == "relu" else 1e-4
        n_phases = experiment.cycles * experiment.tasks
        return n_phases * (experiment.student * n_units) ** 2 * seconds_per_integral + overhead_seconds
    seconds_per_unit_step = 2e-8 if engine == "sgd" else 2e-9 * experiment.dim * experiment.batch_size
    return (experiment.total_steps + 50) * n_units * seconds_per_unit_step + overhead_seconds


def _has_separate_teacher_activation(experiment: Experiment) -> bool:
    activations = [experiment.get_for_task("teacher_activation", task) for task in range(experiment.tasks)]
    return any(activation not in (None, experiment.activation) for activation in activations)


def _check_needs_no_weights(engine: str, experiment: Experiment) -> None:
    is_used = {
        "synaptic intelligence (si)": experiment.si,
        "input_noise": any(experiment.get_for_task("input_noise", task) for task in range(experiment.tasks)),
        "sign labels": experiment.labels == "sign",
        "a sampled Fisher (fisher_samples)": experiment.fisher_samples,
        "a finite training set (examples)": experiment.examples,
    }
    for setting, used in is_used.items():
        if used:
            raise InputError(f"The {engine} engine cannot run {setting}. The weights engine can.")


def _check_sgd(experiment: Experiment) -> None:
    is_used = {
        "a batch_size above 1": experiment.batch_size > 1,
        "inputs with unequal variances": experiment.n_parts > 1 or (experiment.variances != 1).any(),
    }
    for setting, used in is_used.items():
        if used:
            raise InputError(f"The sgd engine cannot run {setting}. The ode and weights engines can.")


def _check_fisher(experiment: Experiment) -> None:
    needs_closed_form = experiment.ewc and experiment.fisher == "empirical" and not experiment.fisher_samples
    if needs_closed_form and (_has_separate_teacher_activation(experiment) or experiment.labels == "sign"):
        raise InputError(
            "The empirical Fisher has no closed form for sign labels or a separate teacher_activation. "
            "The weights engine can estimate it: set fisher_samples."
        )


def _check_ode(experiment: Experiment) -> None:
    if _has_separate_teacher_activation(experiment):
        raise InputError("The ode engine cannot run a separate teacher_activation. The sgd engine can.")
    n_equations = count_equations(experiment)
    if n_equations > _MAX_EQUATIONS:
        raise InputError(
            f"The ode engine solves up to {_MAX_EQUATIONS:,} equations, not {n_equations:,}. The sgd engine can run it."
        )


def _check_weights(experiment: Experiment) -> None:
    n_rows = experiment.student + experiment.tasks * experiment.teacher + experiment.batch_size
    n_weights = experiment.dim * n_rows
    if n_weights > _MAX_WEIGHTS:
        raise InputError(
            f"The weights engine holds up to {_MAX_WEIGHTS:,} weights and inputs, not {n_weights:,}. "
            "The sgd engine can run any dim."
        )
