"""Ways to make weights that keep what fine-tuning gained, and forget less."""

from pentimento.checkpoints.repairs.base import Repair
from pentimento.checkpoints.repairs.distil import Distil
from pentimento.checkpoints.repairs.realign import Realign
from pentimento.checkpoints.repairs.shares import FitShares

REPAIRS: list[Repair] = [Realign(), FitShares(), Distil()]
"""Each starts from the candidate before it. All their candidates go to the choice, beside weight interpolation."""
