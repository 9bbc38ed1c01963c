"""How often to replay, so that drift stays within what is allowed."""

from dataclasses import dataclass

_SAFE = 0.8
"""Below this share of the allowed drift, replay is eased."""
_LEAST, _MOST = 1 / 64, 2.0


@dataclass
class Dial:
    """Up to 1, `effort` is the share of steps with replay: one over Lee et al.'s period. Beyond, replay weighs more.

    It starts at 1, since most harm is done in the first few steps.
    """

    effort: float = 1.0
    credit: float = 0.0

    def turn(self, drift: float, allowed: float) -> None:
        """After a check. However low it had sunk, too much drift brings replay back at once."""
        if drift > allowed:
            self.effort = min(max(self.effort * drift / allowed, 1), _MOST)
        elif drift < _SAFE * allowed:
            self.effort = max(self.effort * min(max(drift / allowed, 0.25), 0.7), _LEAST)

    def weight(self) -> float:
        """For the next step, as a multiple of replay's usual weight; 0 if it has no replay."""
        self.credit += min(self.effort, 1)
        if self.credit < 1:
            return 0.0
        self.credit -= 1
        return max(self.effort, 1)
