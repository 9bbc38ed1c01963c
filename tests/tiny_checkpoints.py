"""Tiny Transformers models, trained in a second or two on made-up languages.

They come out the same on every processor, so that tests can ask much of them. In float32, each set of vector
instructions rounds in its own way, and training magnifies that until the models differ in what they have learned. So
weights are drawn and trained in float64, without dropout, and then rounded far more coarsely than processors differ.
"""

import copy
import json
from contextlib import contextmanager

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.overrides import TorchFunctionMode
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
# What training adds to a weight is rounded to a multiple of this, which removes what is left of the processor's mark.
_UPDATE_GRID = 2.0**-16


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


@contextmanager
def float64_by_default():
    """Make new tensors in float64. PyTorch's float32 random numbers depend on the processor's vector instructions."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


class _Float32AsFloat64(TorchFunctionMode):
    """A mode in which a request for float32 gives float64. Transformers casts to float32 for norms and losses."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.float:
            function = torch.Tensor.double
        args = [_widen_dtype(value) for value in args]
        kwargs = {name: _widen_dtype(value) for name, value in (kwargs or {}).items()}
        return function(*args, **kwargs)


def _widen_dtype(value):
    return torch.float64 if value is torch.float32 else value


def from_config(model_config, auto, seed=0):
    """Build a float32 model with random weights, by the name of its `Auto` class."""
    auto_class = getattr(transformers, auto)
    torch.manual_seed(seed)
    with float64_by_default():
        weights = auto_class.from_config(copy.deepcopy(model_config)).state_dict()
    model = auto_class.from_config(model_config)
    model.load_state_dict(weights)
    return model.eval()


def built(family, auto="AutoModelForCausalLM", seed=0, **changes):
    """Build a tiny model of a family, with random weights."""
    return from_config(config(family, **changes), auto, seed)


def add_lora(model, **options):
    """Wrap a model in a new LoRA adapter. `options` are those of `LoraConfig`."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    with float64_by_default():  # PEFT draws the factors, and then casts them to the model's dtype.
        return get_peft_model(model, LoraConfig(**options))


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
    """Return a copy of the model after Adam on `batch(step)`, which gives the arguments of its `forward`."""
    student = copy.deepcopy(model).double().eval()
    if hasattr(student, "set_experts_implementation"):
        student.set_experts_implementation("eager")  # The grouped kernel has no float64.
    trainable = [weight for weight in student.parameters() if weight.requires_grad]
    optimiser = torch.optim.Adam(trainable, rate, fused=True)
    for step in range(steps):
        optimiser.zero_grad()
        with float64_by_default(), _Float32AsFloat64():
            inputs = {name: _widen_tensor(value) for name, value in batch(step).items()}
            loss = student(**inputs).loss
        loss.backward()
        optimiser.step()

    result = copy.deepcopy(model).eval()
    with torch.no_grad():
        for weight, learned in zip(result.parameters(), student.parameters(), strict=True):
            update = torch.round((learned - weight) / _UPDATE_GRID) * _UPDATE_GRID
            weight.add_(update)
    return result


def _widen_tensor(value):
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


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
