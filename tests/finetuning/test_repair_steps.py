"""The steps of a repair, each on its own: sampling, RegMean, distillation, selection and factorising."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
from scipy.stats import binom
from tokenizers.processors import TemplateProcessing

from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.search import AnswerSearch
from pentimento.finetuning.choice.scoring import AFTER, BEFORE, EXACT, HeldOut, share_of
from pentimento.finetuning.choice.search import Search
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.language import make_example
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.decompose.blocks import mean_in_parts
from pentimento.finetuning.distill.base import Fitting
from pentimento.finetuning.distill.corrections import imitation
from pentimento.finetuning.distill.distil import Distil
from pentimento.finetuning.distill.regmean import Realignment
from pentimento.finetuning.models.blocks import BlockRunner
from pentimento.finetuning.models.gradients import share_gradients
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.store import TensorStore
from pentimento.finetuning.models.weights import WeightVersions, store_base_weights
from pentimento.finetuning.save.adapter import _factorised
from pentimento.finetuning.tasks.causal_lm.sampling import sample_text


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
    for module in first.modules():
        if isinstance(module, torch.nn.Embedding):  # Of words and of positions. RegMean fits only linear layers.
            module.requires_grad_(False)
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
    assert kept > 0.85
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


def test_a_small_update_is_factorised_whole_through_the_rounding_of_bfloat16():
    random = torch.Generator().manual_seed(0)
    base, down, up = (torch.randn(*shape, generator=random) for shape in ((512, 384), (8, 384), (512, 8)))
    update = 0.002 * up * torch.linspace(1, 0.3, 8) @ down
    rounded, tolerance = (base + update).bfloat16().float() - base, 2**-8 * float(base.norm())
    down, up = _factorised(rounded, tolerance)
    assert len(down) == 8
    assert (up @ down - update).norm() < 0.1 * update.norm() < 0.3 * (rounded - update).norm()
    assert _factorised(0.1 * base, tolerance) is None


def search_among(candidates, kind=Search, **more):
    """Each has an old loss, a new loss and an exact match, on 100 examples whose losses vary a little."""
    corpus, random = Corpus("", [make_example([1, 2], at) for at in range(100)]), np.random.default_rng(0)
    table = {BEFORE: (1, 3, 0), AFTER: (2, 0.03, 0.9)} | candidates

    def score(name, _blend):
        old, new, exact = table.get(name, (2, 3, 0))
        losses = [{"loss": each + 0.001 * random.normal(size=100)} for each in (old, new)]
        return [losses[0], losses[1] | {EXACT: np.arange(100) < round(100 * exact)}]

    return kind(HeldOut([corpus], corpus, None, 0), score, 0.97, **more)


def test_exact_match_is_kept_as_well_as_loss():
    candidates = {"loses answers": (1.0, 0.05, 0.68), "keeps them": (1.1, 0.06, 0.89)}
    assert search_among(candidates).run((name, {}) for name in candidates).name == "keeps them"


def test_no_new_skill_is_traded_for_next_to_nothing():
    candidates = {"first": (1.056, 0.03, 0.9), "second": (1.05, 0.11, 0.9)}
    assert search_among(candidates).run((name, {}) for name in candidates).name == "first"


def test_nothing_more_is_made_once_a_candidate_is_enough():
    def fitted():
        yield "cheap", {}
        pytest.fail("Another was asked for.")

    assert search_among({"cheap": (1.02, 0.04, 0.9)}).run(fitted()).name == "cheap"


def test_each_round_of_mending_leans_to_the_task_that_fell_short():
    names = [f"realigned and mended{each}" for each in ("", " in 2 rounds", " in 3 rounds")]
    candidates = dict(zip(names, [(1.0, 0.05, 0.7), (1.2, 0.04, 0.9), (1.3, 0.04, 0.9)], strict=True))
    changed, leanings = dict(zip([BEFORE, AFTER, *names], [0, 40, 2, 30, 4], strict=True)), []

    def hear(name, _blend):
        return SimpleNamespace(scores=1.0 * (np.arange(40) >= changed[name]), formed=np.zeros(40))

    search = search_among(candidates, AnswerSearch, hear=hear)
    assert search.mended(lambda _, *leaning: leanings.append(leaning) or {}).name == names[2]
    assert leanings == [(1, False), (0.5, True), (1, False)]


def test_a_round_that_is_good_enough_is_taken_over_one_that_was_not():
    """So few answers cannot tell the two apart surely, and the first has the lower new loss."""
    names = [f"realigned and mended{each}" for each in ("", " in 2 rounds")]
    candidates = dict(zip(names, [(1.1, 0.03, 0.9), (1.0, 0.04, 0.9)], strict=True))
    formed = dict(zip([BEFORE, AFTER, *names], [0, 33, 5, 3], strict=True))

    def hear(name, _blend):
        return SimpleNamespace(scores=1.0 * (np.arange(33) >= formed[name]), formed=np.arange(33) < formed[name])

    assert search_among(candidates, AnswerSearch, hear=hear).mended(lambda *_: {}).name == names[1]


def test_mending_stops_when_leaning_to_the_new_task_does_not_help_and_goes_on_from_the_best():
    names = [f"realigned and mended{each}" for each in ("", " in 2 rounds")]
    candidates, rounds = dict(zip(names, [(1.0, 0.5, 0.5), (1.0, 0.6, 0.4)], strict=True)), []
    heard = SimpleNamespace(scores=np.zeros(40), formed=np.zeros(40))
    search = search_among(candidates, AnswerSearch, hear=lambda *_: heard)
    search.mended(lambda number, *_: rounds.append(number) or {})
    assert rounds == [1, 2]
    assert [*search.tried][-1].startswith(f"{names[0]}, then")


@pytest.mark.parametrize("sure", [None, 0.5])
def test_imitation_has_the_gradient_of_its_cross_entropy(sure):
    random = torch.Generator().manual_seed(0)
    states, taught, weight = (torch.randn(rows, 6, generator=random) for rows in (300, 300, 9))
    head, emphasis = LinearHead(weight, None), torch.rand(300, generator=random)
    own = torch.nn.functional.one_hot(targets := head.logits(taught).argmax(1), 9)
    lead = head.logits(taught).double().softmax(1).amax(1, keepdim=True).logit().float()
    lowered = 0 if sure is None else own * (lead - sure).relu()
    wanted = 0.7 * (head.logits(taught) - lowered).softmax(1) + 0.3 * own
    losses = torch.nn.functional.cross_entropy(head.logits(states.requires_grad_()) - lowered, wanted, reduction="none")
    found = imitation(states, head, head, taught, targets, 0.3, emphasis, sure)
    torch.testing.assert_close(found, torch.autograd.grad(losses @ emphasis, states)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("truth", [0.5, 0.9, 0.98])
def test_the_interval_of_a_share_of_answers_covers_it(truth):
    ends = np.array([share_of(1.0 * (np.arange(60) < right), np.ones(60))[1:] for right in range(61)])
    assert binom.pmf(range(61), 60, truth) @ ((ends[:, 0] <= truth) & (truth <= ends[:, 1])) > 0.92
