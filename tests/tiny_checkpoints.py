"""Tiny Transformers models, trained in a second or two on made-up languages."""

import copy
import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

WORDS = [f"w{at}" for at in range(40)]
SPECIAL = ["<end>", "<unk>", "<user>", "<assistant>"]
VOCABULARY = len(SPECIAL) + len(WORDS)
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
_ENDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
_WIDTHS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


def tokenizer():
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(SPECIAL + WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = {"bos_token": "<end>", "eos_token": "<end>", "pad_token": "<end>", "unk_token": "<unk>"}
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, model_input_names=names, **ends)


def byte_tokenizer(template=None):
    """A token for each byte, which any chat template can be written in."""
    core = Tokenizer(models.BPE({c: at for at, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<pad>", "<|im_end|>"])
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **ends)


def config(family, **changes):
    """Of any family that Transformers has."""
    own = {"n_inner": 64} if family == "gpt2" else {}
    if family in ("llama", "gemma2", "qwen2", "mixtral"):
        own = {"num_key_value_heads": 1, "head_dim": 16}
    settings = _ENDS | _WIDTHS | {"max_position_embeddings": 64} | own | changes
    return transformers.AutoConfig.for_model(family, **settings)


def built(family, auto="AutoModelForCausalLM", seed=0, **changes):
    torch.manual_seed(seed)
    return getattr(transformers, auto).from_config(config(family, **changes)).eval()


def chains(language, count, seed, length=24):
    """Rows of token numbers. A language is a Markov chain that mostly keeps to its own part of the words."""
    shape, random = np.random.default_rng(language), np.random.default_rng([language, seed])
    own = np.arange(len(WORDS)) // 20 == language % 2
    odds = shape.gamma(0.15, size=(len(WORDS), len(WORDS))) * np.where(own, 1, 0.05) + 1e-4
    steps = np.cumsum(odds / odds.sum(1, keepdims=True), 1)
    rows = [random.choice(np.flatnonzero(own), count)]
    for _ in range(length - 1):
        rows.append((steps[rows[-1]] < random.random((count, 1))).sum(1).clip(max=len(WORDS) - 1))
    return torch.tensor(np.array(rows).T + len(SPECIAL))


def words(ids):
    return " ".join((SPECIAL + WORDS)[at] for at in ids)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_language(path, language, count=120, seed=1000):
    return write_rows(path, [{"text": words(row)} for row in chains(language, count, seed)])


def trained(model, batch, steps, rate):
    """A copy, after Adam on `batch(step)`."""
    model = copy.deepcopy(model).eval()
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], rate)
    for step in range(steps):
        optimiser.zero_grad()
        model(**batch(step)).loss.backward()
        optimiser.step()
    return model


def speaking(model, language, steps, rate):
    def batch(step):
        ids = torch.cat([torch.zeros(16, 1, dtype=torch.long), chains(language, 16, step)], 1)[:, step % 2 :]
        return {"input_ids": ids, "labels": ids}

    return trained(model, batch, steps, rate)


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def pooled(model, folder):
    """Saved as an embedder that takes the mean of its tokens."""
    from sentence_transformers import SentenceTransformer

    embedder = SentenceTransformer(str(saved(model, folder)), device="cpu")
    embedder[0].modality_config.pop("message", None)  # The tokenizer's chat template is for other tests.
    embedder.save(str(folder), create_model_card=False)
    return folder


def own_loss(model, file):
    """What Transformers itself says of every text in a file, in nats a token."""
    rows = [tokenizer()(json.loads(line)["text"])["input_ids"] for line in file.read_text().splitlines()]
    with torch.no_grad():
        sums = [
            model.eval()(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in (torch.tensor([r]) for r in rows)
        ]
    return sum(sums) / sum(len(row) - 1 for row in rows)


def loaded(folder, auto="AutoModelForCausalLM"):
    return getattr(transformers, auto).from_pretrained(folder).float().eval()


def labelled(task, count, seed):
    """Texts of 6 tokens in 3 classes. Each task has its own words, and most of a text's words are of its class."""
    random = np.random.default_rng([task, seed])
    labels = random.integers(3, size=count)
    hints = np.where(random.random((count, 6)) < 0.8, labels[:, None], random.integers(3, size=(count, 6)))
    return torch.tensor(len(SPECIAL) + 20 * task + 6 * hints + random.integers(6, size=(count, 6))), torch.tensor(
        labels
    )


def classifying(model, task, steps, rate):
    return trained(
        model, lambda at: dict(zip(("input_ids", "labels"), labelled(task, 32, at), strict=True)), steps, rate
    )
