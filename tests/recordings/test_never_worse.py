"""A new decoder is saved only if it is shown to be better, and every new trial gets its own day's and its own row."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare
from simulated_trials import KEYS, cloud, movement, rotation, trials

from pentimento import InputError, decode_trials, repair_trials
from pentimento.common.linear import Readout
from pentimento.common.objectives import CLASSIFICATION
from pentimento.common.results import get_warnings
from pentimento.recordings.pairs import Trials
from pentimento.recordings.recalibration.folds import Folds
from pentimento.recordings.recalibration.problem import Decoder
from pentimento.recordings.recalibration.significance import check_decoder
from pentimento.recordings.training import DecoderTrainer

CODE = cloud(4, 20, 6)
CODES = [cloud(3, 6, 12, seed) for seed in range(3)]
DAYS = trials(CODES, repeats=8, days=[1, 10, 30])
DECODERS = repair_trials(DAYS, **KEYS, exemplars=2)

pytestmark = pytest.mark.usefixtures("scratch_folder")


def with_few_labels(table, count):
    """Keep only the first `count` labels of each stimulus on the later days."""
    kept = (table.day == 1) | (table.groupby(["day", "stimulus"]).cumcount() < count)
    return table.assign(stimulus=table.stimulus.where(kept))


def accuracy(result, table, **options):
    return np.mean(decode_trials(result, table, **options).prediction.astype(int) == table.stimulus.to_numpy())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("n_labels", "exemplars"), [(0, 0), (1, 0), (1, 1)])
def test_a_day_of_mostly_one_stimulus_and_few_labels_keeps_the_old_decoder(seed, n_labels, exemplars):
    code = cloud(4, 20, 2.7, seed)
    later = trials([code], 150, [2], seed + 9)
    later = later[(later.stimulus == 0) | (later.groupby("stimulus").cumcount() < 10)]
    table = pd.concat([trials([code], 40, seed=seed), later])
    result = repair_trials(with_few_labels(table, n_labels), **KEYS, exemplars=exemplars)
    np.testing.assert_array_equal(result.weight[0, 1], result.weight[0, 0])
    assert (result.way[0, 1], result.checked_trials[0, 1]) == ("old", 4 * n_labels)
    assert "too few labelled trials to validate" in get_warnings(result)[-1]


def test_the_calibrations_own_trials_can_show_that_a_decoder_is_better():
    table = trials([CODE, 0.3 * CODE + cloud(4, 20, 6, seed=1)], repeats=20)
    result = repair_trials(with_few_labels(table, 4), **KEYS, exemplars=4)
    assert (result.scored_trials[0, 1], result.checked_trials[0, 1], get_warnings(result)) == (0, 16, [])
    later = table[table.day == 2]
    assert accuracy(result, later, day=1) < 0.7 < 0.95 < accuracy(result, later)


def test_a_regression_without_labels_keeps_the_old_decoder_unless_asked(cli):
    table = movement([4 * rotation(10, 0)[:2]] * 2)
    table.loc[table.day == 2, table.columns[:10]] += 5
    table.loc[table.day == 2, ["vx", "vy"]] = np.nan
    table.to_csv("trials.csv", index=False)
    command = ["repair", "trials.csv", "--phase-column=day", "--label-column=vx,vy", "--objective=regression", "--json"]
    assert cli(*command).json["days"][0]["way"] == "old"
    assert cli(*command, "--allow-unchecked").json["days"][0]["way"] == "adjust"


@pytest.mark.parametrize("n_lost", [0, 1, 4])
def test_the_check_is_mcnemars(n_lost):
    """Each of two decoders reads a channel of its own, which is right on some trials."""
    trainer = DecoderTrainer(CLASSIFICATION, scale_channels=False, seed=0)
    old, new = (Decoder.linear(Readout(np.outer([-1, 1], row), np.zeros(2), np.arange(2))) for row in np.eye(2))
    for n_won in range(1, 16):
        right = np.array([[-1, 1]] * n_won + [[1, -1]] * n_lost + [[1, 1]] * 6)
        targets = np.arange(len(right)) % 2
        responses = right * (2 * targets[:, None] - 1.0)
        blocks = np.zeros(len(targets), int)
        folds = Folds(
            Trials(None, None, responses, targets, targets, blocks), responses, targets, blocks, responses[:0]
        )
        expected = n_won > n_lost and chisquare([n_won, n_lost]).statistic > 4 + 1e-9
        assert check_decoder(folds, old, new, None, trainer).is_better == expected


@pytest.mark.parametrize("shift", [0, 3])
def test_a_stimulus_that_the_day_lacked_can_still_be_decoded(shift):
    table = trials([CODE, CODE + shift * CODE[0]], repeats=20)
    result = repair_trials(table[(table.day == 1) | (table.stimulus < 3)], **KEYS, exemplars=1)
    assert (result.way[0, 1] == "old") == (shift == 0)
    lacked = table[(table.day == 2) & (table.stimulus == 3)]
    assert accuracy(result, lacked) >= max(accuracy(result, lacked, day=1), 0.5)


def test_a_gain_on_two_of_many_stimuli_does_not_replace_the_decoder():
    code = cloud(8, 20, 6)
    table = trials([code, code[[1, 0, *range(2, 8)]]], repeats=12)
    result = repair_trials(table[(table.day == 1) | (table.stimulus < 2)], **KEYS, exemplars=3)
    assert result.repaired[0, 1] > result.continual[0, 1] + 0.5
    assert result.way[0, 1] == "old"


@pytest.mark.parametrize(
    ("names", "before", "between", "after"),
    [
        ([1, 10, 30], 0, 2, 31),
        (["day1", "day10", "day30"], "day0", "day29", "day100"),
        (["01/03/2024", "10/03/2024", "30/03/2024"], "2024-02-01", "02/03/2024", "01/04/2024"),
    ],
)
def test_only_a_day_after_all_others_gets_the_latest_decoder(names, before, between, after):
    table = DAYS.assign(day=DAYS.day.map(dict(zip([1, 10, 30], names, strict=True))))
    result = repair_trials(table, **KEYS, exemplars=2)
    assert accuracy(result, DAYS[DAYS.day == 30].assign(day=after)) == 1
    first = DAYS[DAYS.day == 1]
    for day in (before, between, "washout"):
        with pytest.raises(InputError, match=r"no decoder for day .* --day"):
            decode_trials(result, first.assign(day=day))
        assert accuracy(result, first.assign(day=day), day=names[0]) == 1


def test_new_trials_of_repaired_days_need_no_order():
    table = DAYS.assign(day=DAYS.day.map({1: "1/2/2024", 10: "2/1/2024", 30: "13/1/2024"}))
    result = repair_trials(table, **KEYS, exemplars=2, session_order=table.day.unique())
    assert accuracy(result, table[DAYS.day < 30]) == 1
    without_order = result.assign_attrs(layout=DECODERS.attrs["layout"])
    assert accuracy(without_order, table[DAYS.day < 30]) == 1


def test_a_file_is_not_given_the_animal_whose_path_is_most_like_its_own(tmp_path):
    paths = [tmp_path / folder / "trials.csv" for folder in ("m1/rig1", "m2/rig2", "m3/rig1")]
    for path in paths:
        path.parent.mkdir(parents=True)
        DAYS.to_csv(path, index=False)
    result = repair_trials(paths[:2], **KEYS, exemplars=2)
    assert set(decode_trials(result, paths[0]).run) == {str(paths[0])}
    with pytest.raises(InputError, match="--run"):
        decode_trials(result, paths[2])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("dropped", [[], ["day", "stimulus"]])
def test_every_trial_has_its_row_and_only_those_with_responses_a_prediction(seed, saved, dropped):
    new = DAYS[DAYS.day == 10].copy()
    lacking = np.isin(np.arange(24), np.random.default_rng(seed).choice(23, 6, replace=False))
    new.loc[lacking, new.columns[2:]] = np.nan
    given = new.drop(columns=dropped)
    if saved:
        given.to_csv("new.csv", index=False)
    with pytest.warns(UserWarning, match="have no prediction"):
        predictions = decode_trials(DECODERS, "new.csv" if saved else given, day=10)
    np.testing.assert_array_equal(predictions.prediction.astype(float), new.stimulus.mask(lacking))


def test_the_command_shows_a_trial_that_lacks_most_responses_without_a_prediction(cli):
    DAYS.to_csv("trials.csv", index=False)
    cli("repair", "trials.csv", "--phase-column=day", "--label-column=stimulus", "--exemplars=2", "--out=decoders")
    new = DAYS[:3].copy()
    new.iloc[1, 3:] = np.nan
    new.to_csv("new.csv", index=False)
    printed = cli("decode", "decoders", "new.csv", "--json").json
    assert [row["prediction"] for row in printed["predictions"]] == [str(new.stimulus[0]), None, str(new.stimulus[2])]
    assert "line 3" in printed["warnings"][0]
    assert "2 trials were decoded" in cli("decode", "decoders", "new.csv").out
