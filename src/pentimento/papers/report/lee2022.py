"""The report that reproduces Lee et al. (2022)."""

import numpy as np
import xarray as xr

from pentimento.common.report import Block, Plot, Section
from pentimento.common.results import get_settings
from pentimento.papers.report import lee2022_figures as figures
from pentimento.papers.report import lee2022_mixing
from pentimento.papers.report.claims import Reproduction

_SETUPS = (
    "Every teacher-student result is given for three set-ups, whose settings are listed at the end of this page. The "
    "first follows the paper's text, and the second follows the authors' code. The third has an unequal "
    "initialisation, with the second unit's weights and first head 100 times smaller, so that this unit is idle at the "
    "task switch, as the paper's argument assumes."
)
_RULE = (
    "A claim holds if the whole 95% confidence interval over seeds is above its threshold. The value is that of the "
    "first set-up, and the note gives the others."
)
_UNITS = "Solid lines are the specialised unit, dashed lines the spare one."
_Q_CURVES = ("Q specialised", "Q spare")
_R_CURVES = ("R specialised", "R spare")


class Lee2022(Reproduction):
    """The report of `reproduce lee2022`."""

    title = "Lee et al. (2022): Maslow's hammer for catastrophic forgetting"

    def answer(self) -> list[str]:
        return [*super().answer(), _describe_agreement(self.result)]

    def sections(self) -> list[Section]:
        sections = [
            Section("Verdicts", [_SETUPS, _RULE, self.verdicts()]),
            Section("Forgetting against task similarity", self._plot_hump()),
            Section("Node re-use and node activation", self._plot_reuse()),
            Section("Elastic weight consolidation", self._plot_ewc()),
            Section("Replay", self._plot_replay()),
            Section("Transfer", self._plot_transfer()),
        ]
        if "mix_preset" in self.result:
            sections += lee2022_mixing.build_sections(self.result)
        return sections

    @property
    def _preset_note(self) -> str:
        return f"These runs use the {get_settings(self.result)['preset']} preset."

    @property
    def _means_note(self) -> str:
        n_seeds = self.result.sizes["marked_seed"]
        return f"Lines are the ODE and crosses are SGD, both as means of {n_seeds} seeds. {self._preset_note}"

    @property
    def _one_seed_note(self) -> str:
        return f"Lines are the ODE and crosses are SGD, for one seed. {self._preset_note}"

    def _plot_remedy(self, name: str, remedy: str, curves: tuple[str, ...], caption: str) -> Plot:
        return Plot(name, figures.plot_remedy(self.result, remedy, curves), f"{caption} {self._one_seed_note}")

    def _plot_against_replay(self, name: str, other: str, curve: str, caption: str) -> Plot:
        return Plot(name, figures.plot_against_replay(self.result, other, curve), f"{caption} {self._one_seed_note}")

    def _plot_hump(self) -> list[Block]:
        forgetting_caption = f"Figure 1b, and the same at the end of training. {self._means_note}"
        return [
            Plot("fig1b", figures.plot_forgetting(self.result), forgetting_caption),
            Plot("joined", figures.plot_decomposition(self.result), f"{_JOINED} {self._means_note}"),
        ]

    def _plot_reuse(self) -> list[Block]:
        result = self.result
        movement_caption = f"Figure 3d-e. Squared norms just after the switch. {self._one_seed_note}"
        reuse_caption = f"Figure 3f-g, with the spare unit's whole growth. {self._means_note}"
        deciles_caption = f"Deciles of I¹·I² over {result.sizes['seed']} seeds of the ODE. {self._preset_note}"
        plots: list[Block] = [
            Plot("fig3abc", figures.plot_overlaps(result), f"Figure 3a-c. {_UNITS} {self._one_seed_note}"),
            Plot("fig3de", figures.plot_movement(result), movement_caption),
        ]
        if "idle" in result:
            plots.append(Plot("idle", figures.plot_idle_unit(result), f"{_IDLE} {self._preset_note}"))
        plots += [
            Plot("fig3fg", figures.plot_reuse(result), reuse_caption),
            Plot("deciles", figures.plot_deciles(result), deciles_caption),
            Plot("appendix-b", figures.plot_specialisation(result), f"{_APPENDIX_B} {self._preset_note}"),
        ]
        return plots

    def _plot_ewc(self) -> list[Block]:
        return [
            self._plot_remedy("fig5", "ewc", ("first error",), "Figure 5. The first task under EWC."),
            self._plot_remedy("fig9", "ewc", _Q_CURVES, f"Figure 9. Self-overlaps. {_UNITS}"),
            self._plot_remedy("fig10", "ewc", _R_CURVES, f"Figure 10. Overlaps with teacher 1. {_UNITS}"),
        ]

    def _plot_replay(self) -> list[Block]:
        ewc_caption = "Figure 7a. Replay at T = 1 (solid) and strong EWC (dashed)."
        restart_caption = "Figure 7b. Replay alone (solid) and after re-initialising (dashed)."
        return [
            self._plot_remedy("fig6", "replay", ("first error",), "Figure 6. The first task under replay."),
            self._plot_remedy("fig11", "replay", _Q_CURVES, f"Figure 11. Self-overlaps. {_UNITS}"),
            self._plot_remedy("fig12", "replay", _R_CURVES, f"Figure 12. Overlaps with teacher 1. {_UNITS}"),
            self._plot_against_replay("fig7a", "ewc", "first error", ewc_caption),
            self._plot_against_replay("fig7b", "restart", "first error", restart_caption),
        ]

    def _plot_transfer(self) -> list[Block]:
        transfer_caption = f"Figure 17. Transfer 10,000 steps after the switch. {self._means_note}"
        return [
            self._plot_remedy("fig13", "ewc", ("second error",), "Figure 13. The second task under EWC."),
            self._plot_remedy("fig14", "replay", ("second error",), "Figure 14. The second task under replay."),
            self._plot_against_replay("fig15", "ewc", "second error", "Figure 15. Figure 7a for the second task."),
            self._plot_against_replay("fig16", "restart", "second error", "Figure 16. Figure 7b for the second task."),
            Plot("fig17", figures.plot_transfer(self.result), transfer_caption),
        ]


_JOINED = (
    "Forgetting at the end of training is decomposed, as in Anthes et al. (2023), into misalignment, which "
    "retraining the head would recover, and true loss."
)
# Only some stored results have the data for this figure.
_IDLE = (
    "Figure 3e depends on the initialisation. A spare unit that has grown at all during the first task "
    "overlaps the second teacher in proportion to V, which gives it a head start. Medians over seeds of the ODE."
)
_APPENDIX_B = (
    "Appendix B. The share of importance that the top M units hold after one task, with SGD in the stated set-up. "
    "Each dot is a seed, and the dotted line is the threshold."
)


def _describe_agreement(result: xr.Dataset) -> str:
    simulated = result.marks.sel(measure="first error")
    ratio = simulated / result.plain.sel(measure="first error", seed=simulated.marked_seed)
    return (
        f"Over {ratio.size} runs from matched starts, SGD at D = 1000 ends with an error on the first "
        f"task that differs from the ODE's by a median of {np.median(abs(ratio - 1)):.1%}."
    )
