"""The demo's report: a diagnosis, with the theory before it."""

from dataclasses import replace

import xarray as xr

from pentimento.common.report import Page, Section
from pentimento.continual.report.diagnosis import RunDiagnosis
from pentimento.theory.report import simulation


def build_demo_page(theory: xr.Dataset, digits: xr.Dataset) -> Page:
    """Explain, diagnose and repair on one page."""
    page = RunDiagnosis(digits).page()
    worst = float(theory["forgetting"].sel(task=1).isel(time=-1).mean("seed").idxmax())
    explain = (
        "In the simplest network that forgets, a student with two hidden units learns one teacher and then another. "
        "For an unrelated teacher it wakes its spare unit, and for the same teacher it keeps the unit it has. In "
        f"between it drags the old unit along. Solved exactly, forgetting peaks here at similarity {worst:g}."
    )
    setting = (
        "A small network is shown two handwritten digits. It learned four questions in turn, each with a new head: "
        "are the two alike in parity, in being under five, in having a loop, and in being prime? The digits are "
        "those of Alpaydin and Kaynak (1998), which come with scikit-learn."
    )
    first, *rest = page.sections
    sections = [
        Section("Explain: why networks forget", [explain, simulation.plot_hump(theory)]),
        Section("Diagnose: a real network", [setting, *first.blocks]),
        *rest,
    ]
    closing = replace(page.closing, title="Repair: what to do next")
    return replace(page, title="A network learns to compare digits, and forgets", sections=sections, closing=closing)
