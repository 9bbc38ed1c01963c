"""Temporary hooks that observe or change a model's forward pass, and leave the model as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

# The errors that a model may raise when it is called in a way that it does not support.
MODEL_ERRORS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


@contextmanager
def forward_pre_hooks(modules: list[Any], hook: Callable[[nn.Module, tuple[Any, ...]], None]) -> Iterator[None]:
    """Call `hook(module, args)` before the forward pass of each of the modules."""
    handles = [module.register_forward_pre_hook(hook) for module in modules]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


@contextmanager
def replace_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Temporarily replace the `forward` method of each module with the given function."""
    # Accelerate's hooks also override `forward` on the instance, so an earlier override must be restored.
    earlier_overrides = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, earlier_override in earlier_overrides.items():
            if earlier_override is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = earlier_override


class _StopForward(Exception):
    """A signal that ends a forward pass early."""


def capture_arguments(module: nn.Module, call: Callable[[], object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Run `call` until it reaches `module`, and return that module's `args` and `kwargs` without running it."""
    captured = []

    def capture_and_stop(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        captured.append((args, kwargs))
        raise _StopForward

    with module.register_forward_pre_hook(capture_and_stop, with_kwargs=True), suppress(_StopForward):
        call()
    return captured[0]
