"""The report on a repaired checkpoint."""

import numpy as np
import pandas as pd

from pentimento.report import Block, Folded, Plot, Report, Section, in_units, share
from pentimento.report.checkpoints.figures import candidates_figure
from pentimento.report.split import bounded


class CheckpointRepair(Report):
    title = "What repair wins back"
    headline = ("score", "share")

    def answer(self) -> list[str]:
        result, lines = self.result, ["Nothing beats the fine-tuned model, so the saved model has its weights."]
        if result.attrs["repaired"]:
            old = "on text sampled from the old model" if result.attrs["sampled"] else "on the old data"
            won, kept = self._share("old", "wins back", f"what was lost {old}"), self._share("new", "keeps", "the gain")
            lines = [f"In {self.terms.unit}, the repaired model {won}, and {kept}.", f"The method: {result.chosen}."]
        elif abs(result["score"].sel(model="repaired") - result["score"].sel(model="after")).max() > 1e-4:
            lines.append("Rounded to the checkpoint's precision they score otherwise, as the table shows.")
        if "new_head" in result:
            scores = result["new_head"].mean("data").sel(model=["after", "repaired"])
            after, repaired = map(self.terms.level, scores.values)
            lines.append(
                f"With a head of its own, the old task scores {after} when fine-tuned, and {repaired} when repaired."
            )
        return lines

    def shown(self) -> list[pd.DataFrame]:
        return [in_units(self.tables()["records"], self.terms, self.result["model"].values.tolist())]

    def sections(self) -> list[Section]:
        unseen = f"In {self.terms.unit}, on documents that were used neither to fit nor to choose."
        caption = "On the documents that the choice was made on. Lower is better on both axes."
        plot, table = Plot("candidates", candidates_figure(self.result), caption), self.tables()["candidates"]
        return [
            Section("Before and after", [unseen, *self.shown()]),
            Section("Every candidate", [plot, Folded("Their losses", table)]),
        ]

    def next_steps(self) -> list[Block]:
        if not self.result.attrs["repaired"]:
            return ["Keep the fine-tuned model, or try again with a lower --keep or a higher --max-tokens."]
        advice = "Load the folder “model” with from_pretrained, and test it on your own evaluations before you use it."
        if self.result.attrs["sampled"]:
            advice += " Sampled text only stands in for old data, so diagnose it on real text, if you have any."
        return [advice]

    def tables(self) -> dict[str, pd.DataFrame]:
        result = self.result
        rows = np.vstack([result["old_score"].values, result["score"].sel(task="new").values])
        names = {"task": ["old"] * result.sizes["data"] + ["new"], "data": [*result["data"].values, result.new_data]}
        tried = result["tried"].to_pandas().rename_axis(columns=None).assign(allowed=result["allowed"].values)
        return {
            "records": pd.DataFrame(names | dict(zip(result["model"].values.tolist(), rows.T, strict=True))),
            "shares": bounded(result, "share").set_axis(["won_back", "kept"]).rename_axis("share").reset_index(),
            "candidates": tried.reset_index(),
        }

    def record(self) -> dict[str, object]:
        result, tables = self.result, self.tables()
        shares = tables["shares"].set_index("share")
        found = shares["value"].to_dict() | {
            "final": {task: result["score"].sel(task=task).to_series().to_dict() for task in ("old", "new")},
            "intervals": dict(zip(shares.index, shares[["low", "high"]].values, strict=True)),
            "chosen": result.chosen,
            "repaired": bool(result.attrs["repaired"]),
            "sampled": bool(result.attrs["sampled"]),
            "records": tables["records"].to_dict("records"),
            "candidates": tables["candidates"].to_dict("records"),
        }
        if "new_head" in result:
            found["new_head"] = result["new_head"].mean("data").to_series().dropna().to_dict()
        return found

    def _share(self, task: str, verb: str, whole: str) -> str:
        """A share is told only where there is a clear loss, or gain, for it to be a share of."""
        if np.isfinite(found := bounded(self.result, "share").loc[task]).all():
            return "{} {} ({} to {}) of {}".format(verb, *map(share, found), whole)
        after, repaired = map(self.terms.level, self.result["score"].sel(task=task, model=["after", "repaired"]).values)
        return f"scores {repaired} on the {task} data, where the fine-tuned one scores {after}"
