"""The repaired checkpoint, judged by Transformers itself on text that the repair never saw."""

import hashlib
import shutil

import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
import transformers
import xarray as xr
from safetensors.torch import load_file
from tokenizers.processors import TemplateProcessing

import pentimento
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.language import make_example
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.decompose.blocks import mean_in_parts
from pentimento.finetuning.distill.base import Fitting
from pentimento.finetuning.distill.distil import Distil
from pentimento.finetuning.distill.mend import Mending
from pentimento.finetuning.distill.regmean import Realignment
from pentimento.finetuning.models.blocks import BlockRunner
from pentimento.finetuning.models.gradients import share_gradients
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.store import TensorStore
from pentimento.finetuning.models.weights import WeightVersions, store_base_weights
from pentimento.finetuning.tasks.causal_lm import CausalLM
from pentimento.finetuning.tasks.causal_lm.sampling import sample_text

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
    assert won > 0.6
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
        patch.setattr(CausalLM, "as_trained", lambda _, new, *__: new)  # Its one batch is not kept.
        for owner, step in ((Realignment, "_block"), (Predictor, "losses"), (Mending, "_backward")):
            patch.setattr(owner, step, lambda *_: pytest.fail("Finished work was done again."))
        result = pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path, **SMALL)
    xr.testing.assert_identical(result, repaired[0])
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
    with pytest.raises(pentimento.InputError, match="no earlier run"):
        pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path / "a")
    shutil.copytree(repaired[1], tmp_path / "b")
    (tmp_path / "b/model/notes.md").write_text("mine")
    with pytest.raises(pentimento.InputError, match="model has changed"):
        pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path / "b")
    (tmp_path / "b/model/notes.md").unlink()
    pentimento.repair_checkpoints(pair.before, pair.after, pair.new, tmp_path / "b", keep=0.5, **SMALL)
    assert digest(tmp_path / "b/model") != digest(repaired[1] / "model")


def corpus(language):
    rows = [ids[: 8 + at % 16] for at, ids in enumerate(tiny.chains(language, 60, 5))]
    return Corpus("", [make_example(ids.tolist(), at) for at, ids in enumerate(rows)])


def weights_of(first, second, folder):
    probe, store = corpus(0).probe_batch(), TensorStore(DiskCache(folder), {})
    store_base_weights(lambda: Predictor.from_model(first, probe, ""), probe, store)
    return WeightVersions.of(
        Predictor.from_model(second.requires_grad_(False), probe, ""), probe, store, new_head=False
    )


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "opt", "gemma2", "qwen2", "phi", "mixtral", "bloom"])
def test_other_families_are_realigned_block_by_block_and_distilled(family, tmp_path):
    own = {"opt": {"ffn_dim": 64, "word_embed_proj_dim": 32}, "mixtral": {"num_local_experts": 3}}
    first = tiny.speaking(tiny.built(family, **own.get(family, {})), 0, 50, 1e-2)
    first.get_input_embeddings().requires_grad_(False)
    weights, data = weights_of(first, tiny.speaking(first, 1, 8, 5e-3), tmp_path), {"old": corpus(0), "new": corpus(1)}

    def losses(blend):
        weights.load(blend)
        return np.array([sum(mean_in_parts(weights.predictor, each)).item() for each in data.values()])

    with torch.no_grad():
        stages = BlockRunner.checked(weights.predictor, data["old"].probe_batch())
        assert stages is not None
        Realignment(weights, stages, data).run(lambda: None)
    left, kept = (losses({"realigned": 1}) - losses({})) / (losses({"after": 1}) - losses({}))
    assert left < 0.4
    assert kept > 0.85  # GPT-2's is 0.91 to 1.01, by its random start.
    if family in ("gpt2", "gemma2", "mixtral"):
        with torch.no_grad():
            Distil().candidate(Fitting(weights, data), {"realigned": 1}, lambda _: lambda: None)
        assert losses({"distilled": 1}).sum() < losses({"realigned": 1}).sum()


@pytest.mark.parametrize("marked", [False, True])
def test_sampled_text_begins_as_the_tokenizer_begins_real_text(pair, tmp_path, marked):
    """Otherwise a repair tells old from new by the first token, and does less for real old text."""
    tokenizer = tiny.tokenizer()
    if marked:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<end> $A", special_tokens=[("<end>", 0)])
    takes, how = Preprocessing(tokenizer, pair.first.config, tiny.VOCABULARY), DataConfig(768, 24, None, None, 0, 24)
    found = sample_text(
        lambda: Predictor.from_model(pair.first, corpus(0).probe_batch(), ""),
        takes,
        how,
        DiskCache(tmp_path),
        lambda _: lambda: None,
    )
    ids = torch.stack([each.inputs["input_ids"] for each in found.examples])
    assert ids.shape == (32, 24)
    assert (ids[:, 0] == 0).double().mean() == pytest.approx(float(marked), abs=0.1)


def test_sampling_goes_on_from_the_smaller_batches_of_version_1(pair, tmp_path):
    takes = Preprocessing(tiny.tokenizer(), pair.first.config, tiny.VOCABULARY)
    for at in range(2):
        DiskCache(tmp_path).put(f"sampled/{at}", {"ids": torch.full((32, 24), at + 4)})
    model, how = Predictor.from_model(pair.first, corpus(0).probe_batch(), ""), DataConfig(2500, 24, None, None, 0, 24)
    found = sample_text(lambda: model, takes, how, DiskCache(tmp_path), lambda _: lambda: None)
    assert (len(found), found.examples[63].inputs["input_ids"].tolist()) == (96, [5] * 24)


def test_gradients_are_the_derivatives_in_the_shares(pair, tmp_path):
    weights, data = weights_of(pair.first, tiny.loaded(pair.after), tmp_path), corpus(0)
    weights.load({"after": 0.5})
    gradients = share_gradients(weights, mean_in_parts(weights.predictor, data))
    for at in (0, 3, len(gradients) - 1):
        ends = []
        for nudge in (-0.01, 0.01):
            weights.load({"after": 0.5})
            weights.load({"after": 0.5 + nudge}, [weights.changed[at]])
            ends.append(sum(mean_in_parts(weights.predictor, data)).item())
        assert gradients[at].item() == pytest.approx((ends[1] - ends[0]) / 0.02, abs=2e-3)
