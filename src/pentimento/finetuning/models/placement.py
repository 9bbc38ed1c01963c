"""Where a model's weights are loaded and in what form, including quantisation and offloading by Accelerate."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import infer_auto_device_map
from accelerate.utils import compute_module_sizes, convert_file_size_to_int
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from pentimento.common import InputError, require
from pentimento.finetuning.models.arguments import BITSANDBYTES_OPTIONS, split_max_memory
from pentimento.finetuning.models.predictor import find_blocks


@dataclass(frozen=True)
class Placement:
    """The options with which both the base model and the fine-tuned model are loaded."""

    device: str
    dtype: torch.dtype
    # The bytes that weights may take on each device, with the main device first. Blocks that do not fit stay on disk.
    max_memory: Mapping[int | str, int] | None = None
    # How bitsandbytes is to quantise weights that were saved unquantised: "nf4", "fp4" or "int8".
    quantise: str | None = None
    # Whether LoRA updates in the blocks stay unmerged, because the weights there are quantised or offloaded.
    keep_lora_unmerged: bool = False

    def make_loading_kwargs(self, loader: Any, config: Any) -> dict[str, Any]:
        """Build the keyword arguments for `loader.from_pretrained`."""
        options: dict[str, Any] = {"dtype": self.dtype}
        if self.quantise or getattr(config, "quantization_config", None):
            require("bitsandbytes", "qlora")
            options["device_map"] = {"": self.device}
        if self.quantise:
            options["quantization_config"] = BitsAndBytesConfig(
                **BITSANDBYTES_OPTIONS[self.quantise], bnb_4bit_compute_dtype=self.dtype
            )
        if self.max_memory:
            empty_model = build_empty_model(loader, config, self.dtype)
            options["device_map"] = _infer_device_map(empty_model, self.max_memory)
        return options


def _infer_device_map(model: Any, max_memory: Mapping[int | str, int]) -> dict[str, int | str]:
    """Distribute the blocks over the devices and the disk.

    Everything else goes on the main device, because the head is also used outside of the model's forward pass.
    """
    blocks = find_blocks(model)
    block_list = nn.ModuleList(blocks.values())
    main_device = next(iter(max_memory))
    bytes_outside_blocks = compute_module_sizes(model)[""] - compute_module_sizes(block_list)[""]
    if bytes_outside_blocks > max_memory[main_device]:
        raise InputError(
            f"--max-memory is too small: the weights outside the blocks take {bytes_outside_blocks / 1e6:,.0f} MB."
        )

    memory_for_blocks: dict[int | str, int] = {"cpu": 0, **max_memory}
    memory_for_blocks[main_device] -= bytes_outside_blocks
    block_classes = list({type(block).__name__ for block in block_list})
    block_devices = infer_auto_device_map(
        block_list, max_memory=memory_for_blocks, no_split_module_classes=block_classes, clean_result=False
    )

    device_map = dict.fromkeys(_iter_names_outside_blocks(model, "", blocks), main_device)
    default_device = block_devices.get("", "disk")  # The key "" stands for the whole list.
    for index, block_name in enumerate(blocks):
        device_map[block_name] = block_devices.get(str(index), default_device)
    return device_map


def _iter_names_outside_blocks(module: nn.Module, prefix: str, blocks: Mapping[str, nn.Module]) -> Iterator[str]:
    """Yield the names of the tensors and the largest submodules that together cover everything but the blocks."""
    for tensor_name in (*module._parameters, *module._buffers):
        yield prefix + tensor_name
    for child_name, child in module.named_children():
        full_name = prefix + child_name
        contains_blocks = any(block_name.startswith(f"{full_name}.") for block_name in blocks)
        if contains_blocks:
            yield from _iter_names_outside_blocks(child, f"{full_name}.", blocks)
        elif full_name not in blocks:
            yield full_name


def build_empty_model(loader: Any, config: Any, dtype: torch.dtype) -> Any:
    """Build a model on the meta device, where its weights take no memory."""
    # Model classes have `_from_config`, and Auto classes have `from_config`.
    from_config = loader._from_config if hasattr(loader, "_from_config") else loader.from_config
    with torch.device("meta"):
        return from_config(config, dtype=dtype)


def parse_max_memory(max_memory: Any, device: str) -> dict[int | str, int] | None:
    """Parse the user's `max_memory` option.

    Args:
        max_memory: One size, which applies to `device`; or several, as "0=20GB,cpu=60GB" or as a dictionary.
        device: The main device.

    Returns:
        The limit in bytes for each GPU index and for "cpu", with the main device first and any other GPUs next.
    """
    if max_memory is None:
        return None
    torch_device = torch.device(device)
    main_device: int | str = "cpu"
    if torch_device.type != "cpu":
        main_device = torch_device.index or 0

    limits: dict[int | str, int] = {}
    for limited_device, size in split_max_memory(max_memory):
        n_bytes = int(size) if size.isdecimal() else convert_file_size_to_int(size)
        limits[main_device if limited_device is None else limited_device] = n_bytes

    gpu_indices = [key for key in limits if isinstance(key, int)]
    names_unusable_gpu = any(main_device == "cpu" or index >= torch.cuda.device_count() for index in gpu_indices)
    if main_device not in limits or names_unusable_gpu:
        raise InputError(f"--max-memory must have a size for the device {device}, and name only devices that are used.")

    other_devices = sorted(limits.keys() - {main_device}, key=str)  # Digits sort before "cpu".
    return {key: limits[key] for key in (main_device, *other_devices)}


def is_quantised(layer: nn.Module) -> bool:
    """Return whether a module is one of the quantised layers of bitsandbytes."""
    return type(layer).__module__.startswith("bitsandbytes")


def disable_bitsandbytes_repacking(model: Any) -> None:
    """Stop bitsandbytes from repacking quantised weights.

    On some CPUs it repacks a layer that runs in eval mode, after which the gradients through that layer are wrong.
    """
    for module in model.modules():
        if is_quantised(module):
            module.support_avx512bf16_for_cpu = False


def is_float_weight(model: Any, name: str, entry: Any) -> bool:
    """Return whether a `state_dict` entry is a floating-point tensor that is no part of a quantised weight."""
    module_name, _, tensor_name = name.rpartition(".")
    if ".weight." in name:
        # bitsandbytes stores its quantisation state under names such as `q_proj.weight.absmax`.
        module_name = module_name.partition(".weight")[0]
    module = model.get_submodule(module_name)
    if not isinstance(entry, Tensor) or not entry.is_floating_point():
        return False
    return tensor_name == "bias" or not is_quantised(module)


def materialise_tensor(model: Any, name: str, tensor: Tensor) -> Tensor:
    """Return the values of one of the model's tensors, reading them from disk or the CPU if it is offloaded."""
    if not tensor.is_meta:
        return tensor
    hook, key = _find_offload_hook(model, name)
    return hook.weights_map[key].to(tensor.dtype)


def set_offloaded_source(model: Any, name: str, fetch: Callable[[], Tensor]) -> None:
    """Make Accelerate call `fetch` each time that it needs the values of an offloaded tensor."""
    hook, key = _find_offload_hook(model, name)
    if not isinstance(hook.weights_map, _LazyWeightsMap):
        hook.weights_map = _LazyWeightsMap({}, hook.weights_map)
    hook.weights_map[key] = fetch


class _LazyWeightsMap(ChainMap[str, Any]):
    """An overlay on Accelerate's map of offloaded weights, whose entries may be functions that return the tensor."""

    def __getitem__(self, key: str) -> Tensor:
        entry = super().__getitem__(key)
        return entry() if callable(entry) else entry


def _find_offload_hook(model: Any, name: str) -> tuple[Any, str]:
    """Return the Accelerate hook that loads an offloaded tensor, and the tensor's key in that hook's weights map."""
    module_name, _, key = name.rpartition(".")
    return model.get_submodule(module_name)._hf_hook, key
