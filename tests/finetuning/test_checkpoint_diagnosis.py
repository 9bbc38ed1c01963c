"""The split of a language model's loss, against Transformers' own loss and against planted changes."""

import copy

import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
import xarray as xr
from scipy import stats

import pentimento
from pentimento.common.resampling import ratio
from pentimento.common.results import warnings_of
from pentimento.finetuning.decompose.maps import Moments, fit_maps
from pentimento.finetuning.models.head import LinearHead


def parts(result):
    return result["final_split"].to_series()


def test_the_command_gives_each_models_own_loss_and_parts_that_add_up(pair, cli, tmp_path):
    found = cli("diagnose", pair.before, pair.after, "--old-data", pair.old, "--new-data", pair.new, "--json").json
    before, after = (tiny.own_loss(each, pair.old) for each in (pair.first, pair.second))
    assert found["unit"] == "nats a token"
    assert found["live"] == pytest.approx({"before": before, "after": after}, abs=1e-5)
    assert found["perplexity"]["after"] == pytest.approx(np.exp(after), rel=1e-4)
    assert found["head_change"] + found["final"]["lost"] == pytest.approx(after - before, abs=1e-5)
    assert after > before + 0.5
    assert found["final"].pop("lost") == pytest.approx(sum(found["final"].values()))
    assert [*found["final"]] == ["rigid", "deformation", "forgotten"]
    assert found["new"]["gain"] == pytest.approx(
        tiny.own_loss(pair.first, pair.new) - tiny.own_loss(pair.second, pair.new)
    )


def test_a_model_against_itself_has_lost_nothing(pair):
    result = pentimento.diagnose_checkpoints(pair.before, pair.before, pair.old, by_block=True)
    assert abs(parts(result)).max() < 1e-5


def changed(pair, tmp_path, change):
    """Diagnose an untied copy of the old model after `change`."""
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
    result = changed(pair, tmp_path, change)
    split = parts(result)
    assert split["total"] > 0.2
    assert abs(split["forgotten"]) < 0.01
    if part == "deformation":  # A rigid map takes out the common factor.
        assert split["deformation"] > 0.05
    else:
        assert split[part] == pytest.approx(split["total"], abs=0.01)
    assert result["block"].values.tolist() == [place]


def test_what_is_erased_counts_as_forgotten(pair, tmp_path):
    split = parts(changed(pair, tmp_path, lambda model: model.model.embed_tokens.weight.fill_(0.1)))
    assert split["forgotten"] > 0.5


def test_maps_cannot_win_by_learning_their_own_documents(tmp_path):
    """With more units than tokens, a map that saw the scored tokens would give back the old loss exactly."""
    first = tiny.speaking(tiny.built("llama", hidden_size=640, num_hidden_layers=1), 0, 25, 3e-3)
    second = copy.deepcopy(first)
    with torch.no_grad():
        second.model.embed_tokens.weight[:] = second.model.embed_tokens.weight[0]
    folders = tiny.saved(first, tmp_path / "a"), tiny.saved(second, tmp_path / "b")
    result = pentimento.diagnose_checkpoints(*folders, tiny.write_language(tmp_path / "old.jsonl", 0, 24))
    assert parts(result)["forgotten"] > 0.3
    assert "few to fit a map on" in warnings_of(result)[-1]
    assert "block_damage" not in result  # Along so rough a line, the blocks do not add up.


def test_the_blocks_add_up_and_point_at_the_damage(pair, tmp_path):
    def change(model):
        model.model.layers[0].mlp.down_proj.weight.mul_(0.2)
        model.model.layers[1].mlp.down_proj.weight.mul_(0.999)

    result = changed(pair, tmp_path, change)
    damage = result["block_damage"].isel(data=0).to_series()
    assert damage["block 0"] == pytest.approx(result["block_total"].item(), rel=0.06)
    assert abs(damage["block 1"]) < 0.01 * damage["block 0"]


def test_the_worst_token_is_the_one_whose_row_was_spoiled(pair, tmp_path):
    commonest = int(torch.bincount(tiny.chains(0, 120, 1000)[:, 1:].ravel()).argmax())
    result = changed(pair, tmp_path, lambda model: model.lm_head.weight[commonest].neg_())
    assert result["token"].values[0, 0] == tiny.words([commonest])
    assert tiny.words([commonest]) in result["passage"].values[0, 0].split()


def test_several_old_sets_give_a_row_each(pair, cli, diagnosis):
    found = cli("diagnose", pair.before, pair.after, "--old-data", pair.old, "--old-data", pair.new, "--json").json
    first, second = found["records"]
    assert (first["data"], second["data"]) == ("old.jsonl", "new.jsonl")
    assert first["rigid"] == pytest.approx(parts(diagnosis)["rigid"])
    assert second["total"] == pytest.approx(-diagnosis["gain"].item())
    assert found["total"] == pytest.approx((first["total"] + second["total"]) / 2)


def test_two_finetunes_are_set_side_by_side_and_paired_by_document(pair, cli, tmp_path):
    models = {"long": pair.second, "short": tiny.speaking(pair.first, 1, 45, 3e-3)}
    for name, model in models.items():
        files = ["--old-data", pair.old, "--new-data", pair.new, "--out", tmp_path / name]
        assert cli("diagnose", "checkpoints", pair.before, tiny.saved(model, tmp_path / "model"), *files).code == 0
    found = cli("compare", tmp_path / "long", tmp_path / "short", "--out", tmp_path / "both", "--json").json
    differences = {each["measure"]: each for each in found["differences"]}
    for measure, task, sign in (("total", 0, 1), ("gain", 1, -1)):
        rows = tiny.chains(task, 120, 1000)[:, None]
        long, short = ([sign * model(ids, labels=ids).loss.item() for ids in rows] for model in models.values())
        truth, ours = stats.ttest_rel(short, long).confidence_interval(), differences[measure]
        assert [ours["low"], ours["high"]] == pytest.approx(truth, abs=0.05 * (truth.high - truth.low))
        assert ours["paired"]
    assert "lost on old data" in (tmp_path / "both/methods.md").read_text(encoding="utf-8")


def test_the_advice_on_two_finetunes_weighs_the_gain_where_both_have_one(pair, cli, tmp_path):
    def diagnosed(name, model, *options):
        cli("diagnose", pair.before, model, "--old-data", pair.old, "--no-by-block", *options, "--out", tmp_path / name)
        return tmp_path / name

    tuned = diagnosed("tuned", pair.after, "--new-data", pair.new)
    both = cli("compare", tuned, diagnosed("same", pair.before, "--new-data", pair.new)).out
    assert "take “same” to keep most of the old, or “tuned” to gain most" in both
    one = cli("compare", tuned, diagnosed("same", pair.before)).out
    assert "take “same”." in one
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
    assert "So at most " in outcome.out
    assert "On the new data it got better" in outcome.out
    assert sorted(each.name for each in (tmp_path / "o").glob("[!.]*")) == ["report.html", "result.csv", "result.nc"]
    html = (tmp_path / "o/report.html").read_text(encoding="utf-8")
    assert "What got worst in &lt;b&gt;" in html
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
    from pentimento.finetuning.pair import CheckpointPair

    load, sides, seen = CheckpointPair.load, [], []
    monkeypatch.setattr(CheckpointPair, "load", lambda self, side: sides.append(side) or load(self, side))
    result = pentimento.diagnose_checkpoints(
        pair.before, pair.after, pair.old, progress=lambda *at: seen.append(at), **options
    )
    xr.testing.assert_identical(result, diagnosis)
    assert sides == ["after"]
    assert seen[-1] == (len(seen), len(seen))


@pytest.mark.parametrize("finish", [{}, {"scale": 0.5, "cap": 3.0}])
def test_losses_in_tiles_are_the_cross_entropy(finish):
    torch.manual_seed(0)
    head, states, targets = (
        LinearHead(torch.randn(5000, 8), torch.randn(5000), **finish),
        9 * torch.randn(1500, 8),
        torch.randint(5000, (1500,)),
    )
    logits = (states @ head.weight.T + head.bias) * head.scale
    logits = 3 * torch.tanh(logits / 3) if finish else logits
    with torch.no_grad():
        torch.testing.assert_close(
            head.losses(states, targets), torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        )


def test_the_affine_map_is_least_squares_when_examples_abound():
    torch.manual_seed(0)
    new, rows = torch.randn(9000, 6), torch.randn(9000, 6)
    old = new @ torch.randn(6, 6) + 2 + 0.1 * torch.randn(9000, 6)
    _, affine = fit_maps([Moments.of(*each) for each in zip(new.chunk(3), old.chunk(3), rows.chunk(3), strict=True)])
    truth = np.linalg.lstsq(np.c_[new, np.ones(9000)], old.numpy(), rcond=None)[0]
    np.testing.assert_allclose(np.vstack([affine.matrix, affine.offset]), truth, atol=0.01)


def test_intervals_cover_when_tokens_of_a_document_go_together():
    random, documents, covered = np.random.default_rng(0), np.repeat(np.arange(15), 4), 0
    for _ in range(120):
        counts = random.integers(5, 50, 60)
        sums = counts * (1 + random.normal(size=15)[documents] + 0.2 * random.normal(size=60))
        low, high = ratio(sums[None], counts, documents).interval()[0]
        covered += low < 1 < high
    assert 0.88 < covered / 120 < 1
