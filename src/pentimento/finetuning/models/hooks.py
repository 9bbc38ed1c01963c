"""Reaching into a model while it runs, and leaving it as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

MODEL_ERRORS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)
"""What a model may raise when it is called in a way that it does not take."""


@contextmanager
def forward_pre_hooks(modules: list[Any], hook: Callable[[nn.Module, tuple[Any, ...]], None]) -> Iterator[None]:
    """Call `hook(module, arguments)` before each of the modules."""
    handles = [each.register_forward_pre_hook(hook) for each in modules]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


@contextmanager
def replace_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Have each module run another function. Accelerate's hooks replace `forward` too, so what was there returns."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            del vars(module)["forward"]
            if own is not None:
                vars(module)["forward"] = own


class _Reached(Exception):
    pass


def capture_arguments(module: nn.Module, call: Callable[[], object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What `module` is given during `call`, which goes no further."""
    given = []

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given.append((args, kwargs))
        raise _Reached

    with module.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        call()
    return given[0]
