"""Data mixing: forgetting on real data, against a task similarity set by blending two data sets."""

from typing import TYPE_CHECKING, Any

from pentimento.theory.mixing.settings import MixingSettings

if TYPE_CHECKING:
    from pentimento.theory.mixing.run import mix

__all__ = ["MixingSettings", "mix"]


def __getattr__(name: str) -> Any:
    """Import `mix` on first use, so that settings can be checked without loading the trainer."""
    if name != "mix":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pentimento.theory.mixing.run import mix

    return mix
