"""The repaired checkpoint, judged by Transformers itself on text that the repair never saw."""

import hashlib
import shlex
import shutil

import pytest
import tiny_checkpoints as tiny
import torch
import transformers
import xarray as xr
from safetensors.torch import load_file

import pentimento
from pentimento.finetuning.distill.regmean import RegMean
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.tasks.causal_lm import CausalLM

SMALL = {"max_tokens": 3000, "context": 24}


@pytest.fixture(scope="module")
def repaired(pair, tmp_path_factory):
    out = tmp_path_factory.mktemp("repaired")
    return pentimento.repair_checkpoints(pair.before, pair.after, pair.new, out, **SMALL), out


def shares(pair, model, folder):
    old, new = (tiny.write_language(folder / f"{at}.jsonl", at, seed=2000) for at in (0, 1))
    (old_0, old_1, old_2), (new_0, new_1, new_2) = (
        [tiny.own_loss(each, file) for each in (pair.first, pair.second, model)] for file in (old, new)
    )
    return (old_1 - old_2) / (old_1 - old_0), (new_0 - new_2) / (new_0 - new_1)


def test_with_no_old_data_most_is_won_back_and_the_gain_kept(pair, repaired, tmp_path):
    result, out = repaired
    won, kept = shares(pair, tiny.loaded(out / "model"), tmp_path)
    assert won > 0.7
    assert kept > 0.96
    assert result["share"].sel(task="new") == pytest.approx(kept, abs=0.02)
    assert transformers.AutoTokenizer.from_pretrained(out / "model")("w1 w2")["input_ids"] == [5, 6]
    assert load_file(out / "model/model.safetensors").keys() == load_file(pair.after / "model.safetensors").keys()
    assert sorted(each.name for each in out.iterdir()) == [".pentimento-files.json", "model"]


def test_the_choice_is_the_allowed_candidate_that_forgets_least(repaired):
    result, _ = repaired
    tried = result["tried"].to_pandas()
    allowed = tried[result["allowed"].values]
    lost = tried["old"] - tried["old"]["the old model"]
    assert lost[result.chosen] - lost[allowed.index].min() <= 0.02 * lost["the fine-tuned model"]
    assert (allowed["new"] <= result.attrs["limit"]).all()
    assert lost[result.chosen] < 0.5 * lost["the fine-tuned model"]


def test_the_command_with_old_data_and_a_lower_keep(pair, repaired, cli, tmp_path):
    files = ["--new-data", pair.new, "--old-data", pair.old, "--out", tmp_path]
    found = cli("repair", pair.before, pair.after, *files, "--keep", 0.8, "--json").json
    old, new = found["final"]["old"], found["final"]["new"]
    assert [*old] == [*new] == ["before", "after", "repaired"]
    assert found["won_back"] == pytest.approx((old["after"] - old["repaired"]) / (old["after"] - old["before"]))
    won, kept = shares(pair, tiny.loaded(tmp_path / "model"), tmp_path)
    assert (won, kept) == pytest.approx((found["won_back"], found["kept"]), abs=0.05)
    assert won > 0.8
    assert kept > 0.78
    assert won > shares(pair, tiny.loaded(repaired[1] / "model"), tmp_path)[0]
    assert [*pentimento.figures(pentimento.load_result(tmp_path / "result.nc"))] == ["candidates"]


def test_when_nothing_beats_the_finetuned_model_no_model_is_written(pair, cli, tmp_path):
    """The old data is more of the new, so there is no forgetting to undo."""
    more = tiny.write_language(tmp_path / "more.jsonl", 1, seed=3)
    better = tiny.saved(tiny.speaking(pair.second, 1, 150, 1e-3), tmp_path / "better")
    outcome = cli("repair", pair.before, better, "--new-data", pair.new, "--old-data", more, "--out", tmp_path / "o")
    assert "Nothing beats the fine-tuned model" in outcome.out
    assert (outcome.code, (tmp_path / "o/model").exists()) == (4, False)
    files = ["--old-data", more, "--new-data", pair.new, "--out", tmp_path / "o"]
    retry = ["pentimento", "repair", pair.before, better, *files, "--keep", 0.92]
    assert shlex.split(outcome.out.splitlines()[-1]) == list(map(str, retry))
    scores = pentimento.load_result(tmp_path / "o/result.nc")["score"]
    assert scores.sel(model="repaired").values.tolist() == scores.sel(model="after").values.tolist()


def test_checkpoints_in_the_wrong_order_are_refused(pair, tmp_path):
    with pytest.raises(pentimento.InputError, match="and the base model first"):
        pentimento.repair_checkpoints(pair.after, pair.before, pair.new, tmp_path, **SMALL)
    assert not [*tmp_path.iterdir()]


def test_a_repair_goes_on_after_kills_and_ends_the_same(pair, repaired, tmp_path):
    for point in (5, 20, 40, 58, 75, 100):

        def stop(done, total, point=point):
            if 100 * done >= point * total:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path, progress=stop, **SMALL)
        assert not (tmp_path / "model").exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.autograd, "backward", lambda *_, **__: pytest.fail("Finished training was done again."))
        patch.setattr(CausalLM, "add_inferred_targets", lambda _, new, *__: new)  # Its one batch is not kept.
        patch.setattr(Predictor, "losses", lambda *_: pytest.fail("Finished scoring was done again."))
        patch.setattr(RegMean, "_merge_block", lambda *_: pytest.fail("Finished RegMean was done again."))
        result = pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path, **SMALL)
    # Only the output folder differs, which is among the options that a result keeps for its report.
    xr.testing.assert_identical(result.assign_attrs(command_options=""), repaired[0].assign_attrs(command_options=""))
    assert digest(tmp_path / "model") == digest(repaired[1] / "model")


def digest(folder):
    return {each.name: hashlib.sha256(each.read_bytes()).hexdigest() for each in folder.iterdir() if each.is_file()}


@pytest.mark.parametrize("linked", [False, True])
def test_an_input_is_never_overwritten(pair, tmp_path, linked):
    if linked:
        (tmp_path / "model").symlink_to(pair.after)
    else:
        shutil.copytree(pair.after, tmp_path / "model")
    with pytest.raises(pentimento.InputError, match="is or holds an input"):
        pentimento.repair_checkpoints(pair.before, pair.after if linked else tmp_path / "model", pair.new, tmp_path)
    assert digest(tmp_path / "model") == digest(pair.after)


def test_only_an_earlier_repair_is_replaced(pair, repaired, tmp_path):
    shutil.copytree(pair.after, tmp_path / "a/model")
    with pytest.raises(pentimento.InputError, match="not written by an earlier run"):
        pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path / "a")
    shutil.copytree(repaired[1], tmp_path / "b")
    (tmp_path / "b/model/notes.md").write_text("mine")
    with pytest.raises(pentimento.InputError, match="model has changed"):
        pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path / "b")
    (tmp_path / "b/model/notes.md").unlink()
    pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path / "b", keep=0.5, **SMALL)
    assert digest(tmp_path / "b/model") != digest(repaired[1] / "model")
