"""The steps of a repair, each on its own: sampling, RegMean, distillation, selection and factorising."""

import copy

import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
from fake_candidates import make_distiller, make_selector
from scipy.stats import binom
from tokenizers.processors import TemplateProcessing

from pentimento.common import Stages
from pentimento.finetuning import DistillationConfig, LossConfig, RepairConfig
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.language import make_example
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.decompose.blocks import iter_batch_losses
from pentimento.finetuning.distill import search
from pentimento.finetuning.distill.loss import accumulate_gradients
from pentimento.finetuning.distill.reference import Reference
from pentimento.finetuning.distill.scoring import BASE_NAME, EXACT_MATCH, FINETUNED_NAME, estimate_share_of_counts
from pentimento.finetuning.distill.select import GenerationScores
from pentimento.finetuning.distill.train import Distiller
from pentimento.finetuning.models.blocks import BlockRunner
from pentimento.finetuning.models.gradients import compute_blend_gradients
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.weights import TensorStore, WeightVersions, store_base_weights
from pentimento.finetuning.save.adapter import _factorise_update
from pentimento.finetuning.tasks.causal_lm.sampling import sample_text


def corpus(language):
    rows = [ids[: 8 + at % 16] for at, ids in enumerate(tiny.chains(language, 60, 5))]
    return Corpus("", [make_example(ids.tolist(), at) for at, ids in enumerate(rows)])


def weights_of(first, second, folder):
    probe, store = corpus(0).make_trial_batch(), TensorStore(DiskCache(folder), {})
    store_base_weights(lambda: Predictor.from_model(first, probe, ""), probe, store)
    return WeightVersions.from_finetuned(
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
        return np.array([sum(iter_batch_losses(weights.predictor, each)).item() for each in data.values()])

    with torch.no_grad():
        assert BlockRunner.from_predictor(weights.predictor, data["old"].make_trial_batch()) is not None
        distiller = make_real_distiller(weights, data)
        merged = distiller.merge()
    left, kept = (losses(merged) - losses({})) / (losses({"after": 1}) - losses({}))
    assert left < 0.4
    assert kept > 0.85
    if family in ("gpt2", "gemma2", "mixtral"):
        with torch.no_grad():
            distilled = distiller.distil(merged, 1, RepairConfig().loss_round)
        assert losses(distilled).sum() < losses(merged).sum()


def make_real_distiller(weights, data):
    reference = Reference.compute(data["old"], weights.load_predictor({}), 64)
    return Distiller(
        weights, reference, data["new"], None, data["old"].make_trial_batch(), RepairConfig(), 1.0, 0, Stages(None, [])
    )


@torch.no_grad()
def test_a_state_space_model_is_distilled_and_left_with_its_own_layers(tmp_path):
    """PEFT refuses to adapt some of Mamba's linear layers."""
    first = tiny.built("mamba", state_size=4)
    second = copy.deepcopy(first)
    for name, parameter in second.named_parameters():
        parameter += 0.1 * torch.randn_like(parameter) * ("proj" in name)
    weights = weights_of(first, second, tmp_path)
    modules = dict(second.named_modules())
    distiller = make_real_distiller(weights, {"old": corpus(0), "new": corpus(1)})
    distilled = distiller.distil({"after": 1.0}, 1, DistillationConfig(steps=2))
    assert dict(second.named_modules()) == modules
    assert not any(parameter.requires_grad for parameter in second.parameters())
    name = "backbone.layers.0.mixer.in_proj.weight"
    assert not torch.allclose(weights.compute_blend(distilled, name), weights.get("after", name), atol=1e-5)


@pytest.mark.parametrize("marked", [False, True])
def test_sampled_text_begins_as_the_tokenizer_begins_real_text(pair, tmp_path, marked):
    """Otherwise a repair tells old from new by the first token, and does less for real old text."""
    tokenizer = tiny.tokenizer()
    if marked:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<end> $A", special_tokens=[("<end>", 0)])
    takes, how = Preprocessing(tokenizer, pair.first.config, tiny.VOCABULARY), DataConfig(768, 24, None, None, 0, 24)
    found = sample_text(
        lambda: Predictor.from_model(pair.first, corpus(0).make_trial_batch(), ""),
        takes,
        how,
        DiskCache(tmp_path),
        lambda _: lambda: None,
    )
    ids = torch.stack([each.inputs["input_ids"] for each in found.examples])
    assert ids.shape == (32, 24)
    assert (ids[:, 0] == 0).double().mean() == pytest.approx(float(marked), abs=0.1)


def test_gradients_are_the_derivatives_in_the_shares(pair, tmp_path):
    weights, data = weights_of(pair.first, tiny.loaded(pair.after), tmp_path), corpus(0)
    weights.load({"after": 0.5})
    gradients = compute_blend_gradients(weights, iter_batch_losses(weights.predictor, data))
    for at in (0, 3, len(gradients) - 1):
        ends = []
        for nudge in (-0.01, 0.01):
            weights.load({"after": 0.5})
            weights.load({"after": 0.5 + nudge}, [weights.changed[at]])
            ends.append(sum(iter_batch_losses(weights.predictor, data)).item())
        assert gradients[at].item() == pytest.approx((ends[1] - ends[0]) / 0.02, abs=2e-3)


def test_a_small_update_is_factorised_whole_through_the_rounding_of_bfloat16():
    random = torch.Generator().manual_seed(0)
    base, down, up = (torch.randn(*shape, generator=random) for shape in ((512, 384), (8, 384), (512, 8)))
    update = 0.002 * up * torch.linspace(1, 0.3, 8) @ down
    rounded, tolerance = (base + update).bfloat16().float() - base, 2**-8 * float(base.norm())
    down, up = _factorise_update(rounded, tolerance)
    assert len(down) == 8
    assert (up @ down - update).norm() < 0.1 * update.norm() < 0.3 * (rounded - update).norm()
    assert _factorise_update(0.1 * base, tolerance) is None


ROUNDS = [search.DISTILLED, f"{search.DISTILLED} in 2 rounds", f"{search.DISTILLED} in 3 rounds"]


def selector_among(candidates, score_generation=None):
    """Each has an old loss, a new loss and an exact match, on 100 examples whose losses vary a little."""
    rng = np.random.default_rng(0)
    table = {BASE_NAME: (1, 3, 0), FINETUNED_NAME: (2, 0.03, 0.9)} | candidates

    def score(name, _blend):
        old, new, exact = table.get(name, (2, 3, 0))
        old_losses, new_losses = ({"loss": loss + 0.001 * rng.normal(size=100)} for loss in (old, new))
        return [old_losses, new_losses | {EXACT_MATCH: np.arange(100) < round(100 * exact)}]

    return make_selector(score, 100, score_generation)


def select_among(candidates):
    selector = selector_among(candidates)
    for name in candidates:
        selector.add(name, "", {})
    return selector.select().name


def test_exact_match_is_kept_as_well_as_loss():
    assert select_among({"loses answers": (1.0, 0.05, 0.68), "keeps them": (1.1, 0.06, 0.89)}) == "keeps them"


def test_no_new_skill_is_traded_for_next_to_nothing():
    assert select_among({"first": (1.056, 0.03, 0.9), "second": (1.05, 0.11, 0.9)}) == "first"


def test_nothing_more_is_made_once_a_candidate_is_enough():
    distiller = make_distiller()
    selector = selector_among({search.REGMEAN: (1.02, 0.04, 0.9)})
    assert search.search_by_loss(selector, distiller, RepairConfig()).name == search.REGMEAN
    assert (distiller.rounds, len(selector.candidates)) == ([], 3)


def test_a_round_that_misses_keep_is_followed_by_one_that_leans_to_the_new_task():
    distiller = make_distiller()
    selector = selector_among({ROUNDS[0]: (1.0, 0.5, 0.9), ROUNDS[1]: (1.1, 0.04, 0.9)})
    assert search.search_by_loss(selector, distiller, RepairConfig()).name == ROUNDS[1]
    assert [config.old_weight for config in distiller.rounds] == [2, 1]


def test_no_candidate_is_made_if_responses_changed_but_the_old_loss_did_not_rise():
    """DPO can sharpen a model, so that the base model's responses are likelier than they were."""
    changed = GenerationScores(1.0 * (np.arange(40) < 4), changed=0.1)
    selector = selector_among({FINETUNED_NAME: (0.9, 0.03, 0.9)}, lambda _: changed)
    assert search.search_by_responses(selector, make_distiller(), RepairConfig()) is selector.finetuned
    assert len(selector.candidates) == 2


def test_exact_matches_on_old_data_do_not_hide_responses_that_changed():
    """Each round changes 24 of 40 responses, and keeps 50 exact matches."""

    def score_generation(candidate):
        n_changed = {BASE_NAME: 0, FINETUNED_NAME: 40}.get(candidate.name, 24)
        return GenerationScores(1.0 * (np.arange(90) < n_changed), changed=n_changed / 40)

    distiller = make_distiller()
    selector = selector_among(dict.fromkeys(ROUNDS, (1.0, 0.03, 0.9)), score_generation)
    search.search_by_responses(selector, distiller, RepairConfig())
    assert len(distiller.rounds) == 3


@pytest.mark.parametrize(("task_changed", "winner"), [(0.4, 0), (0.2, 1)])
def test_old_responses_are_not_bought_with_the_new_tasks(task_changed, winner):
    """The second round recovers far more, and both meet `keep`."""

    def score_generation(candidate):
        n_changed = {BASE_NAME: 0, ROUNDS[0]: 20, ROUNDS[1]: 4}.get(candidate.name, 40)
        share = task_changed if candidate.name == ROUNDS[1] else 0.2
        return GenerationScores(1.0 * (np.arange(40) < n_changed), changed=n_changed / 40, task_changed=share)

    selector = selector_among(dict.fromkeys(ROUNDS, (1.0, 0.03, 0.9)), score_generation)
    assert search.search_by_responses(selector, make_distiller(), RepairConfig()).name == ROUNDS[winner]


def search_in_rounds(scores, n_changed, n_prompts):
    """`scores` and `n_changed` are by round. The fine-tuned model changes every response, as does any other."""
    n_changed = {BASE_NAME: 0} | dict(zip(ROUNDS, n_changed, strict=False))

    def score_generation(candidate):
        is_changed = np.arange(n_prompts) < n_changed.get(candidate.name, n_prompts)
        return GenerationScores(1.0 * is_changed, changed=is_changed.mean())

    selector = selector_among(dict(zip(ROUNDS, scores, strict=False)), score_generation)
    distiller = make_distiller()
    return search.search_by_responses(selector, distiller, RepairConfig()), selector, distiller.rounds


def test_each_round_leans_to_the_task_that_fell_short():
    chosen, _, rounds = search_in_rounds([(1.0, 0.05, 0.7), (1.2, 0.04, 0.9), (1.3, 0.04, 0.9)], [2, 30, 4], 40)
    assert chosen.name == ROUNDS[2]
    assert [config.old_weight for config in rounds] == [0.4, 0.2, 0.4]
    assert [config.new_loss.label_weight for config in rounds] == [0.4, 1, 0.4]
    assert [config.worst_share > 0 for config in rounds] == [False, True, True]


def test_a_round_that_misses_keep_on_an_open_task_is_followed_by_a_light_one():
    def score_generation(candidate):
        n_changed = {BASE_NAME: 0, FINETUNED_NAME: 40}.get(candidate.name, 4)
        return GenerationScores(1.0 * (np.arange(40) < n_changed), changed=n_changed / 40)

    scores = {FINETUNED_NAME: (2, 0.03, 0), ROUNDS[0]: (1.0, 0.5, 0), ROUNDS[1]: (1.0, 0.03, 0)}
    distiller = make_distiller()
    chosen = search.search_by_responses(selector_among(scores, score_generation), distiller, RepairConfig())
    assert chosen.name == ROUNDS[1]
    assert distiller.rounds[1].steps == RepairConfig().chat.light_round.steps
    assert distiller.starts[1] == pytest.approx({"fitted": 0.9, "after": 0.1})


def test_a_round_that_is_good_enough_is_taken_over_one_that_was_not():
    """So few answers cannot tell the two apart surely, and the first has the lower new loss."""
    chosen, _, _ = search_in_rounds([(1.1, 0.03, 0.9), (1.0, 0.04, 0.9)], [7, 5], 33)
    assert chosen.name == ROUNDS[1]


def test_rounds_stop_when_leaning_to_the_new_task_does_not_help_and_the_search_goes_on_from_the_best():
    _, selector, rounds = search_in_rounds([(1.0, 0.5, 0.5), (1.0, 0.6, 0.4)], [40, 40], 40)
    assert len(rounds) == 2
    assert [*selector.candidates][-1].startswith(f"{ROUNDS[0]}, then")


@pytest.mark.parametrize("max_log_odds", [None, 0.5])
def test_the_gradient_is_that_of_the_cross_entropy_over_the_whole_vocabulary(pair, max_log_odds):
    """With all tokens but one cached, nothing is pooled. The rows are padded, and fill several batches and chunks."""
    data = Corpus("", [*corpus(0).examples, *corpus(1).examples])
    teacher, student = (
        Predictor.from_model(tiny.loaded(path), data.make_trial_batch(), "") for path in (pair.before, pair.after)
    )
    weights = {"first_token_weight": 0.25, "parting_weight": 0.4, "reverse_weight": 0.5}
    config = LossConfig(label_weight=0.3, max_log_odds=max_log_odds, **weights)
    accumulate_gradients(student, Reference.compute(data, teacher, 10**6), config, torch.Tensor.backward)

    losses = []
    parting_losses = []
    for example in data.examples:
        token_ids = example.inputs["input_ids"][None]
        is_label = torch.nn.functional.one_hot(token_ids[0, 1:], tiny.VOCABULARY)
        teacher_logits = teacher.model(token_ids).logits[0, :-1].detach()
        log_odds = (teacher_logits.double().softmax(1) * is_label).sum(1, keepdim=True).logit().float()
        lowered = 0 if max_log_odds is None else is_label * (log_odds - max_log_odds).relu()
        target = 0.7 * (teacher_logits - lowered).softmax(1) + 0.3 * is_label
        logits = student.model(token_ids).logits[0, :-1] - lowered
        reverse = (logits.softmax(1) * (logits.log_softmax(1) - (teacher_logits - lowered).log_softmax(1))).sum(1)
        losses.append(torch.nn.functional.cross_entropy(logits, target, reduction="none") + 0.5 * reverse)
        teachers_lead = teacher_logits.amax(1) - teacher_logits.gather(1, (logits + lowered).argmax(1)[:, None])[:, 0]
        parting_losses += losses[-1][teachers_lead.exp() > config.parting_odds][:1]
    assert parting_losses
    loss = torch.cat(losses).mean() + 0.25 * torch.stack([row[0] for row in losses]).mean()
    loss = loss + 0.4 * sum(parting_losses) / len(data)
    parameters = list(student.model.parameters())
    expected = torch.autograd.grad(loss, parameters)
    torch.testing.assert_close([parameter.grad for parameter in parameters], list(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("truth", [0.5, 0.9, 0.98])
def test_the_interval_of_a_share_of_answers_covers_it(truth):
    ends = np.array([estimate_share_of_counts(1.0 * (np.arange(60) < right), np.ones(60))[1:] for right in range(61)])
    assert binom.pmf(range(61), 60, truth) @ ((ends[:, 0] <= truth) & (truth <= ends[:, 1])) > 0.92
