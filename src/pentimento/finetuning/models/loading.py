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

from pentimento.common import InputError, format_list
from pentimento.common.errors import is_out_of_memory
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.finetuning.models.adapters import merge_adapter, read_adapter_shapes
from pentimento.finetuning.models.checkpoint import Checkpoint, read_json
from pentimento.finetuning.models.low_rank import LowRankUpdate, get_layer_shape
from pentimento.finetuning.models.placement import Placement, disable_bitsandbytes_repacking, is_quantised
from pentimento.finetuning.models.predictor import find_blocks
from pentimento.finetuning.models.tensor_files import open_safetensors

# The half-precision dtypes, by their names in a safetensors file. Every other dtype is treated as float32.
_HALF_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16}

# The weights that have one row for each token. PEFT saves them with an adapter if the vocabulary was resized.
_EMBEDDING_WEIGHT_NAMES = (
    "embed_tokens.weight",
    "wte.weight",
    "word_embeddings.weight",
    "embed_in.weight",
    "lm_head.weight",
)

# The context length of a model whose config states none. It is longer than any input.
_UNLIMITED_POSITIONS = 2**20


@contextmanager
def silence_libraries(*libraries: str) -> Iterator[None]:
    """Hide the progress bars and warnings of Transformers, and the warnings of the loggers named in `libraries`.

    The conditions that matter, such as missing weights, are checked by the callers and raised as errors.
    """
    transformers_logging = transformers.utils.logging
    original_verbosity = transformers_logging.get_verbosity()
    had_progress_bars = transformers_logging.is_progress_bar_enabled()
    original_levels = {name: logging.getLogger(name).level for name in libraries}

    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    for name in libraries:
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        yield
    finally:
        transformers_logging.set_verbosity(original_verbosity)
        if had_progress_bars:
            transformers_logging.enable_progress_bar()
        for name, level in original_levels.items():
            logging.getLogger(name).setLevel(level)


@contextmanager
def as_input_error(name: object) -> Iterator[None]:
    """Turn any error that a library raises while it loads `name` into an `InputError`, unless memory ran out."""
    try:
        yield
    except Exception as error:  # Nothing narrower will do, since `tokenizers` raises a bare `Exception`.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"{name} could not be loaded: {error!s:.600}") from error


def get_vocab_size(config: Any) -> int:
    """Return the number of token embeddings, which is 0 if the model reads no text."""
    return getattr(config.get_text_config(), "vocab_size", 0)


def get_max_positions(config: Any) -> int:
    """Return a language model's context length, in tokens."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED_POSITIONS


def get_short_rope_length(config: Any) -> int:
    """Return the length up to which LongRoPE, as in Phi-3, uses its short factors. It goes by a batch's longest row."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if parameters.get("rope_type") != "longrope":
        return _UNLIMITED_POSITIONS
    return parameters["original_max_position_embeddings"]


def count_added_tokens(base_config: Any, finetuned_config: Any) -> int:
    """Count the rows that fine-tuning added to the token embeddings."""
    return get_vocab_size(finetuned_config) - get_vocab_size(base_config)


def load_config(checkpoint: Checkpoint) -> Any:
    """Load a checkpoint's config, with the vocabulary size that the model has once any adapter is merged."""
    config = _load_stored_config(checkpoint)
    if checkpoint.adapter and get_vocab_size(config):
        config.get_text_config().vocab_size = _infer_adapter_vocab_size(checkpoint, config)
    return config


def _load_stored_config(checkpoint: Checkpoint) -> Any:
    """Load the config of the full weights, ignoring any adapter."""
    with as_input_error(checkpoint.name):
        return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


def _infer_adapter_vocab_size(checkpoint: Checkpoint, base_config: Any) -> int:
    """Infer the size of the vocabulary that an adapter was trained with, which its base's config does not know."""
    assert checkpoint.adapter is not None
    shapes = read_adapter_shapes(checkpoint.adapter)
    saved_sizes = [shape[0] for key, shape in shapes.items() if key.endswith(_EMBEDDING_WEIGHT_NAMES)]
    if saved_sizes:
        return max(saved_sizes)

    # Without whole embeddings, the adapter can add tokens only through PEFT's `trainable_token_indices`.
    trained_ids_by_layer = _read_trainable_token_indices(checkpoint.adapter)
    highest_trained_id = max(chain.from_iterable(trained_ids_by_layer), default=-1)
    base_size = get_vocab_size(base_config)
    added_ids = set(range(base_size, highest_trained_id + 1))

    # Any added row that was not trained had random values, which were not saved.
    is_tied = getattr(base_config.get_text_config(), "tie_word_embeddings", True)
    n_embedding_layers = 1 if is_tied else 2
    n_complete_layers = sum(added_ids.issubset(trained_ids) for trained_ids in trained_ids_by_layer)
    if added_ids and n_complete_layers < n_embedding_layers:
        raise InputError(
            f"{checkpoint.name} adds {len(added_ids):,} tokens to its base, and lacks rows of the embeddings or the "
            "head for some. Save it with save_embedding_layers=True, or give the merged model."
        )
    return base_size + len(added_ids)


def _read_trainable_token_indices(adapter: Path) -> list[list[int]]:
    """List, for each layer, the tokens whose rows an adapter has trained."""
    indices = read_json(adapter / "adapter_config.json").get("trainable_token_indices") or []
    # PEFT accepts one list for the input embeddings, or a dictionary with a list for each layer.
    if isinstance(indices, dict):
        return list(indices.values())
    return [indices]


def read_stored_dtypes(checkpoint: Checkpoint) -> tuple[torch.dtype, dict[str, torch.dtype]]:
    """Read the dtypes from a checkpoint's weight files, because a config often misstates them.

    Returns:
        The dtype that most of the floating-point weights have, and the dtype of each tensor by name.
    """
    dtypes_by_name = {}
    n_weights_by_dtype: Counter[torch.dtype] = Counter()
    for shard in sorted(checkpoint.folder.glob("model*.safetensors")):
        with open_safetensors(shard) as file:
            for name in list(file.keys()):
                header = file.get_slice(name)
                dtype_name = header.get_dtype()
                dtype = _HALF_DTYPES.get(dtype_name, torch.float32)
                dtypes_by_name[name] = dtype
                if dtype_name.startswith(("F", "BF")):
                    n_weights_by_dtype[dtype] += math.prod(header.get_shape())
    main_dtype = max(n_weights_by_dtype, key=lambda dtype: n_weights_by_dtype[dtype], default=torch.float32)
    return main_dtype, dtypes_by_name


def load_model(checkpoint: Checkpoint, loader: Any, config: Any, placement: Placement, unused: tuple[str, ...]) -> Any:
    """Load a frozen model in eval mode, with any adapter merged in.

    Args:
        checkpoint: The checkpoint to load.
        loader: The Transformers class, or Auto class, to load it with.
        config: The result of `load_config`. The model keeps this object, and changes it.
        placement: The device, the dtype, and any quantisation or offloading.
        unused: Prefixes of the weights that may stay randomly initialised. Any other missing weight is an error.
    """
    with silence_libraries("accelerate", "bitsandbytes"), preserve_rng_state(), as_input_error(checkpoint.name):
        torch.manual_seed(0)  # Weights that the checkpoint lacks get the same values each time.

        # An adapter may resize the vocabulary, but the base weights must first be loaded in their stored shape.
        final_vocab_size = get_vocab_size(config)
        stored_vocab_size = get_vocab_size(_load_stored_config(checkpoint))
        is_resized = final_vocab_size != stored_vocab_size
        if is_resized:
            config.get_text_config().vocab_size = stored_vocab_size
        options = placement.make_loading_kwargs(loader, config)
        model, missing_keys = _load_pretrained(
            checkpoint.folder, loader, config, options, offload=bool(placement.max_memory)
        )
        disable_bitsandbytes_repacking(model)
        if is_resized:
            model.resize_token_embeddings(final_vocab_size)

        if checkpoint.adapter:
            model = merge_adapter(model, checkpoint.adapter, placement.keep_lora_unmerged)
            # The adapter may supply weights that its base lacks, such as a classifier's head.
            for adapter_key in read_adapter_shapes(checkpoint.adapter):
                missing_keys = {key for key in missing_keys if not adapter_key.endswith(key)}

    required_keys = sorted(key for key in missing_keys if not key.startswith(unused))
    if required_keys:
        raise InputError(f"{checkpoint.name} has no weights of the right shape for {format_list(required_keys, 4)}.")
    if placement.keep_lora_unmerged:
        _attach_empty_updates(model)
    if "device_map" not in options:
        model = model.to(placement.device)
    return model.requires_grad_(False).eval()


def _load_pretrained(
    folder: Path, loader: Any, config: Any, options: dict[str, Any], *, offload: bool
) -> tuple[Any, set[str]]:
    """Call `from_pretrained`, and return the model with the names of its missing or wrongly shaped weights."""
    if offload:
        # Weights that Transformers converts on loading cannot be read from the checkpoint, and are written here.
        options = {**options, "offload_folder": tempfile.mkdtemp(prefix="pentimento-")}
    model, loading_info = loader.from_pretrained(
        folder,
        config=config,
        use_safetensors=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **options,
    )
    if offload:
        weakref.finalize(model, shutil.rmtree, options["offload_folder"], ignore_errors=True)
    mismatched_keys = {key for key, *_shapes in loading_info["mismatched_keys"]}
    return model, mismatched_keys.union(loading_info["missing_keys"])


def _attach_empty_updates(model: Any) -> None:
    """Attach an update of rank 0 to each linear layer in the blocks that has no `LowRankUpdate` yet.

    The base model and the fine-tuned model then have the same tensors, whichever layers the adapter targets.
    """
    for block in find_blocks(model).values():
        for layer in list(block.modules()):
            is_linear = type(layer) in (nn.Linear, Conv1D) or is_quantised(layer)
            if is_linear and not hasattr(layer, "update"):
                in_features, out_features = get_layer_shape(layer)
                down = torch.zeros(in_features, 0, device=model.device)
                up = torch.zeros(out_features, 0, device=model.device)
                LowRankUpdate.attach(layer, down, up)


@contextmanager
def freeze_existing_objects() -> Iterator[None]:
    """Make `release_model` quick, by hiding all older objects from the garbage collector until the block ends.

    A collection would otherwise go through everything that the libraries have imported, in a third of a second.
    """
    if gc.get_freeze_count():  # The program has frozen objects itself, and they must stay frozen.
        yield
        return
    gc.collect()  # A model that the user has deleted may still hold memory.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def release_model(*cached_loaders: Any) -> None:
    """Free the models that some `functools.cache` functions hold, so that the next model fits in memory."""
    for loader in cached_loaders:
        loader.cache_clear()
    gc.collect()  # Modules refer to each other in cycles.
    torch.cuda.empty_cache()


def untie_embeddings(model: Any) -> None:
    """Give the head its own copy of the weight, if it shares that with the input embeddings."""
    head = model.get_output_embeddings()
    if head is not None and head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
