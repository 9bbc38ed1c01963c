"""Hugging Face checkpoints. The models are the tests' tiny Llamas, which are trained for a few seconds on the spot."""

import copy
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pentimento
from timing_cases import SEED, Workload, case, new_folder

sys.path.append(str(Path(__file__).parents[2] / "tests"))

TRANSFORMERS = "from transformers import AutoTokenizer, LlamaForCausalLM"
BATCH_SIZE = 32
ROW_LENGTH = 48
FINETUNING_STEPS = 60


class Pair(NamedTuple):
    """A model before and after fine-tuning, and its size in words."""

    before: Any
    after: Any
    description: str


def build_llama(large: bool, **settings: int) -> tuple[Any, str]:
    import tiny_checkpoints as tiny
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    hidden_size, n_layers = (128, 4) if large else (48, 2)
    sizes = {"hidden_size": hidden_size, "intermediate_size": 2 * hidden_size, "num_hidden_layers": n_layers}
    model = tiny.built("llama", seed=SEED, max_position_embeddings=256, **sizes, **settings)
    return model, f"{model.num_parameters():,} parameters"


@cache
def make_text_models(large: bool) -> Pair:
    import tiny_checkpoints as tiny

    model, description = build_llama(large)
    before = tiny.speaking(model, 0, 40, 5e-3)
    return Pair(before, tiny.speaking(before, 1, 20, 3e-3), description)


@cache
def make_chat_models(large: bool) -> Pair:
    import tiny_chats

    model, description = build_llama(large, vocab_size=len(tiny_chats.IDS))
    before = tiny_chats.taught(model, "old", 150, 3e-3)
    return Pair(before, tiny_chats.taught(before, "new", FINETUNING_STEPS, 1e-3), description)


class TextFiles:
    """Two language models and rows of both their languages, on disk."""

    def __init__(self, large: bool, folder: Path) -> None:
        import tiny_checkpoints as tiny

        models = make_text_models(large)
        n_rows = 640 if large else 96
        self.description = f"{models.description}, {n_rows * ROW_LENGTH:,} tokens"
        self.before = tiny.saved(models.before, folder / "before")
        self.after = tiny.saved(models.after, folder / "after")
        self.old_ids = tiny.chains(0, n_rows, SEED, ROW_LENGTH)
        self.new_ids = tiny.chains(1, n_rows, SEED, ROW_LENGTH)
        self.old = tiny.write_rows(folder / "old.jsonl", [{"text": tiny.words(row)} for row in self.old_ids])
        self.new = tiny.write_rows(folder / "new.jsonl", [{"text": tiny.words(row)} for row in self.new_ids])


class ChatFiles:
    """Two chat models and the fine-tuning data, on disk."""

    def __init__(self, large: bool, folder: Path) -> None:
        import tiny_chats
        import tiny_checkpoints as tiny

        self.models = make_chat_models(large)
        self.before = tiny_chats.saved(self.models.before, folder / "before")
        self.after = tiny_chats.saved(self.models.after, folder / "after")
        self.new = tiny.write_rows(folder / "new.jsonl", tiny_chats.rows("new", 400, SEED))

    def generate(self, model: Any, n_prompts: int) -> None:
        """Respond to prompts with plain `generate`."""
        import tiny_chats

        prompts = [prompt for prompt, _ in tiny_chats.exchanges("old", n_prompts, SEED)]
        for start in range(0, n_prompts, BATCH_SIZE):
            tiny_chats.answers(model, prompts[start : start + BATCH_SIZE], most=64)

    def build_trainer(self, folder: Path) -> Any:
        """Make TRL's trainer for a fine-tune of the base model."""
        import datasets
        from protected import trainer_for

        datasets.disable_progress_bars()
        settings = {"max_steps": FINETUNING_STEPS, "per_device_train_batch_size": BATCH_SIZE, "learning_rate": 1e-3}
        return trainer_for(copy.deepcopy(self.models.before), new_folder(folder), False, **settings)


@case
def diagnose_checkpoints(large: bool, folder: Path) -> Workload:
    import tiny_checkpoints as tiny
    import torch

    files = TextFiles(large, folder)

    @torch.no_grad()
    def compute_perplexities() -> None:
        for model in map(tiny.loaded, (files.before, files.after)):
            for batch in files.old_ids.split(BATCH_SIZE):
                model(batch, labels=batch, use_cache=False)

    return Workload(
        files.description,
        "Transformers' loss for both models",
        compute_perplexities,
        partial(pentimento.diagnose_checkpoints, files.before, files.after, files.old),
        ["diagnose", files.before, files.after, "--old-data", files.old, "--out", folder / "out"],
        TRANSFORMERS,
    )


@case
def repair_checkpoints(large: bool, folder: Path) -> Workload:
    import tiny_checkpoints as tiny
    import torch

    files = TextFiles(large, folder)

    def finetune_with_replay() -> None:
        model = tiny.loaded(files.after).train()
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in torch.stack([files.old_ids, files.new_ids], 1).flatten(0, 1).split(BATCH_SIZE):
            optimizer.zero_grad()
            model(batch, labels=batch, use_cache=False).loss.backward()
            optimizer.step()

    def repair() -> None:
        pentimento.repair_checkpoints(files.before, files.after, files.new, new_folder(folder), old_data=files.old)

    return Workload(files.description, "one epoch on the old and new data", finetune_with_replay, repair)


@case
def diagnose_chat(large: bool, folder: Path) -> Workload:
    files = ChatFiles(large, folder)
    return Workload(
        f"a chat model of {files.models.description}, without the skills",
        "plain `generate` by both models, on 64 prompts",
        lambda: [files.generate(model, 64) for model in (files.models.before, files.models.after)],
        partial(pentimento.diagnose_checkpoints, files.before, files.after, skills=False),
    )


@case
def repair_chat(large: bool, folder: Path) -> Workload:
    files = ChatFiles(large, folder)
    return Workload(
        f"a chat model of {files.models.description}, without the skills",
        f"the fine-tune itself, {FINETUNING_STEPS} steps of TRL",
        lambda: files.build_trainer(folder).train(),
        lambda: pentimento.repair_checkpoints(files.before, files.after, files.new, new_folder(folder), skills=False),
        ["repair", files.before, files.after, "--new-data", files.new, "--no-skills", "--out", folder / "out"],
        "from trl import SFTTrainer",
        statuses=(0, 4),
    )


@case
def sample(large: bool, folder: Path) -> Workload:
    files = ChatFiles(large, folder)
    count = 512 if large else 64
    return Workload(
        f"{count} conversations from a model of {files.models.description}",
        "plain `generate` on as many given prompts",
        partial(files.generate, files.models.before, count),
        command=["sample", files.before, "--count", count, "--tokens", 64, "--out", folder / "replay.jsonl"],
        baseline_imports=TRANSFORMERS,
    )


@case
def protect(large: bool, folder: Path) -> Workload:
    from pentimento.integrations import transformers as integration

    files = ChatFiles(large, folder)

    def train_with_replay() -> None:
        trainer = files.build_trainer(folder)
        integration.protect(trainer)
        trainer.train()

    description = f"a chat model of {files.models.description}, {FINETUNING_STEPS} steps"
    return Workload(
        description, "the same training without it", lambda: files.build_trainer(folder).train(), train_with_replay
    )


@case
def forgetting_callback(large: bool, folder: Path) -> Workload:
    import tiny_chats
    import tiny_checkpoints as tiny

    from pentimento.integrations.transformers import ForgettingCallback

    files = ChatFiles(large, folder)
    old_data = tiny.write_rows(folder / "old.jsonl", tiny_chats.rows("old", 400, SEED))

    def train(watch: bool) -> None:
        trainer = files.build_trainer(folder)
        trainer.eval_dataset = trainer.train_dataset
        trainer.args.eval_strategy = type(trainer.args.eval_strategy)("steps")
        trainer.args.eval_steps = FINETUNING_STEPS // 3
        if watch:
            trainer.add_callback(ForgettingCallback(trainer, old_data))
        trainer.train()

    description = f"a chat model of {files.models.description}, {FINETUNING_STEPS} steps, 3 evaluations"
    return Workload(description, "the same training without it", partial(train, False), partial(train, True))
