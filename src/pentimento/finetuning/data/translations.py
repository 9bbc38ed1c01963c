"""The text that an encoder-decoder should generate for an example."""

from collections.abc import Sequence
from typing import NamedTuple


class TargetText(NamedTuple):
    """The text that an encoder-decoder should generate, and the special tokens around it. It is an example's `form`.

    Attributes:
        text: The reference text.
        given: The number of tokens before the text, such as a language's code. The decoder is given them.
        is_english: Whether the text is normalized as English before it is scored.
        suffix_ids: The tokens after the text, such as the end token.
    """

    text: str
    given: int
    is_english: bool = False
    suffix_ids: Sequence[int] = ()
