"""Merging a PEFT adapter into its base, held against what PEFT computes before the merge."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from torch import Tensor, nn

from pentimento.checkpoints.models.folders import opened
from pentimento.core import listed

_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer|\.token_adapter")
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
def merged(model: Any, adapter: Path) -> Any:
    """Raises a ValueError unless all of the adapter is in the plain model that is returned."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings()) if model.can_generate() else None
    tied = ends is not None and ends[1] is not None and ends[0].weight is ends[1].weight
    inputs = _some_inputs(model)
    with warnings.catch_warnings(action="ignore"):  # What matters in them is checked here.
        tuned = _wrapped(model, adapter)
        theirs = tuned.get_base_model()(**inputs)[0].float()
        if ends and tied:  # Or a merge into one end would change the other too.
            ends[1].weight = nn.Parameter(ends[1].weight.clone())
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


def _wrapped(model: Any, adapter: Path) -> PeftModel:
    config = PeftConfig.from_pretrained(str(adapter))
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
    if model.main_input_name == "input_ids":
        return {"input_ids": torch.linspace(0, model.config.get_text_config().vocab_size - 1, 10).long()[None, 1:-1]}
    size, channels = getattr(model.config, "image_size", 224), getattr(model.config, "num_channels", 3)
    shape = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.rand(1, channels, *shape, dtype=model.dtype)}
