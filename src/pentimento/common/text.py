"""A user's text file, in whatever encoding it was saved."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from bs4 import UnicodeDammit

from pentimento.common.errors import InputError
from pentimento.common.notices import Code, Notice, notice

# Enough of a file to infer its encoding and its format from.
_HEAD_SIZE = 2**22
# The last UTF-8 character of a sample, which may have been cut short.
_LAST_MULTIBYTE_CHARACTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]{0,2}\Z")


@dataclass(frozen=True)
class TextFile:
    """A text file with its encoding, and its first characters as `head`."""

    path: Path
    encoding: str
    head: str

    @classmethod
    def detect(cls, path: Path, sample_size: int = _HEAD_SIZE) -> "TextFile":
        """Detect a file's encoding from its first `sample_size` bytes."""
        with path.open("rb") as file:
            if path.stat().st_size > sample_size:
                sample = _LAST_MULTIBYTE_CHARACTER.sub(b"", file.read(sample_size))
            else:
                sample = file.read()
        # The detector would log a warning about an empty sample.
        decoded = UnicodeDammit(sample or b" ", user_encodings=["utf-8", "cp1252", "latin-1"])
        text = decoded.unicode_markup or ""
        if not text.strip() or "\0" in text:
            raise InputError("This file is empty, or holds bytes that are not text. Save it in UTF-8.")
        return cls(path, str(decoded.original_encoding), text[:_HEAD_SIZE])

    @classmethod
    def detect_unicode(cls, path: Path) -> "TextFile":
        """Open a file whose every letter matters. Nothing in a file says which of the older encodings it has."""
        file = cls.detect(path)
        if not file.encoding.startswith("utf"):
            raise InputError("This file is not valid UTF-8, and does not say which encoding it has. Save it in UTF-8.")
        return file

    @property
    def notices(self) -> list[Notice]:
        is_unicode = self.encoding.startswith("utf")
        return [] if is_unicode else [notice(Code.NOT_UTF8, [self.path.name], encoding=self.encoding)]

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """With Unix's line ends, and without a byte-order mark."""
        try:
            with self.path.open(encoding=self.encoding) as file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
        except UnicodeError as error:
            raise InputError(
                f"This file starts as {self.encoding}, but later has invalid bytes. Save it in UTF-8."
            ) from error
