"""Numbers as spreadsheets write them, with one decimal mark for the whole table."""

import numpy as np
import pandas as pd

from pentimento.common import InputError
from pentimento.common.tables import as_text

_MISSING = ("", "na", "n/a", "nan", "-nan", "null", "none", "#n/a", "<na>", "-", "--", "–", "—", ".", "?")
_SPACES = " '\u00a0\u202f’"


def read_numbers(table: pd.DataFrame, whole: pd.DataFrame | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells as floats, NaN where there is no number; and a mask of the cells that hold other text.

    If the columns do not show whether 1,234 has a decimal mark, the `whole` table that they are from decides.
    """
    values = np.full(table.shape, np.nan)
    is_text = np.zeros(table.shape, bool)
    numeric = _is_numeric(table)
    values[:, numeric] = table.loc[:, numeric].to_numpy(float, na_value=np.nan)
    if numeric.all():
        return values, is_text

    cells = _TextCells(table)
    decimal = _infer_decimal_mark(cells, whole)
    thousands = "." if decimal == "," else ","
    readable = cells.by_comma if decimal == "," else cells.by_point
    plain = cells.texts[readable].str.replace(f"[{thousands}{_SPACES}]", "", regex=True).str.replace(decimal, ".")
    parsed = np.full(len(readable), np.nan)
    parsed[readable] = plain.astype("float64[pyarrow]").to_numpy(float)
    other = np.zeros(len(readable), bool)
    other[~readable] = ~cells.texts[~readable].str.lower().isin(_MISSING).to_numpy(bool)
    values[:, ~numeric] = parsed.reshape(len(cells.columns), -1).T
    is_text[:, ~numeric] = other.reshape(len(cells.columns), -1).T
    return values, is_text


class _TextCells:
    """The cells of a table's text columns, one column after another, and which are numbers by either decimal mark."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.rows = table.index
        self.columns = table.columns[~_is_numeric(table)]
        self.texts = pd.concat([as_text(table[name]) for name in self.columns], ignore_index=True).str.replace("−", "-")
        self.by_point = self.texts.str.fullmatch(_make_number_pattern(".", ",")).to_numpy(bool)
        self.by_comma = self.texts.str.fullmatch(_make_number_pattern(",", ".")).to_numpy(bool)

    def decimal_mark(self) -> str | None:
        """Return the mark that some number needs, if any does."""
        needs_point = self.by_point & ~self.by_comma
        needs_comma = self.by_comma & ~self.by_point
        if needs_point.any() and needs_comma.any():
            raise InputError(
                f"Both decimal marks are used: {self.describe(needs_point)} and {self.describe(needs_comma)}. Use one."
            )
        if needs_comma.any():
            return ","
        return "." if needs_point.any() else None

    def find_ambiguous(self, marks: str) -> np.ndarray:
        """Return a mask of the numbers that have one of these marks, and could be read either way."""
        return self.by_point & self.by_comma & self.texts.str.contains(marks).to_numpy(bool)

    def describe(self, mask: np.ndarray) -> str:
        """Name the first of some cells, for a message."""
        position = int(mask.argmax())
        column, row = divmod(position, len(self.rows))
        return f"{self.texts[position]!r} ({self.rows.name} {self.rows[row]}, column {self.columns[column]!r})"


def _infer_decimal_mark(cells: _TextCells, whole: pd.DataFrame | None) -> str:
    """Infer the decimal mark from these cells, or else from the `whole` table. A comma left in doubt is refused."""
    mark = cells.decimal_mark()
    if mark is None and whole is not None and cells.find_ambiguous("[.,]").any():
        mark = _TextCells(whole).decimal_mark()
    if mark is not None:
        return mark
    ambiguous_commas = cells.find_ambiguous(",")
    if ambiguous_commas.any():
        raise InputError(
            f"The comma in {cells.describe(ambiguous_commas)} could mark decimals or thousands. "
            "Save the numbers with a decimal point and no thousands separator."
        )
    return "."


def _is_numeric(table: pd.DataFrame) -> np.ndarray:
    return np.array([dtype.kind in "biuf" for dtype in table.dtypes], bool)


def read_finite_numbers(table: pd.DataFrame, whole: pd.DataFrame | None = None) -> np.ndarray:
    """Read the cells as `read_numbers` does, and refuse any text or infinity."""
    values, is_text = read_numbers(table, whole)
    refuse_cells(table, is_text | np.isinf(values), "Correct the value, or leave it empty.")
    return values


def refuse_cells(table: pd.DataFrame, bad: np.ndarray, advice: str) -> None:
    """Name the first of the `bad` cells, if there is one."""
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise InputError(
            f"Column {table.columns[column]!r} has {str(table.iat[row, column])!r} in {table.index.name} "
            f"{table.index[row]}, which is not a finite number. {advice}"
        )


def _make_number_pattern(decimal: str, thousands: str) -> str:
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACES}][0-9]{{3}})+)"
    return f"[+-]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+)?"
