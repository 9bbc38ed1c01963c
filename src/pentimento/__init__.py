"""Explain, diagnose and repair forgetting in neural networks that keep learning.

The names in `__all__` are the whole public interface. Each is imported on first use, so `import pentimento`
is instant. Only `Recorder`, `Realigner`, `diagnose_finetuning` and the calls on checkpoints need PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pentimento.core.errors import InputError
from pentimento.core.version import __version__

if TYPE_CHECKING:
    from pentimento.api.checkpoints import diagnose_checkpoints, repair_checkpoints
    from pentimento.api.compare import compare
    from pentimento.api.diagnose import diagnose
    from pentimento.api.finetuning import diagnose_finetuning
    from pentimento.api.procrustes import procrustes_map
    from pentimento.api.realign import realign
    from pentimento.core.results import load_result, save_result
    from pentimento.deep.recording.recorder import Recorder
    from pentimento.deep.writing.realigner import Realigner
    from pentimento.recordings import decode_trials, diagnose_trials, repair_trials, trial_table
    from pentimento.repair.export import save_heads
    from pentimento.report.kinds import figures, summary, tables, write_report
    from pentimento.theory.control import optimise
    from pentimento.theory.experiment import Experiment
    from pentimento.theory.mixing import MixingSettings, mix
    from pentimento.theory.simulate import simulate

__all__ = [
    "Experiment",
    "InputError",
    "MixingSettings",
    "Realigner",
    "Recorder",
    "__version__",
    "compare",
    "decode_trials",
    "diagnose",
    "diagnose_checkpoints",
    "diagnose_finetuning",
    "diagnose_trials",
    "figures",
    "load_result",
    "mix",
    "optimise",
    "procrustes_map",
    "realign",
    "repair_checkpoints",
    "repair_trials",
    "save_heads",
    "save_result",
    "simulate",
    "summary",
    "tables",
    "trial_table",
    "write_report",
]

_HOMES = {
    "Experiment": "theory.experiment",
    "MixingSettings": "theory.mixing",
    "Realigner": "deep.writing.realigner",
    "Recorder": "deep.recording.recorder",
    "compare": "api.compare",
    "decode_trials": "recordings",
    "diagnose": "api.diagnose",
    "diagnose_checkpoints": "api.checkpoints",
    "diagnose_finetuning": "api.finetuning",
    "diagnose_trials": "recordings",
    "figures": "report.kinds",
    "load_result": "core.results",
    "mix": "theory.mixing",
    "optimise": "theory.control",
    "procrustes_map": "api.procrustes",
    "realign": "api.realign",
    "repair_checkpoints": "api.checkpoints",
    "repair_trials": "recordings",
    "save_heads": "repair.export",
    "save_result": "core.results",
    "simulate": "theory.simulate",
    "summary": "report.kinds",
    "tables": "report.kinds",
    "trial_table": "recordings",
    "write_report": "report.kinds",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pentimento' has no attribute {name!r}")
    import_module("pentimento.api.notebook")
    return getattr(import_module(f"pentimento.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
