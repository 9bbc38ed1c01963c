import shlex
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

from pentimento.common.verdicts import FAILS, HOLDS, UNDECIDED, combine_verdicts, judge_above
from pentimento.papers import anthes2023, anthes2023_claims, image_runs, strategies, strategies_claims
from pentimento.papers.training.settings import TrainingSettings

TINY = TrainingSettings(width=8, epochs=1, pretrain_epochs=1, batch_size=16, tasks=2)


@pytest.fixture
def data(tmp_path):
    labels = np.arange(40) % 4
    pixels = np.random.default_rng(0).integers(0, 100, (40, 3072)) + 50 * labels[:, None]
    for folder in ("cifar10", "cifar100"):
        (tmp_path / folder).mkdir()
        for shift, name in enumerate(("train.bin", "test.bin")):  # Test images are not training images.
            np.column_stack([labels, labels, pixels + shift]).astype(np.uint8).tofile(tmp_path / folder / name)
    return tmp_path


def test_anthes2023_runs_and_then_resumes_from_its_store(cli, data, monkeypatch):
    monkeypatch.setitem(anthes2023.PRESETS, "quick", TINY)
    monkeypatch.setitem(anthes2023.REPETITIONS, "quick", {8: 2, 16: 1})
    command = ("reproduce", "anthes2023", "--data", data, "--out", data / "out", "--workers", 1, "--json")
    first = cli(*command).json
    assert len(first["claims"]) == 9
    assert (data / "out/report.html").read_text().count("Preset: quick") >= 4
    monkeypatch.setattr(image_runs, "train", None)
    assert cli(*command).json == first
    advice = shlex.split(cli(*command[:-1]).out.splitlines()[-1])
    kept = ["pentimento", "reproduce", "anthes2023", "--data", str(data), "--workers", "1"]
    assert advice == [*kept, "--preset", "paper", "--out", "out/anthes2023-paper"]


def test_strategies_are_tuned_on_validation_runs_and_scored_on_others(cli, data, monkeypatch):
    monkeypatch.setitem(strategies.PROTOCOLS, "quick", replace(TINY, images_per_class=6))
    monkeypatch.setattr(strategies, "STRENGTHS", dict.fromkeys(strategies.STRENGTHS, (1.0,)))
    seen, train = [], image_runs.train
    monkeypatch.setattr(
        image_runs,
        "train",
        lambda protocol, *rest, **options: (seen.append(protocol), train(protocol, *rest, **options))[1],
    )
    found = cli(
        "reproduce", "strategies", "--data", data, "--out", data / "out", "--workers=1", "--seeds=1", "--json"
    ).json
    assert {each["verdict"] for each in found["claims"]} == {"undecided"}
    assert [protocol.validation for protocol in seen] == [True] * 8 + [False] * 5
    assert len(found["claims"]) == 6


def planted_runs(continual, procrustes, diagnostic, by_width):
    """Six runs in which each curve loses the given accuracy after onset, times `by_width(width)`."""
    widths, t = np.array([512, 512, 512, 32, 128, 2048]), np.arange(-1, 4)
    losses = np.multiply.outer(by_width(widths), [continual, procrustes, diagnostic])
    accuracy = np.where(t < 0, 0.7, 0.8 - losses[..., None, None] * (t > 0))
    accuracy = accuracy + np.random.default_rng(0).normal(0, 1e-4, accuracy.shape)
    coords = {"curve": ["continual", "procrustes", "diagnostic"], "t": t, "width": ("run", widths)}
    return xr.Dataset({"accuracy": (("run", "curve", "task", "t"), accuracy)}, coords, {"main_width": 512})


def test_the_verdicts_on_anthes_follow_the_data():
    agreeing = anthes2023_claims.judge(planted_runs(0.22, 0.12, 0.02, lambda width: 2 - np.log2(width) / 9))
    assert {claim.verdict for claim in agreeing} == {"holds"}
    assert [claim.value for claim in agreeing[:3]] == pytest.approx([0.18, 0.5, 0.08], abs=1e-3)
    contrary = planted_runs(0.3, 0.29, 0.2, lambda width: np.log2(width) / 9)
    contrary["accuracy"] = contrary["accuracy"] - 0.1 * (contrary["width"] == 32)
    verdicts = [claim.verdict for claim in anthes2023_claims.judge(contrary)]
    assert verdicts.pop(3) == "holds only when the width is 128 or more"
    assert set(verdicts) == {"does not hold"}


def test_the_verdicts_on_repair_follow_the_data():
    noise = xr.DataArray([-1e-3, 0, 1e-3], dims="seed")
    names = {"strategy": ["none", "ewc", "si", "lwf", "replay"]}
    result = xr.Dataset(
        {
            "onset": xr.DataArray([0.9, 0.8, 0.8, 0.8, 0.9], names) + noise,
            "end": xr.DataArray([0.5, 0.6, 0.75, 0.85, 0.7], names) + noise,
            "repaired": xr.DataArray([0.7, 0.8], {"exemplars": [0, 20]}).expand_dims(names) - noise,
        }
    )
    assert [claim.verdict for claim in strategies_claims.judge(result)] == [
        "does not hold",
        "holds",
        "holds only when examples are stored: 20 per class",
        "does not hold",
        "holds",
        "holds",
    ]
    wide = result.assign(repaired=result["repaired"] + 100 * noise, onset=result["onset"] * (1 + 900 * noise))
    assert {claim.verdict for claim in strategies_claims.judge(wide)} == {"undecided"}


def test_an_interval_that_is_too_wide_decides_nothing_under_any_condition():
    assert [judge_above(*each) for each in ((1, 2), (-1, 2), (-2, -1), (np.nan, np.nan))] == [
        HOLDS,
        UNDECIDED,
        FAILS,
        UNDECIDED,
    ]
    assert combine_verdicts({"a": HOLDS, "b": FAILS}) == "holds only when a"
    assert combine_verdicts({"a": HOLDS, "b": UNDECIDED}) == "holds when a; undecided when b"
    assert combine_verdicts({"a": FAILS, "b": UNDECIDED}) == "undecided when b; otherwise does not hold"
    noisy = planted_runs(0.22, 0.12, 0.02, lambda width: np.array([1, -3, 3, 1, 1, 1]))
    assert {claim.verdict for claim in anthes2023_claims.judge(noisy)[4:]} == {UNDECIDED}
