"""Diagnose, repair and protect fine-tuned Hugging Face models.

Start reading at `diagnose.py`, `repair.py` or `protect.py`. `config.py` has the tuned numbers of all three.
"""

from pentimento.finetuning.config import (
    ChatRepairConfig,
    DiagnosisConfig,
    DistillationConfig,
    JudgeConfig,
    LossConfig,
    OptimizerConfig,
    PromptConfig,
    ProtectConfig,
    RegMeanConfig,
    RepairConfig,
    SelectionConfig,
    SkillConfig,
)

__all__ = [
    "ChatRepairConfig",
    "DiagnosisConfig",
    "DistillationConfig",
    "JudgeConfig",
    "LossConfig",
    "OptimizerConfig",
    "PromptConfig",
    "ProtectConfig",
    "RegMeanConfig",
    "RepairConfig",
    "SelectionConfig",
    "SkillConfig",
]
