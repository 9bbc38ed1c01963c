"""Recordings as labs save them: frames, folders, suite2p and NWB; and new trials, which are read in the same way."""

import warnings
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pynwb import NWBHDF5IO, NWBFile, TimeSeries
from scipy import io
from simulated_trials import KEYS, assert_same, cloud, read, trials

from pentimento import InputError, decode_trials, repair_trials, save_result, trial_table
from pentimento.recordings.layout import Layout
from pentimento.recordings.recording import read_recordings

NAMES = [f"n{at}" for at in range(6)]
TABLE = trials([cloud(3, 6, 12, seed) for seed in range(3)], repeats=8, days=[1, 2, 10])
"""Each day has a code of its own, so only its own decoder reads it."""
CLEAN, DAYS = (
    read(TABLE)[0],
    {day: (rows[NAMES].to_numpy(), rows.stimulus.to_numpy()) for day, rows in TABLE.groupby("day")},
)
BY_FILE = {"phase_column": None}
ORDERS = {day: np.random.default_rng(day).permutation(6) for day in DAYS}
MAP = np.column_stack([order.argsort() + 1 for order in ORDERS.values()])


pytestmark = pytest.mark.usefixtures("scratch_folder")


def made(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return path


def repaired(files, **options):
    return repair_trials(files, label_column="stimulus", exemplars=2, **options)


def assert_decoded(result, given, day, /, **options):
    """By that day's decoder, rightly, and with nothing to warn of."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        actual = decode_trials(result, given, **options)
    assert (actual.prediction.astype(float) == DAYS[day][1]).mean() > 0.95
    return actual


def as_frames(responses):
    """Four frames for each trial, whose mean it is."""
    return (responses[:, None] + np.array([-2, 2, 0, 0])[:, None]).reshape(-1, responses.shape[1])


def assert_close(actual, expected=CLEAN):
    for one, other in zip(actual.days, expected.days, strict=True):
        np.testing.assert_allclose(one.responses, other.responses, atol=1e-9)
        np.testing.assert_array_equal(one.targets, other.targets)


def test_frames_in_segments_with_labels_in_another_file(cli):
    """The first segment has no labels, the second one too many, the third bad frames, and the last too few."""
    for day, (responses, labels) in DAYS.items():
        frames, shown, junk = as_frames(responses[:, ORDERS[day]]), labels.repeat(4), np.full((8, 6), 99)
        io.savemat(made(f"m1/events_{day}.mat"), {"events": np.vstack([junk, frames, junk, junk])})
        parts = np.empty(4, object)
        parts[0], parts[1] = [], {"stimulus": np.append(shown[:40], 0), "good": np.ones(41)}
        parts[2] = {"stimulus": np.append(shown[40:], [0] * 8), "good": np.arange(64) < 56}
        parts[3] = {"stimulus": np.zeros(4), "good": np.ones(4)}
        io.savemat(f"m1/behaviour_{day}.mat", {"moves": parts})
        pd.DataFrame({"begFrame": [1, 9, 49, 113], "endFrame": [8, 48, 112, 120]}).to_csv(f"m1/log_{day}.csv")
    io.savemat("m1/map.mat", {"cell_to_index_map": MAP})
    options = {"label_file": "behaviour_{day}.mat", "cell_map": "map.mat", "bin_size": 4, "where": "good"}
    with pytest.raises(InputError, match="--segment-file"):
        read("m1/events_{day}.mat", **BY_FILE, **options)
    options["segment_file"] = "log_{day}.csv"
    actual, said = read("m1/events_{day}.mat", **BY_FILE, **options)
    assert_close(actual)
    assert_close(read(sorted(Path("m1").glob("events*")), **BY_FILE, **options)[0])
    assert "do not match their frames: 4 (8 frames, 4 labels)" in said

    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert not cli(
        "repair", "{animal}/events_{day}.mat", "--label-column=stimulus", "--exemplars=2", "--out=o", *flags
    ).code
    for sidecar in ("map.mat", "behaviour_2.mat", "log_2.csv"):
        Path("m1", sidecar).unlink()
    answers = pd.DataFrame(cli("decode", "o", "m1/events_2.mat", "--json").json["predictions"]).set_index("frame")
    assert answers.prediction.loc[8:103].astype(int).tolist() == DAYS[2][1].tolist()
    assert "30 trials were decoded with the decoder for day 2 of m1" in cli("decode", "o", "m1/events_2.mat").out


@pytest.mark.parametrize("numbered", ["no map", "all ROIs", "cells alone"])
def test_suite2p_in_a_folder_a_day_with_a_table_of_onsets(numbered):
    for day, (responses, labels) in DAYS.items():
        cells = responses[:, slice(None) if numbered == "no map" else ORDERS[day]]
        rois = np.insert(as_frames(cells), [0, 3], 99 * np.random.default_rng(0).random((96, 2)), axis=1)
        np.save(made(f"day{day}/suite2p/plane0/spks.npy"), rois.T)
        np.save(f"day{day}/suite2p/plane0/iscell.npy", np.column_stack([[0, 1, 1, 1, 0, 1, 1, 1], np.full(8, 0.5)]))
        pd.DataFrame({"onset": 4 * np.arange(24), "stimulus": labels}).to_csv(f"day{day}/shown.csv", index=False)
    io.savemat(
        "map.mat", {"cell_to_index_map": np.array([0, 2, 3, 4, 6, 7, 8])[MAP] if numbered == "all ROIs" else MAP}
    )
    options = {"label_file": "shown.csv", "event_column": "onset", "window": (0, 4)}
    options |= {} if numbered == "no map" else {"cell_map": "map.mat"}
    folders = sorted(Path().glob("day*"))
    assert_close(read(folders, **BY_FILE, **options)[0])
    assert_decoded(repaired(folders, **options), "day2", 2)
    with pytest.raises(InputError, match="whole numbers of frames"):
        read(folders, **BY_FILE, **options | {"window": (0, 0.5)})
    with pytest.raises(InputError, match="needs --window"):
        read(folders, **BY_FILE, **options | {"window": None})


def test_a_table_of_frames_and_a_condition_on_a_table():
    for day, (responses, labels) in DAYS.items():
        pd.DataFrame(as_frames(responses), columns=NAMES).to_csv(made(f"{day}/traces.csv"))
        np.save(f"{day}/shown.npy", labels.repeat(4))
        Path(f"{day}/shown.csv").write_text("\n".join(["stimulus", *map(str, labels.repeat(4)), *[""] * 5]))
    for name in ("shown.npy", "shown.csv"):
        assert_close(read("{day}/traces.csv", **BY_FILE, label_file=name, bin_size=4)[0])
    mixed = pd.concat([TABLE.assign(contrast=np.float32(0.8), kind="go"), TABLE.assign(contrast=0.1, kind="go")])
    assert_same(read(mixed, where=["contrast = 0.8", "kind != 'stop'"])[0], CLEAN)
    for condition, message in (
        ("kind == Gone", "values are 'go'"),
        ("kind > x", "a number"),
        ("a>1 and b<2", "repeat the option"),
    ):
        with pytest.raises(InputError, match=message):
            read(mixed, where=condition)


@pytest.mark.parametrize("pattern", ["{animal}/day{day}.mat", "day{day}/{animal}.csv", "{animal}.mat"])
def test_animals_are_told_by_their_paths(pattern):
    for animal, shift in (("m1", 0), ("m2", 1)):
        days = {name: np.empty(3, object) for name in ("events", "stimulus")}
        for at, (day, (responses, labels)) in enumerate(DAYS.items()):
            path, own = made(pattern.format(animal=animal, day=day)), np.roll(responses, shift, 1)
            days["events"][at], days["stimulus"][at] = own, labels
            if path.endswith(".csv"):
                pd.DataFrame(own, columns=NAMES).assign(stimulus=labels).to_csv(path, index=False)
            elif "day" in path or day == 10:
                io.savemat(path, {"events": own, "stimulus": labels} if "day" in path else days)
    files = sorted(Path().rglob("*.*"))
    if "day" in pattern:
        with pytest.raises(InputError, match="Mark the day and the animal"):
            repaired(files)
        assert set(assert_decoded(repaired(pattern), pattern.format(animal="m2", day=2), 2).run) == {"m2"}
    else:
        actual = decode_trials(repaired(files), "m2.mat")
        assert (actual.prediction.astype(int) == TABLE.stimulus).mean() > 0.95


def test_some_of_a_maps_days_and_a_day_that_was_not_repaired():
    extra, code = {1: 0, 2: 1, 3: 2, 4: 3, 5: 4}, DAYS[2][0]
    orders = {day: np.random.default_rng(day).permutation(6 + more) for day, more in extra.items()}
    for day, order in orders.items():
        events = np.hstack([code, np.random.default_rng(day).normal(size=(24, extra[day]))])[:, order]
        io.savemat(f"day{day}.mat", {"events": events.T} | ({"stimulus": DAYS[2][1]} if day < 5 else {}))
    whole = np.column_stack([np.pad(order.argsort() + 1, (0, 10 - len(order))) for order in orders.values()])
    io.savemat("map.mat", {"cell_to_index_map": whole})
    files = ["day2.mat", "day4.mat"]
    actual, said = read(files, **BY_FILE, cell_map="map.mat")
    assert (actual.metadata.columns, "map" in said) == ({"day2": 1, "day4": 3}, False)
    for day in (*actual.days, *read(files, **BY_FILE, cell_map="map.mat", map_days="2, 4")[0].days):
        np.testing.assert_array_equal(day.responses[:, :6], code)
    result = repaired(files, cell_map="map.mat")
    assert_decoded(result, "day5.mat", 2, day=4, map_days=[5])
    assert set(assert_decoded(result, "day5.mat", 2).day) == {"4"}
    with pytest.raises(InputError, match="no decoder for day '3'"):
        decode_trials(result, "day3.mat")
    assert_decoded(result, "day3.mat", 2, day=2)
    io.savemat("day4.mat", {"events": code.T})
    with pytest.raises(InputError, match="This file has 6 cells, but day '4' had 9"):
        decode_trials(result, "day4.mat")


def test_cells_that_did_not_go_through_the_map_are_refused():
    responses = [DAYS[day][0][:, ORDERS[day]] for day in DAYS]
    labels = [day_labels for _, day_labels in DAYS.values()]
    table = trial_table(responses, labels, cell_map=MAP)
    result = repair_trials(table, phase_column="day", label_column="label", exemplars=2)
    assert_decoded(result, trial_table(responses[1:2], days=[2], cell_map=MAP, map_days=[2]), 2)
    with pytest.raises(InputError, match="rows of a cell map"):
        decode_trials(result, trial_table(responses[1:2], days=[2]))
    assert_decoded(result, trial_table([DAYS[2][0]], days=[2]), 2, match_by_id=True)
    with pytest.raises(InputError, match="a different cell map"):
        decode_trials(result, trial_table(responses[1:2], days=[2], cell_map=MAP[::-1], map_days=[2]))

    unmapped = repair_trials(trial_table(responses, labels), phase_column="day", label_column="label", exemplars=2)
    assert_decoded(unmapped, trial_table(responses[1:2], days=[2]), 2)
    with pytest.raises(InputError, match="used for the repair were not"):
        decode_trials(unmapped, table)
    with pytest.raises(InputError, match="This file has 7 cells, but the repaired days had 6"):
        decode_trials(unmapped, trial_table([np.insert(responses[1], 0, 1.0, axis=1)], days=[2]))


def test_a_square_day_lies_as_the_others_do_and_trials_may_have_an_axis_of_time():
    for day, (responses, labels) in DAYS.items():
        count = 6 if day == 2 else 24
        io.savemat(f"turned{day}.mat", {"events": responses[:count].T, "stimulus": labels[:count]})
        structs = np.empty(24, [("data", object), ("stimulus", object)])
        for trial, (response, label) in enumerate(zip(responses, labels, strict=True)):
            structs[trial] = (np.outer(response, np.ones(5 + trial)), label)
        io.savemat(f"struct{day}.mat", {"D": structs})
    np.testing.assert_array_equal(read("turned{day}.mat", **BY_FILE)[0].days[1].responses, DAYS[2][0][:6])
    io.savemat("turned3.mat", {"events": DAYS[1][0][:6], "stimulus": DAYS[1][1][:6]})
    with pytest.raises(InputError, match=r"Either axis .* --cell-axis"):
        read(["turned2.mat", "turned3.mat"], **BY_FILE)
    assert_close(read("struct{day}.mat", **BY_FILE)[0])
    assert_decoded(repaired("struct{day}.mat"), "struct2.mat", 2)


def test_a_files_own_decoder_is_used_and_any_other_must_be_chosen(cli):
    for day, (responses, labels) in DAYS.items():
        pd.DataFrame(responses, columns=NAMES).assign(stimulus=45 * labels - 45).to_csv(f"day{day}.csv", index=False)
    result = repaired(sorted(Path().glob("day*")))
    save_result(result, "result.nc")
    assert not cli("decode", "result.nc", "day2.csv", "day1.csv", "--out", "out").code
    actual = pd.read_csv("out/predictions.csv")
    assert actual.groupby("file", sort=False).day.first().to_dict() == {"day2.csv": 2, "day1.csv": 1}
    assert actual.prediction[:24].tolist() == (45 * DAYS[2][1] - 45).tolist()
    for given, message in (
        (Path("day2.csv").rename("new2.csv"), "no decoder for day '2'"),
        (TABLE[NAMES], "which day"),
    ):
        with pytest.raises(InputError, match=f"{message}.* --day"):
            decode_trials(result, given)
        assert set(decode_trials(result, given, day="latest").day) == {"10"}


def test_dates_are_read_as_the_repair_read_them_and_a_few_trials_may_have_a_gap():
    table = TABLE.assign(day=TABLE.day.map({1: "01/03/2024", 2: "04/03/2024", 10: "15/03/2024"}))
    result, new = repair_trials(table, **KEYS, exemplars=2), table[TABLE.day == 2]
    for spelling in ("04/03/2024", "4/3/2024", "2024-03-04"):
        assert_decoded(result, new.assign(day=spelling), 2)
    with pytest.warns(UserWarning, match=r"\(1 in all\) were filled"):
        assert len(decode_trials(result, new[:4].assign(n1=[np.nan, *new.n1[1:4]]))) == 4


def save_as_nwb(day, counts, labels):
    """Trial i is the second from 2 i. A first unit is noise. Two tables have the stimulus, and neither is `trials`."""
    content = NWBFile("", "", datetime(2024, 3, day, tzinfo=UTC))
    for name in ("gratings_presentations", "flashes_presentations"):
        table = content.create_time_intervals(name)
        table.add_column("stimulus", "")
        for at, label in enumerate(labels):
            table.add_row(start_time=2.0 * at, stop_time=2.0 * at + 1, stimulus=int(label) * (name[0] == "g"))
    shown = np.column_stack([labels, np.full(len(labels), np.nan)]).repeat(5, 1).ravel()
    content.add_acquisition(TimeSeries(name="heading", data=shown, unit="", rate=5.0))
    content.add_unit_column("quality", "")
    for unit, column in enumerate([np.arange(len(labels)) % 5, *counts.T]):
        spikes = []
        for trial, count in enumerate(column):
            spikes += [2 * trial + delay for delay in (*np.linspace(0.1, 0.9, count), 1.5)]
        content.add_unit(spike_times=np.array(spikes), quality="good" if unit else "noise")
    with NWBHDF5IO(f"{day}.nwb", "w") as file:
        file.write(content)


def test_nwb_tables_of_intervals_time_series_and_good_units():
    counted = TABLE.assign(**{name: (TABLE[name] + 20).round().astype(int) for name in NAMES})
    for day, rows in counted.groupby("day"):
        save_as_nwb(day, rows[NAMES].to_numpy(), rows.stimulus)
    files, good = sorted(Path().glob("*.nwb")), {"cells_where": "quality == good"}
    with pytest.raises(InputError, match=r"--intervals .* from 'flashes_presentations', 'gratings_presentations'"):
        read(files, **BY_FILE, window=(0, 1))
    with pytest.raises(
        InputError, match=r"with 'angle'.*gratings_presentations has .*'stimulus'.*series are 'heading'"
    ):
        read(files, **BY_FILE, window=(0, 1), label_column="angle")
    for options in (
        {"intervals": "gratings", "window": (0, 1)},
        {"intervals": "gratings", "bin_size": 1},
        {"label_column": "heading", "bin_size": 1},
    ):
        assert_same(read(files, **BY_FILE, **good, **options)[0], read(counted)[0], names=False)
    assert_decoded(repaired(files, intervals="gratings", window=(0, 1), **good), "2.nwb", 2)


@pytest.mark.parametrize(
    "options",
    [{"bin_size": 0}, {"bin_size": 4, "window": (0, 1)}, {"map_days": "1,1"}, {"map_days": "a"}, {"where": "< 3"}],
)
def test_options_are_checked_before_any_file_is_read(options):
    with pytest.raises(InputError):
        Layout.from_options("stimulus", "classification", **options)


def test_a_pickled_array_is_never_loaded():
    np.save("objects.npy", np.array([{}, {}]))
    with pytest.raises(InputError, match="not a readable array"):
        read_recordings("objects.npy", Layout.from_options("stimulus", "classification", label_file="objects.npy"))
