"""Tables in a narrow terminal."""

import pandas as pd
import pytest

from pentimento.cli.common import print_table


@pytest.mark.parametrize("width", [40, 80, 200])
def test_no_word_or_number_is_broken(width, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    cells = {"day": "2025-03-04", "recalibrated decoder": "−21.0 ± 49.1", "misalignment": "naive+repair"}
    print_table(pd.DataFrame([cells | {"note": "a long text that may be wrapped " * 3}]))
    printed = capsys.readouterr().out
    for text in [*cells.values(), "recalibrated", "misalignment"]:
        assert text in printed
    assert printed.count("wrapped") == 3
