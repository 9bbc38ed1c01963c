"""The split of a loss into its parts."""

from typing import TypeVar

import numpy as np
import xarray as xr

Losses = TypeVar("Losses", np.ndarray, xr.DataArray)

PARTS = ("lost", "rigid", "deformation", "forgotten")
SPLIT_CURVES = ("continual", "procrustes", "diagnostic")


def split_loss(continual: Losses, procrustes: Losses, diagnostic: Losses) -> dict[str, Losses]:
    """`PARTS`, from how much each curve has lost since onset. The last three add up to the first; none is clipped."""
    return dict(zip(PARTS, (continual, continual - procrustes, procrustes - diagnostic, diagnostic), strict=True))
