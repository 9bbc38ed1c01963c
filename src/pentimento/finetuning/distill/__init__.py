"""Ways to make weights that keep what fine-tuning gained, and forget less."""

from pentimento.finetuning.distill.base import Repair
from pentimento.finetuning.distill.distil import Distil
from pentimento.finetuning.distill.regmean import Realign

REPAIRS: list[Repair] = [Realign(), Distil()]
"""Each starts from the candidate before it. None is made once an earlier one is enough."""
