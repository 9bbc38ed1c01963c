import inspect
import shlex
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from PIL import Image
from scipy.stats import spearmanr
from sklearn.decomposition import PCA

from pentimento.cli.mix import command
from pentimento.common.errors import InputError
from pentimento.common.report.kinds import make_report
from pentimento.common.results import add_metadata, get_warnings, load_result, save_result
from pentimento.papers.lee2022 import mixing as study
from pentimento.papers.lee2022.mixing_claims import judge
from pentimento.papers.report.lee2022_mixing import build_sections
from pentimento.theory.mixing import MixingSettings, mix
from pentimento.theory.mixing.network import Examples, Network, draw_weights
from pentimento.theory.mixing.peak import estimate_hump
from pentimento.theory.mixing.sources import FASHION_MNIST, pair_examples, read_arrays, read_images, resize_images
from pentimento.theory.mixing.tasks import blend

SMALL = {"epochs": 4, "seeds": 2, "lr": 0.05, "alpha": (0, 0.5, 1)}


@pytest.fixture
def idx_folder(tmp_path):
    """Random 5 × 5 images of ten classes, as IDX files."""
    rng = np.random.default_rng(0)
    for split in ("train", "t10k"):
        for content, array in (
            ("images", rng.integers(256, size=(200, 5, 5))),
            ("labels", np.arange(200) % 10),
        ):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{content}-idx{array.ndim}-ubyte").write_bytes(header + array.astype("u1").tobytes())
    return tmp_path


def data_set(axis, n=200, labels=(0, 1)):
    """Two clouds, apart along one axis."""
    rng = np.random.default_rng(axis)
    y = np.arange(2 * n) % 2
    x = rng.normal(size=(2 * n, 6)) + 3 * np.outer(y - 0.5, np.eye(6)[axis])
    y = np.asarray(labels)[y]
    return x[:n], y[:n], x[n:], y[n:]


def run(data=None, **settings):
    return mix(data or (data_set(0), data_set(1)), MixingSettings(**SMALL | settings), workers=1)


def random_case(units, dim):
    rng = np.random.default_rng([units, dim])
    examples = Examples(rng.standard_normal((30, dim), np.float32), rng.random(30, np.float32))
    return Network(
        draw_weights(rng, (units, dim), 3), draw_weights(rng, units, 1), draw_weights(rng, units + 1, 1)
    ), examples


@pytest.mark.parametrize(("units", "dim"), [(1, 2), (3, 7), (8, 784), (13, 67)])
def test_steps_equal_autograd(units, dim):
    torch = pytest.importorskip("torch")
    start, examples = random_case(units, dim)
    order = np.random.default_rng(0).integers(30, size=60)
    found = start.train(examples, order, 0.03)

    parameters = [torch.tensor(p, dtype=float, requires_grad=True) for p in (start.weight, start.bias, start.head)]
    weight, bias, head = parameters
    x, y = (torch.tensor(array, dtype=float) for array in examples)
    for row in order:
        loss = (head[:-1] @ torch.sigmoid(weight @ x[row] + bias) + head[-1] - y[row]) ** 2
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.data -= 0.03 * gradient
    for ours, theirs in zip((found.weight, found.bias, found.head), parameters, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)
    assert np.abs(found.weight - start.weight).max() > 1e-3


def test_importance_is_the_rise_in_error_without_the_unit():
    network, examples = random_case(5, 9)

    def error(kept):
        hidden = 1 / (1 + np.exp(-examples.x @ network.weight[kept].T - network.bias[kept]))
        return np.mean((hidden @ network.head[:-1][kept] + network.head[-1] - examples.y) ** 2) / 2

    units = np.arange(5)
    assert network.compute_error(examples) == pytest.approx(error(units), rel=1e-5)
    rises = [error(units != unit) - error(units) for unit in units]
    np.testing.assert_allclose(network.compute_importance(examples), rises, atol=1e-6)


@pytest.mark.parametrize(("shape", "size"), [((28, 28), 32), ((9, 14), 12), ((10, 10), 4)])
def test_resizing_keeps_every_dot_product_of_pillows_images(shape, size):
    images = np.random.default_rng(0).random((5, *shape), np.float32)
    full = np.array([np.ravel(Image.fromarray(i).resize((size, size), Image.Resampling.BILINEAR)) for i in images])
    short = resize_images(images, size)
    np.testing.assert_allclose(short @ short.T, full @ full.T, rtol=1e-5)


def test_pairing_and_blending():
    sources = read_arrays((data_set(0, 2000), data_set(1, 2000)))
    for pairing, conflicts in (("label", 0), ("random", 0.5)):
        pairs, warnings = pair_examples(*sources, pairing)
        assert not warnings
        for side, source in enumerate(sources):  # Every example is there once, with its own label.
            found = np.column_stack([pairs["x_train"][side], pairs["y_train"][side]])
            np.testing.assert_array_equal(np.unique(found, axis=0), np.unique(np.column_stack(source.train), axis=0))
        task = blend(pairs, 0.25, n_validation=100, whiten=False)
        assert np.isin(task.train.y, (0.25, 0.75)).mean() == pytest.approx(conflicts, abs=0.04)
        one, two = pairs["x_train"]
        np.testing.assert_allclose(task.train.x, (one + 3 * two)[100:] / 4, atol=1e-6)
        np.testing.assert_allclose(task.validation.x, (one + 3 * two)[:100] / 4, atol=1e-6)


@pytest.mark.parametrize("whiten", [True, "first", "second"])
def test_one_task_alone_is_whitened_and_signs_are_those_of_its_inputs(whiten, monkeypatch):
    """The same run, with the second task's inputs flipped in place of the weights."""
    from pentimento.theory.mixing import run as module

    redrawn, asked = run(whiten=whiten, redraw_signs=True, alpha=0.5, seeds=1), []
    signs = module._draw_axis_signs(MixingSettings(whiten=whiten, redraw_signs=True), 0, 0.5, 6)

    def flipped(pairs, alpha, **options):
        asked.append(options["whiten"])
        task = blend(pairs, alpha, **options)
        return task if alpha == 1 else type(task)(*(part._replace(x=part.x * signs) for part in task))

    monkeypatch.setattr(module, "blend", flipped)
    np.testing.assert_allclose(run(whiten=whiten, alpha=0.5, seeds=1).old_error, redrawn.old_error, rtol=1e-4)
    assert asked == [whiten != "second", whiten != "first"]
    assert (
        len(
            {
                tuple(module._draw_axis_signs(MixingSettings(whiten=True, redraw_signs=True), seed, 0.5, 30))
                for seed in range(5)
            }
        )
        == 5
    )


def test_whitening_is_pca_fitted_on_training_examples_alone():
    pairs, _ = pair_examples(*read_arrays((data_set(0), data_set(1))), "label")
    raw, white = (blend(pairs, 0.3, n_validation=20, whiten=whiten) for whiten in (False, True))
    expected = PCA(whiten=True, svd_solver="full").fit(raw.train.x).transform(raw.test.x)[:, ::-1]
    np.testing.assert_allclose(white.test.x - white.train.x.mean(axis=0), expected * np.sqrt(180 / 179), atol=1e-3)


def test_a_seed_does_not_depend_on_its_company():
    together, alone = run(seeds=5, whiten=True), run(seed=4, seeds=1, alpha=0.5, whiten=True)
    xr.testing.assert_equal(together.sel(seed=[4], alpha=[0.5]), alone)
    assert len(np.unique(together.forgetting)) == 15


def test_a_lone_unit_forgets_for_a_new_task_and_not_for_the_same_one():
    result = run(epochs=30, seeds=4, hidden=1, alpha=(0, 1)).mean("seed")
    assert result.first_error[-1] < 0.04  # A constant would have 0.125.
    assert (result.new_error[:, -1] < 0.04).all()
    assert result.forgetting.sel(alpha=0) > 0.1
    assert abs(result.forgetting.sel(alpha=1)) < 0.01
    np.testing.assert_allclose(result.forgetting, result.old_error[:, -1] - result.old_error[:, 0])


def test_early_forgetting_is_that_after_one_epoch_and_leads_the_report():
    result = run()
    np.testing.assert_array_equal(result.early_forgetting, result.old_error[..., 1] - result.old_error[..., 0])
    early, final = make_report(result).answer()
    assert early.startswith("After 1 epoch ")
    assert f"({result.early_forgetting.mean('seed').max():.3g})" in early
    assert final.startswith("After 4 epochs ")
    assert f"({result.forgetting.mean('seed').max():.3g})" in final


def test_by_default_classes_are_paired_by_label_and_other_targets_at_random():
    xr.testing.assert_identical(run(), run(pairing="label"))
    regression = changed(1, np.linspace(0, 1, 200))
    xr.testing.assert_identical(run(regression), run(regression, pairing="random"))


def test_early_stopping_restores_the_best_epoch_and_never_sees_test_data():
    rng = np.random.default_rng(0)
    x, y, x_test, y_test = data_set(0, 60)
    noisy = [np.hstack([part, rng.normal(size=(60, 60))]) for part in (x, x_test)]
    first = (noisy[0], np.where(rng.random(60) < 0.2, 1 - y, y), noisy[1], y_test)
    settings = {"epochs": 60, "validation": 0.4, "alpha": 1}
    result = run((first, first), **settings)
    assert (result.stopped < 60).all()
    np.testing.assert_array_equal(result.old_error[:, 0, 0], result.first_error.sel(epoch=result.stopped))
    flipped = run(((*first[:3], 1 - y_test), first), **settings)
    np.testing.assert_array_equal(flipped.stopped, result.stopped)
    assert "nothing to forget" in get_warnings(flipped)[0]
    assert (run(validation=0).stopped == 4).all()


def test_any_two_labels_and_any_input_shape_give_the_same_run():
    x, y, x_test, y_test = data_set(0, labels=("cat", "dog"))
    other = (
        (x.reshape(-1, 2, 3), list(y), x_test.reshape(-1, 2, 3), y_test),
        data_set(1, labels=(-1.0, 1.0)),
    )
    xr.testing.assert_equal(run(other), run())


def test_unequal_sizes_are_cut_with_a_warning():
    result = run((data_set(0), data_set(1, 150)), pairing="label")
    assert get_warnings(result)[0].startswith("50 train examples had no partner")


def changed(index, value):
    first = list(data_set(0))
    first[index] = value
    return first, data_set(1)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (None, {"alpha": (0, 1.5)}, r"alpha must be .* not \(0, 1.5\)"),
        (None, {"alpha": ()}, "alpha must be"),
        (None, {"lr": float("nan")}, "lr must be a positive number"),
        (None, {"lr": 1e4}, "diverged at lr=10000"),
        (None, {"epochs": 2.5}, "epochs is 2.5; it must be a whole number"),
        (None, {"pairing": "class"}, "'label' or 'random', not 'class'"),
        (None, {"first_classes": (1, 1)}, "two different class numbers"),
        (None, {"validation": 0.001}, "holds out 0 of 200"),
        (data_set(0), {}, "two tuples"),
        (changed(0, np.zeros((200, 5))), {}, r"\[5, 6, 6, 6\]"),
        (changed(0, np.zeros((199, 6))), {}, "each of 200 targets"),
        (changed(2, np.full((200, 6), np.nan)), {}, "x_test of the first data set holds NaN"),
        (changed(1, np.arange(200) % 3), {}, "has 3 classes"),
        (changed(1, np.linspace(0, 1, 200)), {"pairing": "label"}, "needs two classes"),
    ],
)
def test_bad_input_names_its_cause(data, settings, message):
    with pytest.raises(InputError, match=message):
        run(data, **settings)


@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_is_read_and_learned():
    settings = MixingSettings(epochs=1, seeds=1, alpha=0)
    first, second = read_images(None, settings)
    assert (first.train.x.shape, second.test.x.shape) == ((12000, 784), (2000, 784))
    result = mix([(*source.train, *source.test) for source in (first, second)], settings)
    assert result.first_error[0, -1] < 0.02


def test_the_command_equals_the_library(cli, idx_folder, tmp_path):
    options = ["--data", idx_folder, "--epochs", 2, "--seeds", 2, "--alpha", "1, 0.5", "--workers", 1]
    options += ["--whiten", "--pairing", "label", "--image-size", 6]
    runs = cli("mix", *options, "--json", "--out", tmp_path / "out").json["runs"]
    settings = MixingSettings(epochs=2, seeds=2, alpha=(0.5, 1), whiten=True, pairing="label", image_size=6)
    expected = mix(idx_folder, settings, workers=1)
    assert [(run["seed"], run["alpha"]) for run in runs] == [(0, 0.5), (0, 1), (1, 0.5), (1, 1)]
    assert [run["forgetting"] for run in runs] == expected.forgetting.values.ravel().tolist()
    stored = load_result(tmp_path / "out/result.nc")
    del stored.attrs["arguments"], stored.attrs["out"]  # Only a command has these.
    xr.testing.assert_identical(stored, expected)
    assert make_report(expected).answer()[0] in (tmp_path / "out/report.html").read_text()
    printed = cli("mix", *options).out
    assert make_report(expected).answer()[0] in printed
    suggested = ["pentimento", "mix", "--data", str(idx_folder), "--alpha", "1, 0.5", "--pairing", "label", "--whiten"]
    suggested += ["--image-size", "6", "--epochs", "2", "--workers", "1", "--seeds", "200"]
    assert shlex.split(printed.splitlines()[-1]) == suggested


def test_the_commands_defaults_are_the_librarys():
    defaults = {name: option.default for name, option in inspect.signature(command).parameters.items()}
    for name, value in asdict(MixingSettings()).items():
        assert defaults[name] == (",".join(f"{v:g}" for v in value) if isinstance(value, tuple) else value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--alpha", "0;1"], "--alpha takes numbers separated by commas, not '0;1'"),
        (["--first-classes", "0,11"], "No training image has class 11"),
        (["--data", "nowhere"], "nowhere is not a folder"),
        (["--data", Path(__file__).parent], "theory has no train-images"),
    ],
)
def test_the_command_refuses_bad_input(cli, idx_folder, options, message):
    outcome = cli("mix", "--data", idx_folder, *options)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


def planted(forgetting, reuse, importance, seeds=30):
    rng = np.random.default_rng(0)
    means = {"forgetting": forgetting, "reuse": reuse, "first_importance": importance}
    return xr.Dataset(
        {
            name: (("seed", f"{name}_axis"), mean + rng.normal(scale=0.3, size=(seeds, len(mean))))
            for name, mean in means.items()
        }
    ).assign(early_forgetting=lambda run: run.forgetting)


def test_verdicts_follow_the_data():
    good = planted([0, 1, 2, 1, 0.5, 0], [0, 1, 2, 3, 4, 5], [9, 9, 1, 1, 1, 1, 1, 1])
    bad = planted([5, 4, 3, 2, 1, 0], [3, 2, 1, 0, -1, 30], [3] * 8)
    assert {claim.verdict for claim in judge({"good": good})[1]} == {"holds"}
    assert {claim.verdict for claim in judge({"bad": bad})[1]} == {"does not hold"}
    claims = judge({"good": good, "bad": bad})[1]
    assert {claim.verdict for claim in claims} == {"holds"}
    assert {claim.verdict for claim in judge({"bad": bad, "good": good})[1]} == {"does not hold"}
    assert claims[0].note.startswith("Bad: -")
    assert claims[0].low < 2 < claims[0].high
    by_scipy = [spearmanr(row, range(6)).statistic for row in good.reuse.values]
    assert claims[3].value == pytest.approx(np.mean(by_scipy))


def test_picking_the_peak_makes_no_hump_out_of_noise():
    noise = np.random.default_rng(0).normal(size=(400, 20, 6))
    estimates = np.array([estimate_hump(one) for one in noise])
    assert (estimates[:, 1] > 0).mean() <= 0.025


def test_the_study_can_be_saved_merged_and_drawn(idx_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(study.PRESETS, "quick", (2, (3, 2, 2, 2)))
    seen = []
    result, claims = study.run(idx_folder, preset="quick", workers=1, progress=lambda *now: seen.append(now))
    assert seen == sorted(seen)
    assert seen[-1] == (9, 9)
    assert all(name.startswith("mix_") for name in (*result.variables, *result.dims))
    alone = mix(idx_folder, MixingSettings(epochs=2, seeds=3, seed=study.FIRST_SEED), workers=1)
    np.testing.assert_array_equal(result.mix_reuse.isel(mix_condition=0), alone.reuse)
    hump = result.mix_hump.isel(mix_condition=0).sel(mix_bound="value")
    assert hump.values[1:] == pytest.approx([claims[0].value, claims[1].value])
    save_result(add_metadata(result.assign(other=("seed", [1, 2])), "lee2022", {}), tmp_path / "result.nc")
    _, figure_4, _, _, table = build_sections(load_result(tmp_path / "result.nc"))[0].blocks
    assert "quick preset" in figure_4.caption
    assert figure_4.figure.axes[0].get_title("left").endswith("whitened, 3 seeds")
    assert list(table.claim) == [claim.claim for claim in claims]


@pytest.mark.parametrize(("middle", "verdict"), [(0.5, "There is a clear peak"), (0.15, "There is no clear peak")])
def test_the_report_says_whether_an_intermediate_mixture_forgets_most(middle, verdict):
    """The extremes forget 0.1 and 0.2, with a little noise for each seed."""
    result = run(alpha=[0, 0.5, 1], seeds=4)
    forgetting = xr.DataArray([0.1, middle, 0.2], coords={"alpha": result["alpha"]})
    noise = xr.DataArray(np.random.default_rng(0).normal(0, 0.005, (4, 3)), dims=("seed", "alpha"))
    result["old_error"] = xr.zeros_like(result["old_error"]) + (result["epoch"] > 0) * (forgetting + noise)
    assert verdict in " ".join(make_report(result).answer())
