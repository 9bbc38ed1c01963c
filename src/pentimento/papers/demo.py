"""The demo: a small network that forgets, and a teacher-student simulation that explains why."""

from pathlib import Path

import numpy as np
import xarray as xr

from pentimento.common.output_folder import check_output_folder, stage_output
from pentimento.common.results import save_result
from pentimento.continual.diagnose import diagnose
from pentimento.papers.digits import record_digits
from pentimento.theory.simulate import simulate


def run_demo(folder: Path, seed: int = 0) -> tuple[xr.Dataset, xr.Dataset]:
    """Run the simulation and the diagnosis. `folder` gets `theory.nc`, and the digits run as `digits.npz`."""
    check_output_folder(folder, "demo", names=["digits.npz", "theory.nc"])
    theory = simulate(sweep={"similarity": np.linspace(0, 1, 11).round(1).tolist()}, seeds=[seed], workers=1)
    with stage_output(folder, "demo") as staging:
        np.savez(staging / "digits.npz", **record_digits(seed))  # type: ignore[arg-type]
        save_result(theory, staging / "theory.nc")
    return theory, diagnose(folder / "digits.npz", seed=seed)
