"""Numbers as spreadsheets write them, with one decimal mark for the whole table."""

import numpy as np
import pandas as pd

from pentimento.core import InputError
from pentimento.core.tables import text_of

_MISSING = ("", "na", "n/a", "nan", "-nan", "null", "none", "#n/a", "<na>", "-", "--", "–", "—", ".", "?")
_SPACES = " '\u00a0\u202f’"


def read_numbers(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The cells as floats, NaN where there is no number; and which of those cells hold other text."""
    values, is_text = np.full(table.shape, np.nan), np.zeros(table.shape, bool)
    numeric = np.array([dtype.kind in "biuf" for dtype in table.dtypes], bool)
    values[:, numeric] = table.loc[:, numeric].to_numpy(float, na_value=np.nan)
    if numeric.all():
        return values, is_text
    names = table.columns[~numeric]
    cells = pd.concat([text_of(table[name]) for name in names], ignore_index=True).str.replace("−", "-")
    by_point, by_comma = (cells.str.fullmatch(_number(*marks)).to_numpy(bool) for marks in (".,", ",."))

    def first(where: np.ndarray) -> str:
        column, row = divmod(at := int(where.argmax()), len(table))
        return f"{cells[at]!r} ({table.index.name} {table.index[row]}, column {names[column]!r})"

    needs_point, needs_comma = by_point & ~by_comma, by_comma & ~by_point
    if needs_point.any() and needs_comma.any():
        raise InputError(f"Both decimal marks are used: {first(needs_point)} and {first(needs_comma)}. Use one.")
    either = by_point & by_comma & cells.str.contains(",", regex=False).to_numpy(bool)
    if either.any() and not (needs_point.any() or needs_comma.any()):
        raise InputError(
            f"The comma in {first(either)} could mark decimals or thousands. "
            "Save the numbers with a decimal point and no thousands separator."
        )
    decimal, thousands, readable = (",", ".", by_comma) if needs_comma.any() else (".", ",", by_point)
    plain = cells[readable].str.replace(f"[{thousands}{_SPACES}]", "", regex=True).str.replace(decimal, ".")
    parsed, other = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
    parsed[readable] = plain.astype("float64[pyarrow]").to_numpy(float)
    other[~readable] = ~cells[~readable].str.lower().isin(_MISSING).to_numpy(bool)
    values[:, ~numeric], is_text[:, ~numeric] = (parsed.reshape(len(names), -1).T, other.reshape(len(names), -1).T)
    return values, is_text


def finite_numbers(table: pd.DataFrame) -> np.ndarray:
    """The cells as floats, NaN where they are empty. Any other text is an error."""
    values, is_text = read_numbers(table)
    refuse_cells(table, is_text | np.isinf(values), "Correct it, or empty it.")
    return values


def refuse_cells(table: pd.DataFrame, bad: np.ndarray, advice: str) -> None:
    """Name the first of the `bad` cells, if there is one."""
    for row, column in np.argwhere(bad)[:1]:
        raise InputError(
            f"Column {table.columns[column]!r} has {str(table.iat[row, column])!r} in {table.index.name} "
            f"{table.index[row]}, which is not a finite number. {advice}"
        )


def _number(decimal: str, thousands: str) -> str:
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACES}][0-9]{{3}})+)"
    return f"[+-]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+)?"
