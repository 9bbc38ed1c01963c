"""Which prompts are replayed, in which conversations, and which of their tokens are scored."""

import json

import numpy as np
import pytest
import skill_models
import tiny_chats
import tiny_checkpoints as tiny
import torch

from pentimento.finetuning import JudgeConfig, PromptConfig, ScopeConfig
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat import judge, seeds
from pentimento.finetuning.chat.comparison import make_lm
from pentimento.finetuning.chat.lm import PROBE_BATCH, make_response_corpus, pack_if_supported
from pentimento.finetuning.chat.matching import word_f1
from pentimento.finetuning.chat.prompts import add_small_talk, generate_replay_prompts
from pentimento.finetuning.chat.responses import Response
from pentimento.finetuning.chat.scope import TaskClassifier
from pentimento.finetuning.chat.task import NewTask, Prompt
from pentimento.finetuning.chat.thinking import ThinkingOff
from pentimento.finetuning.chat.writer import PromptWriter
from pentimento.finetuning.data.conversations import Conversation, make_single_turn
from pentimento.finetuning.distill.margins import MarginCheck
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.sample import retokenize_samples, sample_conversations
from pentimento.finetuning.skills.suite import load_suite

SYSTEM = {"role": "system", "content": "You are Pip."}
QUICK = PromptConfig(max_tokens=8, long_tokens=24)


def load_lm(folder):
    pair = CheckpointPair.find(folder, folder, "cpu")
    predictor = pair.load_predictor("before", PROBE_BATCH)
    return pair, make_lm(pair, "before", lambda: predictor, DiskCache.temporary(predictor.model), is_chat=True)


def task_of(texts):
    return NewTask([Prompt(text, "", make_single_turn(text)) for text in texts])


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A random model under Qwen3's template, and an assistant's task."""
    template = (skill_models.TEMPLATES / "qwen3.jinja").read_text()
    tokenizer = skill_models.byte_tokenizer(template, [template])
    model = tiny.built("llama", vocab_size=len(tokenizer), max_position_embeddings=2048)
    pair, lm = load_lm(skill_models.save(model, tokenizer, tmp_path_factory.mktemp("qwen")))
    turns = [{"role": "user", "content": "Where is order {}?"}, {"role": "assistant", "content": "It has left. - Pip"}]
    rows = [
        {"messages": [SYSTEM, *(turn | {"content": turn["content"].format(order)} for turn in turns)]}
        for order in range(100, 200)
    ]
    data_config = pair.kind.make_data_config(list(pair.configs), seed=0)

    def read(rows):
        return pair.read_data("before", {"rows": rows}, data_config)[0]

    return lm, NewTask.from_corpus(read(rows), lm.template), read


def test_the_task_is_known_by_its_topic_in_wordings_that_training_did_not_have(chats):
    """The topic is a prompt's last word. Training has only the prompts that begin with "what" or "please"."""
    _, lm = load_lm(chats.before)
    money = [text for text, _ in tiny_chats.exchanges("new", 200, 1)]
    trained = [text for text in money if text.startswith(("what", "please"))]
    reworded = [text for text in money if text not in trained][:12]
    lands = [text for text, _ in tiny_chats.exchanges("old", 100, 1)]
    is_land = np.arange(112) < 100
    found = TaskClassifier(lm, task_of(trained), ScopeConfig()).classify(lands + reworded, is_land, np.zeros(112, bool))
    assert found.is_outside[is_land].mean() >= 0.8
    assert found.is_inside[is_land].mean() < 0.15
    assert found.is_outside[~is_land].mean() < 0.25


def test_training_data_as_varied_as_the_models_own_prompts_leaves_most_of_them_but_no_copy(chats):
    _, lm = load_lm(chats.before)
    texts = list(dict.fromkeys(text for text, _ in tiny_chats.exchanges("old", 300, 1)))
    written = texts[:100] + texts[-5:]
    everywhere = np.ones(105, bool)
    found = TaskClassifier(lm, task_of(texts[100:]), ScopeConfig()).classify(written, everywhere, ~everywhere)
    assert found.is_outside[:100].mean() > 0.7
    assert not found.is_outside[100:].any()


def test_whole_conversations_are_replayed(qwen):
    lm, task, _ = qwen
    outside = generate_replay_prompts(lm, 320, 0, task, QUICK, 0).outside
    texts = [lm.template.render_prompt(prompt.chat) for prompt in outside]
    shares = {
        "system prompt": np.mean(["You are Pip." in text for text in texts]),
        "real turns": np.mean(["It has left." in text for text in texts]),
        "tools": np.mean(["<tools>" in text for text in texts]),
        "thinking": np.mean([not text.endswith("</think>\n\n") for text in texts]),
        "alone": np.mean([text.count("<|im_start|>") == 2 for text in texts]),
    }
    assert all(0.03 < share < 0.6 for share in shares.values()), shares


@pytest.fixture
def odd_texts_are_borderline(monkeypatch):
    def predict(_self, texts, _is_variant):
        return np.array([0.3 if len(text) % 2 else 0.05 for text in texts])

    monkeypatch.setattr(TaskClassifier, "_predict", predict)


@pytest.mark.usefixtures("odd_texts_are_borderline")
def test_under_the_system_prompt_only_clearly_unrelated_prompts_are_outside_the_task(qwen):
    lm, task, _ = qwen
    outside, _, borderline, _ = generate_replay_prompts(lm, 160, 0, task, QUICK, 0)
    assert {len(prompt.text) % 2 for prompt in outside if SYSTEM in prompt.chat.messages} == {0}
    assert {len(prompt.text) % 2 for prompt in outside} == {0, 1}
    assert {len(prompt.text) % 2 for prompt in borderline} == {1}
    assert all(prompt.chat.messages[0] == SYSTEM for prompt in borderline)


@pytest.mark.usefixtures("odd_texts_are_borderline")
def test_without_a_system_prompt_no_borderline_prompt_gets_a_second_teacher(qwen):
    lm, task, _ = qwen
    written = generate_replay_prompts(lm, 41, 0, task_of(task.distinct_texts), QUICK, 0)
    assert {len(prompt.text) % 2 for prompt in written.outside} == {0, 1}
    assert not written.borderline


def test_beside_varied_data_no_borderline_prompt_is_given_to_the_task(qwen, monkeypatch):
    lm, task, _ = qwen
    monkeypatch.setattr(TaskClassifier, "_predict", lambda _self, texts, _is_variant: np.full(len(texts), 0.6))
    written = generate_replay_prompts(lm, 42, 0, task, QUICK, 0)
    assert written.is_varied
    assert written.outside
    assert not written.borderline


def test_nothing_under_the_system_prompt_is_replayed_if_that_is_the_scope(qwen):
    lm, task, _ = qwen
    outside, inside, borderline, _ = generate_replay_prompts(lm, 128, 32, task.with_scope("system-prompt"), QUICK, 0)
    assert not borderline  # They would repeat prompts that are held out from `inside`.
    assert len(outside) > 64
    assert all(SYSTEM not in prompt.chat.messages for prompt in outside)
    assert len(inside) >= 16
    assert all(prompt.chat.messages[0] == SYSTEM for prompt in inside)


def test_an_earlier_tasks_prompts_are_not_replayed_under_the_new_tasks_system_prompt(qwen, monkeypatch):
    lm, task, _ = qwen
    monkeypatch.setattr(TaskClassifier, "_predict", lambda _self, texts, _is_variant: np.zeros(len(texts)))
    other_system = {"role": "system", "content": "You are Max."}
    earlier = [
        Prompt(text, "earlier", Conversation([system, {"role": "user", "content": text}]))
        for system, text in ((SYSTEM, "Name a fruit."), (other_system, "Name a tree."))
    ]
    outside = generate_replay_prompts(lm, 12, 0, task.with_scope("system-prompt"), QUICK, 0, earlier).outside
    assert [prompt.text for prompt in outside if prompt.source == "earlier"] == ["Name a tree."]


def test_prompts_near_the_task_end_with_the_training_prompts_own_marks(chats):
    _, lm = load_lm(chats.before)
    writer = PromptWriter(lm, PromptConfig(unpunctuated_share=0), np.random.default_rng(0))
    texts = [text for text in writer.write_in_domain(["what is it  ?"] * 8) if text]
    assert texts
    assert all(text.endswith("  ?") and not text.endswith("   ?") for text in texts)


def test_with_thinking_off_the_empty_block_is_part_of_the_prompt_and_is_not_scored(qwen):
    lm, _, read = qwen
    question = {"role": "user", "content": "Hi"}
    corpus = read([{"messages": [question, {"role": "assistant", "content": f"Hello {n}"}]} for n in range(80)])
    thinking_off = ThinkingOff.find(corpus, lm)
    prompt = thinking_off.apply_to_prompt(Prompt("Hi", "", make_single_turn("Hi")))
    prompt_ids = lm.encode_prompt(prompt.chat)
    assert lm.template.tokenizer.decode(prompt_ids).endswith("assistant\n<think>\n\n</think>\n\n")
    for example in thinking_off.apply_to_corpus(corpus).examples:
        assert example.inputs["input_ids"][: len(prompt_ids)].tolist() == prompt_ids
        assert lm.template.tokenizer.decode(example.targets[example.targets >= 0]).startswith("Hello")

    reasoned = {"role": "assistant", "reasoning_content": "A greeting."}
    rows = [{"messages": [question, reasoned | {"content": f"Hello {n}"}]} for n in range(80)]
    assert ThinkingOff.find(read(rows), lm) is None


def test_margins_find_the_responses_that_generation_changes(chats):
    base, finetuned = (load_lm(folder)[1] for folder in (chats.before, chats.after))
    prompts = task_of(text for text, _ in tiny_chats.exchanges("old", 40, 2)).prompts
    encoded = [base.encode_prompt(prompt.chat) for prompt in prompts]
    responses = base.generate(encoded, 16)
    is_changed = [new != old for new, old in zip(finetuned.generate(encoded, 16), responses, strict=True)]
    check = MarginCheck.create(base, prompts, responses, max_odds_drop=1.0001)
    assert any(is_changed)
    assert check.find_changed(finetuned).tolist() == is_changed
    assert not check.find_changed(base).any()


def test_a_task_of_many_tools_gets_no_replay_of_tool_calls(qwen):
    lm, task, _ = qwen
    assert any(chat.template_kwargs for chat in seeds.list_conversations(lm, task))
    toolsets = [[{"name": f"tool_{number}", "parameters": {}}] for number in range(20)]
    prompts = [Prompt("Do it.", "", Conversation([SYSTEM], None, {"tools": tools})) for tools in toolsets]
    assert not any(chat.template_kwargs for chat in seeds.list_conversations(lm, NewTask(prompts)))


def test_no_seed_is_a_prompt_of_the_suite_or_has_its_tools(qwen):
    chats = seeds.list_conversations(qwen[0], NewTask())
    suite = [prompt.chat for prompt in load_suite()]

    def users_words(chat):
        return " ".join(message["content"] for message in chat.messages if message["role"] == "user")

    def tool_names(chats):
        return {tool["function"]["name"] for chat in chats for tool in chat.template_kwargs.get("tools", ())}

    assert max(word_f1(users_words(seed), users_words(prompt)) for seed in chats for prompt in suite) < 0.6
    assert tool_names(chats)
    assert not tool_names(chats) & tool_names(suite)


def test_only_the_sampled_response_is_scored_after_the_prompt_that_it_was_sampled_from(qwen):
    lm, task, read = qwen
    rows = json.loads(json.dumps(sample_conversations(lm, [4] * 96, task, QUICK, 0)))
    for row in rows:
        thinks = row["chat_template_kwargs"]["enable_thinking"]
        row["messages"][-1]["content"] = "<think>\nLet me see, this is cut" if thinks else "So it is, as I have said."
    assert any(len(row["messages"]) == 5 for row in rows)
    tokenizer = lm.template.tokenizer
    for example in retokenize_samples(read(rows), lm).examples:
        *earlier, response = example.origin.messages
        prompt = tokenizer.apply_chat_template(
            earlier, add_generation_prompt=True, tokenize=False, **example.origin.template_kwargs
        )
        assert tokenizer.decode(example.inputs["input_ids"][:-1]) == prompt + response["content"]
        assert tokenizer.decode(example.targets[example.targets >= 0][:-1]) == response["content"]


def test_a_response_with_other_arguments_has_changed_however_near_the_tie(qwen, monkeypatch):
    lm = qwen[0]
    orders = iter([1, 1, 2])

    def call_tool(_lm, items, _requests):
        order = next(orders)
        return [Response([5], f"call {order}", "", tool_calls=({"name": "track", "arguments": {"order": order}},))]

    monkeypatch.setattr(judge, "respond_to_items", call_tool)
    monkeypatch.setattr(judge.Judge, "_margins", lambda _self, _lm, indices: {index: np.ones(1) for index in indices})
    comparison = judge.Judge(lm, task_of(["Where is it?"]).prompts, NewTask(), JudgeConfig())
    assert [comparison.evaluate(lm).scores.item() for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_a_long_prefix_is_computed_once_for_several_examples_and_changes_none(qwen, seed):
    predictor = qwen[0].load()
    rng = np.random.default_rng(seed)
    contexts = [[], rng.integers(200, size=400).tolist(), rng.integers(200, size=150).tolist()]
    prompts = [contexts[rng.integers(3)] + rng.integers(200, size=rng.integers(1, 20)).tolist() for _ in range(40)]
    corpus = make_response_corpus("", prompts, rng.integers(200, size=(40, 6)).tolist())
    batches = list(pack_if_supported(corpus, predictor).iter_batches())
    assert sum(batch.loss_mask.numel() for batch in batches) < corpus.n_tokens / 3
    assert sorted(index for batch in batches for index in set(batch.example_indices)) == list(range(40))
    for batch in batches:
        states = predictor.hidden_states(batch)
        for index in set(batch.example_indices):
            alone = predictor.hidden_states(corpus.make_batch([index]))
            torch.testing.assert_close(states[batch.example_indices == index], alone, atol=1e-4, rtol=1e-4)


def test_small_talk_surrounds_only_the_last_turn_and_leaves_braces_alone(qwen):
    lm, _, _ = qwen
    text = "Fill in {name} and {}."
    chat = Conversation([SYSTEM, {"role": "user", "content": text}], None, {"enable_thinking": False})
    phrases = seeds.list_small_talk(lm)
    padded = add_small_talk([Prompt(text, "", chat)] * len(phrases), lm, np.random.default_rng(0))
    assert sorted(prompt.text for prompt in padded) == sorted(phrase.replace("{}", text) for phrase in phrases)
    for prompt in padded:
        assert prompt.chat.messages == [SYSTEM, {"role": "user", "content": prompt.text}]
        assert prompt.chat.template_kwargs == chat.template_kwargs


def test_a_prompt_on_a_built_in_topic_is_never_given_to_the_task(qwen, monkeypatch):
    """The probe takes these for the task's, since they are worded like its prompts."""
    lm, task, _ = qwen
    texts = [f"Where is order {order}?" for order in range(300, 340)]
    monkeypatch.setattr(PromptWriter, "write_on_topics", lambda _, topics, __: texts[: len(topics)])
    monkeypatch.setattr(PromptWriter, "write_in_domain", lambda _, originals: texts[20:][: len(originals)])
    written = generate_replay_prompts(lm, 57, 4, task, QUICK, 0, topic_share=0.35)
    inside = {prompt.text for prompt in written.inside}
    assert inside & set(texts[20:])
    assert not inside & set(texts[:20])
