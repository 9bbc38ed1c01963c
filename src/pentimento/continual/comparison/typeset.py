"""Tables for other people's documents. Every cell stays text."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

_WIDE = 14
_GREEK = {"α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "epsilon", "η": "eta", "θ": "theta"}
_GREEK |= {"λ": "lambda", "μ": "mu", "ξ": "xi", "ρ": "rho", "σ": "sigma", "τ": "tau", "Δ": "Delta", "Ω": "Omega"}
_LATEX = {
    **{letter: f"$\\{name}$" for letter, name in _GREEK.items()},
    "“": "``",
    "”": "''",
    **{each: f"\\{each}" for each in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a line break, LaTeX would read a length.
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
    "–": "--",
    "²": "$^2$",
}


@dataclass(frozen=True)
class Typeset:
    """The first `text_columns` are aligned left, and the rest right. `best` has the row and column of bold cells."""

    table: pd.DataFrame
    text_columns: int
    caption: str
    best: frozenset[tuple[int, str]] = frozenset()

    def markdown(self) -> str:
        """A pipe table, and its caption."""
        head, *rows = self._cells(_in_markdown, "**{}**")
        rule = [":--" if at < self.text_columns else "--:" for at in range(len(head))]
        return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *rows)) + f"\n{_in_markdown(self._caption)}\n"

    def latex(self, label: str) -> str:
        """A `table` for the booktabs package. Long headings take two lines, so that it fits a page."""
        head, *rows = self._cells(_in_latex, r"\textbf{{\boldmath {}}}")
        head = [_stacked(each) if len(each) > _WIDE else each for each in head]
        layout = "l" * self.text_columns + "r" * (len(head) - self.text_columns)
        head_line, *body = (" & ".join(row) + r" \\" for row in (head, *rows))
        opening = [
            r"\begin{table}[ht]",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{_in_latex(self._caption)}}}",
        ]
        opening += [
            rf"\label{{tab:{label}}}\smallskip",
            rf"\begin{{tabular}}{{{layout}}}",
            r"\toprule",
            head_line,
            r"\midrule",
        ]
        return "\n".join([*opening, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])

    @property
    def _caption(self) -> str:
        return self.caption + " The best is in bold." * bool(self.best)

    def _cells(self, escaped: Callable[[str], str], bold: str) -> list[list[str]]:
        def cell(value: object, row: int | None, column: str) -> str:
            return (bold if (row, column) in self.best else "{}").format(escaped(" ".join(str(value).split())))

        rows = [(None, {name: name for name in self.table}), *self.table.iterrows()]
        return [[cell(values[name], row, name) for name in self.table] for row, values in rows]


def _in_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", text)


def _in_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def _stacked(heading: str) -> str:
    return (
        r"\shortstack[r]{"
        + r"\\".join(textwrap.wrap(heading, max(_WIDE, len(heading) * 2 // 3), break_long_words=False))
        + "}"
    )
