"""Looking at a model without changing it, or the training that follows."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy


@contextmanager
def preserve_rng_state(*generators: torch.Generator) -> Iterator[None]:
    """Restore the random state of Python, NumPy, PyTorch's devices and `generators` after the block."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        else:
            stack.callback(_rewind_cuda)
        if torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put every module in eval mode, which freezes BatchNorm, then give each its own flag back."""
    with ExitStack() as stack:
        for module in model.modules():
            _set(stack, module, "training", False)
        yield


@contextmanager
def inspection_mode(model: nn.Module) -> Iterator[None]:
    """Make the model safe to run with hooks and without gradients, and then leave it as it was.

    It runs in eval mode, uncompiled, on this process alone, and with its quantisation observers switched off.
    """
    with ExitStack() as stack, eval_mode(model), preserve_rng_state(), torch.no_grad():
        for module in model.modules():
            _keep_buffers(stack, module)
            if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
                _set(stack, module, "forward", module.module)  # Its own would wait for the other ranks.
            elif "_orig_mod" in module._modules:
                _set(stack, module, "forward", module._orig_mod)  # Compiled code skips hooks that are new to it.
            if vars(module).get("_compiled_call_impl") is not None:
                _set(stack, module, "_compiled_call_impl", None)
            observer_enabled = module._buffers.get("observer_enabled")
            if observer_enabled is not None:
                observer_enabled.data.zero_()
        if "torch._dynamo" in sys.modules:  # For compiled functions.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The fast path of nn.TransformerEncoder hands its layers nested tensors.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


def _rewind_cuda() -> None:
    """Reseed CUDA's generators. If it was started inside the block, they had drawn nothing before it."""
    if torch.cuda.is_initialized():
        for generator in torch.cuda.default_generators:
            generator.manual_seed(generator.initial_seed())


def _set(stack: ExitStack, module: nn.Module, name: str, value: object) -> None:
    """Set an attribute until the stack exits. Wrappers pass `setattr` on to what they wrap, so this goes around it."""
    attributes = vars(module)
    if name in attributes:
        stack.callback(attributes.__setitem__, name, attributes[name])
    else:
        stack.callback(attributes.pop, name, None)
    attributes[name] = value


def _keep_buffers(stack: ExitStack, module: nn.Module) -> None:
    """Restore persistent buffers on exit, since some change in eval mode too. Caches are left to their modules."""

    def restore(name: str, buffer: torch.Tensor, copy: torch.Tensor) -> None:
        module._buffers[name] = buffer
        if buffer.shape != copy.shape:
            buffer.data = copy
        elif not torch.equal(buffer, copy):
            buffer.data.copy_(copy)

    for name, buffer in module._buffers.items():
        saved = name not in module._non_persistent_buffers_set
        if saved and buffer is not None and buffer.layout == torch.strided and not (is_lazy(buffer) or buffer.is_meta):
            stack.callback(restore, name, buffer, buffer.clone())
