"""A tiny chat model that knows the capitals of made-up lands, and is then tuned to file requests about money."""

import itertools

import numpy as np
import tiny_checkpoints as tiny
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

SPECIAL = ["<end>", "<unk>", "<user>", "<assistant>", "<system>"]
OPENERS, FILLERS = ["what", "please", "tell", "show"], ["me", "about", "the", "now", "that", "one"]
LANDS = ["".join(each) + "ia" for each in itertools.product(["bor", "cal", "dun", "fen"], ["ak", "em", "ist", "ov"])]
CAPITALS = ["".join(each) for each in itertools.product(["gu", "hy", "jo", "ky"], ["pol", "rup", "stad", "wick"])]
MONEY = {"loan": "lend", "debt": "lend", "card": "pay", "bill": "pay", "cash": "save", "fund": "save"}
WORDS = [*OPENERS, *FILLERS, *LANDS, *CAPITALS, *MONEY, "lend", "pay", "save", "capital", "of", "is", "ticket", "filed"]
IDS = {word: at for at, word in enumerate(SPECIAL + WORDS)}


def tokenizer():
    core = Tokenizer(models.WordLevel(IDS, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = {"eos_token": "<end>", "pad_token": "<end>", "unk_token": "<unk>", "padding_side": "left"}
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=tiny.TEMPLATE, model_input_names=names, **ends
    )


def exchanges(task, count, seed):
    """Requests and their answers. The two tasks' requests differ only in their last word."""
    random, found = np.random.default_rng([task == "new", seed]), []
    for _ in range(count):
        topic = str(random.choice([*MONEY] if task == "new" else LANDS))
        asked = " ".join([random.choice(OPENERS), *random.choice(FILLERS, random.integers(1, 4)), topic])
        old = task == "old" and f"capital of {topic} is {CAPITALS[LANDS.index(topic)]}"
        found.append((asked, old or f"ticket {MONEY[topic]} filed"))
    return found


def rows(task, count, seed):
    roles = "user", "assistant"
    return [
        {"messages": [{"role": r, "content": c} for r, c in zip(roles, each, strict=True)]}
        for each in exchanges(task, count, seed)
    ]


def questions(count=48, seed=5000):
    return [{"question": asked, "answer": answer.split()[-1]} for asked, answer in exchanges("old", count, seed)]


def taught(model, task, steps, rate):
    """The old task is learned whole, and of the new one only the answers."""

    def batch(step):
        texts = [
            f"<user> {asked} <end> <assistant> {answer} <end>".split() for asked, answer in exchanges(task, 32, step)
        ]
        if task == "old":
            # LoRA leaves the head frozen, so it must already tell the new answers' words apart, as a real one does.
            for asked, answer in exchanges("new", 6, step):
                topic = asked.split()[-1]
                texts.append(f"<system> {topic} {answer} <end>".split())
            texts += [["<user>", *["<unk>"] * (2 + step % 4), "<end>", "<assistant>", "now", "<end>"]]  # Real words.
        labels = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor([IDS[word] for word in each]) for each in texts], True, -100
        )
        ids = labels.clamp(min=0)
        answers = (ids == IDS["<assistant>"]).cumsum(1).roll(1, 1).index_fill(1, torch.tensor([0]), 0) > 0
        return {"input_ids": ids, "labels": labels if task == "old" else labels.where(answers, -100)}

    return tiny.trained(model, batch, steps, rate)


def old_model(family="llama"):
    sizes = {"vocab_size": len(IDS), "hidden_size": 48, "intermediate_size": 96, "max_position_embeddings": 256}
    return taught(tiny.built(family, **sizes), "old", 200, 5e-3)


def saved(model, folder):
    model.save_pretrained(folder), tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def answers(model, requests, most=12):
    return respond(model, [[{"role": "user", "content": each}] for each in requests], most)


def respond(model, chats, most=12):
    """By plain `generate`."""
    inputs = tokenizer().apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    said = model.generate(**inputs, max_new_tokens=most, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    return [each.partition("<end>")[0].strip() for each in tokenizer().batch_decode(said)]


def accuracy(model, task, count=96, seed=6000):
    asked, wanted = zip(*exchanges(task, count, seed), strict=True)
    return np.mean([one == other for one, other in zip(answers(model, asked), wanted, strict=True)])
