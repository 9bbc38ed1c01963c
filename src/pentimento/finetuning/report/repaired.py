"""The report on a repaired checkpoint."""

import json
import math

import numpy as np
import pandas as pd

from pentimento.common.report import Block, Folded, Plot, Section, in_units, share
from pentimento.common.report.decomposition import bounded
from pentimento.common.results import settings_of
from pentimento.finetuning.report.figures import candidates_figure
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import InParts, Part
from pentimento.finetuning.report.responses import Answers
from pentimento.finetuning.report.texts import Texts

_FAR_AHEAD, _WORTH_KEEPING = 0.3, 0.8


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
            return ["There is no repaired model. Keep the fine-tuned one, or try a lower --keep or more --max-tokens."]
        written, embeds = (
            json.loads(result.attrs.get("written", "{}")).values(),
            "embedder" in settings_of(result)["model"],
        )
        ways = {"model": "SentenceTransformer" if embeds else "from_pretrained", "adapter": "PeftModel.from_pretrained"}
        loads = ", or ".join(f"“{name}” with {way}" for name, way in ways.items() if name in (written or ["model"]))
        advice = f"Load the folder {loads}, and run your own evaluations on it."
        if result.attrs.get("by_answers"):
            advice += " Only short answers to single requests were mended and checked."
        elif result.attrs["sampled"]:
            advice += " Sampled text only stands in for old data, so diagnose it on real text, if you have any."
        return [advice]


class Choice(Part):
    def answer(self) -> list[str]:
        result = self.result
        if result.attrs["repaired"]:
            lines = [self._recovered(), self._retained(), f"The method: {result.chosen}."]
        elif harm := result.attrs.get("harm"):
            lines = [f"Nothing beats the fine-tuned model: on test rows of {harm}, the best candidate did worse."]
        else:
            lines = [
                "Nothing beats the fine-tuned model: no candidate forgets less while it keeps enough of the new task."
            ]
        lines += self._runner_up()
        if "new_head" in result:
            scores = result["new_head"].mean("data").sel(model=["after", "repaired"])
            after, repaired = map(self.terms.level, scores.values)
            when_repaired = f", and {repaired} when repaired" if result.attrs["repaired"] else ""
            lines.append(f"With a head of its own, the old task scores {after} when fine-tuned{when_repaired}.")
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
            "kept_in": self._kept_unit(),
            "kept_on_validation": result.attrs.get("kept_on_validation"),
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

    def changes(self, model: str) -> list[Change]:
        *old, new = self.tables()["records"].to_dict("records")
        changes = [Change.of(row["data"], self.terms, row["before"], row[model]) for row in old]
        return [*changes, Change.of("the new data", self.new_terms, new["before"], new[model], is_old=False)]

    def _runner_up(self) -> list[str]:
        """Name a candidate that fell short of `keep` and forgets far less, since the user may prefer it."""
        if "tried_kept" not in self.result:
            return []
        tried = self.tables()["candidates"].set_index("candidate").assign(kept=self.result["tried_kept"].values)
        before, after = tried["old"].iloc[:2]
        ahead = tried.loc[self.result.chosen, "old"] - tried["old"] > _FAR_AHEAD * (after - before)
        rivals = tried[ahead & ~tried["allowed"] & (tried["kept"] >= _WORTH_KEEPING)]
        if after <= before or rivals.empty:
            return []
        best = rivals.loc[rivals["kept"].idxmax()]
        keep = math.floor(100 * min(best["kept"], settings_of(self.result)["keep"] - 0.01) + 1e-9) / 100
        return [
            f"A candidate that fell short of --keep wins back {share((after - best['old']) / (after - before))} of the "
            f"old loss, and keeps {share(best['kept'])} of the gain on the validation rows. For one like it, try "
            f"--keep {keep:g}. Or give rows that training has not seen, which do not favour the fine-tuned model."
        ]

    def _recovered(self) -> str:
        result = self.result
        source = "text sampled from the base model" if result.attrs["sampled"] else "the old data"
        recovered = self._share("old")
        if recovered is None:
            return f"On {source}, the repaired model scores {self._scores('old')}."
        if result.attrs.get("by_answers"):
            return f"The repaired model wins back {recovered} of the responses that changed."
        return f"In {self.terms.unit}, the repaired model wins back {recovered} of what was lost on {source}."

    def _retained(self) -> str:
        """Say what was checked of the new task. A share of a loss would promise more than a loss can show."""
        rows = f"On held-out rows of {self.result.new_data}"
        retained = self._share("new")
        if self._kept_unit() == "loss":
            responses = "" if "text_score" in self.result else " Only this loss was checked, and no generated response."
            return f"{rows}, its loss is {self._scores('new')}.{responses * (self.new_terms.group == 'token')}"
        if retained is None:
            return f"{rows}, it scores {self._scores('new')}."
        text = f"{rows}, it keeps {retained} of the gain in {self._kept_unit()}."
        return f"{text} Prompts in other wordings were not checked." if self.result.attrs.get("kept_exact") else text

    def _kept_unit(self) -> str:
        if self.result.attrs.get("kept_exact"):
            return "exact match"
        return self.new_terms.unit if self.new_terms.higher_is_better else "loss"

    def _share(self, task: str) -> str | None:
        """A share is given only where there is a clear loss, or gain, for it to be a share of."""
        bounds = bounded(self.result, "share").loc[task]
        return "{} ({} to {})".format(*map(share, bounds)) if np.isfinite(bounds).all() else None

    def _scores(self, task: str) -> str:
        terms = self.terms if task == "old" else self.new_terms
        before, after, repaired = map(terms.level, self.result["score"].sel(task=task).values)
        return f"{repaired} ({terms.unit}), against {after} for the fine-tuned model and {before} for the base model"
