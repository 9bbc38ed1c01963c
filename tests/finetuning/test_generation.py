"""Shared openings, packed rows and bfloat16, each against the plain way."""

import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
from scipy.stats import chisquare
from transformers import GPTNeoConfig, GPTNeoForCausalLM

from pentimento.common import InputError
from pentimento.finetuning.chat.lm import PROBE_BATCH, make_response_corpus, pack_if_supported
from pentimento.finetuning.data.packing import PackedCorpus
from pentimento.finetuning.distill.regmean import SecondMoments, make_solver
from pentimento.finetuning.models import precision as speed
from pentimento.finetuning.models.attention import choose_eager_attention
from pentimento.finetuning.models.generation import BatchGenerator, sample_tokens
from pentimento.finetuning.models.generation_batches import group_by_length, group_by_prefix
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.hidden_states import compute_hidden_states
from pentimento.finetuning.models.predictor import Predictor

FAMILIES = {"llama": {}, "gpt2": {}, "gemma2": {"sliding_window": 9}, "bloom": {}, "mamba": {"state_size": 4}}


def predictor_of(family):
    model = tiny.built(family, initializer_range=0.3, **FAMILIES[family])
    return Predictor.from_model(model, PROBE_BATCH, family)


def prompts(count, seed=0):
    """They share one of two openings."""
    random = np.random.default_rng(seed)
    return [[5, 6, 7, 8 + at % 2, *random.integers(4, 40, random.integers(0, 6)).tolist()] for at in range(count)]


@pytest.mark.parametrize(("family", "penalty"), [*((each, 1.0) for each in FAMILIES), ("llama", 1.5)])
def test_batched_answers_are_those_of_generate_on_each_prompt_alone(family, penalty):
    predictor, asked, limits = predictor_of(family), prompts(8), [3, 40, 9, 12, 40, 1, 36, 7]
    predictor.model.generation_config.repetition_penalty = penalty
    alone = [
        predictor.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, eos_token_id=[0, 11])
        for ids, limit in zip((torch.tensor([each]) for each in asked), limits, strict=True)
    ]
    wanted = [ids[0, len(each) :].tolist() for ids, each in zip(alone, asked, strict=True)]
    generator = BatchGenerator(predictor, {0, 11})
    assert generator.generate(asked, limits) == wanted
    assert (generator.layout == "shared") >= (family == "llama")


def test_an_answer_ends_with_the_models_positions():
    said = BatchGenerator(predictor_of("gpt2"), ()).generate([[5] * 60, [5] * 10, [5] * 64], 20)
    assert [*map(len, said)] == [4, 20, 0]


def test_a_model_that_cannot_generate_is_refused_with_the_cause(monkeypatch):
    predictor = predictor_of("llama")
    monkeypatch.setattr(predictor.model, "generate", lambda *_, **__: [][0])
    with pytest.raises(InputError, match="cannot generate with this model: list index"):
        BatchGenerator(predictor, ()).generate([[5]], 2)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_packed_rows_give_each_conversations_own_states(family):
    predictor, corpus = (
        predictor_of(family),
        make_response_corpus("", prompts(60), [each[::-1] for each in prompts(60, 1)]),
    )
    ours = pack_if_supported(corpus, predictor)
    assert isinstance(ours, PackedCorpus) == (family in ("llama", "gpt2"))
    assert sorted(at for each in ours.plan_batches() for at in each) == [*range(60)]
    for batch in ours.iter_batches():
        alone = [corpus.make_batch([at]) for at in dict.fromkeys(batch.example_indices)]
        assert torch.equal(batch.targets, torch.cat([each.targets for each in alone]))
        torch.testing.assert_close(
            predictor.hidden_states(batch), torch.cat([*map(predictor.hidden_states, alone)]), atol=2e-4, rtol=0
        )


@pytest.mark.parametrize(("window", "rows"), [(None, 1), (400, 2)])
@torch.no_grad()
def test_a_long_row_is_no_longer_than_the_model_sees(window, rows):
    sizes = {"sliding_window": window, "max_position_embeddings": 2048, "num_key_value_heads": 2}
    model = tiny.built("mistral", initializer_range=0.3, **sizes)
    predictor, corpus = (
        Predictor.from_model(model, PROBE_BATCH, ""),
        make_response_corpus("", prompts(80), prompts(80, 1)),
    )
    batches = [*pack_if_supported(corpus, predictor, 1024).iter_batches()]
    assert len(batches) == rows
    alone = [predictor.hidden_states(corpus.make_batch([at])) for at in range(80)]
    torch.testing.assert_close(torch.cat([*map(predictor.hidden_states, batches)]), torch.cat(alone), atol=2e-4, rtol=0)


def test_tokens_are_drawn_in_proportion_to_their_odds():
    odds = torch.tensor([0.0, 3.0, 0.0, 1.0, 6.0, 0.0])
    counts = np.bincount(sample_tokens(odds.expand(20_000, -1), torch.Generator().manual_seed(0)), minlength=6)
    assert counts[[0, 2, 5]].sum() == 0
    assert chisquare(counts[[1, 3, 4]], [6000, 2000, 12_000]).pvalue > 0.01


def test_bfloat16_spares_what_a_large_mean_would_swamp():
    random = torch.Generator().manual_seed(0)
    states, weight = (torch.randn(rows, 64, generator=random) for rows in (200, 500))
    states, head = states + 10, LinearHead(weight / 80 - 0.2, None)
    with torch.autocast("cpu", torch.bfloat16):
        ours, plain, moments = head.logits(states), states @ head.weight.T, SecondMoments(states[:5])
        moments.add(states, torch.ones(200))
    exact = head.logits(states).log_softmax(1)
    assert (ours.log_softmax(1) - exact).abs().max() < 0.05 < (plain.float().log_softmax(1) - exact).abs().max()
    gram = moments.mean()
    variances = gram.diagonal() - gram[-1] ** 2
    torch.testing.assert_close(variances[:-1], states.var(0, correction=0), rtol=0.02, atol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
@torch.no_grad()
def test_bfloat16_gives_nearly_the_same_and_leaves_the_model_as_it_was(family, monkeypatch):
    predictor = Predictor.from_model(tiny.built(family), PROBE_BATCH, family)
    corpus = pack_if_supported(make_response_corpus("", prompts(12), prompts(12, 1)), predictor)

    def states():
        return torch.cat([each for _, each in compute_hidden_states(predictor, corpus)])

    exact, said = states(), BatchGenerator(predictor, ()).generate(prompts(12), 2)
    with monkeypatch.context() as patch:
        patch.setattr(speed, "_is_bf16_faster", lambda _: True)
        assert 1e-5 < (states() - exact).norm() / exact.norm() < 0.02
        assert np.mean(np.equal(BatchGenerator(predictor, ()).generate(prompts(12), 2), said)) > 0.8
    assert torch.equal(states(), exact)


def test_a_matrix_that_rounding_left_indefinite_is_still_solved():
    gram, right = torch.tensor([[1.0, 1.001], [1.001, 1.0]]), torch.ones(2, 1)
    torch.testing.assert_close(gram @ make_solver(gram)(right), right)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_grouped_attention_has_the_outputs_and_gradients_of_transformers_own(family):
    window = {"sliding_window": 4} if family == "mistral" else {}
    model = tiny.built(family, initializer_range=0.3, num_attention_heads=4, num_key_value_heads=2, **window)
    token_ids = tiny.chains(0, 3, 0)[:, :9]
    mask = torch.arange(9) >= torch.tensor([[0], [2], [5]])

    def run(implementation):
        model.set_attn_implementation(implementation)
        logits = model(token_ids, attention_mask=mask.long()).logits[mask]
        gradient = torch.autograd.grad(logits.square().mean(), model.get_input_embeddings().weight)
        return logits, gradient, model.generate(token_ids, attention_mask=mask.long(), max_new_tokens=5)

    assert choose_eager_attention(model.config) != "eager"
    torch.testing.assert_close(run(choose_eager_attention(model.config)), run("sdpa"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"suppress_tokens": [*range(12, 30)]},
        {"begin_suppress_tokens": [*range(12, 38)]},
        {"no_repeat_ngram_size": 1},
        {"min_new_tokens": 9},
        {"min_length": 14},
        {"bad_words_ids": [[token, token + 1] for token in range(4, 38)]},
        {"num_beams": 3},
        {"encoder_repetition_penalty": 3.0},
        {"do_sample": True, "temperature": 5.0, "max_new_tokens": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_responses_follow_the_models_own_generation_config(options):
    predictor = predictor_of("llama")
    stop_ids = [0, 11, 31, 33]
    plain = BatchGenerator(predictor, stop_ids).generate(prompts(10), 20)
    predictor.model.generation_config.update(**options)
    wanted = []
    for prompt in prompts(10):
        ids = torch.tensor([prompt])
        settings = {"max_new_tokens": 20, "do_sample": False, "eos_token_id": stop_ids}
        wanted.append(
            predictor.model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist()
        )
    assert BatchGenerator(predictor, stop_ids).generate(prompts(10), 20) == wanted
    assert (wanted == plain) == ("do_sample" in options)


@pytest.mark.parametrize("rope", [None, {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}])
def test_long_responses_after_long_common_prefixes_are_those_of_each_prompt_alone(rope):
    sizes = {"max_position_embeddings": 1024, "hidden_size": 32, "num_attention_heads": 2, "initializer_range": 0.3}
    if rope:
        sizes["rope_parameters"] = rope | {"rope_theta": 1e4, "original_max_position_embeddings": 200}
    predictor = Predictor.from_model(tiny.built("llama", **sizes), PROBE_BATCH, "")
    prefixes = [[], *np.random.default_rng(0).integers(4, 40, (2, 300)).tolist()]
    asked = [prefixes[index % 3] + prompt for index, prompt in enumerate(prompts(18))]
    limits = [70 if index < 3 else 1 + index for index in range(18)]
    assert sorted(map(len, group_by_prefix(dict(enumerate(asked))))) == [6, 6, 6]
    asked += [[5] * 20 + prefix for prefix in prefixes[1:]]  # These are long, and have only a short start in common.
    limits += [6, 6]
    wanted = []
    for prompt, limit in zip(asked, limits, strict=True):
        ids = torch.tensor([prompt])
        output = predictor.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, eos_token_id=None
        )
        wanted.append(output[0, len(prompt) :].tolist())
    assert BatchGenerator(predictor, ()).generate(asked, limits) == wanted


def test_a_model_whose_window_is_shorter_than_a_packed_row_is_not_packed():
    layers = {"num_layers": 2, "num_heads": 2, "attention_types": [[["global", "local"], 1]], "window_size": 256}
    model = GPTNeoForCausalLM(GPTNeoConfig(vocab_size=40, hidden_size=32, **layers)).eval()
    corpus = make_response_corpus("", prompts(60), prompts(60, 1))
    assert not isinstance(pack_if_supported(corpus, Predictor.from_model(model, PROBE_BATCH, "")), PackedCorpus)


def test_many_short_prompts_are_not_padded_to_the_length_of_a_few_long_ones():
    lengths = dict(enumerate([20, 25] * 20 + [200, 210, 900]))
    assert sorted(map(sorted, group_by_length(lengths))) == [list(range(40)), [40, 41], [42]]
    assert list(group_by_length({0: 20, 1: 200})) == [[0, 1]]
