"""Where a model's weights are, and in what form: quantised, or offloaded by Accelerate, if it is large."""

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
from pentimento.finetuning.models.predictor import find_blocks

_QUANTISED: dict[str, dict[str, Any]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}


@dataclass(frozen=True)
class Placement:
    """How both sides are loaded.

    Attributes:
        room: By device, the bytes that weights may take. The blocks that find none stay on disk.
        quantise: How bitsandbytes is to quantise weights that were saved in full.
        low_rank: Whether an adapter stays beside the blocks' weights, since it cannot be merged into them.
    """

    device: str
    dtype: torch.dtype
    room: Mapping[int | str, int] | None = None
    quantise: str | None = None
    low_rank: bool = False

    def options(self, loader: Any, config: Any) -> dict[str, Any]:
        """For `from_pretrained`."""
        found: dict[str, Any] = {"dtype": self.dtype}
        if self.quantise or getattr(config, "quantization_config", None):
            require("bitsandbytes", "qlora")
            found["device_map"] = {"": self.device}
        if self.quantise:
            found["quantization_config"] = BitsAndBytesConfig(
                **_QUANTISED[self.quantise], bnb_4bit_compute_dtype=self.dtype
            )
        return found | ({"device_map": self._map(skeleton(loader, config, self.dtype))} if self.room else {})

    def _map(self, model: Any) -> dict[str, int | str]:
        """All but the blocks is on the first device, since the head is used outside of the model too."""
        blocks, room = find_blocks(model), dict(self.room or {})
        inner, first = nn.ModuleList(blocks.values()), next(iter(room))
        outside = compute_module_sizes(model)[""] - compute_module_sizes(inner)[""]
        if outside > room[first]:
            raise InputError(f"--max-memory is too small: what is outside the blocks takes {outside / 1e6:,.0f} MB.")
        room = {"cpu": 0} | room | {first: room[first] - outside}
        whole = [*{type(each).__name__ for each in inner}]
        places = infer_auto_device_map(inner, room, whole, clean_result=False)
        placed = {name: places.get(str(at), places.get("", "disk")) for at, name in enumerate(blocks)}
        return dict.fromkeys(_outside(model, "", blocks), first) | placed


def checked_quantise(given: object) -> str | None:
    if given is not None and given not in _QUANTISED:
        raise InputError(f"--quantise (quantise=) is nf4, fp4 or int8, and not {given!r}.")
    return None if given is None else str(given)


def room_in(given: Any, device: str) -> dict[int | str, int] | None:
    """From one size, for `device`; or from several, as "0=20GB,cpu=60GB" or in a dictionary. GPUs come first."""
    if given is None:
        return None
    own = "cpu" if (place := torch.device(device)).type == "cpu" else place.index or 0
    try:
        parts = (each.rpartition("=")[::2] for each in str(given).split(","))
        sizes = given.items() if isinstance(given, Mapping) else parts
        named = ((str(key).strip().removeprefix("cuda:"), str(size).replace(" ", "")) for key, size in sizes)
        room = {own if not k else k if k == "cpu" else int(k): convert_file_size_to_int(_bytes(s)) for k, s in named}
    except ValueError as error:
        raise InputError(f"--max-memory is {given!r}. Give a size, such as 20GB, or 0=20GB,cpu=60GB.") from error
    if own not in room or any(key != "cpu" and (own == "cpu" or int(key) >= torch.cuda.device_count()) for key in room):
        raise InputError(f"--max-memory must have a size for the device {device}, and name only devices that are used.")
    return dict(sorted(room.items(), key=lambda each: (each[0] != own, str(each[0]))))


def skeleton(loader: Any, config: Any, dtype: torch.dtype) -> Any:
    """The model without any weights."""
    with torch.device("meta"):
        return getattr(loader, "_from_config", getattr(loader, "from_config", None))(config, dtype=dtype)  # type: ignore[misc]


def is_quantised(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("bitsandbytes")


def keep_trainable(model: Any) -> None:
    """On some CPUs bitsandbytes repacks a layer that runs in eval mode, after which its gradients are wrong."""
    for each in model.modules():
        if is_quantised(each):
            each.support_avx512bf16_for_cpu = False


def is_weight(model: Any, name: str, entry: Any) -> bool:
    """Whether an entry of its `state_dict` is plain numbers, and no part of a quantised weight."""
    owner, _, key = name.rpartition(".")
    layer = model.get_submodule(owner.partition(".weight")[0] if ".weight." in name else owner)
    return isinstance(entry, Tensor) and entry.is_floating_point() and (key == "bias" or not is_quantised(layer))


def value_of(model: Any, name: str, tensor: Tensor) -> Tensor:
    """The tensor itself; or, if it is offloaded, what it stands for."""
    if not tensor.is_meta:
        return tensor
    hook, key = _hook(model, name)
    return hook.weights_map[key].to(tensor.dtype)


def redirect(model: Any, name: str, fetch: Callable[[], Tensor]) -> None:
    """Have an offloaded tensor be what `fetch` gives, each time that it is needed."""
    hook, key = _hook(model, name)
    if not isinstance(hook.weights_map, _Redirected):
        hook.weights_map = _Redirected({}, hook.weights_map)
    hook.weights_map[key] = fetch


class _Redirected(ChainMap[str, Any]):
    def __getitem__(self, key: str) -> Tensor:
        return found() if callable(found := super().__getitem__(key)) else found


def _hook(model: Any, name: str) -> tuple[Any, str]:
    owner, _, key = name.rpartition(".")
    return model.get_submodule(owner)._hf_hook, key


def _bytes(size: str) -> int | str:
    """Read a size as bytes. In lower case, Accelerate would read it as bits."""
    return int(size) if size.isdecimal() else size.upper()


def _outside(module: nn.Module, prefix: str, blocks: Mapping[str, nn.Module]) -> Iterator[str]:
    """The largest parts that hold no block."""
    yield from (prefix + name for name in (*module._parameters, *module._buffers))
    for name, each in module.named_children():
        if any(block.startswith(f"{prefix}{name}.") for block in blocks):
            yield from _outside(each, f"{prefix}{name}.", blocks)
        elif prefix + name not in blocks:
            yield prefix + name
