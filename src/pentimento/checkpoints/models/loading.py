"""Loading a checkpoint as a plain Transformers model, with any adapter merged in."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import nn

from pentimento.checkpoints.models.folders import Checkpoint
from pentimento.core import InputError, listed, require
from pentimento.deep.reading.state import kept_randomness

_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16}
_DTYPE_ARGUMENT = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
_BY_TOKEN = tuple(f"{name}.weight" for name in ("embed_tokens", "wte", "word_embeddings", "embed_in", "lm_head"))
"""PEFT saves these with an adapter if they grew."""


@contextmanager
def quietly() -> Iterator[None]:
    """Keep Transformers' bars and advice off the terminal. What matters in them is checked, and raised, here."""
    log = transformers.utils.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()


def load_config(checkpoint: Checkpoint) -> Any:
    """Its config. An adapter may bring a vocabulary whose size the base's config does not know."""
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    if hasattr(config, "vocab_size"):
        saved = (shape[0] for key, shape in adapter_shapes(checkpoint.adapter).items() if key.endswith(_BY_TOKEN))
        config.vocab_size = max(saved, default=config.vocab_size)
    return config


def added_tokens(before: Any, after: Any) -> int:
    """From one config to the other."""
    return getattr(after, "vocab_size", 0) - getattr(before, "vocab_size", 0)


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type of its largest tensor in the first shard, which a config often misstates."""
    with opened(min(checkpoint.folder.glob("model*.safetensors"), default=checkpoint.folder)) as file:
        largest = max(map(file.get_slice, file.keys()), key=lambda each: torch.Size(each.get_shape()).numel())
        return _DTYPES.get(largest.get_dtype(), torch.float32)


def load_model(
    checkpoint: Checkpoint, auto_class: str, config: Any, dtype: torch.dtype, unused: tuple[str, ...]
) -> Any:
    """The model in eval mode, with no gradients asked for. Only weights that are `unused` may be left at random."""
    with quietly(), kept_randomness():
        try:
            model, found = getattr(transformers, auto_class).from_pretrained(
                checkpoint.folder,
                config=config,
                use_safetensors=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **{_DTYPE_ARGUMENT: dtype},
            )
            unfilled = {*found["missing_keys"], *(k if isinstance(k, str) else k[0] for k in found["mismatched_keys"])}
            if checkpoint.adapter:
                model = _merged(model, checkpoint.adapter)
                brought = tuple(adapter_shapes(checkpoint.adapter))
                unfilled = {key for key in unfilled if not any(each.endswith(key) for each in brought)}
        except (SafetensorError, ValueError, RuntimeError) as error:
            raise InputError(f"{checkpoint.name} could not be loaded: {error!s:.600}") from error
    if unfilled := {key for key in unfilled if not key.startswith(unused)}:
        raise InputError(f"{checkpoint.name} has no weights of the right shape for {listed(sorted(unfilled), 4)}.")
    return model.requires_grad_(False).eval()


def release(*cached: Any) -> None:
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
        model.config.tie_word_embeddings = False


def _merged(model: Any, adapter: Path) -> Any:
    require("peft", "transformers")
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(str(adapter))
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError("its adapter acts through the prompt, and cannot be merged into the weights.")
    shapes = adapter_shapes(adapter)
    if model.can_generate():
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        names = [name for name, module in model.named_modules() if module in ends]
        changed = [key for key in shapes if key.startswith(tuple(f"{name}." for name in names))]
        whole = getattr(config, "modules_to_save", None) or ()
        if any("lora_" in key for key in changed) or any(name.endswith(tuple(whole)) for name in names):
            untie(model)  # Otherwise a merge into one end would change the other too.
    tuned = PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
    plain = tuned.merge_and_unload()
    if plain.can_generate():
        head = plain.get_output_embeddings().weight
        plain.config.tie_word_embeddings = head is plain.get_input_embeddings().weight
    return plain


def adapter_shapes(adapter: Path | None) -> dict[str, list[int]]:
    """By the names that the tensors have in the base model."""
    if adapter is None:
        return {}
    with opened(adapter / "adapter_model.safetensors") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    return {key.removeprefix("base_model.model.").replace(".base_layer", ""): each for key, each in shapes.items()}


def opened(path: Path) -> Any:
    """A safetensors file."""
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a readable safetensors file: {error}") from error
