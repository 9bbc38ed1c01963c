"""Which device to compute on."""

import torch

from pentimento.common import InputError


def resolve_device(device: str | None) -> str:
    """Return the requested device, once it is known to work; by default a GPU if there is one."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Device '{device}' cannot be used: {str(error).splitlines()[0]}") from error
    return device


def to_float64(values: torch.Tensor) -> torch.Tensor:
    """Convert a tensor to float64; on the CPU if need be, since Apple's GPUs lack that type."""
    return (values.cpu() if values.is_mps else values).double()
