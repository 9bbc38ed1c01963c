"""The remedies that are compared. Each takes a `Case`, and saves a model or an adapter in `out`."""

import random
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from datasets import Dataset
from peft import PeftModel
from torch.nn import functional
from transformers import AutoTokenizer
from trl import DistillationConfig, DistillationTrainer

import pentimento
from benchmarks.assistants.finetunes import (
    COMMON_SETTINGS,
    RECIPES,
    find_base,
    get_messages,
    load_model,
    make_lora,
    make_trainer,
)
from benchmarks.assistants.plain import PlainModel
from benchmarks.assistants.scores import N_TESTS
from benchmarks.assistants.teaching import read_rows
from pentimento.integrations.transformers import protect

INTERPOLATED_SHARE = 0.8
N_PUBLIC_PROMPTS = 96
EXTRA_STEPS = 20
# EAFT estimates a token's entropy from this many of the likeliest tokens.
EAFT_TOP_K = 20


class Case(NamedTuple):
    """One fine-tune of the benchmark, as `finetunes.py` left it in `folder`, and the seed of a remedy."""

    name: str
    data: Path
    folder: Path
    seed: int

    @property
    def base(self):
        return find_base(self.name, self.folder)

    @property
    def after(self):
        return self.folder / self.name / "after"

    @property
    def train_file(self):
        return self.folder / self.name / "train.jsonl"

    def make_trainer(self, out, **changes):
        """Make the trainer of the standard fine-tune."""
        return make_trainer(RECIPES[self.name], self.base, read_rows(self.train_file), out, seed=self.seed, **changes)

    def load_finetuned(self):
        if not RECIPES[self.name].uses_lora:
            return load_model(self.after)
        return PeftModel.from_pretrained(load_model(self.base), self.after).merge_and_unload()

    def save(self, model, out):
        model.save_pretrained(out)
        AutoTokenizer.from_pretrained(self.base).save_pretrained(out)

    def read_public_chats(self):
        """Return prompts that people wrote, with the template's arguments. A quarter have thinking on, as ours do."""
        prompts = [row["prompt"] for row in read_rows(self.data / "requests.jsonl") if len(row["prompt"]) < 400]
        prompts = random.Random(self.seed).sample(prompts, N_PUBLIC_PROMPTS)
        return [
            ([{"role": "user", "content": prompt}], {"enable_thinking": index % 4 == 0})
            for index, prompt in enumerate(prompts)
        ]

    def read_task_chats(self):
        """Return as many training conversations, with the template's arguments."""
        rows = read_rows(self.train_file)[:N_PUBLIC_PROMPTS]
        return [(get_messages(row), {"tools": row.get("tools")}) for row in rows]


def render_prompt(tokenizer, messages, arguments):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **arguments)


def repair(case, out, budget=1.0, new_data=None):
    """Repair with the defaults, by default on the training rows. The suite is left out, since it only reports."""
    arguments = (case.base, case.after, new_data or case.train_file, out.with_name("result"))
    result = pentimento.repair_checkpoints(*arguments, budget=budget, skills=False, seed=case.seed)
    pentimento.save_result(result, out.with_name("result.nc"))
    if result.attrs["repaired"]:
        (out.with_name("result") / "model").rename(out)
    else:
        case.save(case.load_finetuned(), out)


def repair_on_unseen_rows(case, out):
    """Repair on rows that were not trained on, and that the new task is not scored on either."""
    repair(case, out, new_data=read_rows(case.folder / case.name / "test.jsonl")[N_TESTS:])


def train_protected(case, out, scope=None):
    trainer = case.make_trainer(out)
    protect(trainer, scope=scope)
    trainer.train()
    trainer.save_model()


def train_slower(case, out):
    trainer = case.make_trainer(out, learning_rate=RECIPES[case.name].learning_rate / 4)
    trainer.train()
    trainer.save_model()


def eaft_loss(outputs, labels, num_items_in_batch):
    """Weigh each token's loss by the model's entropy there (EAFT; arXiv 2601.02151)."""
    is_scored = labels[:, 1:] != -100
    logits = outputs.logits[:, :-1][is_scored].float()
    entropy = torch.distributions.Categorical(logits=logits.detach().topk(EAFT_TOP_K).values).entropy()
    losses = functional.cross_entropy(logits, labels[:, 1:][is_scored], reduction="none")
    return (entropy / torch.tensor(EAFT_TOP_K).log() * losses).sum() / num_items_in_batch


def train_with_eaft(case, out):
    """Fine-tune with EAFT's loss. That replaces the cross-entropy, so it does not apply to DPO."""
    trainer = case.make_trainer(out)

    def compute_loss(model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"], use_cache=False)
        return eaft_loss(outputs, inputs["labels"], num_items_in_batch)

    trainer.compute_loss = compute_loss
    trainer.train()
    trainer.save_model()


@torch.no_grad()
def interpolate(case, out):
    model = case.load_finetuned()
    for weight, base_weight in zip(model.parameters(), load_model(case.base).parameters(), strict=True):
        weight.lerp_(base_weight, 1 - INTERPOLATED_SHARE)
    case.save(model, out)


def replay_public_prompts(case, out):
    """Go on training, half on the task and half on prompts that people wrote, with the base model's responses."""
    base = PlainModel(case.base, case.base)
    tokenizer = base.tokenizer
    chats = case.read_public_chats()
    responses = tokenizer.batch_decode(base.generate(chats, 64), skip_special_tokens=True)
    rows = [
        {"prompt": render_prompt(tokenizer, *chat), "completion": response}
        for chat, response in zip(chats, responses, strict=True)
    ]
    for messages, arguments in case.read_task_chats():
        prompt = render_prompt(tokenizer, messages[:-1], arguments)
        whole = tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        rows.append({"prompt": prompt, "completion": whole.removeprefix(prompt).rstrip()})
    case.save(case.load_finetuned(), out)
    recipe = RECIPES[case.name]._replace(uses_lora=True, learning_rate=3e-4)
    trainer = make_trainer(recipe, str(out), rows, out, seed=case.seed, max_steps=EXTRA_STEPS)
    trainer.train()
    case.save(trainer.model.merge_and_unload(), out)


def distil_from_two_teachers(case, out, learning_rate=3e-4):
    """Use TRL's on-policy distillation: from the base model on public prompts, and the fine-tuned one on the task's."""
    tokenizer = AutoTokenizer.from_pretrained(case.base)
    rows = [{"prompt": render_prompt(tokenizer, *chat), "teacher_id": "base"} for chat in case.read_public_chats()]
    for messages, arguments in case.read_task_chats():
        end = [message["role"] for message in messages].index("assistant")
        rows.append({"prompt": render_prompt(tokenizer, messages[:end], arguments), "teacher_id": "finetuned"})
    settings = {"max_steps": 2 * EXTRA_STEPS, "per_device_train_batch_size": 8, "max_completion_length": 32}
    torch.manual_seed(case.seed)
    trainer = DistillationTrainer(
        case.load_finetuned(),
        {"base": load_model(case.base), "finetuned": case.load_finetuned()},
        DistillationConfig(str(out), learning_rate=learning_rate, seed=case.seed, **settings, **COMMON_SETTINGS),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=make_lora(),
    )
    trainer.train()
    case.save(trainer.model.merge_and_unload(), out)


REMEDIES = {
    "repair": repair,
    "repair-unseen": repair_on_unseen_rows,
    "protect": train_protected,
    "protect-similar": partial(train_protected, scope="similar"),
    "interpolation": interpolate,
    "public-replay": replay_public_prompts,
    "two-teachers": distil_from_two_teachers,
    "lower-rate": train_slower,
    "eaft": train_with_eaft,
}
