"""Diagnose, repair and protect fine-tuned Hugging Face models.

Start reading at `diagnose.py`, `repair.py` or `protect.py`. `config.py` has the tuned numbers of all three.
"""

from pentimento.finetuning.config import (
    ChatRepairConfig,
    DiagnosisConfig,
    DistillationConfig,
    DriftConfig,
    JudgeConfig,
    LossConfig,
    OptimizerConfig,
    PromptConfig,
    ProtectConfig,
    RegMeanConfig,
    RegressionConfig,
    RepairConfig,
    ScopeConfig,
    SelectionConfig,
    SkillConfig,
)

__all__ = [
    "ChatRepairConfig",
    "DiagnosisConfig",
    "DistillationConfig",
    "DriftConfig",
    "JudgeConfig",
    "LossConfig",
    "OptimizerConfig",
    "PromptConfig",
    "ProtectConfig",
    "RegMeanConfig",
    "RegressionConfig",
    "RepairConfig",
    "ScopeConfig",
    "SelectionConfig",
    "SkillConfig",
]
