"""What can be told from the words of an answer: whether it is right, still the old one, or in the new data's form."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

_UNSPACED = "\u0e00-\u0eff\u2e80-\u9fff"
_VOWEL_SIGNS = "\u0900-\u0963\u0981-\u0dff"
"""Those of India's scripts are marks, and not letters."""
_WORD = re.compile(rf"(?:(?<!\w)-)?\d+(?:,\d\d\d)*(?:\.\d+)?|[{_UNSPACED}]|(?:[^\W\d_{_UNSPACED}]|[{_VOWEL_SIGNS}])+")
"""A number, a letter of a script that has no spaces, or a run of other letters."""
_PIECE = re.compile(r"[^\W\d]+|[^\w\s]")
FINAL = "####"
"""What GSM8K puts before the result of a worked answer."""
SAME = 1 / 3
"""The least `overlap` of a response that has mostly the old words."""
_USUAL, _RARE = 0.6, 0.1


def words(text: str) -> list[str]:
    """Without case, accents or marks. Numbers lose their commas and trailing zeros."""
    bare = "".join(each for each in unicodedata.normalize("NFKD", text.casefold()) if not "\u0300" <= each <= "\u036f")
    found = (each.replace(",", "") for each in _WORD.findall(bare))
    return [each.rstrip("0").rstrip(".") if "." in each else each for each in found]


def is_right(said: str, answers: Sequence[str]) -> bool:
    """Whether it holds the words of an answer in a row. For a worked answer, its last number must be the result."""
    ours = words(said)

    def holds(answer: str) -> bool:
        wanted = words(answer.rpartition(FINAL)[2])
        if FINAL in answer and len(wanted) == 1 and wanted[0][-1].isdigit():
            return [each for each in ours if each[-1].isdigit()][-1:] == wanted
        return f" {' '.join(wanted)} " in f" {' '.join(ours)} " if wanted else answer in said

    return any(map(holds, answers))


def overlap(one: str, other: str) -> float:
    """The share of their words that two texts have in common (F1)."""
    ours, theirs = Counter(words(one)), Counter(words(other))
    total = ours.total() + theirs.total()
    return 2 * (ours & theirs).total() / total if total else float(one.strip() == other.strip())


@dataclass(frozen=True)
class Form:
    """`marks` are in most of the new data's answers and in few of the old model's. `labels` are answers that recur."""

    marks: frozenset[str]
    labels: frozenset[str]

    @classmethod
    def of(cls, new: Sequence[str], old: Sequence[str]) -> "Form | None":
        """None if the new answers have nothing of their own in common."""
        ours, theirs = (Counter(piece for each in texts for piece in _pieces(each)) for texts in (new, old))
        marks = {key for key, n in ours.items() if n > _USUAL * len(new) and theirs[key] <= _RARE * len(old)}
        labels = {key for key, n in Counter(each.strip() for each in new).items() if n > 1}
        recur = sum(each.strip() in labels for each in new) > _USUAL * len(new)
        return cls(frozenset(marks), frozenset(labels if recur else ())) if marks or recur else None

    def taken_by(self, said: str) -> bool:
        return said.strip() in self.labels or (
            bool(self.marks) and 2 * len(self.marks & _pieces(said)) >= len(self.marks)
        )


def _pieces(text: str) -> set[str]:
    """Its words and marks; and how it opens and closes, as `word(…` and `…)`, if that is not as a sentence does."""
    found = _PIECE.findall(text)
    first, last = ["word" if each.isidentifier() else each for each in found[:2]], "".join(found[-1:])
    opening = ["".join(first) + "…"] if set(first) - {"word"} else []
    closing = [f"…{last}"] if last and not last.isidentifier() and last not in ".?!。" else []
    return {*found, *opening, *closing}
