"""Tell which of a teacher's greedy responses another model would change, without having it generate.

A greedy response stays the same as long as each of its tokens keeps the lead. One forward pass over the teacher's
response shows that, in a fraction of the time that generation takes. A repair selects its candidates so. What it
reports is judged by generated responses.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pentimento.finetuning.chat.judge import find_largest_drop
from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.chat.task import Prompt
from pentimento.finetuning.models.generation import TokenIds


@dataclass(frozen=True)
class MarginCheck:
    """A teacher's responses, with the lead that each of their tokens had over the next best, in logits.

    Attributes:
        max_odds_drop: A response has changed if a token loses the lead, and its odds fall by this factor.
    """

    prompts: Sequence[Prompt]
    responses: Sequence[TokenIds]
    margins: Sequence[np.ndarray]
    max_odds_drop: float

    @classmethod
    def create(
        cls, teacher: LM, prompts: Sequence[Prompt], responses: Sequence[TokenIds], max_odds_drop: float
    ) -> "MarginCheck":
        """Measure the teacher's margins. After that it is not needed."""
        return cls(prompts, responses, _measure_margins(teacher, prompts, responses), max_odds_drop)

    def find_changed(self, lm: LM) -> np.ndarray:
        """Return 1 for each response that the model would change, and otherwise 0."""
        margins = _measure_margins(lm, self.prompts, self.responses)
        drops = np.array(list(map(find_largest_drop, self.margins, margins)))
        return (~(drops < math.log(self.max_odds_drop))).astype(float)


def _measure_margins(lm: LM, prompts: Sequence[Prompt], responses: Sequence[TokenIds]) -> list[np.ndarray]:
    encoded = [lm.encode_prompt(prompt.chat) for prompt in prompts]
    return [np.array(score.margins) for score in lm.loglikelihood(encoded, responses)]
