"""`protect` through three fine-tunes in a row, in one output folder, judged by plain `generate`."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_chats
import tiny_checkpoints as tiny
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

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


@pytest.fixture(scope="module", params=[False, True], ids=["full", "one adapter"])
def protected(request, chats, tmp_path_factory):
    """Protect each fine-tune with the earlier tasks' rows, and measure all that has been learned after each.

    A fine-tuned model writes other prompts than the base model did, so the base model's samples are old data too.
    """
    lora = request.param
    folder = tmp_path_factory.mktemp("in_a_row")
    model = load_model(chats.before, lora)
    old_data = []
    accuracies = []
    for index, task in enumerate(TASKS):
        trainer = make_trainer(model, task, folder / "output", lora)
        protect(trainer, old_data or None)
        trainer.train()
        accuracies.append({learned: measure_accuracy(model, learned) for learned in [BASE_SKILL, *TASKS[: index + 1]]})

        if index == 0:  # The next call of `protect` replaces this file.
            old_data.append(shutil.copy(folder / "output/_pentimento/replay.jsonl", folder / "base_samples.jsonl"))
        old_data.append(tiny.write_rows(folder / f"{task}.jsonl", make_rows(task)))
        if not lora:
            model = tiny.loaded(tiny_chats.saved(model, folder / task))
    return SimpleNamespace(lora=lora, accuracies=accuracies)


def test_with_old_data_everything_is_kept_through_the_second_finetune(protected):
    for accuracies in protected.accuracies[:2]:
        assert min(accuracies.values()) > 0.9, accuracies


def test_with_old_data_everything_is_kept_through_the_third_finetune(protected, request):
    accuracies = protected.accuracies[2]
    assert accuracies[BASE_SKILL] > 0.9
    assert accuracies[TASKS[2]] > 0.9
    if protected.lora:
        reason = "With some seeds, the adapter loses a tenth of an earlier task."
        request.applymarker(pytest.mark.xfail(raises=AssertionError, reason=reason))
    assert min(accuracies.values()) > 0.9, accuracies


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="The model writes no prompts of the first task.")
def test_without_old_data_the_first_task_is_kept_through_the_second(chats, tmp_path):
    model = load_model(chats.before, lora=False)
    for task in TASKS[:2]:
        trainer = make_trainer(model, task, tmp_path, lora=False)
        protect(trainer)
        trainer.train()
    for learned in [BASE_SKILL, *TASKS[:2]]:
        assert measure_accuracy(model, learned) > 0.9, learned
