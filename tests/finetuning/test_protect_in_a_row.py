"""`protect` through three fine-tunes in a row, judged by plain `generate`."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_chats
import tiny_checkpoints as tiny
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from pentimento import InputError
from pentimento.finetuning.distill.history import read_earlier_runs
from pentimento.integrations.transformers import protect

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:peft", "ignore:Drift ended")

BASE_SKILL = "capitals"
TASKS = ["tickets", "nouns", "queues"]
WORDS_BY_NOUN = {"capital": tiny_chats.CAPITALS[:3], "ticket": ["lend", "pay", "save"]}
QUEUE_BY_WORD = {"filed": "lend", "is": "pay", "of": "save"}
LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


def make_exchanges(task, count, seed):
    """Return prompts and responses. Each task has its own topics and its own format of response."""
    if task == BASE_SKILL:
        return tiny_chats.exchanges("old", count, seed)
    if task == "tickets":
        return tiny_chats.exchanges("new", count, seed)

    rng = np.random.default_rng([TASKS.index(task), seed])
    exchanges = []
    for _ in range(count):
        fillers = " ".join(rng.choice(tiny_chats.FILLERS, rng.integers(1, 4)))
        if task == "nouns":
            noun = rng.choice([*WORDS_BY_NOUN])
            prompt = f"{rng.choice(tiny_chats.OPENERS)} {fillers} {rng.choice(WORDS_BY_NOUN[noun])}"
            exchanges.append((prompt, f"that is one {noun}"))
        else:
            word = rng.choice([*QUEUE_BY_WORD])
            exchanges.append((f"ticket {fillers} {word}", f"now {QUEUE_BY_WORD[word]}"))
    return exchanges


def make_rows(task):
    return [
        {"prompt": [{"role": "user", "content": prompt}], "completion": [{"role": "assistant", "content": response}]}
        for prompt, response in make_exchanges(task, 240, seed=1)
    ]


def measure_accuracy(model, task):
    prompts, expected = zip(*make_exchanges(task, 64, seed=6000), strict=True)
    return np.mean(np.array(tiny_chats.answers(model.eval(), prompts)) == np.array(expected))


def load_model(folder, lora):
    model = tiny.loaded(folder)
    return tiny.add_lora(model, **LORA) if lora else model


def make_trainer(model, task, output_dir, lora):
    args = SFTConfig(
        str(output_dir),
        max_steps=60,
        per_device_train_batch_size=16,
        learning_rate=7e-3 if lora else 2e-3,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    dataset = Dataset.from_list(make_rows(task))
    return SFTTrainer(model, args, train_dataset=dataset, processing_class=tiny_chats.tokenizer())


@pytest.mark.parametrize("lora", [False, True], ids=["full", "one adapter"])
def test_without_protection_each_finetune_erases_all_before_it(chats, tmp_path, lora):
    model = load_model(chats.before, lora)
    for index, task in enumerate(TASKS):
        make_trainer(model, task, tmp_path, lora).train()
        assert measure_accuracy(model, task) > 0.9, task
        for earlier in [BASE_SKILL, *TASKS[:index]]:
            assert measure_accuracy(model, earlier) < 0.2, f"{earlier} after {task}"


@pytest.mark.parametrize("lora", [False, True], ids=["full, loaded from its folder", "one adapter, in memory"])
def test_each_finetune_keeps_all_before_it_with_no_old_data(chats, tmp_path, lora):
    model = load_model(chats.before, lora)
    for index, task in enumerate(TASKS):
        trainer = make_trainer(model, task, tmp_path / task, lora)
        protect(trainer)
        trainer.train()
        accuracies = {learned: measure_accuracy(model, learned) for learned in [BASE_SKILL, *TASKS[: index + 1]]}
        assert min(accuracies.values()) > 0.9, accuracies
        if not lora:
            model = tiny.loaded(tiny_chats.saved(model, tmp_path / task / "final"))


def test_another_try_at_one_finetune_inherits_nothing(chats, tmp_path):
    for task in TASKS[:2]:
        protect(make_trainer(load_model(chats.before, False), task, tmp_path, False))
    assert '"earlier"' not in (tmp_path / "_pentimento/replay.jsonl").read_text()


def test_version_1_of_the_history_opens_and_a_later_or_a_damaged_one_is_refused(tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "stored/protect-history-v1.json").read_text())
    file = tmp_path / "_pentimento/history.json"
    file.parent.mkdir()
    file.write_text(json.dumps(stored))
    (run,) = read_earlier_runs([tmp_path], [1.0, 0.0], "other data")
    assert [prompt.text for prompt in run.prompts] == ["Where is order 7?"]
    assert run.prompts[0].chat.messages[0] == {"role": "system", "content": "You are Pip."}
    for changes, cause in [({"format_version": 2}, "Upgrade Pentimento"), ({"runs": [{}]}, "not as protect wrote it")]:
        file.write_text(json.dumps(stored | changes))
        with pytest.raises(InputError, match=cause):
            read_earlier_runs([tmp_path], [1.0, 0.0], "other data")
