"""Say whether a model has lost, kept or improved a skill, by a paired test on the prompts that both models finished."""

from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest

from pentimento.finetuning.config import SkillConfig

LOST = "lost"
KEPT = "kept"
IMPROVED = "improved"
UNCLEAR = "unclear"
NOT_APPLICABLE = "not applicable"


class Verdict(NamedTuple):
    """A verdict, and the share of prompts by which the model got worse.

    That is the share of the paired prompts. If the verdict is unclear, it is the share that the model left unscored.
    """

    name: str
    loss: float


def compare_scores(base_scores: np.ndarray, scores: np.ndarray, config: SkillConfig) -> Verdict:
    """Compare two models' scores on the same prompts. A score is 1, 0, or NaN if the response was not scored."""
    changes = scores - base_scores
    n_paired = int(np.isfinite(changes).sum())
    n_lost = int((changes < 0).sum())
    n_gained = int((changes > 0).sum())
    loss = (n_lost - n_gained) / max(n_paired, 1)

    # McNemar's exact test: if the models are equally good, a prompt on which they differ is as likely lost as gained.
    if n_lost != n_gained and abs(loss) >= config.min_change:
        p_value = binomtest(n_lost, n_lost + n_gained).pvalue
        if p_value < config.max_p_value:
            return Verdict(LOST if loss > 0 else IMPROVED, loss)

    is_passed = base_scores == 1
    n_unscored = int(np.isnan(scores[is_passed]).sum())
    if 2 * n_unscored > is_passed.sum():
        return Verdict(UNCLEAR, n_unscored / len(scores))
    return Verdict(KEPT, loss)
