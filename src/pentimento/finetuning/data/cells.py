"""Read a record or a list of records from a cell. A CSV file holds them as text, in JSON or as Python prints them."""

import re
from ast import literal_eval
from contextlib import suppress
from typing import Any

from pentimento.finetuning.data.conversations import decode_cell, parse_list

# How NumPy prints an array within a record, as when pandas writes a Parquet file's rows as CSV.
_PRINTED_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s*dtype=\w+)?\)", re.DOTALL)


def parse_record(cell: Any) -> dict[str, Any] | None:
    """Parse a cell that holds a dictionary, or return None if it holds none."""
    value = _decode(cell)
    return value if isinstance(value, dict) else None


def parse_items(cell: Any) -> list[Any] | None:
    """Parse a cell that holds a list, whose items may be records or missing, or return None if it holds none."""
    # `parse_list` comes first, since Python would join the texts of NumPy's ['a' 'b'].
    value = parse_list(cell) or _decode(cell)
    return value if isinstance(value, list) else None


def _decode(cell: Any) -> Any:
    value = decode_cell(cell)
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, SyntaxError, TypeError):
            return literal_eval(_PRINTED_ARRAY.sub(r"\1", value.strip()))
    return value
