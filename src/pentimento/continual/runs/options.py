"""The options that settle what a run itself leaves open, and the limit on its width."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeAlias

MAX_UNITS = 32_768
"""The width of the widest layer that a run may have."""

Onsets: TypeAlias = Mapping[str, int] | str | None


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a run. `pentimento.diagnose` describes each field."""

    onsets: Onsets = None
    ignore_keys: str | Sequence[str] = ()
    allow_overlap: bool = False
    check_order: bool = True
    resize_heads: bool = False

    def ignores(self, key: str) -> bool:
        """Tell whether a key is in `ignore_keys`, or matches a pattern there."""
        patterns = [self.ignore_keys] if isinstance(self.ignore_keys, str) else self.ignore_keys
        return any(key == pattern or fnmatchcase(key, pattern) for pattern in patterns)
