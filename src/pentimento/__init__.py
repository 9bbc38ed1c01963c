"""Measure, repair and prevent catastrophic forgetting in neural networks.

The names in `__all__` are the whole public interface. Each is imported on first use, so `import pentimento`
is instant. Only `Recorder`, `Realigner`, `diagnose_finetuning` and the calls on checkpoints need PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pentimento.common.errors import InputError
from pentimento.common.version import __version__

if TYPE_CHECKING:
    from pentimento.common.report.kinds import figures, summary, tables, write_report
    from pentimento.common.results import load_result, save_result
    from pentimento.common.saved_heads import save_heads
    from pentimento.continual.compare import compare
    from pentimento.continual.diagnose import diagnose
    from pentimento.continual.diagnose_finetuning import diagnose_finetuning
    from pentimento.continual.procrustes import procrustes_map
    from pentimento.continual.pytorch.recording.recorder import Recorder
    from pentimento.continual.pytorch.writing.realigner import Realigner
    from pentimento.continual.realign import realign
    from pentimento.finetuning.api import diagnose_checkpoints, repair_checkpoints
    from pentimento.recordings.decode import decode_trials
    from pentimento.recordings.diagnose import diagnose_trials
    from pentimento.recordings.repair import repair_trials
    from pentimento.recordings.table import trial_table
    from pentimento.theory.control import optimise
    from pentimento.theory.experiment import Experiment
    from pentimento.theory.mixing import MixingSettings, mix
    from pentimento.theory.simulate import simulate

_HOMES = {
    "finetuning.api": ["diagnose_checkpoints", "repair_checkpoints"],
    "continual.compare": ["compare"],
    "continual.diagnose": ["diagnose"],
    "continual.diagnose_finetuning": ["diagnose_finetuning"],
    "continual.procrustes": ["procrustes_map"],
    "continual.realign": ["realign"],
    "common.results": ["load_result", "save_result"],
    "continual.pytorch.recording.recorder": ["Recorder"],
    "continual.pytorch.writing.realigner": ["Realigner"],
    "recordings.decode": ["decode_trials"],
    "recordings.diagnose": ["diagnose_trials"],
    "recordings.repair": ["repair_trials"],
    "recordings.table": ["trial_table"],
    "common.saved_heads": ["save_heads"],
    "common.report.kinds": ["figures", "summary", "tables", "write_report"],
    "theory.control": ["optimise"],
    "theory.experiment": ["Experiment"],
    "theory.mixing": ["MixingSettings", "mix"],
    "theory.simulate": ["simulate"],
}
__all__ = [
    "Experiment", "InputError", "MixingSettings", "Realigner", "Recorder", "__version__", "compare", "decode_trials",
    "diagnose", "diagnose_checkpoints", "diagnose_finetuning", "diagnose_trials", "figures", "load_result", "mix",
    "optimise", "procrustes_map", "realign", "repair_checkpoints", "repair_trials", "save_heads", "save_result",
    "simulate", "summary", "tables", "trial_table", "write_report",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            import_module("pentimento.common.report.notebook")
            return getattr(import_module(f"pentimento.{home}"), name)
    raise AttributeError(f"module 'pentimento' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
