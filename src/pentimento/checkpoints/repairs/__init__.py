"""Ways to make weights that keep what fine-tuning gained, and forget less."""

from pentimento.checkpoints.repairs.base import Repair
from pentimento.checkpoints.repairs.distil import Distil
from pentimento.checkpoints.repairs.realign import Realign

REPAIRS: list[Repair] = [Realign(), Distil()]
"""Each starts from the candidate before it. None is made once an earlier one is enough."""
