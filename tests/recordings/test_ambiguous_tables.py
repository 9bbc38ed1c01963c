"""A table that could be read in two ways is refused, and the option in the message gives the right reading."""

import operator
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from simulated_trials import KEYS, assert_same, cloud, read, trials

from pentimento import InputError, diagnose_trials

TABLE = trials([cloud(3, 5, 5, seed) for seed in range(3)], repeats=8)
CLEAN = read(TABLE)[0]
NOISE = np.random.default_rng(0).normal(size=len(TABLE))
BY_FILE = {"phase_column": None}

pytestmark = pytest.mark.usefixtures("scratch_folder")


def with_days(*names):
    """Return the first days of the table under other names."""
    table = TABLE[TABLE.day <= len(names)]
    return table.assign(day=table.day.map(dict(enumerate(names, 1))))


def assert_days(recording, names):
    """Assert that the days have these names, and are the table's first days in their order."""
    assert [day.name for day in recording.days] == list(names)
    for day, expected in zip(recording.days, CLEAN.days, strict=False):
        np.testing.assert_array_equal(day.responses, expected.responses)


def save_days(paths, table=TABLE):
    for path, (_, rows) in zip(map(Path, paths), table.groupby("day"), strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        rows.drop(columns="day").dropna(axis=1).to_csv(path, index=False)
    return sorted(paths)


@pytest.mark.parametrize("names", [["lick_rate"], ["x", "y"], ["paw1", "paw2", "paw3"]])
def test_behaviour_is_never_decoded_unasked(names):
    table = TABLE.assign(**dict.fromkeys(names, NOISE))
    with pytest.raises(InputError, match=rf"may not be neurons: '{names[0]}'.*--ignore-columns.*--channels"):
        read(table)
    assert_same(read(table, ignore_columns=names)[0], CLEAN)
    assert_same(read(table, channels="n*")[0], CLEAN)
    assert read(table, channels="*")[0].channels == [*CLEAN.channels, *names]


def test_channels_with_names_of_their_own_need_no_option():
    muscles = dict(zip(CLEAN.channels, ["biceps", "triceps", "deltoid", "flexor", "extensor"], strict=True))
    assert_same(read(TABLE.rename(columns=muscles))[0], CLEAN)


def test_animals_are_not_pooled_unasked():
    table = TABLE.assign(Mouse=np.where(NOISE > 0, "a", "b"))
    with pytest.raises(InputError, match="--group-column Mouse"):
        read(table)
    assert_same(read(table, ignore_columns=["Mouse"])[0], CLEAN)
    assert_same(read(TABLE.assign(Mouse="a"))[0], CLEAN)


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("left", "Left"),
        ("left arm", "left_arm"),
        ("rest", "rest."),
        ("rest", "ｒｅｓｔ"),
        ("7", "07"),
        ("0.5", "0,50"),
        ("0.1", "0.10000000149"),
        ("1", "1,000"),
    ],
)
def test_labels_that_are_spelt_alike_are_merged_or_kept_apart_as_asked(usual, other):
    expected = TABLE.assign(stimulus=TABLE.stimulus.map({0: usual, 1: "-7", 2: "up"}))
    typed = expected.assign(stimulus=expected.stimulus.mask((TABLE.stimulus == 0) & (TABLE.day == 3), other))
    with pytest.raises(InputError, match=f"both '{usual}' and '{other}'.*--merge-spellings"):
        read(typed)
    assert_same(read(typed, merge_spellings=True)[0], read(expected)[0])
    assert other in read(typed, merge_spellings=False)[0].days[2].targets


def test_animals_and_sessions_that_are_spelt_alike():
    animals = TABLE.assign(mouse=np.where(TABLE.day == 3, "M1", "m1"))
    sessions = with_days("pre", "post")
    sessions.loc[5, "day"] = "Pre"
    for table, options in ((animals, {"group_column": "mouse"}), (sessions, {})):
        with pytest.raises(InputError, match="--merge-spellings"):
            read(table, **options)
    assert_same(read(animals, group_column="mouse", merge_spellings=True)[0], CLEAN)
    assert_days(read(sessions, merge_spellings=True)[0], ["pre", "post"])


@pytest.mark.parametrize("mark", ["NA", "NaN", "#N/A", "n/a"])
def test_a_mark_for_a_missing_label_is_no_stimulus(mark):
    TABLE.assign(stimulus=TABLE.stimulus.mask(NOISE > 1)).to_csv("trials.csv", index=False, na_rep=mark)
    recording, warnings = read("trials.csv")
    assert_same(recording, read(TABLE[NOISE <= 1])[0])
    assert "no stimulus" in warnings


def test_files_with_names_have_no_order():
    files = save_days(["pre.csv", "post.csv"])
    for given in (files, files[::-1]):
        with pytest.raises(InputError, match=r"order of the sessions .* --session-order .* --reference"):
            read(given, **BY_FILE)
        assert_days(read(given, **BY_FILE, reference="pre")[0], ["pre", "post"])
    files = save_days(["pre.csv", "post.csv", "late.csv"])
    with pytest.raises(InputError, match="--session-order"):
        read(files, **BY_FILE, reference="pre")
    with pytest.raises(InputError, match="must list all of"):
        read(files, **BY_FILE, session_order="pre,post,later")
    assert_days(read(files, **BY_FILE, session_order="pre, post, late")[0], ["pre", "post", "late"])


def test_the_command_takes_the_order_of_sessions(cli):
    files = save_days(["pre.csv", "post.csv", "late.csv"])
    printed = cli("diagnose", *files, "--label-column", "stimulus", "--session-order", "pre,post,late", "--json").json
    assert printed["final"]["lost"] == diagnose_trials(TABLE, **KEYS).final_split.sel(part="lost")


def test_rows_give_the_order_of_sessions_unless_they_may_have_been_sorted():
    table = with_days("pre", "post")
    assert_days(read(table)[0], ["pre", "post"])
    for column in ("day", "stimulus"):
        with pytest.raises(InputError, match="order of the sessions"):
            read(table.sort_values(column, kind="stable"))
    assert_days(read(table.sort_values("day", kind="stable"), reference="pre")[0], ["pre", "post"])


@pytest.mark.parametrize("parts", [("am", "pm"), ("9:30", "16:00")])
def test_sessions_named_by_the_clock_are_in_its_order(parts):
    table = with_days(*parts).rename(columns={"day": "part"}).assign(day=1).sort_values("part", kind="stable")
    assert_days(read(table, session_column="part")[0], [f"1 {part}" for part in parts])


@pytest.mark.parametrize(
    ("dates", "order"),
    [
        (("240330", "240402"), "ymd"),
        (("020124", "010224"), "dmy"),
        (("1/2/2024", "2/1/2024"), "mdy"),
        (("24-03-28", "24-04-02"), "ymd"),
        (("m1_24-03-28", "m1_24-04-02"), "ymd"),
    ],
)
def test_dates_whose_order_depends_on_the_reading(dates, order):
    table = with_days(*dates).sort_values("day", ascending=False, kind="stable")
    with pytest.raises(InputError, match="--date-order"):
        read(table)
    recording = read(table, date_order=order)[0]
    assert recording.find_day_index(dates[1]) == 1
    for day, expected in zip(recording.days, CLEAN.days[:2], strict=True):
        np.testing.assert_array_equal(day.responses, expected.responses)


def test_a_session_that_runs_past_midnight_stays_whole():
    minutes = TABLE.day * 1440 + TABLE.index % 24
    stamps = pd.Timestamp("2024-03-01 23:50") + pd.to_timedelta(minutes, "min")
    assert_days(read(TABLE.assign(day=stamps))[0], ["2024-03-02", "2024-03-03", "2024-03-04"])


def test_pauses_that_leave_small_sessions_need_a_gap():
    hours = TABLE.day * 24 + 5 * (TABLE.index % 24 >= 18)
    table = TABLE.assign(day=pd.Timestamp("2024-03-01 09:00") + pd.to_timedelta(hours, "h"))
    with pytest.raises(InputError, match=r"parts of 18, 6 trials.*--session-gap"):
        read(table)
    assert_same(read(table, session_gap=1440)[0], CLEAN, names=False)
    assert [len(day.targets) for day in read(table, session_gap=60)[0].days] == [18, 6] * 3


def test_tables_with_no_day_in_common_are_one_animal_or_several():
    weeks = [TABLE, TABLE.assign(day=TABLE.day + 7)]
    with pytest.raises(InputError, match="one animal or several"):
        read(weeks)
    one_animal = read([week.assign(mouse="a") for week in weeks], group_column="mouse")[0]
    assert_same(one_animal, read(pd.concat(weeks))[0])
    two_animals = [week.assign(mouse=name) for week, name in zip(weeks, "ab", strict=True)]
    assert diagnose_trials(two_animals, **KEYS, group_column="mouse", matrix=False).sizes["run"] == 2


def test_days_grouped_in_folders_may_be_of_several_animals():
    files = save_days(["m1/day1.csv", "m1/day2.csv", "m2/day3.csv"])
    with pytest.raises(InputError, match="may be animals"):
        read(files, **BY_FILE)
    assert_same(read("m*/day{day}.csv", **BY_FILE)[0], CLEAN)
    assert_same(read(save_days(["a/day1.csv", "b/day2.csv", "c/day3.csv"]), **BY_FILE)[0], CLEAN)


def test_cells_that_were_numbered_anew_each_day_are_not_matched():
    shorter = TABLE.assign(n4=TABLE.n4.mask(TABLE.day == 2))
    files = save_days(["day1.csv", "day2.csv", "day3.csv"], shorter)
    long = shorter.melt(["day", "stimulus"], var_name="cell").dropna()
    for given, options in ((files, BY_FILE), (long, {"channel_column": "cell", "response_column": "value"})):
        with pytest.raises(InputError, match=r"5, 4, 5 channels.*--match-by-id"):
            read(given, **options)
        assert_same(read(given, **options, match_by_id=True)[0], read(shorter)[0])
    tracked = TABLE.assign(n2=TABLE.n2.mask(TABLE.day == 2))
    assert_same(read(save_days(files, tracked), **BY_FILE)[0], read(tracked)[0])


def test_a_days_sheet_without_its_labels_is_not_passed_over():
    with pd.ExcelWriter("days.xlsx") as book:
        for day, rows in TABLE.groupby("day"):
            names = {"stimulus": "stim"} if day == 1 else {}
            rows.drop(columns="day").rename(columns=names).to_excel(book, sheet_name=f"Day {day}", index=False)
    with pytest.raises(InputError, match="Sheet 'Day 1' has the channels, but no column 'stimulus'"):
        read("days.xlsx", **BY_FILE)


def test_gaps_do_not_pass_for_lost_information():
    table = trials([cloud(2, 5, 12)] * 2, repeats=50)
    some = table.copy()
    some.loc[100:114, ["n0", "n1", "n2"]] = np.nan
    assert_same(read(some)[0], read(some.dropna())[0])
    many = table.copy()
    for number, name in enumerate(CLEAN.channels):
        many.loc[100 + 15 * number : 114 + 15 * number, name] = np.nan
    with pytest.raises(InputError, match=r"75 of 100 trials \(75%\) lack some response.*--fill-gaps"):
        read(many)
    assert "(75 in all) were filled" in read(many, fill_gaps=True)[1]
    table.loc[150, "n0"] = np.nan
    assert read(table)[0].days[1].responses[50, 0] == pytest.approx(table.n0[100:].mean())


COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}


@pytest.mark.parametrize(
    "values",
    [
        [0.25, 1.5, 2.75],
        [1.125, 2.375, 3.625],  # With a decimal comma, only the other columns show that these are no thousands.
        [20240303, 20240304, 20240305],
        [864691135000000001, 864691135000000002, 864691135000000003],
        [1000.00001, 1000.00002, 1000.00003],
    ],
)
@pytest.mark.parametrize("saved_as", [{}, {"sep": ";", "decimal": ","}, None])
def test_a_condition_keeps_the_rows_that_python_keeps(values, saved_as):
    column = np.random.default_rng(0).choice(values, len(TABLE))
    given = TABLE.assign(level=column)
    if saved_as is not None:
        given.to_csv("trials.csv", index=False, **saved_as)
        given = "trials.csv"
    for sign, compare in COMPARISONS.items():
        expected = read(TABLE[compare(column, values[1])])[0]
        assert_same(read(given, where=f"level {sign} {values[1]}")[0], expected)


def test_a_condition_on_text():
    table = TABLE.assign(quality=np.select([NOISE > 0.5, NOISE > -1], ["Good", "good"], "0"))
    with pytest.raises(InputError, match="--merge-spellings"):
        read(table, where="quality == good")
    for condition in ("quality == good", "quality != 0"):
        assert_same(read(table, where=condition, merge_spellings=True)[0], read(TABLE[NOISE > -1])[0])
    for condition in ("quality > 0", "quality"):
        with pytest.raises(InputError, match="'good' in row 1, which is not a finite number"):
            read(table, where=condition)
