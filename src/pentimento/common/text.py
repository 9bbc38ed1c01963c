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

HEAD = 2**22
_CUT_LETTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]{0,2}\Z")


@dataclass(frozen=True)
class TextFile:
    """`head` is how it begins."""

    path: Path
    encoding: str
    head: str

    @classmethod
    def of(cls, path: Path, looked_at: int = HEAD) -> "TextFile":
        """The encoding is that of so many bytes."""
        with path.open("rb") as file:
            start = _CUT_LETTER.sub(b"", file.read(looked_at)) if path.stat().st_size > looked_at else file.read()
        decoded = UnicodeDammit(start or b" ", user_encodings=["utf-8", "cp1252", "latin-1"])  # It logs an empty file.
        if not (text := decoded.unicode_markup or "").strip() or "\0" in text:
            raise InputError("This file is empty, or holds bytes that are not text. Save it in UTF-8.")
        return cls(path, str(decoded.original_encoding), text[:HEAD])

    @classmethod
    def in_unicode(cls, path: Path) -> "TextFile":
        """Open a file whose every letter matters. Nothing in a file says which of the older encodings it has."""
        file = cls.of(path)
        if not file.encoding.startswith("utf"):
            raise InputError("This file is not valid UTF-8, and does not say which encoding it has. Save it in UTF-8.")
        return file

    @property
    def notices(self) -> list[Notice]:
        is_unicode = self.encoding.startswith("utf")
        return [] if is_unicode else [notice(Code.NOT_UTF8, [self.path.name], encoding=self.encoding)]

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        """With Unix's line ends, and without a byte-order mark."""
        try:
            with self.path.open(encoding=self.encoding) as file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
        except UnicodeError as error:
            raise InputError(f"It begins as {self.encoding}, and has other bytes later. Save it in UTF-8.") from error
