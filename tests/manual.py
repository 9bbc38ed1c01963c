"""The code blocks of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_fragment(page, word, **names):
    """Run the one `py` block of a page that holds `word`, with the `names` that it leaves to the reader."""
    (text,) = [text for language, text in blocks(ROOT / page) if language == "py" and word in text]
    exec(compile(text, page, "exec"), names)
    return names
