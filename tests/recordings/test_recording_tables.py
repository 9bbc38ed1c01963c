"""Tables as people save them."""

import numpy as np
import pandas as pd
import pytest
from simulated_trials import assert_same, cloud, read, trials

from pentimento import diagnose_trials
from pentimento.common.errors import InputError
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.days import read_calendar
from pentimento.recordings.reading.numbers import read_numbers
from pentimento.recordings.reading.sessions import find_sessions

CLEAN = trials([cloud(3, 4)] * 2, repeats=10, days=[2, 10])
CLEAN["stimulus"] = CLEAN.stimulus.map({0: "45°", 1: "None", 2: "é, b; c"})
CSV = CLEAN.to_csv(index=False)


SAVED = {
    "plain": CSV.encode(),
    "Windows": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": CSV.replace("\n", "\r").encode(),
    "German": CLEAN.to_csv(index=False, sep=";", decimal=",").encode("cp1252"),
    "quoted decimal commas": CLEAN.to_csv(index=False, decimal=",").encode(),
    "Unicode text": CLEAN.to_csv(index=False, sep="\t").encode("utf-16"),
    "titles and empty rows": f"sep=,\nMouse 1; day, by day\n,,,\n{CSV},,,,,\n\nExported today\n".encode(),
    "empty columns": CSV.replace("\n", ",,\n").encode(),
    "trailing commas in rows": CSV.replace("\n", ",\n").replace(",\n", "\n", 1).encode(),
    "pandas' index": CLEAN.to_csv().encode(),
    "padded header": CSV.replace("day,stimulus", " Day , STIMULUS").encode(),
    "joined files": "".join(day.to_csv(index=False) for _, day in CLEAN.groupby("day")).encode(),
    "minus signs": CSV.replace("-", "−").encode(),
    "decomposed accents": CSV.replace("é", "e\u0301", 3).encode(),
    "days as floats": CLEAN.astype({"day": float}).to_csv(index=False).encode(),
    "Parquet": CLEAN.set_index("day").to_parquet(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_reads_the_same(form, tmp_path):
    path = tmp_path / ("trials.parquet" if form == "Parquet" else "trials.csv")
    path.write_bytes(SAVED[form])
    assert_same(read(path)[0], read(CLEAN)[0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("suffix", ["", "é", "°", "µm", " Gerät"])
def test_no_encoding_is_taken_for_another(encoding, suffix, tmp_path):
    """Statistical guessers misread these, since a table of numbers has so little text to go by."""
    table = trials([cloud(3, 4)] * 2, repeats=6)
    table["stimulus"] = table["stimulus"].astype(str) + suffix
    text = table.to_csv(index=False, sep="\t").replace("-", "-" if encoding == "cp1252" else "−")
    (tmp_path / "trials.tsv").write_bytes(text.encode(encoding))
    assert_same(read(tmp_path / "trials.tsv")[0], read(table)[0])


def names_of(recording):
    return [day.name for day in recording.days]


def test_responses_keep_their_stimulus_and_order():
    actual, warnings = read(CLEAN)
    assert (names_of(actual), warnings) == (["2", "10"], "")
    for day, (_, rows) in zip(actual.days, CLEAN.groupby("day"), strict=True):
        np.testing.assert_array_equal(day.responses, rows.iloc[:, 2:])
        np.testing.assert_array_equal(day.targets, rows.stimulus)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "1,234", " 2 ", "+.5", "1E-3"], [1234.5, 1234, 2, 0.5, 0.001]),
        (["1.234,5", "1,234", "1.234", "1 234,5"], [1234.5, 1.234, 1234, 1234.5]),
        (["1.234", "NA", "#N/A", "", "-"], [1.234, np.nan, np.nan, np.nan, np.nan]),
    ],
)
def test_numbers(cells, expected):
    values, is_text = read_numbers(pd.DataFrame({"n": cells}))
    np.testing.assert_array_equal(values[:, 0], expected)
    assert not is_text.any()


@pytest.mark.parametrize(
    ("days", "names"),
    [
        (["-1", "2", "2,5", "10"], ["-1", "2", "2.5", "10"]),
        (["Day 2", "day9", "day_10"], ["2", "9", "10"]),
        (["day-2", "day-10"], ["2", "10"]),
        (["day-3", "day0", "day2"], ["-3", "0", "2"]),
        (
            ["2024-9-30", "2024/10/01", "2025-01-02T23:30:00-05:00"],
            ["2024-09-30", "2024-10-01", "2025-01-02"],
        ),
        (["25/12/2023", "2/1/2024", "1/2/24 9:30"], ["2023-12-25", "2024-01-02", "2024-02-01"]),
        (["12/25/2023", "1/2/2024", "2/1/2024"], ["2023-12-25", "2024-01-02", "2024-02-01"]),
        (["02.01.2024", "01.02.2024"], ["2024-01-02", "2024-02-01"]),
        (["30 Mar 2024", "April 2, 2024", "3-May-24"], ["2024-03-30", "2024-04-02", "2024-05-03"]),
        (["3/4/2024", "3/11/2024"], ["3/4/2024", "3/11/2024"]),
        (["20240304", "20250102"], ["20240304", "20250102"]),
        (["m_03042024", "m_01022025"], ["m_03042024", "m_01022025"]),
        (["12252023", "1022024"], ["12252023", "1022024"]),
        (["m1_day2", "m1_day10"], ["m1_day2", "m1_day10"]),
        (["m1_25.12.2023_a", "m1_02.01.2024_a"], ["m1_25.12.2023_a", "m1_02.01.2024_a"]),
        (["m1_2024_9_30", "m1_2024_10_01"], ["m1_2024_9_30", "m1_2024_10_01"]),
    ],
)
def test_days_sort_by_value(days, names):
    table = pd.DataFrame({"day": days[::-1]})
    actual = find_sessions(
        table, read_calendar(table.day), Layout.from_options((), "classification", phase_column="day")
    )
    assert (actual.tolist()[::-1], list(actual.cat.categories)) == (names, names)


def test_a_days_sessions_are_told_apart_by_a_pause_or_a_column():
    stamps = pd.Timestamp("2024-03-01") + pd.to_timedelta(CLEAN.day * 3600 + CLEAN.index, "s")
    assert names_of(read(CLEAN.assign(day=stamps))[0]) == ["2024-03-01 02:00", "2024-03-01 10:00"]
    actual, _ = read(CLEAN.assign(day=1, part=CLEAN.day.map({2: "pm", 10: "eve"})), session_column="part")
    assert names_of(actual) == ["1 pm", "1 eve"]


def test_timestamps_are_days():
    stamps = pd.Timestamp("2024-03-01") + pd.to_timedelta(CLEAN.day * 86400 + CLEAN.index, "s")
    assert names_of(read(CLEAN.assign(day=stamps))[0]) == ["2024-03-03", "2024-03-11"]


def test_other_columns_do_not_become_neurons_unnoticed():
    noise = np.random.default_rng(0).normal(size=len(CLEAN))
    extra = {"k": CLEAN.index, "note": "fine", "cage": CLEAN.day * 3, "code": CLEAN.stimulus.str.len()}
    actual, warnings = read(CLEAN.assign(**extra, pupil_x=noise, pupil_y=noise), ignore_columns=["pupil_*"])
    assert_same(actual, read(CLEAN)[0])
    assert [actual.roles[name] for name in (*extra, "pupil_x")] == [
        "only counts up",
        "is text",
        "never changes within a day",
        "only restates the stimulus",
        "was ignored",
    ]
    assert warnings == ""
    with pytest.raises(InputError, match="may not be neurons: 'wheel'"):
        read(CLEAN.assign(wheel=noise))


def test_gaps_are_handled_and_told():
    table = CLEAN.copy()
    table.loc[table.day == 10, "n0"] = np.nan
    table.loc[3, "n1"] = np.nan
    table.loc[table.day == 10, "n2"] = 0
    extra = CLEAN.iloc[:3].assign(stimulus=["rare", None, "45°"])
    extra.iloc[2, 2:] = np.nan
    actual, warnings = read(pd.concat([table, extra]), fill_gaps=True)
    assert [day.detected.tolist() for day in actual.days] == [[True] * 4, [False, True, True, True]]
    assert actual.days[0].responses[3, 1] == pytest.approx(pd.concat([table.n1[:30], extra.n1[:1]]).mean())
    for told in (
        "missing on some days",
        "Missing responses (1 in all) were filled",
        "silent: 'n2'",
        "no stimulus were left out: row 62",
        "recorded were left out: row 63",
    ):
        assert told in warnings


def edited(line, column, text):
    table = CLEAN.astype(str)
    table.loc[line - 2, column] = text
    return table.to_csv(index=False)


def with_days(first, second):
    return CLEAN.assign(day=CLEAN.day.map({2: first, 10: second})).to_csv(index=False)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "empty"),
        ("day,stimulus,n0\n", {}, "no trials"),
        (CSV, {"label_column": "stimulis"}, "no column 'stimulis'. Did you mean 'stimulus'"),
        (CSV, {"label_column": "day"}, "must be in different columns"),
        (CSV, {"ignore_columns": ["speed"]}, "no column 'speed'"),
        (CSV, {"ignore_columns": "n*"}, "No column holds"),
        (CSV, {"reference": 3}, "no day '3' to use as the reference. The days are '2', '10'"),
        (CSV, {"undetected": "zero"}, "undetected is 'zero'"),
        (CSV, {"objective": "multilabel"}, "objective is 'multilabel'"),
        (CSV, {"objective": "regression"}, "'stimulus' has '.*' in line 2"),
        (CSV, {"label_column": "n0"}, "give --objective regression"),
        (CSV, {"window": (0, 1)}, "--window .* cannot be used with tables"),
        (CSV, {"phase_column": None}, "'2', '10', which would be pooled. Keep them apart with --phase-column day"),
        (CSV.replace("day", "phase"), {"phase_column": None, "channels": "n*"}, "Name the column of days"),
        (CLEAN.groupby(["day", "stimulus"]).head(1).to_csv(index=False), {}, "at least 2 trials on both days"),
        (CSV, {"blocks": 1}, "blocks is 1"),
        (CSV.replace("n1", "n0"), {}, "More than one column is called 'n0'"),
        (CSV + "2,x,1,2,3,4,5\n", {}, "Line 62 has 7 cells"),
        (edited(9, "n2", "#DIV/0!"), {}, "'n2' has '#DIV/0!' in line 9"),
        (edited(9, "n2", "1,5"), {}, r"Both decimal marks.*'1,5' \(line 9, column 'n2'\)"),
        ("day;stimulus;n0\n1;a;1,234\n", {}, "'1,234'.* decimals or thousands"),
        (edited(9, "day", ""), {}, "'day' is empty in line 9"),
        (edited(9, "day", "two"), {}, "line 9 has 'two'"),
        (with_days("1/2/2024", "2/1/2024"), {}, "YYYY-MM-DD"),
        (with_days(1, 1), {}, "two days or more"),
    ],
    ids=lambda value: "table" if isinstance(value, str) and "\n" in value else None,
)
def test_bad_tables_name_the_cause(text, options, message, tmp_path):
    (tmp_path / "trials.csv").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=f"trials.csv: .*{message}|^{message}"):
        diagnose_trials(tmp_path / "trials.csv", **{"phase_column": "day", "label_column": "stimulus"} | options)
