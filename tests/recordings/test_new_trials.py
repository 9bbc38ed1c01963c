"""New trials that a decoder was not made for, and days with too few labels to validate one."""

import pytest
from simulated_trials import KEYS, ring, rotation, trials

from pentimento import InputError, decode_trials, diagnose_trials, load_result, repair_trials, save_result
from pentimento.common.report.kinds import make_report
from pentimento.common.results import get_warnings

CODE = ring(10, 20)
CODES = [CODE, CODE @ rotation(20, 1)]
CHANNELS = [f"n{index}" for index in range(20)]


@pytest.fixture(scope="module")
def decoders():
    return repair_trials(trials(CODES, 12).assign(mouse="M1"), exemplars=1, **KEYS)


@pytest.fixture
def new():
    return trials(CODES, 5, seed=1).query("day == 2").assign(mouse="m1")


@pytest.mark.parametrize(("factor", "offset"), [(100, 0), (0.01, 0), (1, 20)])
def test_trials_on_another_scale_are_refused_unless_the_day_is_chosen(decoders, new, factor, offset):
    new[CHANNELS] = factor * new[CHANNELS] + offset
    with pytest.raises(InputError, match="not on the scale of day '2'"):
        decode_trials(decoders, new)
    with pytest.warns(UserWarning, match="probably wrong"):
        assert len(decode_trials(decoders, new, day=2)) == len(new)


@pytest.mark.filterwarnings("error")
def test_one_trial_one_stimulus_and_a_moderate_drift_are_decoded(decoders, new):
    drifted = new.assign(**(1.5 * new[CHANNELS] + 1))
    for table in (new.head(1), trials([CODE, CODES[1]], 30, seed=2).query("day == 2 and stimulus == 0"), drifted):
        assert decode_trials(decoders, table).prediction.notna().all()


def test_another_animal_is_refused_unless_the_run_is_chosen(decoders, new):
    with pytest.raises(InputError, match="subject 'm2', but the decoder was made for 'M1'"):
        decode_trials(decoders, new.assign(mouse="m2"))
    assert len(decode_trials(decoders, new.assign(mouse="m2"), run=decoders.run.item())) == len(new)


def test_missing_channels_are_named_as_plain_text(decoders, new, tmp_path):
    save_result(decoders, tmp_path / "result.nc")
    with pytest.raises(InputError, match="channels, 'n0', 'n1'"):
        decode_trials(tmp_path, new.rename(columns={name: name.upper() for name in CHANNELS}))


def test_a_day_with_only_calibration_labels_says_why_it_has_no_new_decoder():
    table = trials(CODES, 12)
    table["stimulus"] = table.stimulus.mask((table.day == 2) & table.duplicated(["day", "stimulus"]))
    result = repair_trials(table, exemplars=1, **KEYS)
    report = make_report(result)
    assert result.way.values[0, 1] == "old"
    assert any("too few labelled trials" in warning for warning in get_warnings(result))
    assert "allow_unchecked=True" in report.next_steps()[0]
    assert not report.page().plots


def test_a_stable_day_with_many_labels_is_not_told_to_label_more():
    result = repair_trials(trials([CODE, CODE], 30), exemplars=1, **KEYS)
    assert result.way.values[0, 1] == "old"
    assert not get_warnings(result)


def test_commas_separate_columns_in_python_unless_a_name_has_them():
    table = trials(CODES, 6).assign(speed=1, pupil=2, **{"x, y": 3})
    roles = diagnose_trials(table, ignore_columns=["speed, pupil", "x, y"], **KEYS).role.squeeze().to_series()
    assert set(roles.index[roles == "was ignored"]) == {"speed", "pupil", "x, y"}


@pytest.mark.parametrize("others", ["speed, pupil", "speed,pupil,", "spe*, pupil"])
def test_the_command_ignores_a_name_with_a_comma_and_a_column_that_selects_rows(others, cli, tmp_path):
    trials(CODES, 6).assign(speed=3, pupil=2, **{"x, y": 3}).to_csv(tmp_path / "trials.csv", index=False)
    options = ["--label-column", "stimulus", "--phase-column", "day", "--where", "speed > 2", "--out", tmp_path]
    outcome = cli("diagnose", tmp_path / "trials.csv", *options, "--ignore-columns", others, "--ignore-columns", "x, y")
    assert outcome.code == 0, outcome.err
    roles = load_result(tmp_path / "result.nc").role.squeeze().to_series()
    assert set(roles.index[roles == "was ignored"]) == {"speed", "pupil", "x, y"}
