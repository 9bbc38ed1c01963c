"""The parts of `protect`, each on its own: the loss, drift, the schedule, and the stored state."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
from protected import ADAM, trainer_for
from transformers import TrainerState

from pentimento import InputError
from pentimento.finetuning import DriftConfig, LossConfig, ProtectConfig
from pentimento.finetuning.data.template import ChatTemplate
from pentimento.finetuning.distill.drift import lost_probability, measure_drift
from pentimento.finetuning.distill.loss import distillation_loss
from pentimento.finetuning.distill.momentum import move_gradients_to_momentum
from pentimento.finetuning.distill.reference import pool_logits
from pentimento.finetuning.distill.replay_file import find_or_write_samples
from pentimento.finetuning.protect import ReplaySchedule
from pentimento.integrations.transformers import protect

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:Drift ended")

SAMPLES = "_pentimento/replay.jsonl"


def rows_in(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture(scope="module")
def whole(chats, tmp_path_factory):
    """The trainer of a short protected run that has ended."""
    trainer = trainer_for(chats.before, tmp_path_factory.mktemp("whole"), False, **ADAM)
    protect(trainer)
    trainer.train()
    return trainer


def test_the_divergence_and_its_gradient_are_the_whole_ones_when_the_rest_is_one_token():
    random = torch.Generator().manual_seed(0)
    old, new = torch.randn(2, 20, 9, generator=random, dtype=torch.float64)
    whole = torch.nn.functional.kl_div(new.requires_grad_().log_softmax(1), old.softmax(1), reduction="none").sum(1)

    def divergence(count):
        token_ids = old.topk(count).indices
        return distillation_loss(new, token_ids, pool_logits(old, token_ids).log_softmax(1), LossConfig())

    ours, fewer = divergence(8), divergence(3)
    torch.testing.assert_close(ours, whole)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), new)[0] for each in (ours, whole)))
    assert ((fewer >= 0) & (fewer < whole)).all()


def test_probability_strays_only_to_tokens_that_were_unlikely():
    old = torch.tensor([[0.0001, 0.3998, 0.6, 0.0001]]).log().expand(2, -1)
    token_ids = torch.tensor([[2, 1, 0]]).expand(2, -1)  # The label comes first, and is unlikely here.
    new = torch.tensor([[0.1, 0.8998, 0.0001, 0.0001], [0.3, 0.1998, 0.2, 0.3002]]).log()
    assert lost_probability(new, token_ids, old, 0.1).tolist() == pytest.approx([0, 0.5], abs=1e-6)


@pytest.mark.parametrize(
    ("replay", "longest", "counted"),
    [
        ([0.3, -0.4, 0], 0, [0.3, -0.4, 0]),
        ([0.3, -0.4, 0], 0.1, [0.06, -0.08, 0]),
        ([9, -9, 9], 0, [3, -6, 0]),
        ([1, torch.inf, 1], 1, [0, 0, 0]),
    ],
)
def test_adam_remembers_replay_as_a_gradient_but_not_its_square(replay, longest, counted):
    task = torch.tensor([1.0, 2, 0])
    ours, summed, alone = (torch.optim.AdamW([torch.nn.Parameter(torch.ones(3))]) for _ in range(3))
    for optimiser in (ours, summed, alone):
        (weight,) = optimiser.param_groups[0]["params"]
        weight.grad = task.clone()
        optimiser.step()
        if optimiser is ours:
            weight.grad = 8.0 * torch.tensor(replay)
            move_gradients_to_momentum(ours, longest, bound=3, loss_scale=8)
            assert weight.grad is None
        weight.grad = task + torch.tensor(counted) * (optimiser is summed)
        optimiser.step()
    for moment, other in (("exp_avg", summed), ("exp_avg_sq", alone)):
        torch.testing.assert_close(*(next(iter(each.state.values()))[moment] for each in (ours, other)))


def test_replay_is_dropped_while_every_step_has_overflowed():
    """Fused Adam, the trainer's default, has a state after a step that float16's loss scaling skipped."""
    optimiser = torch.optim.AdamW([weight := torch.nn.Parameter(torch.ones(3))], fused=True)
    (scaler := torch.amp.GradScaler("cpu")).scale(weight.sum() * torch.inf).backward()
    scaler.step(optimiser)
    weight.grad = torch.ones(3)
    move_gradients_to_momentum(optimiser, 1, bound=3)
    assert weight.grad is None
    assert not optimiser.state[weight]["exp_avg"].any()


def test_replay_keeps_its_period_except_while_drift_is_too_high():
    schedule = ReplaySchedule(period=3, drift_limit=0.2, config=ProtectConfig())
    usual = [1, 0, 0, 1]
    expected = [(0.01, usual), (0.19, usual), (0.3, [1.5] * 4), (0.19, [1.5] * 4), (1.0, [2] * 4)]
    expected += [(0.15, [1.5] * 4), (0.1, usual)]
    for drift, factors in expected:
        schedule.update(drift)
        assert [schedule.weight_factor(step) for step in range(4)] == pytest.approx(factors)


def test_requests_are_read_from_packed_tokens_with_system_prompts_but_not_the_templates_own():
    source = (
        "{% if messages[0].role != 'system' %}<s>system\nBe kind.<|im_end|>\n{% endif %}"
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    tokenizer, roles = tiny.byte_tokenizer(source), ("system", "user", "assistant")
    own = [{"role": role, "content": text} for role, text in zip(roles, ("File it.", "My card", "pay"), strict=True)]
    chats = [own[1:], own, own[1:]]
    ids = [token for each in chats for token in tokenizer.apply_chat_template(each, return_dict=False)]
    found = [(chat.messages, answer) for chat, answer in ChatTemplate(tokenizer).parse_exchanges(ids)]
    assert found == [(each[:-1], "pay") for each in chats]


def test_samples_are_mostly_replayed_by_their_openings_but_long_answers_and_old_data_whole(chats, whole, tmp_path):
    rows = rows_in(Path(whole.args.output_dir) / SAMPLES)
    said = " ".join(row["messages"][-1]["content"] for row in rows).split()

    def answered(row, count):
        return {"messages": [*row["messages"][:-1], {"role": "assistant", "content": " ".join(said[:count])}]}

    lines = (json.dumps(answered(row, 48 if at % 2 else 12)) + "\n" for at, row in enumerate(rows))
    (tmp_path / "replay.jsonl").write_text("".join(lines))
    protect(trainer := trainer_for(chats.before, tmp_path, False), [answered(row, 16) for row in rows])
    protection = trainer.callback_handler.callbacks[0]
    short, old, long = np.unique(counts := protection._replay.train.corpus.n_targets)
    drawn = protection._replay.draw(0, len(counts), 0)
    assert [(drawn.corpus.n_targets == each).sum() for each in (old, long)] == [
        (counts == each).sum() for each in (old, long)
    ]
    assert 0 < (drawn.corpus.n_targets == short).sum() < (drawn.corpus.n_targets == 8).sum() / 2
    assert measure_drift(protection._student, drawn, DriftConfig()).max() < 1e-4


STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(("version", "effort", "boost"), [(1, 0.25, None), (1, 1.5, 1.5), (2, None, 1.25)])
def test_every_version_of_the_state_resumes_and_a_later_one_is_refused(whole, version, effort, boost):
    state = json.loads((STORED / f"protect-state-v{version}.json").read_text())
    if version == 1:
        state["progress"]["dial"]["effort"] = effort
    protection, key = whole.callback_handler.callbacks[0], "pentimento.protect"
    state |= {name: whole.state.stateful_callbacks[key][name] for name in ("model", "samples")}  # Each machine's own.
    resumed = TrainerState(global_step=1, stateful_callbacks=[])
    resumed.stateful_callbacks[key] = state
    protection.on_train_begin(whole.args, resumed, None), protection.on_step_end(whole.args, resumed, None)
    saved = resumed.stateful_callbacks[key]
    for name in ("drift", "steps", "seconds"):
        assert saved["progress"][name] == state["progress"][name]
    assert (saved["format_version"], saved["boost"]) == (2, boost)
    saved["format_version"] = 3
    with pytest.raises(InputError, match="later version"):
        protection.on_train_begin(whole.args, resumed, None)


def test_version_1_of_the_samples_mark_opens_and_a_later_one_is_refused(tmp_path):
    mark = json.loads((STORED / "replay-mark-v1.json").read_text())
    (tmp_path / "replay.jsonl").write_text("kept"), (tmp_path / ".pentimento-replay.json").write_text(json.dumps(mark))
    assert find_or_write_samples(tmp_path, mark["model"], mark["run"], pytest.fail).read_text() == "kept"
    (tmp_path / "_pentimento/.pentimento-replay.json").write_text(json.dumps(mark | {"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade Pentimento"):
        find_or_write_samples(tmp_path, mark["model"], mark["run"], pytest.fail)
