"""A second opinion on the choice, from what an encoder-decoder writes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from pentimento.checkpoints.choice.search import INTERPOLATION, Candidate, Search
from pentimento.checkpoints.choice.writings import Writings
from pentimento.checkpoints.models.predictor import Predictor
from pentimento.checkpoints.weights.versions import Blend


@dataclass
class TextSearch(Search):
    """A repair follows the old model, mistakes and all, and so can undo what fine-tuning taught about the old task.

    Interpolation does not. It is chosen if its texts are clearly better on old data, and no worse on new.
    """

    texts: Writings
    loaded: Callable[[Blend], Predictor]

    def run(self, fitted: Iterable[tuple[str, Blend]]) -> Candidate:
        chosen = super().run(fitted)
        self.interpolate()
        rivals = [each for each in self.tried.values() if each.family == INTERPOLATION and self.allowed(each)]
        if chosen.family == INTERPOLATION or not rivals:
            return chosen
        rival = min(rivals, key=self.losses)
        for each in (chosen, rival):
            self.texts.hear(each.name, partial(self.loaded, each.blend))
        old, new = self.texts.lead(rival.name, chosen.name)
        return rival if old.value > 2 * old.error and new.value >= -new.error else chosen
