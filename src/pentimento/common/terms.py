"""How an objective's scores are named and written. A result carries its terms, so reports know no objective."""

import json
from dataclasses import asdict, dataclass

import xarray as xr

NEGLIGIBLE_DIFFERENCE = 0.005
"""A difference in a score that is not worth acting on, nor speaking of a share of."""


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The words of one objective.

    Attributes:
        objective: Its name, as `<task>/objective` gives it.
        unit: What its score is called.
        group: What one of the groups that it sorts examples into is called.
        loss: What the loss behind a unit's importance is called.
        percent: Whether scores are written as percentages, and their differences as points.
        higher_is_better: If not, a loss is a rise in the score.
        constant: The best score of an answer that ignores the input, if that is the same for all tasks.
    """

    objective: str
    unit: str
    group: str
    loss: str
    percent: bool = False
    higher_is_better: bool = True
    constant: float | None = None

    @property
    def sign(self) -> int:
        """A score times this grows as the model gets better."""
        return 1 if self.higher_is_better else -1

    @property
    def factor(self) -> int:
        """What a difference in the score is multiplied by, to be shown."""
        return 100 if self.percent else 1

    @property
    def measure(self) -> str:
        """What shown differences are in: "points of accuracy", or "R²"."""
        return f"points of {self.unit}" if self.percent else self.unit

    @property
    def subject(self) -> str:
        """What a readout has to find in the features."""
        return "classes" if self.group == "class" else "targets"

    def format_score(self, score: float) -> str:
        """Format a score: "72.5%", or "0.725"."""
        return f"{score:.1%}" if self.percent else f"{score:z.3f}"

    def format_difference(self, difference: float) -> str:
        """Format a difference as a bare number: "23.6", or "0.236"."""
        return f"{100 * difference:z.1f}" if self.percent else f"{difference:z.3f}"

    def format_change(self, difference: float) -> str:
        """Format a difference whose metric is known from the context: "23.6 points", or "0.236"."""
        amount = self.format_difference(difference)
        return f"{amount} points" if self.percent else amount

    def format_with_metric(self, difference: float) -> str:
        """Format a difference with its metric: "23.6 points of accuracy", "0.236 in R²", or "0.236 nats a token"."""
        if self.percent or self.objective == "language":
            return f"{self.format_difference(difference)} {self.measure}"
        return f"{self.format_difference(difference)} in {self.measure}"

    def is_below_constant(self, score: float) -> bool:
        """Tell whether a prediction that ignores the input is known to do better."""
        return self.constant is not None and self.sign * (score - self.constant) < 0

    def fraction_closed(self, start: float, reached: float, goal: float) -> float | None:
        """Return the fraction of the gap from `start` to `goal` that was closed; None if there was hardly any.

        The way starts no lower than a constant answer. R² has no floor, and from −50 any head would close 98%.
        """
        if self.constant is not None and self.is_below_constant(start):
            start = self.constant
        return (reached - start) / (goal - start) if self.sign * (goal - start) > NEGLIGIBLE_DIFFERENCE else None

    def attributes(self, new: "Terms | None" = None) -> dict[str, str]:
        """Convert the terms to attributes of a result. `new` are those of a fine-tune's own task."""
        attributes = {"objective": self.objective, "unit": self.unit, "terms": json.dumps(asdict(self))}
        if new and new != self:
            attributes["new_terms"] = json.dumps(asdict(new))
        return attributes


ACCURACY = Terms(objective="classification", unit="accuracy", group="class", loss="cross-entropy", percent=True)


def get_terms(result: xr.Dataset) -> Terms:
    """Read the terms of a diagnosis or a repair. A file of version 1 that another reader opened has none."""
    return Terms(**json.loads(result.attrs["terms"])) if "terms" in result.attrs else ACCURACY


def get_new_task_terms(result: xr.Dataset) -> Terms:
    """Read the terms of the task that a checkpoint was fine-tuned on."""
    return Terms(**json.loads(result.attrs["new_terms"])) if "new_terms" in result.attrs else get_terms(result)
