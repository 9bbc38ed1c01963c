"""Merging a PEFT adapter into its base model, and checking the result against PEFT's unmerged output."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from torch import Tensor, nn

from pentimento.common import format_list
from pentimento.finetuning.models.low_rank import LowRankUpdate
from pentimento.finetuning.models.predictor import find_blocks
from pentimento.finetuning.models.tensor_files import open_safetensors

# The parts that PEFT's wrappers add to a tensor's name. Without them, it is the name in the base model.
_PEFT_NAME_PARTS = re.compile(r"^base_model\.model\.|\.base_layer|\.token_adapter")

# The values of `init_lora_weights` that leave the base weights unchanged. Others, such as PiSSA, move a part of the
# base weights into the adapter.
_BASE_PRESERVING_INITS = (True, False, "gaussian", "eva", "orthogonal")

# These initialisations change the base weights by an amount that cannot be computed again from the saved files.
_IRREPRODUCIBLE_INITS = ("pissa_niter", "corda", "lora_ga")

# One second of sound at the usual sampling rate, as a dummy input for a model that reads waveforms.
_DUMMY_AUDIO_SAMPLES = 16_000


def read_adapter_shapes(adapter: Path | None) -> dict[str, list[int]]:
    """Read the shapes of an adapter's tensors, keyed by their names without PEFT's wrappers."""
    if adapter is None:
        return {}
    shapes = {}
    with open_safetensors(adapter / "adapter_model.safetensors") as file:
        for key in list(file.keys()):
            name = _PEFT_NAME_PARTS.sub("", key)
            shapes[name] = file.get_slice(key).get_shape()
    return shapes


@torch.no_grad()
def merge_adapter(model: Any, adapter: Path, low_rank: bool) -> Any:
    """Merge an adapter into `model`, in place, and return the model without PEFT's wrappers.

    Args:
        model: The adapter's base model.
        adapter: The adapter's folder.
        low_rank: Whether the LoRA weights in the blocks stay unmerged, each as a `LowRankUpdate`. That is necessary
            if the base weights are quantised or offloaded.

    Raises:
        ValueError: If the returned model would not contain the whole adapter.
    """
    head = model.get_output_embeddings()
    embeddings = None if head is None else model.get_input_embeddings()
    was_tied = embeddings is not None and head.weight is embeddings.weight
    inputs = _make_dummy_inputs(model)

    # PEFT warns about tied weights and missing keys. Both are checked here instead.
    with warnings.catch_warnings(action="ignore"):
        with _hide_offloading(model):
            peft_model = _load_peft_model(model, adapter, low_rank)
        peft_output = peft_model.get_base_model()(**inputs)[0].float()

        if was_tied and (model.get_input_embeddings() is not embeddings or model.get_output_embeddings() is not head):
            # PEFT wrapped one of the two. Untie them, or merging into one would change the other too.
            head.weight = nn.Parameter(head.weight.clone())
        if low_rank:
            _replace_lora_layers(model)
        with _hide_offloading(model):
            merged_model = peft_model.merge_and_unload().eval()

    if was_tied:
        _retie_embeddings_if_equal(merged_model)

    merged_output = merged_model(**inputs)[0].float()
    relative_error = (merged_output - peft_output).norm() / peft_output.norm()
    tolerance = max(1e-3, 8 * torch.finfo(merged_model.dtype).eps)
    if relative_error > tolerance:
        raise ValueError(f"after its adapter is merged, the outputs differ by {relative_error:.1%} from those of PEFT.")
    return merged_model


def _load_peft_model(model: Any, adapter: Path, low_rank: bool) -> PeftModel:
    """Load an adapter onto `model`, and raise a ValueError unless all of its tensors were used."""
    config = PeftConfig.from_pretrained(str(adapter))
    if low_rank and not _can_stay_unmerged(model, adapter, config):
        raise ValueError("only plain LoRA is supported on a quantised or offloaded base, and its adapter does more.")
    _check_mergeable(config)

    peft_model = PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
    # The weights are loaded a second time, because only `load_adapter` reports the keys that did not match.
    load_result = peft_model.load_adapter(str(adapter), "default", torch_device="cpu")

    # A tied parameter is saved under only one of its names, so its other names are not really missing.
    all_names = {name for name, _ in peft_model.named_parameters(remove_duplicate=False)}
    first_names = {name for name, _ in peft_model.named_parameters()}
    tied_names = all_names - first_names
    reported_keys = [*load_result.unexpected_keys, *load_result.missing_keys]
    unmatched = [key for key in reported_keys if f"{key}.default" not in tied_names]
    if unmatched:
        raise ValueError(
            f"{len(unmatched)} tensors of its adapter and its base do not match, such as {format_list(unmatched, 2)}."
        )
    return peft_model.eval()


def _can_stay_unmerged(model: Any, adapter: Path, config: Any) -> bool:
    """Return whether all that an adapter does to frozen weights is to add plain LoRA updates."""
    if config.peft_type != "LORA":
        return False
    if config.init_lora_weights not in _BASE_PRESERVING_INITS or config.use_dora or config.bias != "none":
        return False
    if not hasattr(model, "_hf_hook"):
        return True
    # Accelerate manages the blocks' weights, so the adapter must not bring a whole layer for any of them.
    block_prefixes = tuple(f"{name}." for name in find_blocks(model))
    block_keys = [key for key in read_adapter_shapes(adapter) if key.startswith(block_prefixes)]
    return all("lora_" in key for key in block_keys)


def _check_mergeable(config: Any) -> None:
    """Raise a ValueError if the model that was trained cannot be recovered by merging the adapter."""
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError("its adapter acts through the prompt, and cannot be merged into the weights.")
    init_method = str(getattr(config, "init_lora_weights", ""))
    if init_method.startswith(_IRREPRODUCIBLE_INITS):
        raise ValueError(
            f"its adapter was initialised by {init_method}, whose change to the base weights was not saved. Give "
            "the merged model, or save the adapter with path_initial_model_for_weight_conversion."
        )


def _replace_lora_layers(model: Any) -> None:
    """Replace each of PEFT's LoRA layers in the blocks with its base layer and an equivalent `LowRankUpdate`."""
    lora_layers = {}
    for block_name, block in find_blocks(model).items():
        for name, module in block.named_modules(prefix=block_name):
            if hasattr(module, "lora_A"):
                lora_layers[name] = module

    for name, lora_layer in lora_layers.items():
        down = lora_layer.lora_A["default"].weight.T  # (in_features, rank)
        up = lora_layer.scaling["default"] * lora_layer.lora_B["default"].weight  # (out_features, rank)
        model.set_submodule(name, lora_layer.base_layer)
        LowRankUpdate.attach(lora_layer.base_layer, down, up)


def _retie_embeddings_if_equal(model: Any) -> None:
    """Tie the head to the embeddings again if merging left them equal, and record the outcome in the config."""
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    are_equal = torch.equal(embeddings.weight, head.weight)
    if are_equal:
        head.weight = embeddings.weight
    model.config.tie_word_embeddings = are_equal
    model.config.get_text_config().tie_word_embeddings = are_equal


@contextmanager
def _hide_offloading(model: Any) -> Iterator[None]:
    """Make an offloaded model look like an ordinary one, with placeholder weights that take no memory.

    Otherwise PEFT would load all the offloaded weights at once, and write them to disk again.
    """
    offload_hooks = []
    offloaded_parameters = []
    for module in model.modules():
        hook: Any = vars(module).get("_hf_hook")
        if getattr(hook, "offload", False):
            offload_hooks.append(hook)
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.is_meta:
                offloaded_parameters.append((module, name, parameter))

    device_map = vars(model).pop("hf_device_map", None)
    for module, name, parameter in offloaded_parameters:
        zero = torch.zeros((), dtype=parameter.dtype, device=model.device)
        module._parameters[name] = nn.Parameter(zero.expand(parameter.shape), requires_grad=False)
    for hook in offload_hooks:
        hook.offload = False
    try:
        yield
    finally:
        for hook in offload_hooks:
            hook.offload = True
        for module, name, parameter in offloaded_parameters:
            module._parameters[name] = parameter
        if device_map:
            model.hf_device_map = device_map


def _make_dummy_inputs(model: Any) -> dict[str, Tensor]:
    """Make a batch of one example of text, sound or an image, whichever the model reads."""
    config = model.config
    vocab_size = getattr(config.get_text_config(), "vocab_size", 1)
    # Eight tokens from across the vocabulary, without its two ends, where the special tokens usually are.
    token_ids = torch.linspace(0, vocab_size - 1, 10).long()[1:-1]
    input_ids = token_ids[None].to(model.device)

    if model.main_input_name == "input_ids":
        inputs = {"input_ids": input_ids}
    elif config.is_encoder_decoder:
        audio = torch.rand(1, *_get_audio_shape(config), dtype=model.dtype, device=model.device)
        inputs = {model.main_input_name: audio}
    else:
        pixel_values = torch.rand(1, *_get_image_shape(config), dtype=model.dtype, device=model.device)
        inputs = {"pixel_values": pixel_values}

    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = input_ids
    return inputs


def _get_audio_shape(config: Any) -> tuple[int, ...]:
    if config.model_type == "whisper":
        # Whisper takes a spectrogram of a fixed length, which its convolutions halve.
        return config.num_mel_bins, 2 * config.max_source_positions
    return (_DUMMY_AUDIO_SAMPLES,)


def _get_image_shape(config: Any) -> tuple[int, ...]:
    n_channels = getattr(config, "num_channels", 3)
    image_size = getattr(config, "image_size", 224)
    if isinstance(image_size, int):
        return n_channels, image_size, image_size
    return n_channels, *image_size
