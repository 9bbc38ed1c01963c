"""The demo's report: a diagnosis, followed by the theory."""

from dataclasses import replace

import xarray as xr

from pentimento.common.report import Page, Section
from pentimento.continual.report.diagnosis import RunDiagnosis
from pentimento.theory.report import simulation


def build_demo_page(theory: xr.Dataset, digits: xr.Dataset) -> Page:
    """Put the diagnosis, the theory and the advice on repair on one page."""
    page = RunDiagnosis(digits).page()
    worst = float(theory["forgetting"].sel(task=1).isel(time=-1).mean("seed").idxmax())
    explain = (
        "Forgetting is worst when the new task is neither unrelated to the old one nor the same (Lee et al. 2022). "
        "In this simulation, a student network with two hidden units learns to imitate one teacher network and then "
        "another. If the teachers are unrelated, the student learns the second with its spare unit. If they are the "
        "same, nothing has to change. In between, it re-uses the unit that the first task needs. In the exact "
        f"solution, forgetting peaks at a similarity of {worst:g}."
    )
    setting = (
        "A small network is shown pairs of handwritten digits, and learns four tasks in turn, each with a new head. "
        "The tasks ask whether the two digits agree in being even, in being under five, in having a loop, and in "
        "being prime. The digits are those of Alpaydin and Kaynak (1998), which come with scikit-learn."
    )
    first, *rest = page.sections
    sections = [
        Section("Diagnose: what the network forgot", [setting, *first.blocks]),
        *rest,
        Section("Explain: why networks forget", [explain, simulation.plot_hump(theory)]),
    ]
    closing = replace(page.closing, title="Repair: what to do next")
    return replace(page, title="A network learns to compare digits, and forgets", sections=sections, closing=closing)
