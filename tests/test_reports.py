"""What every report has in common, on a result of each mode; and comparisons of fine-tunes and of recordings."""

import html
import re
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from planted import codes
from scipy import stats
from simulated_trials import KEYS, ring, trials

import pentimento
from pentimento.common.report.kinds import make_report

ARCHIVE = Path(__file__).parent / "stored/af72fb1.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    NAMES = [Path(name).parent.name for name in archive.getnames() if name.endswith("result.nc")]
DIAGNOSES = ["run", "shared", "language", "classifier", "embedder", "recordings"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return {name: pentimento.load_result(folder / f"results/{name}/result.nc") for name in NAMES}


def assert_readable(result, path):
    """Check that a report ends with advice and shows no Python values, and return its text."""
    pentimento.write_report(result, path)
    page = path.read_text(encoding="utf-8")
    assert re.findall("<h2>(.*)</h2>", page)[-1] == "What to do next"
    report = make_report(result)
    printed = [*report.answer(), report.next_steps()[0]]
    text = html.unescape(re.sub("<[^>]*>", " ", page.partition("<body>")[2])) + " ".join(printed)
    assert not re.findall(r"\bNone\b(?! of)|\[\]|\['|\{['\"}]|\bnan\b|(?<!=)\b(?:True(?! forg)|False)\b", text)
    return text


@pytest.mark.parametrize("name", NAMES)
def test_a_report_ends_with_advice_and_shows_no_python_and_no_bare_share(results, name, tmp_path):
    result = results[name]
    text = assert_readable(result, tmp_path / "report.html")
    assert all(isinstance(table, pd.DataFrame) for table in pentimento.tables(result).values())
    if result.attrs.get("unit") in ("accuracy", "recall@10"):
        report = make_report(result)
        blocks = [getattr(block, "table", block) for section in report.sections() for block in section.blocks]
        tables = [block for block in (*blocks, *report.terminal_tables()) if isinstance(block, pd.DataFrame)]
        fractions = {column for table in tables for column in table.dropna(how="all", axis=1).select_dtypes(float)}
        not_shares = {"CKA", "cka", "Procrustes distance", "procrustes_distance", "I¹·I²", "cosine"}
        not_shares |= {"loss on old data", "loss on new data"}
        assert fractions <= not_shares | {"p against shuffled stimuli"}
        assert "%" in text


@pytest.mark.parametrize("name", DIAGNOSES)
def test_every_diagnosis_gives_its_split_in_one_form(results, name):
    split = pentimento.tables(results[name])["split"]
    flat = pentimento.summary(results[name])
    assert [*split.columns] == ["part", "value", "low", "high", "unit"]
    for part in ("lost", "forgotten"):
        row = split.set_index("part").loc[part]
        assert [flat[f"final_split/{part}{end}"] for end in ("", "_low", "_high")] == [row.value, row.low, row.high]


def test_a_checkpoints_summary_has_the_intervals_that_it_stores(results):
    diagnosis = results["language"]
    repair = results["language-repair"]
    flat = pentimento.summary(diagnosis) | pentimento.summary(repair)
    assert flat["final_split/total_low"] == diagnosis["final_split_low"].sel(part="total")
    assert flat["gain_high"] == diagnosis["gain_high"]
    assert flat["share/old_low"] == repair["share_low"].sel(task="old")


def diagnose_mice(shift, names="abc"):
    code = ring(4, 6, 3)
    tables = []
    for index, name in enumerate(names):
        tables.append(trials([code, code + shift + index], 10, seed=index).assign(mouse=name))
    return pentimento.diagnose_trials(pd.concat(tables), group_column="mouse", matrix=False, **KEYS)


def test_recordings_are_paired_by_animal_and_the_interval_is_scipys(tmp_path):
    near = diagnose_mice(0.5)
    far = diagnose_mice(3)
    result = pentimento.compare({"near": near, "far": far.isel(run=[2, 0, 1])})
    losses = [diagnosis["split"].sel(part="lost", session=1).values for diagnosis in (far, near)]
    lost = result.sel(measure="lost", pair=0)
    expected = stats.ttest_rel(*losses).confidence_interval()
    np.testing.assert_allclose([lost["difference_low"], lost["difference_high"]], expected)
    own_lows = [diagnosis["final_split_low"].sel(part="lost") for diagnosis in (near, far)]
    np.testing.assert_allclose(lost["value_low"], own_lows)
    assert "By the last day “near” lost least" in assert_readable(result, tmp_path / "report.html")
    assert "other_examples" in codes(pentimento.compare({"near": near, "other": diagnose_mice(3, "de")}))


def test_single_results_of_the_last_release_are_compared_unpaired_by_their_own_intervals(results, tmp_path):
    diagnosis = results["language"]
    result = pentimento.compare({"a": diagnosis, "b": diagnosis})
    half = (diagnosis["final_split_high"] - diagnosis["final_split"]).sel(part="total")
    assert result["difference_high"].sel(measure="total").item() == pytest.approx(2**0.5 * half)
    assert codes(result) == {"not_identified", "one_repetition"}
    assert "gained most" in assert_readable(result, tmp_path / "report.html")


@pytest.mark.parametrize(
    ("other", "message"), [("run", "has 2 tasks"), ("language", "scored by"), ("recordings", "has recordings")]
)
def test_unlike_kinds_are_not_compared(results, other, message):
    with pytest.raises(pentimento.InputError, match=message):
        pentimento.compare({"a": results["classifier"], "b": results[other]})
