"""The report on a repaired checkpoint."""

import json

import numpy as np
import pandas as pd

from pentimento.core.results import settings_of
from pentimento.report import Block, Folded, Plot, Section, in_units, share
from pentimento.report.checkpoints.answers import Answers
from pentimento.report.checkpoints.figures import candidates_figure
from pentimento.report.checkpoints.parts import InParts, Part
from pentimento.report.checkpoints.texts import Texts
from pentimento.report.split import bounded


class CheckpointRepair(InParts):
    title = "What repair wins back"
    headline = ("score", "share", "answers", "questions", "still_known", "exact", "harness_score", "text_score")

    def _parts(self) -> list[Part]:
        answered = any(name in self.result for name in ("said", "exact", "harness_score"))
        parts = {Answers: answered, Choice: True, Texts: "text_score" in self.result}
        return [part(self.result) for part, applies in parts.items() if applies]

    def next_steps(self) -> list[Block]:
        result = self.result
        if not result.attrs["repaired"]:
            return ["Keep the fine-tuned model, or try again with a lower --keep or a higher --max-tokens."]
        written, embeds = (
            json.loads(result.attrs.get("written", "{}")).values(),
            "embedder" in settings_of(result)["model"],
        )
        ways = {"model": "SentenceTransformer" if embeds else "from_pretrained", "adapter": "PEFT"}
        loads = ", or ".join(f"“{name}” with {way}" for name, way in ways.items() if name in (written or ["model"]))
        advice = f"Load the folder {loads}, and run your own evaluations on it."
        if result.attrs.get("by_answers"):
            advice += " Only short answers to single requests were mended and checked."
        elif result.attrs["sampled"]:
            advice += " Sampled text only stands in for old data, so diagnose it on real text, if you have any."
        return [advice]


class Choice(Part):
    def answer(self) -> list[str]:
        result, lines = self.result, ["Nothing beats the fine-tuned model, so the saved model has its weights."]
        if result.attrs["repaired"]:
            old = "on text sampled from the old model" if result.attrs["sampled"] else "on the old data"
            lead, lost, gain = f"In {self.terms.unit}, the", f"what was lost {old}", "the gain"
            if self.new_terms != self.terms:
                lead, lost, gain = "The", f"{lost}, in {self.terms.unit}", f"the gain in {self.new_terms.unit}"
            if result.attrs.get("by_answers"):
                lead, lost, gain = "The", "the answers that changed", f"the gain in {self.terms.unit}"
            won = self._share("old", "wins back", lost)
            kept = self._share("new", "keeps", "the gain in exact match" if result.attrs.get("kept_exact") else gain)
            lines = [f"{lead} repaired model {won}, and {kept}.", f"The method: {result.chosen}."]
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
        records, models = self.tables()["records"], self.result["model"].values.tolist()
        table = pd.concat([in_units(records[:-1], self.terms, models), in_units(records[-1:], self.new_terms, models)])
        if self.new_terms != self.terms:
            return [table.assign(unit=[self.terms.unit] * (len(table) - 1) + [self.new_terms.unit])]
        beside = "said" in self.result or "text_score" in self.result
        return [table.rename(columns={"data": f"{self.terms.unit}, on"}) if beside else table]

    def sections(self) -> list[Section]:
        units = " and ".join(dict.fromkeys([self.terms.unit, self.new_terms.unit]))
        unseen = f"In {units}, on documents that were used neither to fit nor to choose."
        caption = "On the documents that the choice was made on. Lower is better on both axes."
        plot, table = Plot("candidates", candidates_figure(self.result), caption), self.tables()["candidates"]
        return [
            Section("Before and after", [unseen, *self.shown()]),
            Section("Every candidate", [plot, Folded("Their losses", table)]),
        ]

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
            "by_answers": bool(result.attrs.get("by_answers")),
            "records": tables["records"].to_dict("records"),
            "candidates": tables["candidates"].to_dict("records"),
        }
        if self.new_terms != self.terms:
            found["new_unit"] = self.new_terms.unit
        if "new_head" in result:
            found["new_head"] = result["new_head"].mean("data").to_series().dropna().to_dict()
        return found

    def _share(self, task: str, verb: str, whole: str) -> str:
        """A share is told only where there is a clear loss, or gain, for it to be a share of."""
        if np.isfinite(found := bounded(self.result, "share").loc[task]).all():
            return "{} {} ({} to {}) of {}".format(verb, *map(share, found), whole)
        level = self.terms.level if task == "old" else self.new_terms.level
        after, repaired = map(level, self.result["score"].sel(task=task, model=["after", "repaired"]).values)
        return f"scores {repaired} on the {task} data, where the fine-tuned one scores {after}"
