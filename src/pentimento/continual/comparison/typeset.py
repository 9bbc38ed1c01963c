"""Write tables as Markdown and LaTeX, for other people's documents. Every cell stays text."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

_MAX_HEADING_WIDTH = 14  # In characters. A longer heading is wrapped in LaTeX, so that the table fits a page.
_GREEK = {"α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "epsilon", "η": "eta", "θ": "theta"}
_GREEK |= {"λ": "lambda", "μ": "mu", "ξ": "xi", "ρ": "rho", "σ": "sigma", "τ": "tau", "Δ": "Delta", "Ω": "Omega"}
_LATEX = {
    **{letter: f"$\\{name}$" for letter, name in _GREEK.items()},
    "“": "``",
    "”": "''",
    **{character: f"\\{character}" for character in "&%$#_{}"},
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
class FormattedTable:
    """A table of text. The first `text_columns` are aligned left, and `best` has the bold cells' rows and columns."""

    table: pd.DataFrame
    text_columns: int
    caption: str
    best: frozenset[tuple[int, str]] = frozenset()

    def markdown(self) -> str:
        """Write a pipe table, and its caption."""
        header, *rows = self._format_cells(_escape_markdown, "**{}**")
        alignments = [":--" if column < self.text_columns else "--:" for column in range(len(header))]
        lines = [f"| {' | '.join(row)} |" for row in (header, alignments, *rows)]
        return "\n".join([*lines, "", _escape_markdown(self._caption), ""])

    def latex(self, label: str) -> str:
        """Write a `table` for the booktabs package. Long headings take two lines, so that it fits a page."""
        header, *rows = self._format_cells(_escape_latex, r"\textbf{{\boldmath {}}}")
        header = [_wrap_heading(heading) if len(heading) > _MAX_HEADING_WIDTH else heading for heading in header]
        alignments = "l" * self.text_columns + "r" * (len(header) - self.text_columns)
        lines = [
            r"\begin{table}[ht]",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{_escape_latex(self._caption)}}}",
            rf"\label{{tab:{label}}}\smallskip",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            " & ".join(header) + r" \\",
            r"\midrule",
            *[" & ".join(row) + r" \\" for row in rows],
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    @property
    def _caption(self) -> str:
        return f"{self.caption} The best is in bold." if self.best else self.caption

    def _format_cells(self, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
        """Return the header and then the rows, as escaped text."""

        def format_cell(value: object, is_bold: bool = False) -> str:
            text = escape(" ".join(str(value).split()))  # A line break would end the row.
            return bold_template.format(text) if is_bold else text

        rows = [[format_cell(column) for column in self.table]]
        for row, values in self.table.iterrows():
            rows.append([format_cell(values[column], (row, column) in self.best) for column in self.table])
        return rows


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", text)


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def _wrap_heading(heading: str) -> str:
    width = max(_MAX_HEADING_WIDTH, len(heading) * 2 // 3)
    lines = textwrap.wrap(heading, width, break_long_words=False)
    return r"\shortstack[r]{" + r"\\".join(lines) + "}"
