"""The part of a report that is about what a language model says."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import Block, Folded, Plot, Section, share
from pentimento.finetuning.report.figures import likeness_figure
from pentimento.finetuning.report.gate import Change
from pentimento.finetuning.report.parts import Part

WRITTEN = "the old model's own requests"
_EFFECTS = {"changed": "changed", "formed": "new_form", "endless": "no_longer_stop"}
_TOLD = {"changed": "answers changed", "formed": "in the new data's form", "endless": "no longer stop"}
_WORST = 8


class Answers(Part):
    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(result)
        self.models = result["model"].values.tolist()
        self.rows = _rows(result) if "said" in result else pd.DataFrame(columns=["source", "lost", "likeness"])
        self.sources = dict([*self.rows.groupby("source", sort=False)])

    def answer(self) -> list[str]:
        lines = [self._on_file(name, rows) for name, rows in self.sources.items() if name != WRITTEN]
        lines += [
            f"{row.pop('what')} goes from {_from_to([f'{each:.3f}' for each in row.values()])}."
            for row in self._harness()
        ]
        if WRITTEN in self.sources:
            lines += self._on_written(self.sources[WRITTEN])
        if "exact" in self.result:
            exact = _from_to([share(each) for each in self.result["exact"].values])
            lines.append(f"On the new task, exact match goes from {exact}.")
        return lines

    def shown(self) -> list[pd.DataFrame]:
        return [self._scores(), *([self._side_by_side(self._worst(3), 120)] if self.rows["lost"].any() else [])]

    def sections(self) -> list[Section]:
        method = (
            "Responses are greedy. One with no right answer counts as changed if it is empty, is in the fine-tuning "
            "format, or differs from the base model's by more than a near-tie. It may still be a good response."
        )
        if marks := self.result.attrs.get("form_marks"):
            method += f" The new data's form is known by: {marks}"
        sections = [Section("The answers", [self._scores(), method])]
        if self.rows["lost"].any():
            blocks: list[Block] = [self._side_by_side(self._worst(_WORST), 400)]
            if "repaired" in self.models and len(left := self.rows.query("right_before >= 0.5 > right_repaired")):
                blocks.append(
                    Folded(f"The {len(left):,} that the repaired model misses", self._side_by_side(left[:200], 400))
                )
            sections.append(Section("The worst, side by side", blocks))
        if len(known := self._known()):
            about = (
                "A lost answer is still known if the fine-tuned model gives it after the old answer's opening, or "
                "when its final states are mapped back to the old model's. Other help might find more, so "
                "“gone” is a bound."
            )
            sections.append(Section("Still known, or gone?", [known, about]))
        if self.rows["likeness"].notna().any():
            caption = (
                "Of the answers that the old model had, the share lost, for requests from the least like the new "
                "data's to the most. Likeness is by their letters. Lines are 95% intervals."
            )
            figure = likeness_figure(self.sources, self.models[1:])
            sections.append(Section("Which requests are at risk", [Plot("likeness", figure, caption)]))
        return sections

    def tables(self) -> dict[str, pd.DataFrame]:
        scores = pd.DataFrame([*self._score_rows()]).drop(columns="is_share")
        return {"answer_scores": scores} | ({"answers": self.rows} if len(self.rows) else {})

    def record(self) -> dict[str, object]:
        result, found = self.result, dict[str, object]()
        if "questions" in result:
            scores = result["questions"].to_pandas().assign(still_known=result["still_known"].values)
            found["questions"] = scores.to_dict("index")
        if "answers" in result:
            rows, effects = self.sources[WRITTEN], result["answers"].to_pandas().rename(_EFFECTS)
            probed = rows["known"].notna().any() or not rows["lost"].any()
            counts = {"requests": len(rows), "stopped": int(rows["endless_before"].count())}
            known = {"lost": int(rows["lost"].sum()), "still_known": int(rows["known"].sum()) if probed else None}
            found["answers"] = counts | pd.DataFrame(effects).to_dict("index") | known
        if "exact" in result:
            found["exact_match"] = result["exact"].to_series().to_dict()
        if "harness_score" in result:
            tasks: dict[str, dict[str, object]] = {}
            for at, (task, metric) in enumerate(
                zip(result["harness_task"].values, result["harness_metric"].values, strict=True)
            ):
                tasks.setdefault(str(task), {})[str(metric)] = (
                    result["harness_score"].isel(harness=at).to_series().to_dict()
                )
            found["tasks"] = tasks
        return found

    def changes(self, model: str) -> list[Change]:
        changes = []
        for source, rows in self.sources.items():
            right = rows["right_before"].mean()
            unit = "share of right answers" if rows["judged"].all() else "share of unchanged responses"
            changes.append(Change(source, unit, right - rows[f"right_{model}"].mean(), right))
            if rows["endless_before"].count():
                endless = rows[f"endless_{model}"].sum() / len(rows)
                changes.append(Change(source, "share of responses that stop", endless, most=0))
        for place, row in enumerate(self._harness()):
            task, metric, sign = (self.result[f"harness_{key}"].values[place] for key in ("task", "metric", "sign"))
            most = row["before"] if sign > 0 else np.inf
            changes.append(Change(str(task), str(metric), sign * (row["before"] - row[model]), most))
        if "exact" in self.result and self.result["exact"].notnull().all():
            exact = self.result["exact"].to_series()
            changes.append(Change("the new data", "exact match", exact["before"] - exact[model], is_old=False))
        return changes

    def _on_file(self, name: str, rows: pd.DataFrame) -> str:
        scores = _from_to([share(rows[f"right_{each}"].mean()) for each in self.models])
        what = "right answers go" if rows["judged"].all() else "answers like the old model's go"
        return f"On the {len(rows):,} questions of {name}, {what} from {scores}.{_still_known(rows)}"

    def _on_written(self, rows: pd.DataFrame) -> Iterator[str]:
        for model in self.models[1:]:
            formed, endless = rows[f"formed_{model}"], rows[f"endless_{model}"]
            changed = int((rows[f"right_{model}"] < 0.5).sum())
            text = f"After repair, the answer differs for {changed}"
            if model == "after":
                text = f"Of {len(rows)} requests that the old model wrote, fine-tuning changed the answer to {changed}"
            if formed.count():
                text += f", and it is in the new data's form for {int(formed.sum())}"
            if endless.count():
                text += f". Of the {endless.count()} that stopped before, {int(endless.sum())} ran on"
            yield f"{text}.{_still_known(rows) if model == 'after' else ''}"

    def _harness(self) -> Iterator[dict]:
        for at in range(self.result.sizes.get("harness", 0)):
            one = self.result.isel(harness=at)
            what = f"{one['harness_task'].item()}: {one['harness_metric'].item()}"
            yield {"what": what} | one["harness_score"].to_series().to_dict()

    def _score_rows(self) -> Iterator[dict]:
        result = self.result
        shares = {name: result["questions"].sel(file=name) for name in self.sources if name != WRITTEN}
        if "answers" in result:
            shares |= {told: result["answers"].sel(effect=effect) for effect, told in _TOLD.items()}
        shares |= {"new task: exact match": result["exact"]} if "exact" in result else {}
        for what, values in shares.items():
            if values.notnull().any():
                yield {"what": what, "is_share": True} | values.to_series().to_dict()
        yield from (row | {"is_share": False} for row in self._harness())

    def _scores(self) -> pd.DataFrame:
        rows = [*self._score_rows()]
        cells = {model: [share(row[model]) if row["is_share"] else row[model] for row in rows] for model in self.models}
        return pd.DataFrame({"": [row["what"] for row in rows]} | cells)

    def _worst(self, count: int) -> pd.DataFrame:
        """From each source in turn. First come those that no longer stop or took the new form, and then the unlike."""
        lost = self.rows[self.rows["lost"]]
        lost = lost.assign(harm=lost[["endless_after", "formed_after"]].sum(axis=1) + lost["judged"])
        lost = lost.sort_values(["harm", "likeness"], ascending=[False, True], kind="stable")
        return lost.iloc[np.argsort(lost.groupby("source").cumcount().values, kind="stable")][:count]

    def _side_by_side(self, rows: pd.DataFrame, letters: int) -> pd.DataFrame:
        def short(text: str) -> str:
            text = "".join(each if each.isprintable() else "\ufffd" for each in " ".join(text.split()))
            return text[:letters] + "…" * (len(text) > letters)

        return rows[["request", *self.models]].map(short)

    def _known(self) -> pd.DataFrame:
        columns = {"lost": "lost", "known_opening": "known, given the opening", "known_realigned": "known, realigned"}
        columns |= {"known": "known either way"}
        sums = {name: rows[[*columns]].sum() for name, rows in self.sources.items() if rows["known"].notna().any()}
        table = pd.DataFrame(sums, [*columns]).T.astype(int)
        return table.assign(gone=table["lost"] - table["known"]).rename(columns=columns).reset_index(names="")


def _rows(result: xr.Dataset) -> pd.DataFrame:
    """One for each request or question."""
    files = result["request_file"].values
    columns = {"source": np.where(files == "", WRITTEN, files), "kind": result["request_kind"].values}
    columns |= {name: result[name].values for name in ("request", "expected", "likeness", "judged", "lost")}
    for model in result["model"].values.tolist():
        one = result.sel(model=model)
        columns |= {model: one["said"].values} | {
            f"{name}_{model}": one[name].values for name in ("right", "formed", "endless")
        }
    columns |= {f"known_{name}": result["known"].sel(help=name).values for name in result["help"].values}
    return pd.DataFrame(columns | {"known": result["known"].values.max(1)}).astype({"judged": bool, "lost": bool})


def _from_to(scores: list[str]) -> str:
    return f"{scores[0]} to {scores[1]}" + "".join(f", and after repair to {each}" for each in scores[2:])


def _still_known(rows: pd.DataFrame) -> str:
    if not (lost := rows["known"].count()):
        return ""
    known = int(rows["known"].sum())
    return f" Of the {lost:,} lost, it still knows {known:,}, which leaves at most {lost - known:,} gone."
