"""Data mixing: forgetting on real data, against a task similarity set by blending two data sets."""

from pentimento.theory.mixing.run import mix
from pentimento.theory.mixing.settings import MixingSettings

__all__ = ["MixingSettings", "mix"]
