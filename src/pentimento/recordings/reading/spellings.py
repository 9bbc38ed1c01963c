"""Names of stimuli, days and animals, which people and programs spell in several ways."""

import re
import unicodedata

import pandas as pd

from pentimento.common import InputError
from pentimento.common.tables import as_text

_MISSING_MARKS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>")
"""What R, BIDS, Excel, MATLAB and pandas write for a missing value. "None" and "na" may be real stimuli."""


def normalise_names(column: pd.Series) -> pd.Series:
    """Convert a column of names to text. Files from different machines may write 45 as 45.0, or an accent apart."""
    texts = as_text(column)
    codes, distinct_texts = pd.factorize(texts, use_na_sentinel=False)  # A column of days or stimuli has few names.
    names = pd.Series(distinct_texts, dtype=texts.dtype, name=column.name).str.normalize("NFC")
    without_zeros = names.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
    names = without_zeros.mask(names.str.endswith(",000"), names)  # That comma may mark thousands.
    return names.take(codes).set_axis(column.index)


def read_labels(column: pd.Series) -> pd.Series:
    """Convert a column of labels to text, which is empty where a label is missing."""
    labels = normalise_names(column)
    return labels.mask(labels.isin(_MISSING_MARKS), "")


def spelling_key(name: str) -> str:
    """Return one text for names that differ only in case, spaces, a final full stop, or how a number is written."""
    name = unicodedata.normalize("NFKC", name).removesuffix(".") or name
    if re.fullmatch(r"[+-]?[0-9]+", name):
        return str(int(name))
    if re.fullmatch(r"[+-]?[0-9]*[.,][0-9]+", name):
        return f"{float(name.replace(',', '.')):.7g}"
    return re.sub(r"[\s_]+", "", name.casefold())


def merge_similar_names(names: pd.Series, merge: bool | None) -> pd.Series:
    """Give similar names, such as "Left" and "left", their first spelling if `merge` is true.

    They stay apart if it is false, and are refused if it is None.
    """
    if merge is False:
        return names
    first_spellings: dict[str, str] = {}
    replacements = {}
    for name in names.unique():
        first = first_spellings.setdefault(spelling_key(name), name)
        if first == name:
            continue
        if merge is None:
            raise InputError(
                f"Column {names.name!r} has both {first!r} and {name!r}. If they are the same, give --merge-spellings "
                "(merge_spellings=True), and otherwise --no-merge-spellings."
            )
        replacements[name] = first
    return names.replace(replacements)
