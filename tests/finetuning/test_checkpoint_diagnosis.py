"""The decomposition of a language model's loss, checked against Transformers' own loss and planted changes."""

import copy
import re
import shlex
from html import unescape

import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
import xarray as xr
from scipy import stats

import pentimento
from pentimento.common.resampling import bootstrap_ratio
from pentimento.common.results import get_warnings
from pentimento.finetuning.decompose.maps import Moments, fit_maps
from pentimento.finetuning.decompose.steps import summarise_steps
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.pair import CheckpointPair


def get_parts(result):
    return result["final_split"].to_series()


def test_the_command_gives_each_models_own_loss_and_parts_that_add_up(pair, cli):
    printed = cli("diagnose", pair.before, pair.after, "--old-data", pair.old, "--new-data", pair.new, "--json").json
    before = tiny.own_loss(pair.first, pair.old)
    after = tiny.own_loss(pair.second, pair.old)
    assert printed["unit"] == "nats a token"
    assert printed["live"] == pytest.approx({"before": before, "after": after}, abs=1e-5)
    assert printed["perplexity"]["after"] == pytest.approx(np.exp(after), rel=1e-4)
    assert printed["head_change"] + printed["final"]["lost"] == pytest.approx(after - before, abs=1e-5)
    assert after > before + 0.5
    assert printed["final"].pop("lost") == pytest.approx(sum(printed["final"].values()))
    assert [*printed["final"]] == ["rigid", "deformation", "forgotten"]
    assert printed["new"]["gain"] == pytest.approx(
        tiny.own_loss(pair.first, pair.new) - tiny.own_loss(pair.second, pair.new)
    )


def test_a_model_against_itself_has_lost_nothing(pair):
    result = pentimento.diagnose_checkpoints(pair.before, pair.before, pair.old, by_block=True)
    assert abs(get_parts(result)).max() < 1e-5


def diagnose_edited_model(pair, tmp_path, change):
    """Diagnose an untied copy of the base model, after `change` has edited its weights."""
    model = tiny.built("llama", tie_word_embeddings=False)
    model.load_state_dict(pair.first.state_dict())
    tiny.saved(model, tmp_path / "before")
    with torch.no_grad():
        change(model)
    return pentimento.diagnose_checkpoints(
        tmp_path / "before", tiny.saved(model, tmp_path / "after"), pair.old, by_block=True
    )


@pytest.mark.parametrize(
    ("part", "place", "change"),
    [
        ("head_change", "head", lambda model: model.lm_head.weight.mul_(0.3)),
        ("rigid", "other", lambda model: model.model.norm.weight[::2].neg_()),
        ("deformation", "other", lambda model: model.model.norm.weight[::2].mul_(4)),
    ],
)
def test_a_planted_change_is_found_in_its_part_and_place(pair, tmp_path, part, place, change):
    result = diagnose_edited_model(pair, tmp_path, change)
    split = get_parts(result)
    assert split["total"] > 0.2
    assert abs(split["forgotten"]) < 0.01
    if part == "deformation":  # A rigid map takes out the common factor.
        assert split["deformation"] > 0.05
    else:
        assert split[part] == pytest.approx(split["total"], abs=0.01)
    assert result["block"].values.tolist() == [place]


def test_what_is_erased_counts_as_forgotten(pair, tmp_path):
    result = diagnose_edited_model(pair, tmp_path, lambda model: model.model.embed_tokens.weight.fill_(0.1))
    assert get_parts(result)["forgotten"] > 0.5


def test_maps_cannot_win_by_learning_their_own_documents(tmp_path):
    """With more dimensions than tokens, a map that saw the scored tokens would give back the old loss exactly."""
    first = tiny.speaking(tiny.built("llama", hidden_size=640, num_hidden_layers=1), 0, 25, 3e-3)
    second = copy.deepcopy(first)
    with torch.no_grad():
        second.model.embed_tokens.weight[:] = second.model.embed_tokens.weight[0]
    before = tiny.saved(first, tmp_path / "a")
    after = tiny.saved(second, tmp_path / "b")
    result = pentimento.diagnose_checkpoints(before, after, tiny.write_language(tmp_path / "old.jsonl", 0, 24))
    assert get_parts(result)["forgotten"] > 0.3
    assert "few to fit a map on" in get_warnings(result)[-1]
    assert "block_damage" not in result  # Along so rough a line, the blocks do not add up.


def test_the_blocks_add_up_and_point_at_the_damage(pair, tmp_path):
    def change(model):
        model.model.layers[0].mlp.down_proj.weight.mul_(0.2)
        model.model.layers[1].mlp.down_proj.weight.mul_(0.999)

    result = diagnose_edited_model(pair, tmp_path, change)
    damage = result["block_damage"].isel(data=0).to_series()
    assert damage["block 0"] == pytest.approx(result["block_total"].item(), rel=0.06)
    assert abs(damage["block 1"]) < 0.01 * damage["block 0"]


def test_the_worst_token_is_the_one_whose_row_was_spoiled(pair, tmp_path):
    commonest = int(torch.bincount(tiny.chains(0, 120, 1000)[:, 1:].ravel()).argmax())
    result = diagnose_edited_model(pair, tmp_path, lambda model: model.lm_head.weight[commonest].neg_())
    assert result["token"].values[0, 0] == tiny.words([commonest])
    assert tiny.words([commonest]) in result["passage"].values[0, 0].split()


def test_several_old_sets_give_a_row_each(pair, cli, diagnosis):
    printed = cli("diagnose", pair.before, pair.after, "--old-data", pair.old, "--old-data", pair.new, "--json").json
    first, second = printed["records"]
    assert (first["data"], second["data"]) == ("old.jsonl", "new.jsonl")
    assert first["rigid"] == pytest.approx(get_parts(diagnosis)["rigid"])
    assert second["total"] == pytest.approx(-diagnosis["gain"].item())
    assert printed["total"] == pytest.approx((first["total"] + second["total"]) / 2)


def test_two_finetunes_are_set_side_by_side_and_paired_by_document(pair, cli, tmp_path):
    models = {"long": pair.second, "short": tiny.speaking(pair.first, 1, 45, 3e-3)}
    for name, model in models.items():
        files = ["--old-data", pair.old, "--new-data", pair.new, "--out", tmp_path / name]
        assert cli("diagnose", "checkpoints", pair.before, tiny.saved(model, tmp_path / "model"), *files).code == 0
    printed = cli("compare", tmp_path / "long", tmp_path / "short", "--out", tmp_path / "both", "--json").json
    differences = {row["measure"]: row for row in printed["differences"]}
    for measure, task, sign in (("total", 0, 1), ("gain", 1, -1)):
        rows = tiny.chains(task, 120, 1000)[:, None]
        long = [sign * models["long"](ids, labels=ids).loss.item() for ids in rows]
        short = [sign * models["short"](ids, labels=ids).loss.item() for ids in rows]
        expected = stats.ttest_rel(short, long).confidence_interval()
        tolerance = 0.05 * (expected.high - expected.low)
        difference = differences[measure]
        assert [difference["low"], difference["high"]] == pytest.approx(expected, abs=tolerance)
        assert difference["paired"]
    assert "lost on old data" in (tmp_path / "both/methods.md").read_text(encoding="utf-8")


def test_the_advice_on_two_finetunes_weighs_the_gain_where_both_have_one(pair, cli, tmp_path):
    def diagnose(name, model, *options):
        cli("diagnose", pair.before, model, "--old-data", pair.old, "--no-by-block", *options, "--out", tmp_path / name)
        return tmp_path / name

    tuned = diagnose("tuned", pair.after, "--new-data", pair.new)
    both = cli("compare", tuned, diagnose("same", pair.before, "--new-data", pair.new)).out
    assert "“same” loses least on old data, and “tuned” gains most on new data" in both
    one = cli("compare", tuned, diagnose("same", pair.before)).out
    assert "favour “same”." in one
    assert "gained most" not in one


def test_a_trainers_folder_called_checkpoints_is_not_taken_for_the_mode(pair, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.saved(pair.first, tmp_path / "checkpoints/checkpoint-1")
    options = [pair.after, "--old-data", pair.old, "--no-by-block", "--json"]
    assert cli("diagnose", "checkpoints", *options).json == cli("diagnose", "checkpoints", "checkpoints", *options).json


def test_the_report_and_the_stored_result(pair, cli, diagnosis, tmp_path):
    old = tmp_path / "<b>$\\x$.jsonl"
    old.write_bytes(pair.old.read_bytes())
    outcome = cli(
        "diagnose", pair.before, pair.after, "--old-data", old, "--new-data", pair.new, "--out", tmp_path / "o"
    )
    assert "On the old data the model got worse" in outcome.out
    assert re.search(r"\d+% of that .*still in the network.* at most \d", outcome.out)
    assert "On the new data the model got better" in outcome.out
    assert outcome.out.startswith("The fine-tuned model does worse than the base model on the old data.\n")
    files = ["--old-data", old, "--new-data", pair.new, "--out", "after-repaired"]
    command = shlex.join(map(str, ["pentimento", "repair", pair.before, pair.after, *files]))
    assert outcome.out.splitlines()[-1].strip() == command
    assert sorted(file.name for file in (tmp_path / "o").glob("[!.]*")) == ["report.html", "result.csv", "result.nc"]
    html = (tmp_path / "o/report.html").read_text(encoding="utf-8")
    assert "Passages and tokens that got worse in &lt;b&gt;" in html
    assert command in unescape(html.rpartition("<h2>")[2])
    assert "<b>" not in html
    stored = pentimento.load_result(tmp_path / "o/result.nc")
    xr.testing.assert_allclose(stored["final_split"], diagnosis["final_split"])
    assert [*pentimento.figures(stored)] == ["split", "blocks"]


def test_a_diagnosis_goes_on_after_a_kill(pair, diagnosis, tmp_path, monkeypatch):
    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    options = {"new_data": pair.new, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        pentimento.diagnose_checkpoints(pair.before, pair.after, pair.old, progress=stop, **options)

    original_load = CheckpointPair.load_model
    loaded_sides = []
    progress_calls = []

    def load(self, side):
        loaded_sides.append(side)
        return original_load(self, side)

    monkeypatch.setattr(CheckpointPair, "load_model", load)
    result = pentimento.diagnose_checkpoints(
        pair.before, pair.after, pair.old, progress=lambda done, total: progress_calls.append((done, total)), **options
    )
    xr.testing.assert_identical(result, diagnosis)
    assert loaded_sides == ["after"]
    assert progress_calls == sorted(progress_calls)
    assert progress_calls[-1][0] == progress_calls[-1][1]


@pytest.mark.parametrize("finish", [{}, {"scale": 0.5, "softcap": 3.0}])
def test_losses_in_tiles_are_the_cross_entropy(finish):
    torch.manual_seed(0)
    head = LinearHead(torch.randn(5000, 8), torch.randn(5000), **finish)
    states = 9 * torch.randn(1500, 8)
    targets = torch.randint(5000, (1500,))
    logits = (states @ head.weight.T + head.bias) * head.scale
    logits = 3 * torch.tanh(logits / 3) if finish else logits
    with torch.no_grad():
        torch.testing.assert_close(
            head.losses(states, targets), torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        )


def test_the_affine_map_is_least_squares_when_examples_abound():
    torch.manual_seed(0)
    new = torch.randn(9000, 6)
    rows = torch.randn(9000, 6)
    old = new @ torch.randn(6, 6) + 2 + 0.1 * torch.randn(9000, 6)
    folds = [Moments.from_hidden_states(*fold) for fold in zip(new.chunk(3), old.chunk(3), rows.chunk(3), strict=True)]
    affine = fit_maps(folds).affine
    expected = np.linalg.lstsq(np.c_[new, np.ones(9000)], old.numpy(), rcond=None)[0]
    np.testing.assert_allclose(np.vstack([affine.matrix, affine.offset]), expected, atol=0.01)


@pytest.mark.parametrize(("keep", "best_step"), [(1.0, 30), (0.97, 20), (0.5, 10)])
def test_the_best_step_forgets_least_among_those_that_keep_the_gain(keep, best_step):
    def make_diagnosis(gain, forgetting):
        return xr.Dataset({"gain": gain, "final_split": ("part", [forgetting])}, {"part": ["total"]})

    diagnoses = {10: make_diagnosis(0.6, 0.1), 20: make_diagnosis(0.98, 0.2), 30: make_diagnosis(1.0, 0.3)}
    summary = summarise_steps(diagnoses, [10, 20, 30, 40], "accuracy", keep=keep)
    assert summary.attrs["best"] == best_step
    assert summary["step_diverged"].values.tolist() == [False, False, False, True]


def test_intervals_cover_when_tokens_of_a_document_go_together():
    random = np.random.default_rng(0)
    documents = np.repeat(np.arange(15), 4)
    covered = 0
    for _ in range(120):
        counts = random.integers(5, 50, 60)
        sums = counts * (1 + random.normal(size=15)[documents] + 0.2 * random.normal(size=60))
        low, high = bootstrap_ratio(sums[None], counts, documents).interval()[0]
        covered += low < 1 < high
    assert 0.88 < covered / 120 < 1
