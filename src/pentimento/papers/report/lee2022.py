"""The report that reproduces Lee et al. (2022)."""

import numpy as np
import xarray as xr

from pentimento.common.report import Plot, Section
from pentimento.common.results import settings_of
from pentimento.papers.report import lee2022_figures as draw
from pentimento.papers.report import lee2022_mixing
from pentimento.papers.report.claims import Reproduction

_SETUPS = (
    "Every teacher-student result is given for three set-ups, whose settings are at the end of this page: as the "
    "paper states it; as in the authors' code; and started unequally, with the second unit's weights and first head "
    "100 times smaller, so that it is idle at the switch, as the paper's argument assumes."
)
_RULE = (
    "A claim holds where the whole 95% interval over seeds is above its bar. The value is for the first "
    "set-up, and the note gives the others."
)
_UNITS = "Solid lines are the specialised unit, dashed lines the spare one."


class Lee2022(Reproduction):
    title = "Lee et al. (2022): Maslow's hammer for catastrophic forgetting"

    def answer(self) -> list[str]:
        return [*super().answer(), _agreement(self.result)]

    def sections(self) -> list[Section]:
        return [Section("Verdicts", [_SETUPS, _RULE, self.verdicts()]), *_figures(self.result)]


def _figures(result: xr.Dataset) -> list[Section]:
    made = f"Made by the {settings_of(result)['preset']} preset."
    means = f"Lines are the ODE and crosses are SGD, both as means of {result.sizes['marked_seed']} seeds. {made}"
    single = f"Lines are the ODE and crosses are SGD, for one seed. {made}"

    def panels(name: str, remedy: str, curves: tuple[str, ...], caption: str) -> Plot:
        return Plot(name, draw.remedy(result, remedy, curves), f"{caption} {single}")

    def versus(name: str, other: str, curve: str, caption: str) -> Plot:
        return Plot(name, draw.against_replay(result, other, curve), f"{caption} {single}")

    hump = [
        Plot("fig1b", draw.hump(result), f"Figure 1b, and the same at the end of training. {means}"),
        Plot("joined", draw.split(result), f"{_JOINED} {means}"),
    ]
    hammer = [
        Plot("fig3abc", draw.overlaps(result), f"Figure 3a-c. {_UNITS} {single}"),
        Plot("fig3de", draw.movement(result), f"Figure 3d-e. Squared norms just after the switch. {single}"),
        *([Plot("idle", draw.idle(result), f"{_IDLE} {made}")] if "idle" in result else []),
        Plot("fig3fg", draw.reuse(result), f"Figure 3f-g, with the spare unit's whole growth. {means}"),
        Plot("deciles", draw.deciles(result), f"Deciles of I¹·I² over {result.sizes['seed']} seeds of the ODE. {made}"),
        Plot("appendix-b", draw.specialisation(result), f"{_APPENDIX_B} {made}"),
    ]
    ewc = [
        panels("fig5", "ewc", ("first error",), "Figure 5. The first task under EWC."),
        panels("fig9", "ewc", ("Q specialised", "Q spare"), f"Figure 9. Self-overlaps. {_UNITS}"),
        panels("fig10", "ewc", ("R specialised", "R spare"), f"Figure 10. Overlaps with teacher 1. {_UNITS}"),
    ]
    replay = [
        panels("fig6", "replay", ("first error",), "Figure 6. The first task under replay."),
        panels("fig11", "replay", ("Q specialised", "Q spare"), f"Figure 11. Self-overlaps. {_UNITS}"),
        panels("fig12", "replay", ("R specialised", "R spare"), f"Figure 12. Overlaps with teacher 1. {_UNITS}"),
        versus("fig7a", "ewc", "first error", "Figure 7a. Replay at T = 1 (solid) and strong EWC (dashed)."),
        versus(
            "fig7b", "restart", "first error", "Figure 7b. Replay alone (solid) and after re-initialising (dashed)."
        ),
    ]
    transfer = [
        panels("fig13", "ewc", ("second error",), "Figure 13. The second task under EWC."),
        panels("fig14", "replay", ("second error",), "Figure 14. The second task under replay."),
        versus("fig15", "ewc", "second error", "Figure 15. Figure 7a for the second task."),
        versus("fig16", "restart", "second error", "Figure 16. Figure 7b for the second task."),
        Plot("fig17", draw.transfer(result), f"Figure 17. Transfer 10,000 steps after the switch. {means}"),
    ]
    return [
        Section("The hump", hump),
        Section("Re-use against activation", hammer),
        Section("Elastic weight consolidation", ewc),
        Section("Replay", replay),
        Section("Transfer", transfer),
        *(lee2022_mixing.sections(result) if "mix_preset" in result else []),
    ]


_JOINED = (
    "The figure that joins the two papers. Forgetting at the end of training is split into misalignment, "
    "which a new head would win back, and true loss."
)
# Only the results of earlier releases have this figure.
_IDLE = (
    "What Fig. 3e depends on. A spare unit that has grown at all during the first task overlaps the second "
    "teacher in proportion to V, which gives it a head start. Medians over seeds of the ODE."
)
_APPENDIX_B = (
    "Appendix B. How much of the importance the top M units hold after one task, by SGD, set up as stated. "
    "Each dot is a seed, and the dotted line is the bar."
)


def _agreement(result: xr.Dataset) -> str:
    simulated = result.marks.sel(measure="first error")
    ratio = simulated / result.plain.sel(measure="first error", seed=simulated.marked_seed)
    return (
        f"Over {ratio.size} runs from matched starts, SGD at D = 1000 ends with an error on the first "
        f"task that differs from the ODE's by a median of {np.median(abs(ratio - 1)):.1%}."
    )
