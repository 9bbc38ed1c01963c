"""The decomposition of lost performance into rigid misalignment, deformation and true forgetting."""

from typing import TypeVar

import numpy as np
import xarray as xr

Losses = TypeVar("Losses", np.ndarray, xr.DataArray)

PARTS = ("lost", "rigid", "deformation", "forgotten")
DECOMPOSITION_CURVES = ("continual", "procrustes", "diagnostic")


def decompose_loss(continual: Losses, procrustes: Losses, diagnostic: Losses) -> dict[str, Losses]:
    """Compute `PARTS` from what each curve has lost since onset. The last three sum to the first; none is clipped."""
    return {
        "lost": continual,
        "rigid": continual - procrustes,
        "deformation": procrustes - diagnostic,
        "forgotten": diagnostic,
    }
