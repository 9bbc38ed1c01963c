"""The codes by which a multilingual tokenizer marks languages, and the scripts that put no spaces between words."""

from copy import deepcopy
from difflib import get_close_matches
from typing import Any, NamedTuple

import regex

from pentimento.common import InputError, format_list
from pentimento.finetuning.data.sources import Row

# The attributes in which a multilingual tokenizer holds each side's language. Columns of these names override them.
LANGUAGE_KEYS = ("src_lang", "tgt_lang")

# A letter of Chinese, Japanese, Thai, Lao, Burmese or Khmer. Unicode gives Japanese's long vowel, ー, to no script.
UNSPACED_LETTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Myanmar}\p{Khmer}]")

# A Marian model with several target languages is told one by a code such as >>fra<< at the start of the source.
_MARIAN_CODE = regex.compile(r">>.*?<<")


class TargetLanguage(NamedTuple):
    """The language in which an encoder-decoder should write.

    Attributes:
        code: Its name, as the tokenizer takes it.
        token_id: The token that marks it in the labels.
        is_from_row: Whether the data named it. Only then does it override a model's generation config.
    """

    code: str
    token_id: int
    is_from_row: bool


class LanguageSetter:
    """A copy of a tokenizer, which is set to the languages of one row after another.

    Where a row names no language, the target's is the one that the checkpoint's generation config forces. Failing
    that, each side has the language with which the tokenizer was saved.

    Attributes:
        tokenizer: The tokenizer to use after `set_languages`.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._defaults = {key: getattr(tokenizer, key) for key in LANGUAGE_KEYS if hasattr(tokenizer, key)}
        self.tokenizer = deepcopy(tokenizer) if self._defaults else tokenizer
        self._codes_by_id = _list_language_codes(tokenizer) if self._defaults else {}

        generation_config = getattr(tokenizer, "generation_config", None)
        for field in ("decoder_start_token_id", "forced_bos_token_id"):
            token_id = getattr(generation_config, field, None)
            if token_id in self._codes_by_id:
                self._defaults["tgt_lang"] = self._codes_by_id[token_id]

    def set_languages(self, row: Row, location: str) -> TargetLanguage | None:
        """Set each side's language, and return the target's. Return None if the tokenizer marks no languages."""
        if not self._codes_by_id:
            return None
        target_language = None
        for key, default in self._defaults.items():
            code = str(row.get(key) or default or "").strip()
            if not code:
                raise InputError(f"The tokenizer needs both languages. Give {key} at {location}, and in every row.")
            token_id = self._set_language(key, code, location)
            if key == "tgt_lang":
                target_language = TargetLanguage(code, token_id, is_from_row=bool(row.get(key)))
        return target_language

    def mark_source(self, text: str, row: Row, location: str) -> str:
        """Begin a source text with the code of the row's target language, if a Marian model needs it there."""
        known_codes = getattr(self.tokenizer, "supported_language_codes", None)
        if not known_codes:
            return text
        if not _MARIAN_CODE.match(text) and row.get("tgt_lang"):
            text = f">>{str(row['tgt_lang']).strip().strip('<>')}<< {text}"
        code = _MARIAN_CODE.match(text)
        if code and code.group() not in known_codes:
            raise _make_unknown_language_error(code.group(), known_codes, location)
        return text

    def _set_language(self, key: str, code: str, location: str) -> int:
        """Set one side's language, and return the token that marks it.

        Most tokenizers take any code. They mark an unknown one with the unknown token, or with a piece of a word.
        """
        argument = "text" if key == "src_lang" else "text_target"
        try:
            setattr(self.tokenizer, key, code)
            marker_ids = self.tokenizer(**{argument: ""})["input_ids"]
        except (KeyError, ValueError):
            marker_ids = []
        for token_id in marker_ids:
            if token_id in self._codes_by_id:
                return token_id
        raise _make_unknown_language_error(code, list(self._codes_by_id.values()), location)


def _list_language_codes(tokenizer: Any) -> dict[int, str]:
    """List the codes of a multilingual tokenizer by their token ids. Any token that was added to it may be one."""
    codes_by_id = {token_id: token for token, token_id in tokenizer.get_added_vocab().items()}
    for code, token_id in getattr(tokenizer, "lang_code_to_id", {}).items():
        codes_by_id[token_id] = code
    for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"):
        codes_by_id.pop(getattr(tokenizer, f"{role}_token_id"), None)
    return codes_by_id


def _make_unknown_language_error(code: str, known_codes: list[str], location: str) -> InputError:
    closest_codes = get_close_matches(code, known_codes, cutoff=0)
    return InputError(
        f"The tokenizer does not know the language {code!r}, which is needed at {location}. "
        f"Its closest codes are {format_list(closest_codes)}."
    )
