"""Merging a PEFT adapter into its base, held against what PEFT computes before the merge."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from torch import Tensor, nn

from pentimento.common import listed
from pentimento.finetuning.models.low_rank import LowRankUpdate
from pentimento.finetuning.models.predictor import find_blocks
from pentimento.finetuning.models.shards import opened

_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer|\.token_adapter")
ADDED = (True, False, "gaussian", "eva", "orthogonal")
"""Ways to begin LoRA that leave the base as it is. Others, such as PiSSA, move a part of it into the adapter."""
_UNREPEATABLE = ("pissa_niter", "corda", "lora_ga")
"""Ways to start an adapter that change the base's weights, by an amount that cannot be worked out again."""


def adapter_shapes(adapter: Path | None) -> dict[str, list[int]]:
    """By the names that the tensors have in the base model."""
    if adapter is None:
        return {}
    with opened(adapter / "adapter_model.safetensors") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    return {_WRAPPERS.sub("", key): each for key, each in shapes.items()}


@torch.no_grad()
def merged(model: Any, adapter: Path, low_rank: bool) -> Any:
    """Raises a ValueError unless all of the adapter is in the plain model that is returned.

    If `low_rank`, what it adds to the blocks' linear layers stays beside them.
    """
    head = model.get_output_embeddings()
    embeddings = None if head is None else model.get_input_embeddings()
    tied = embeddings is not None and head.weight is embeddings.weight
    inputs = _some_inputs(model)
    with warnings.catch_warnings(action="ignore"):  # What matters in them is checked here.
        with _as_if_whole(model):
            tuned = _wrapped(model, adapter, low_rank)
        theirs = tuned.get_base_model()(**inputs)[0].float()
        if tied and (embeddings, head) != (model.get_input_embeddings(), model.get_output_embeddings()):
            head.weight = nn.Parameter(head.weight.clone())  # Or a merge into one end would change the other too.
        if low_rank:
            _set_beside(model)
        with _as_if_whole(model):
            plain = tuned.merge_and_unload().eval()
    if tied:
        embeddings, head = plain.get_input_embeddings(), plain.get_output_embeddings()
        if same := torch.equal(embeddings.weight, head.weight):
            head.weight = embeddings.weight
        plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = same
    gap = (plain(**inputs)[0].float() - theirs).norm() / theirs.norm()
    if gap > max(1e-3, 8 * torch.finfo(plain.dtype).eps):
        raise ValueError(f"merged into the weights, its adapter's outputs differ by {gap:.1%} from those of PEFT.")
    return plain


def _set_beside(model: Any) -> None:
    for name, layer in [(f"{at}.{n}", e) for at, block in find_blocks(model).items() for n, e in block.named_modules()]:
        if hasattr(layer, "lora_A"):
            down, up = (each["default"].weight for each in (layer.lora_A, layer.lora_B))
            model.set_submodule(name, layer.base_layer)
            LowRankUpdate.attach(layer.base_layer, down.T, layer.scaling["default"] * up)


@contextmanager
def _as_if_whole(model: Any) -> Iterator[None]:
    """PEFT would fetch all offloaded weights at once, and write them anew. It sees stand-ins that take no memory."""
    hooks = [each._hf_hook for each in model.modules() if getattr(vars(each).get("_hf_hook"), "offload", False)]
    places = vars(model).pop("hf_device_map", None)
    absent = [(e._parameters, key, p) for e in model.modules() for key, p in e._parameters.items() if _is_absent(p)]
    for owner, key, each in absent:
        owner[key] = nn.Parameter(torch.zeros((), dtype=each.dtype, device=model.device).expand(each.shape), False)
    for hook in hooks:
        hook.offload = False
    yield
    for hook in hooks:
        hook.offload = True
    for owner, key, each in absent:
        owner[key] = each
    vars(model).update({"hf_device_map": places} if places else {})


def _is_absent(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.is_meta


def _wrapped(model: Any, adapter: Path, low_rank: bool) -> PeftModel:
    config = PeftConfig.from_pretrained(str(adapter))
    plain = config.peft_type == "LORA" and config.init_lora_weights in ADDED and not config.use_dora
    hooked = tuple(f"{name}." for name in find_blocks(model) if hasattr(model, "_hf_hook"))
    whole = any(key.startswith(hooked) and "lora_" not in key for key in adapter_shapes(adapter))
    if low_rank and (whole or not plain or config.bias != "none"):
        raise ValueError("on a quantised or offloaded base only plain LoRA is read, and its adapter does more.")
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError("its adapter acts through the prompt, and cannot be merged into the weights.")
    if (start := str(getattr(config, "init_lora_weights", ""))).startswith(_UNREPEATABLE):
        raise ValueError(
            f"its adapter began as {start}, which changed the base's weights in a way that was not saved. Give the "
            "merged model, or save the adapter with path_initial_model_for_weight_conversion."
        )
    tuned = PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
    found = tuned.load_adapter(str(adapter), "default", torch_device="cpu")  # Only this call says what did not fit.
    twins = dict(tuned.named_parameters(remove_duplicate=False)).keys() - dict(tuned.named_parameters())
    if unfit := [key for key in (*found.unexpected_keys, *found.missing_keys) if f"{key}.default" not in twins]:
        raise ValueError(f"{len(unfit)} tensors of its adapter and its base do not match, such as {listed(unfit, 2)}.")
    return tuned.eval()


def _some_inputs(model: Any) -> dict[str, Tensor]:
    ids = torch.linspace(0, getattr(model.config.get_text_config(), "vocab_size", 1) - 1, 10).long()[None, 1:-1]
    config, ids = model.config, ids.to(model.device)
    begun = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    if model.main_input_name == "input_ids":
        return {"input_ids": ids} | begun
    if begun:
        whisper = config.model_type == "whisper"
        shape = (config.num_mel_bins, 2 * config.max_source_positions) if whisper else (16_000,)
        return {model.main_input_name: torch.rand(1, *shape, dtype=model.dtype, device=model.device)} | begun
    size, channels = getattr(model.config, "image_size", 224), getattr(model.config, "num_channels", 3)
    shape = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.rand(1, channels, *shape, dtype=model.dtype, device=model.device)}
