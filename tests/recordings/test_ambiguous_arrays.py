"""Matrices, the files that go with them, and NWB: what they do not prove is refused, and never guessed."""

import os
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pynwb import NWBHDF5IO, NWBFile, TimeSeries
from pynwb.file import Subject
from pynwb.ophys import Fluorescence, ImageSegmentation, OpticalChannel
from scipy import io
from simulated_trials import read

from pentimento import InputError, decode_trials, repair_trials
from pentimento.recordings.reading.nwb_times import Spans

LABELS = np.arange(12) % 2
BY_FILE = {"phase_column": None}
EVENTS = {"label_file": "labels.csv", "event_column": "onset", "window": (0, 2)}

pytestmark = pytest.mark.usefixtures("scratch_folder")


def responses_of(day, n_cells):
    return np.random.default_rng(day).normal(size=(12, n_cells)) + 9 * LABELS[:, None]


def assert_read(given, n_cells, **options):
    """Assert that days 1 and 2 are read as `responses_of` made them."""
    for number, day in enumerate(read(given, **BY_FILE | options)[0].days, 1):
        np.testing.assert_allclose(day.responses, responses_of(number, n_cells))
        np.testing.assert_array_equal(day.targets, LABELS.astype(str))


def save_frames(n_cells, cell_axis=1, first_frame=0):
    """Save two days in folders of their own, with two frames for each trial."""
    for day in (1, 2):
        os.makedirs(f"d{day}", exist_ok=True)
        frames = responses_of(day, n_cells).repeat(2, axis=0)
        np.save(f"d{day}/frames.npy", frames if cell_axis else frames.T)
        onsets = first_frame + 2 * np.arange(12)
        pd.DataFrame({"onset": onsets, "stimulus": LABELS}).to_csv(f"d{day}/labels.csv", index=False)


@pytest.mark.parametrize("cell_axis", [0, 1])
@pytest.mark.parametrize(("n_cells", "proven"), [(3, True), (20, False), (24, False), (40, False)])
def test_events_prove_an_axis_only_if_the_other_is_far_too_short(n_cells, proven, cell_axis):
    save_frames(n_cells, cell_axis)
    if proven:
        assert_read("{day}/frames.npy", n_cells, **EVENTS)
    else:
        with pytest.raises(InputError, match="--cell-axis"):
            read("{day}/frames.npy", **BY_FILE, **EVENTS)
    assert_read("{day}/frames.npy", n_cells, **EVENTS, cell_axis=cell_axis)
    result = repair_trials("{day}/frames.npy", label_column="stimulus", **EVENTS, cell_axis=cell_axis)
    assert decode_trials(result, "d2/frames.npy").prediction.astype(int).tolist() == LABELS.tolist()


@pytest.mark.parametrize("cell_axis", [0, 1])
def test_square_matrices_and_trials_of_equal_length_need_the_axis(cell_axis, cli):
    for day in (1, 2):
        square = responses_of(day, 12)
        io.savemat(f"square{day}.mat", {"spks": square if cell_axis else square.T, "stimulus": LABELS})
        by_trial = np.empty(12, [("data", object), ("stimulus", object)])
        for trial, cells in enumerate(responses_of(day, 3)):
            matrix = np.tile(cells, (5, 1))
            by_trial[trial] = matrix if cell_axis else matrix.T, LABELS[trial]
        io.savemat(f"trials{day}.mat", {"D": by_trial})
    for pattern, n_cells in (("square{day}.mat", 12), ("trials{day}.mat", 3)):
        assert "--cell-axis" in cli("diagnose", pattern, "--label-column", "stimulus").err
        assert_read(pattern, n_cells, cell_axis=cell_axis)
        assert cli("diagnose", pattern, "--label-column", "stimulus", "--cell-axis", cell_axis).code == 0


def test_frames_may_be_counted_from_one():
    save_frames(3, first_frame=1)
    assert_read("{day}/frames.npy", 3, **EVENTS, first_frame=1)
    for day in (1, 2):
        np.save(f"d{day}/frames.npy", np.pad(responses_of(day, 3), [(5, 1), (0, 0)]))
        pd.DataFrame({"first_frame": [5], "last_frame": [16]}).to_csv(f"d{day}/segments.csv", index=False)
    options = {"label_file": "labels.csv", "segment_file": "segments.csv"}
    with pytest.raises(InputError, match=r"begins at frame 5.*--first-frame"):
        read("{day}/frames.npy", **BY_FILE, **options)
    assert_read("{day}/frames.npy", 3, **options, first_frame=0)


def test_a_label_too_many_is_tolerated_only_where_bins_are_wide():
    for day in (1, 2):
        for size in (1, 3):
            np.save(f"frames{size}_{day}.npy", responses_of(day, 3).repeat(size, axis=0))
            np.save(f"labels{size}_{day}.npy", np.append(0, LABELS.repeat(size)))
    assert_read("frames3_{day}.npy", 3, label_file="labels3_{day}.npy", bin_size=3)
    with pytest.raises(InputError, match="there are 13 labels"):
        read("frames1_{day}.npy", **BY_FILE, label_file="labels1_{day}.npy", bin_size=1)


def test_labels_after_a_split_segment_are_not_paired_with_other_frames():
    """The second of three parts was recorded in two segments, and the third is as long as the second of those."""
    parts = np.empty(3, object)
    parts[:] = [LABELS, np.zeros(10), np.ones(6)]
    pd.DataFrame({"first": [1, 13, 17, 23], "last": [12, 16, 22, 28]}).to_csv("segments.csv", index=False)
    for day in (1, 2):
        io.savemat(f"day{day}.mat", {"events": np.pad(responses_of(day, 3), [(0, 16), (0, 0)]), "stimulus": parts})
    assert_read("day{day}.mat", 3, segment_file="segments.csv")


@pytest.mark.parametrize("working_folder", ["d1", "."])
def test_a_day_without_its_label_file_gets_no_other(working_folder):
    save_frames(3)
    files = [os.path.relpath(f"d{day}/frames.npy", working_folder) for day in (1, 2)]
    result = repair_trials("{day}/frames.npy", label_column="stimulus", **EVENTS)
    Path("d2/labels.csv").rename("labels.csv")
    os.chdir(working_folder)
    with pytest.raises(InputError, match=r"frames.npy: There is no labels.csv in the place where"):
        read(files, **BY_FILE, **EVENTS)
    with pytest.raises(InputError, match=r"There is no labels.csv beside this file"):
        decode_trials(result, files[1])
    assert_read(files, 3, **EVENTS | {"label_file": Path("labels.csv").absolute()})


def test_one_label_file_above_all_days_is_for_all():
    save_frames(3)
    Path("d1/labels.csv").unlink()
    Path("d2/labels.csv").rename("labels.csv")
    assert_read("{day}/frames.npy", 3, **EVENTS)


def save_shuffled_cells(paths, widths):
    """Save days whose first three cells are the same, each in an order of its own. Return their whole map."""
    columns = []
    for day, (path, width) in enumerate(zip(map(Path, paths), widths, strict=True), 1):
        order = np.random.default_rng(day).permutation(width)
        path.parent.mkdir(exist_ok=True)
        events = np.pad(responses_of(day, 3), [(0, 0), (0, width - 3)])[:, order]
        io.savemat(path, {"events": events, "stimulus": LABELS})
        columns.append(np.pad(order.argsort() + 1, (0, max(widths) - width)))
    return np.column_stack(columns)


def test_a_map_that_the_counts_of_cells_do_not_confirm_needs_its_columns():
    cell_map = save_shuffled_cells(["day1.mat", "day2.mat"], [8, 9])
    io.savemat("some.mat", {"cell_to_index_map": cell_map[:3]})
    io.savemat("twice.mat", {"cell_to_index_map": np.column_stack([cell_map, np.roll(cell_map[:, 1], 1)])})
    for name in ("some.mat", "twice.mat"):
        with pytest.raises(InputError, match="--map-days"):
            read("day{day}.mat", **BY_FILE, cell_map=name)
        assert_read("day{day}.mat", 3, cell_map=name, map_days=[1, 2])


def test_named_sessions_get_their_own_columns_of_the_map():
    files = ["post.mat", "pre.mat"]
    io.savemat("map.mat", {"cell_to_index_map": save_shuffled_cells(files[::-1], [8, 9])})
    assert_read(files, 3, cell_map="map.mat", reference="pre")
    io.savemat("map.mat", {"cell_to_index_map": save_shuffled_cells(files[::-1], [8, 8])})
    with pytest.raises(InputError, match="--map-days"):
        read(files, **BY_FILE, cell_map="map.mat", reference="pre")
    assert_read(files, 3, cell_map="map.mat", session_order=["pre", "post"])


def test_no_animal_gets_anothers_map():
    for animal in ("m1", "m2"):
        cell_map = save_shuffled_cells([f"{animal}/day1.mat", f"{animal}/day2.mat"], [8, 9])
    io.savemat("map.mat", {"cell_to_index_map": cell_map})
    with pytest.raises(InputError, match="Several animals would share the cell map"):
        read("{animal}/day{day}.mat", **BY_FILE, cell_map="map.mat")
    io.savemat("m1/map.mat", {"cell_to_index_map": cell_map})
    with pytest.raises(InputError, match=r"m2/day1.mat: There is no map.mat in the place where"):
        read("{animal}/day{day}.mat", **BY_FILE, cell_map="map.mat")
    with pytest.raises(InputError, match="Give its full path"):
        read("m1/day{day}.mat", **BY_FILE, cell_map="map.mat")


def test_a_map_counts_only_the_cells_in_a_table_of_frames():
    save_frames(3)
    for day, order in ((1, [0, 1, 2]), (2, [2, 0, 1])):
        frames = pd.DataFrame(np.load(f"d{day}/frames.npy")[:, order]).add_prefix("roi")
        frames.insert(0, "time", np.arange(24) / 10)
        frames.to_csv(f"d{day}/frames.csv")
    io.savemat("map.mat", {"cell_to_index_map": [[1, 2], [2, 3], [3, 1]]})
    with pytest.raises(InputError, match="may not be neurons: 'time'"):
        read("{day}/frames.csv", **BY_FILE, **EVENTS, cell_map="map.mat", map_days=[1, 2])
    assert_read("{day}/frames.csv", 3, **EVENTS, cell_map="map.mat", ignore_columns=["time"])


COUNTS = np.random.default_rng(0).poisson(3, (12, 3)) + 1 + 20 * LABELS[:, None]
EDGES = np.round(0.6 * np.arange(13), 3)
"""Of trials that touch, at times that binary numbers cannot hold."""


def save_nwb(change=None, ids=(0, 1, 2), days=(1, 2), subject=None, **unit_columns):
    """Save sessions with the spikes of `COUNTS`, after `change(content)`."""
    for day in days:
        content = NWBFile("", "", datetime(2024, 3, day, tzinfo=UTC), subject=subject and Subject(subject_id=subject))
        content.add_trial_column("stimulus", "")
        for start, stop, label in zip(EDGES, EDGES[1:], LABELS, strict=False):
            content.add_trial(start, stop, stimulus=label)
        for unit, counts in zip(ids, COUNTS.T, strict=False):
            spikes = [start + np.linspace(0.25, 0.35, count) for start, count in zip(EDGES, counts, strict=False)]
            content.add_unit(id=unit, spike_times=np.concatenate(spikes), **unit_columns)
        if change:
            change(content)
        with NWBHDF5IO(f"{day}.nwb", "w") as file:
            file.write(content)
    return ["1.nwb", "2.nwb"]


def assert_trials(files, rows, **options):
    """Assert that the last day has these rows of `COUNTS`, with their labels."""
    day = read(files, **BY_FILE, **{"window": (0, 0.6)} | options)[0].days[-1]
    np.testing.assert_array_equal(day.responses, COUNTS[rows])
    np.testing.assert_array_equal(day.targets, LABELS[rows].astype(str))


def test_trials_in_invalid_times_are_left_out_and_get_no_prediction():
    files = save_nwb(lambda content: content.add_invalid_time_interval(EDGES[3], EDGES[5] + 0.01))
    assert_trials(files, [0, 1, 2, *range(6, 12)])
    result = repair_trials(files, label_column="stimulus", window=(0, 0.6))
    with pytest.warns(UserWarning, match="have no prediction: row 4, 5, 6"):
        predictions = decode_trials(result, "2.nwb").prediction
    np.testing.assert_array_equal(predictions.astype(float), np.where(np.isin(range(12), [3, 4, 5]), np.nan, LABELS))


def test_observed_intervals_that_touch_are_one():
    files = save_nwb(obs_intervals=np.delete(np.column_stack([EDGES[:-1], EDGES[1:]]), 5, axis=0))
    assert_trials(files, [*range(5), *range(6, 12)])
    assert_trials(files, [*range(4), *range(6, 11)], window=(0.1, 0.7))


def test_trials_after_the_recording_has_ended_are_left_out():
    assert_trials(save_nwb(lambda content: content.add_trial(60.0, 60.6, stimulus=0)), range(12))


@pytest.mark.parametrize("seed", range(5))
def test_spans_agree_with_a_grid_of_time(seed):
    rng = np.random.default_rng(seed)
    intervals = np.cumsum(rng.integers([0, 1], [60, 9], (8, 2)), axis=1)
    spans = np.cumsum(rng.integers([0, 1], [70, 9], (200, 2)), axis=1)
    covered = np.zeros(80, bool)
    for start, stop in intervals:
        covered[start:stop] = True
    in_seconds = Spans(*(spans * 0.1).T)
    assert in_seconds.within(intervals / 10).tolist() == [covered[start:stop].all() for start, stop in spans]
    assert in_seconds.overlapping(intervals / 10).tolist() == [covered[start:stop].any() for start, stop in spans]


@pytest.mark.parametrize("continuity", ["step", "instantaneous", None])
@pytest.mark.parametrize("window", [(0.2, 0.7), (0.1, 1.3), (0.7, 1.0)])
def test_a_trial_gets_its_own_stimulus_from_a_series_of_onsets(continuity, window):
    def add_series(content):
        content.add_stimulus(
            TimeSeries(name="image", data=LABELS, unit="", timestamps=EDGES[:-1], continuity=continuity)
        )

    recording = read(save_nwb(add_series), **BY_FILE, label_column="image", window=window)[0]
    np.testing.assert_array_equal(recording.days[1].targets, LABELS.astype(str))


def test_a_step_series_holds_its_value_across_bins():
    def add_series(content):
        content.add_stimulus(TimeSeries(name="block", data=[4, 7], unit="", timestamps=[0.0, 3.0], continuity="step"))

    recording = read(save_nwb(add_series), **BY_FILE, label_column="block", intervals="trials", bin_size=0.6)[0]
    assert recording.days[1].targets.tolist() == ["4"] * 5 + ["7"] * 7


def test_planes_with_the_same_names_are_told_apart():
    def add_planes(content):
        device = content.create_device("scope")
        for name, data in (("upper", -COUNTS), ("lower", COUNTS)):
            channel = OpticalChannel(name="green", description="", emission_lambda=500.0)
            plane = content.create_imaging_plane(
                name=name,
                optical_channel=channel,
                description="",
                device=device,
                excitation_lambda=900.0,
                indicator="",
                location="",
            )
            module = content.create_processing_module(name, "")
            rois = module.add(ImageSegmentation()).create_plane_segmentation(description="", imaging_plane=plane)
            for _ in range(3):
                rois.add_roi(image_mask=np.ones((2, 2)))
            region = rois.create_roi_table_region("", [0, 1, 2])
            signals = module.add(Fluorescence())
            signals.create_roi_response_series(name="dff", data=data, rois=region, unit="", rate=1 / 0.6)

    files = save_nwb(add_planes)
    with pytest.raises(InputError, match="'lower/Fluorescence/dff', 'units', 'upper/Fluorescence/dff'"):
        read(files, **BY_FILE, window=(0, 0.6), response_column="dff")
    for name in ("lower", "lower/Fluorescence/dff"):
        assert_trials(files, range(12), response_column=name)


@pytest.mark.parametrize("ids", [(0, 1), (0, 1, 5)])
def test_units_with_other_ids_need_a_map_or_the_users_word(ids):
    files = save_nwb()
    result = repair_trials(files, label_column="stimulus", window=(0, 0.6))
    save_nwb(ids=ids, days=[2])
    with pytest.raises(InputError, match=r"their ids differ.*--cell-map.*--match-by-id"):
        read(files, **BY_FILE, window=(0, 0.6))
    with pytest.raises(InputError, match="their ids differ"):
        decode_trials(result, "2.nwb")
    first, second = read(files, **BY_FILE, window=(0, 0.6), match_by_id=True)[0].days
    np.testing.assert_array_equal(second.responses[:, first.detected & second.detected], COUNTS[:, :2])


def test_another_subjects_file_is_decoded_only_on_request():
    result = repair_trials(save_nwb(subject="m1"), label_column="stimulus", window=(0, 0.6))
    save_nwb(subject="m2", days=[3])
    with pytest.raises(InputError, match=r"from subject 'm2'.*--run"):
        decode_trials(result, "3.nwb")
    assert decode_trials(result, "3.nwb", run=result.run.item()).prediction.astype(int).tolist() == LABELS.tolist()


def test_subjects_whose_ids_are_spelled_alike_are_not_the_same():
    result = repair_trials(save_nwb(subject="7"), label_column="stimulus", window=(0, 0.6))
    save_nwb(subject="07", days=[3])
    with pytest.raises(InputError, match="from subject '07'"):
        decode_trials(result, "3.nwb")


def test_each_subject_has_ids_of_its_own():
    save_nwb(subject="m1")
    save_nwb(subject="m2", ids=(0, 1), days=[3, 4])
    result = repair_trials([f"{day}.nwb" for day in range(1, 5)], label_column="stimulus", window=(0, 0.6))
    predictions = decode_trials(result, ["2.nwb", "4.nwb"])
    assert predictions.run.tolist() == ["m1"] * 12 + ["m2"] * 12
    assert predictions.prediction.astype(int).tolist() == LABELS.tolist() * 2
    save_nwb(subject="m2", days=[4])
    with pytest.raises(InputError, match="their ids differ"):
        decode_trials(result, "4.nwb")
