"""Loading a checkpoint as a plain Transformers model, with any adapter merged in."""

import gc
import logging
import math
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from pentimento.common import InputError, listed
from pentimento.common.errors import is_out_of_memory
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.finetuning.models.adapters import adapter_shapes, merged
from pentimento.finetuning.models.folders import Checkpoint, read_json
from pentimento.finetuning.models.low_rank import LowRankUpdate, layer_shape
from pentimento.finetuning.models.placement import Placement, is_quantised, keep_trainable
from pentimento.finetuning.models.predictor import find_blocks
from pentimento.finetuning.models.shards import opened

_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16}
_BY_TOKEN = tuple(f"{name}.weight" for name in ("embed_tokens", "wte", "word_embeddings", "embed_in", "lm_head"))
"""PEFT saves these with an adapter if they grew."""


@contextmanager
def silence_libraries(*libraries: str) -> Iterator[None]:
    """Keep Transformers' bars and advice off the terminal. What matters in them is checked, and raised, here.

    `libraries` name other loggers to silence.
    """
    log, others = transformers.utils.logging, [logging.getLogger(name) for name in libraries]
    level, bars, levels = log.get_verbosity(), log.is_progress_bar_enabled(), [each.level for each in others]
    log.set_verbosity_error()
    log.disable_progress_bar()
    for each in others:
        each.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()
        for each, own in zip(others, levels, strict=True):
            each.setLevel(own)


@contextmanager
def as_input_error(name: object) -> Iterator[None]:
    """Whatever a library raises on a checkpoint's files is bad input. `tokenizers` raises a bare `Exception`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"{name} could not be loaded: {error!s:.600}") from error


def load_config(checkpoint: Checkpoint) -> Any:
    """Its config. An adapter may bring a vocabulary whose size the base's config does not know."""
    config = _base_config(checkpoint)
    if checkpoint.adapter and vocab_size(config):
        saved = [shape[0] for key, shape in adapter_shapes(checkpoint.adapter).items() if key.endswith(_BY_TOKEN)]
        needed = max(vocab_size(config), max(chain(*_trained_tokens(checkpoint.adapter)), default=-1) + 1)
        if not saved:
            _check_added_rows(checkpoint, config, range(vocab_size(config), needed))
        config.get_text_config().vocab_size = max(saved, default=needed)
    return config


def vocab_size(config: Any) -> int:
    """The number of embeddings; 0 if the model reads no text."""
    return getattr(config.get_text_config(), "vocab_size", 0)


def max_positions(config: Any) -> int:
    """The most tokens that a language model takes."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**20


def count_added_tokens(before: Any, after: Any) -> int:
    """From one config to the other."""
    return vocab_size(after) - vocab_size(before)


def _check_added_rows(checkpoint: Checkpoint, config: Any, added: range) -> None:
    """Refuse an adapter that adds tokens, and brings only some of their embeddings. The others were random."""
    assert checkpoint.adapter is not None
    trained = _trained_tokens(checkpoint.adapter)
    layers = 1 if getattr(config.get_text_config(), "tie_word_embeddings", True) else 2
    if added and sum(set(added) <= set(tokens) for tokens in trained) < layers:
        raise InputError(
            f"{checkpoint.name} adds {len(added):,} tokens to its base, and lacks rows of the embeddings or the head "
            "for some. Save it with save_embedding_layers=True, or give the merged model."
        )


def stored_dtypes(checkpoint: Checkpoint) -> tuple[torch.dtype, dict[str, torch.dtype]]:
    """The type that most of its weights have, which a config often misstates; and each tensor's, by its name."""
    sizes, each_own = Counter[torch.dtype](), {}
    for shard in sorted(checkpoint.folder.glob("model*.safetensors")):
        with opened(shard) as file:
            for key in file.keys():  # noqa: SIM118
                each_own[key] = _DTYPES.get(stored := file.get_slice(key).get_dtype(), torch.float32)
                sizes[each_own[key]] += math.prod(file.get_slice(key).get_shape()) * ("F" in stored)
    return max(sizes, key=sizes.__getitem__, default=torch.float32), each_own


def load_model(checkpoint: Checkpoint, loader: Any, config: Any, placement: Placement, unused: tuple[str, ...]) -> Any:
    """The model in eval mode, with no gradients asked for. Only weights that are `unused` may be left at random."""
    with silence_libraries("accelerate", "bitsandbytes"), preserve_rng_state(), as_input_error(checkpoint.name):
        torch.manual_seed(0)
        if (tokens := vocab_size(config)) != (stored := vocab_size(_base_config(checkpoint))):
            config.get_text_config().vocab_size = stored
        options: dict[str, Any] = placement.options(loader, config)
        options |= {"use_safetensors": True, "trust_remote_code": False}
        if placement.room:  # For the weights that loading converts.
            options["offload_folder"] = tempfile.mkdtemp(prefix="pentimento-")
        model, found = loader.from_pretrained(
            checkpoint.folder, config=config, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
        if placement.room:
            weakref.finalize(model, shutil.rmtree, options["offload_folder"], ignore_errors=True)
        keep_trainable(model)
        unfilled = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
        if tokens != stored:
            model.resize_token_embeddings(tokens)
        if checkpoint.adapter:
            brought = tuple(adapter_shapes(checkpoint.adapter))
            model = merged(model, checkpoint.adapter, placement.low_rank)
            unfilled = {key for key in unfilled if not any(each.endswith(key) for each in brought)}
    if unfilled := {key for key in unfilled if not key.startswith(unused)}:
        raise InputError(f"{checkpoint.name} has no weights of the right shape for {listed(sorted(unfilled), 4)}.")
    if placement.low_rank:
        for layer in [each for block in find_blocks(model).values() for each in block.modules()]:
            if (type(layer) in (nn.Linear, Conv1D) or is_quantised(layer)) and not hasattr(layer, "update"):
                LowRankUpdate.attach(layer, *(torch.zeros(each, 0, device=model.device) for each in layer_shape(layer)))
    return (model if "device_map" in options else model.to(placement.device)).requires_grad_(False).eval()


def release_model(*cached: Any) -> None:
    """Free the model that some cached functions hold, before the next is loaded. Modules refer to others in cycles."""
    for function in cached:
        function.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


def untie(model: Any) -> None:
    """Give the head its own copy of the embeddings."""
    head = model.get_output_embeddings()
    if head is not None and head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _base_config(checkpoint: Checkpoint) -> Any:
    with as_input_error(checkpoint.name):
        return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


def _trained_tokens(adapter: Path) -> list[list[int]]:
    """List, for each layer, the tokens whose rows an adapter has trained. PEFT takes one list, or several."""
    given = read_json(adapter / "adapter_config.json").get("trainable_token_indices") or []
    return list(given.values()) if isinstance(given, dict) else [given]
