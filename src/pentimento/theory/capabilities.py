"""What each engine can run, and roughly how long it takes."""

from pentimento.common import InputError
from pentimento.theory.experiment import Experiment

ENGINES = ("ode", "sgd", "weights")
_MAX_EQUATIONS = 10_000  # The stiff solver keeps a dense Jacobian.
_MAX_WEIGHTS = 2 * 10**8


def check_engine(engine: str, e: Experiment) -> None:
    """Refuse a setting that `engine` cannot run, and name an engine that can."""
    if engine not in ENGINES:
        raise InputError(f"engine must be one of {', '.join(ENGINES)}; not {engine!r}.")
    needs_weights = {
        "synaptic intelligence (si)": e.si,
        "input_noise": any(e.of_task("input_noise", task) for task in range(e.tasks)),
        "sign labels": e.labels == "sign",
        "a sampled Fisher (fisher_samples)": e.fisher_samples,
        "a finite training set (examples)": e.examples,
    }
    for setting, used in needs_weights.items():
        if used and engine != "weights":
            raise InputError(f"The {engine} engine cannot run {setting}. The weights engine can.")
    isotropic = [[1]] * e.tasks
    beyond_sgd = {
        "a batch_size above 1": e.batch_size > 1,
        "inputs of other variances": e.variances.tolist() != isotropic,
    }
    for setting, used in beyond_sgd.items():
        if used and engine == "sgd":
            raise InputError(f"The sgd engine cannot run {setting}. The ode and weights engines can.")
    mixed = any(e.of_task("teacher_activation", task) not in (None, e.activation) for task in range(e.tasks))
    if e.ewc and e.fisher == "empirical" and not e.fisher_samples and (mixed or e.labels == "sign"):
        raise InputError(
            "The empirical Fisher has no closed form for sign labels or a separate teacher_activation. "
            "The weights engine can estimate it: set fisher_samples."
        )
    if engine == "ode" and mixed:
        raise InputError("The ode engine cannot run a separate teacher_activation. The sgd engine can.")
    if engine == "ode" and equations(e) > _MAX_EQUATIONS:
        raise InputError(
            f"The ode engine solves up to {_MAX_EQUATIONS:,} equations, not {equations(e):,}. "
            "The sgd engine can run it."
        )
    weights = e.dim * (e.student + e.tasks * e.teacher + e.batch_size)
    if engine == "weights" and weights > _MAX_WEIGHTS:
        raise InputError(
            f"The weights engine holds up to {_MAX_WEIGHTS:,} weights and inputs, not {weights:,}. "
            "The sgd engine can run any dim."
        )


def equations(e: Experiment) -> int:
    """About how many the ODE has."""
    return e.variances.shape[1] * e.student * (e.tasks * (e.teacher + 1) + e.student * (1 + e.consolidates))


def seconds(engine: str, e: Experiment) -> float:
    """The order of magnitude of one run's time, which only decides how a sweep is shared out."""
    steps, units = e.cycles * sum(map(e.length, range(e.tasks))), e.student + e.teacher
    if engine == "ode":
        return e.cycles * e.tasks * (e.student * units) ** 2 * (2e-3 if e.activation == "relu" else 1e-4) + 2e-3
    return (steps + 50) * units * (2e-8 if engine == "sgd" else 2e-9 * e.dim * e.batch_size) + 2e-3
