"""The same trials, in every layout and format that labs keep them in."""

from datetime import UTC, datetime
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from pynwb import NWBHDF5IO, NWBFile
from pynwb.file import Subject
from pynwb.ophys import Fluorescence, ImageSegmentation, OpticalChannel
from scipy import io, sparse
from simulated_trials import KEYS, assert_same, cloud, movement, read, trials

from pentimento import InputError, decode_trials, diagnose_trials, repair_trials, trial_table

TABLE = trials([cloud(3, 4, 5)] * 3, repeats=6, days=[1, 2, 10])
CLEAN = read(TABLE)[0]
DAYS = dict(list(TABLE.groupby("day")))
LONG = TABLE.assign(trial=TABLE.index % 18).melt(["day", "stimulus", "trial"], var_name="cell", value_name="rate")
AS_LONG = {"channel_column": "cell", "response_column": "rate"}
CASES = Path(__file__).parents[3] / "shared/cases/tables"


pytestmark = pytest.mark.usefixtures("scratch_folder")


def test_files_of_one_day_each_are_one_recording():
    for day, rows in DAYS.items():
        rows.rename(columns={"day": "Day"} if day == 2 else {}).to_csv(f"with{day}.csv", index=False)
        rows.drop(columns="day").to_parquet(f"day{day}.parquet", index=False)
    assert_same(read(sorted(Path().glob("with*")))[0], CLEAN)
    assert_same(read(sorted(Path().glob("day*")), phase_column=None)[0], CLEAN)
    assert_same(read([TABLE[TABLE.day < 10], "with10.csv"])[0], CLEAN)
    assert diagnose_trials([TABLE, TABLE], **KEYS).sizes["run"] == 2
    with pytest.raises(InputError, match=r"with1.csv and table 3 both hold day '1'"):
        read(["with1.csv", "with2.csv", DAYS[1]])


def test_an_error_in_a_days_file_names_the_file_and_line():
    DAYS[1].to_csv("a.csv", index=False)
    DAYS[2].astype(str).replace({"n1": {str(DAYS[2].n1.iloc[3]): "oops"}}).to_csv("b.csv", index=False)
    with pytest.raises(InputError, match=r"'oops' in line 5 of b.csv"):
        read(["a.csv", "b.csv"])


@pytest.mark.parametrize("by_trial", [False, True])
@pytest.mark.parametrize("trial_column", [None, "trial"])
def test_long_format(by_trial, trial_column):
    (LONG.sort_values(["day", "trial"], kind="stable") if by_trial else LONG).to_csv("long.csv", index=False)
    assert_same(read("long.csv", **AS_LONG, trial_column=trial_column)[0], CLEAN)


def test_long_format_is_never_misread():
    with pytest.raises(InputError, match="give --channel-column cell"):
        read(LONG)
    with pytest.raises(InputError, match="give --channel-column k"):
        read(LONG.drop(columns="trial").rename(columns={"cell": "k"}))
    with pytest.raises(InputError, match="Give --trial-column"):
        read(LONG.drop(5), **AS_LONG)
    with pytest.raises(InputError, match="row 217, a trial has a second response"):
        read(pd.concat([LONG, LONG[:1]]), **AS_LONG, trial_column="trial")
    with pytest.raises(InputError, match="'rate' has 'oops' in row 100,"):
        read(LONG.assign(rate=LONG.rate.astype(str).mask(LONG.index == 99, "oops")), **AS_LONG)
    assert_same(read(LONG.drop(5), **AS_LONG, trial_column="trial")[0], read(TABLE.drop(5))[0])


def test_workbooks():
    with pd.ExcelWriter("one.xlsx") as book:
        pd.DataFrame({"notes": ["recorded on rig 2"]}).to_excel(book, sheet_name="about")
        TABLE.to_excel(book, sheet_name="trials", index=False, startrow=2, startcol=1)
    assert_same(read("one.xlsx")[0], CLEAN)
    with pd.ExcelWriter("each.xlsx") as book:
        for day, rows in DAYS.items():
            rows.drop(columns="day").to_excel(book, sheet_name=f"Day {day}", index=False)
    assert_same(read("each.xlsx", phase_column=None)[0], CLEAN)
    TABLE.assign(day=pd.Timestamp("2024-03-01") + pd.to_timedelta(TABLE.day, "D")).to_excel("dated.xlsx", index=False)
    assert [day.name for day in read("dated.xlsx")[0].days] == ["2024-03-02", "2024-03-03", "2024-03-11"]


CELL_MAP = np.array([[1, 3, 4], [2, 0, 3], [3, 1, 2], [4, 2, 1]])
RESPONSES = [DAYS[1].iloc[:, 2:].to_numpy(), DAYS[2][["n2", "n3", "n0"]].to_numpy(), DAYS[10].iloc[:, :1:-1].to_numpy()]
LABELS = [rows.stimulus.to_numpy() for rows in DAYS.values()]
MAPPED = read(TABLE.assign(n1=TABLE.n1.mask(TABLE.day == 2)))[0]


def save_as_cellreg(path):
    """MATLAB's version 7.3: HDF5 behind a header, with the axes reversed."""
    with h5py.File(path, "w", userblock_size=512) as file:
        struct = file.create_group("cell_registered_struct")
        struct.attrs["MATLAB_class"] = np.bytes_("struct")
        struct.create_dataset("cell_to_index_map", data=CELL_MAP.T.astype(float)).attrs["MATLAB_class"] = np.bytes_(
            "double"
        )
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def test_arrays_with_a_map_of_cells():
    save_as_cellreg("cellRegistered.mat")
    for cell_map in (CELL_MAP, "cellRegistered.mat"):
        table = trial_table(RESPONSES, LABELS, cell_map=cell_map, days=[1, 2, 10])
        assert_same(read(table, label_column="label")[0], MAPPED)
    moving = movement([np.eye(2, 3)] * 2)
    arrays = [
        [day[names].to_numpy() for _, day in moving.groupby("day")] for names in (["n0", "n1", "n2"], ["vx", "vy"])
    ]
    actual = read(trial_table(*arrays), label_column="label", objective="regression")[0]
    assert_same(actual, read(moving, label_column=["vx", "vy"], objective="regression")[0])


@pytest.mark.parametrize(
    ("cell_map", "message"),
    [
        (None, "have 4, 3, 4 cells"),
        (CELL_MAP - 1, "number cells from 1"),
        (np.where(CELL_MAP, CELL_MAP - 1, np.nan), "number cells from 1"),
        (CELL_MAP[:, [1, 0, 2]], "count up to 3, 4, 4, and the days .* have 4, 3, 4"),
        (CELL_MAP[:, [0, 2, 2]], "names cell 4, but day 2 has only 3"),
        (CELL_MAP[:, :2], "a column for each of 3 days"),
        (CELL_MAP.clip(min=2), "names a cell twice"),
    ],
)
def test_a_wrong_map_is_refused(cell_map, message):
    with pytest.raises(InputError, match=message):
        trial_table(RESPONSES, LABELS, cell_map=cell_map)


def test_matlab_files(cli):
    save_as_cellreg("cellRegistered.mat")
    for day, responses, labels in zip(DAYS, RESPONSES, LABELS, strict=True):
        stored = sparse.csc_matrix(responses.T) if day == 2 else responses
        io.savemat(f"day{day}.mat", {"data": {"events": stored, "stimulus": labels.astype(float)}, "rate": 20})
    files = sorted(Path().glob("day*"))
    assert_same(read(files, phase_column=None, cell_map="cellRegistered.mat")[0], MAPPED)
    actual = cli("repair", *files, "--label-column", "stimulus", "--cell-map", "cellRegistered.mat", "--json").json
    assert [(day["day"], day["used_neurons"]) for day in actual["days"]] == [(2, 3), (10, 4)]

    cells = {name: np.empty(3, object) for name in ("events", "stimulus")}
    cells["events"][:], cells["stimulus"][:] = RESPONSES, [labels.astype(str).astype(object) for labels in LABELS]
    io.savemat("all.mat", cells | {"day": [1, 2, 10], "cell_to_index_map": CELL_MAP})
    assert_same(read("all.mat")[0], MAPPED)
    with pytest.raises(InputError, match=r"no variable 'stimuli'\. Did you mean 'stimulus'"):
        read("all.mat", label_column="stimuli")


def save_as_nwb(path, day, counts, labels, subject="m1", imaging=False):
    """Trial i starts at 10 i, and its cue at 10 i + 1. Responses fall in the second after the cue."""
    content = NWBFile("", path, datetime(2024, 3, day, 9, tzinfo=UTC), subject=Subject(subject_id=subject))
    content.add_trial_column("stimulus", "")
    content.add_trial_column("cue", "")
    for trial, label in enumerate(labels):
        content.add_trial(10.0 * trial, 10.0 * trial + 5, stimulus=str(label), cue=10.0 * trial + 1)
    for column in counts.T:
        spikes = [10 * trial + at for trial, count in enumerate(column) for at in (0.5, *np.linspace(1, 1.9, count), 2)]
        content.add_unit(spike_times=np.array(spikes, float))
    if imaging:
        plane = content.create_imaging_plane(
            name="plane",
            optical_channel=OpticalChannel(name="green", description="", emission_lambda=500.0),
            description="",
            device=content.create_device("scope"),
            excitation_lambda=900.0,
            indicator="GCaMP",
            location="CA1",
        )
        module, segmentation, signals = (
            content.create_processing_module("ophys", ""),
            ImageSegmentation(),
            Fluorescence(),
        )
        module.add([segmentation, signals])
        rois = segmentation.create_plane_segmentation(name="rois", description="", imaging_plane=plane)
        for _ in counts.T:
            rois.add_roi(image_mask=np.ones((2, 2)))
        frames = np.full((len(counts), 20, counts.shape[1]), 99.0)
        frames[:, 2], frames[:, 3] = counts - 1, counts + 1
        region = rois.create_roi_table_region("", list(range(counts.shape[1])))
        signals.create_roi_response_series(name="dff", data=np.vstack(frames), rois=region, unit="", rate=2.0)
    with NWBHDF5IO(path, "w") as file:
        file.write(content)


def test_nwb_units_and_rois(cli):
    counted = TABLE.assign(**{name: (3 * TABLE[name]).round().clip(0).astype(int) for name in TABLE.columns[2:]})
    for day, rows in counted.groupby("day"):
        save_as_nwb(f"s{-day}.nwb", day, rows.iloc[:, 2:].to_numpy(), rows.stimulus, imaging=True)
    files, expected = sorted(Path().glob("*.nwb")), read(counted)[0]
    for options in (
        {"window": (1, 2), "response_column": "units"},
        {"window": (0, 1), "event_column": "cue", "response_column": "dff"},
    ):
        actual, warnings = read(files, phase_column=None, **options)
        assert_same(actual, expected, names=False)
        assert [day.name for day in actual.days] == ["2024-03-01", "2024-03-02", "2024-03-10"]
        assert warnings == ""
    repaired = repair_trials(files, label_column="stimulus", **options)
    assert (decode_trials(repaired, "s-10.nwb").prediction == expected.days[2].targets).mean() == repaired.saved[0, 2]

    command = ["diagnose", *files, "--label-column", "stimulus"]
    assert "need --window" in cli(*command).err
    assert "from 'Fluorescence/dff', 'units'" in cli(*command, "--window", "-1", "2").err


def test_nwb_subjects_are_kept_apart():
    for subject in ("a", "b"):
        for day in (1, 2):
            counts = np.random.default_rng(day).poisson(3, (18, 4))
            save_as_nwb(f"{subject}{day}.nwb", day, counts, LABELS[0], subject)
    result = diagnose_trials(sorted(Path().glob("*.nwb")), label_column="stimulus", window=(1, 2))
    assert (result.run.values.tolist(), result.sizes["session"]) == (["a", "b"], 2)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        (".xls", "an old Excel workbook (.xls). Save it as .xlsx"),
        (".npy", "trial_table"),
        (".pkl", "a pickle"),
        (".edf", "a raw recording"),
        (".xyz", "type '.xyz'"),
        (".xlsx", "not a readable Excel workbook"),
        (".mat", "not a readable MATLAB file"),
        (".nwb", "not a readable NWB file"),
    ],
)
@pytest.mark.parametrize("command", ["diagnose", "repair"])
def test_other_files_name_their_format_and_the_way_in(command, suffix, message, cli):
    Path(f"trials{suffix}").write_bytes(bytes(range(256)))
    outcome = cli(
        command, f"trials{suffix}", "--label-column", "stimulus", *["--window", "0", "1"] * (suffix == ".nwb")
    )
    assert outcome.code == 2
    assert message in outcome.err


@pytest.mark.skipif(not CASES.exists(), reason="The armband's small tables are not beside the checkout")
def test_the_armbands_small_tables():
    def diagnose(*names, **options):
        files = [CASES / f"{name}.csv" for name in names]
        return diagnose_trials(files, phase_column="day", label_column="motion", blocks=4, **options)

    assert not diagnose("identical_days").final_split.values.any()
    assert diagnose("two_sessions_one_day").sizes["session"] == 3
    expected = diagnose("day1", "day3").final_split
    long = diagnose("long_numeric", channel_column="channel", response_column="response")
    for result in (diagnose("mmddyyyy"), diagnose("pre_post"), long):
        np.testing.assert_array_equal(result.final_split, expected)


@pytest.mark.parametrize("job", [diagnose_trials, repair_trials])
def test_a_mistyped_day_that_becomes_the_reference_is_named(job):
    table = trials([cloud(3, 4, 5)] * 2, repeats=12, days=["pre", "post"])
    table.loc[0, "day"] = "prre"
    with pytest.raises(InputError, match="the reference, day 'prre'"):
        job(table, **KEYS)
