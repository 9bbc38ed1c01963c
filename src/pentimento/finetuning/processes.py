"""Share a repair between the processes that `accelerate launch` starts, each of which has a whole copy of the model.

All of them run the same code, and have one cache, which only the main process writes. They split the prompts to respond
to, the batches to score, and the examples of each training step. So they agree with one process, up to rounding.

Nothing is shared outside `share_work`. A training script may well call the library in its main process alone.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from torch import nn

from pentimento.common import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Processes:
    """The processes that share the work, as one of them sees them. All must call each method, in the same order."""

    index: int = 0
    count: int = 1
    device: str | None = None

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def shard(self, offset: int = 0) -> slice:
        """Return this process's share of a list. The first item goes to the process whose index is `offset`."""
        return slice((self.index - offset) % self.count, None, self.count)

    def wait(self) -> None:
        """Return once all processes have come this far."""
        if self.count > 1:
            PartialState().wait_for_everyone()

    def run_on_main(self, compute: Callable[[], Result]) -> Result:
        """Call `compute` in the main process, and return its result or raise its `InputError` in every process."""
        return compute() if self.count == 1 else broadcast_from_main(compute, is_main=self.is_main)

    def map(self, compute: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]) -> list[Result]:
        """Have each process compute the results for its share of the items, and return all of them in order."""
        if self.count == 1:
            return list(compute(items))
        indices = range(len(items))[self.shard()]
        results = compute([items[index] for index in indices]) if indices else []
        by_index = dict(gather_object(list(zip(indices, results, strict=True))))
        return [by_index[index] for index in range(len(items))]

    def sum_in_place(self, tensor: torch.Tensor) -> None:
        """Replace each process's tensor with the sum of all of theirs."""
        if self.count > 1:
            torch.distributed.all_reduce(tensor)

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Give every process the sum of all their gradients."""
        if self.count == 1:
            return
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in parameters]
        total = nn.utils.parameters_to_vector(gradients)
        self.sum_in_place(total)
        sizes = [parameter.numel() for parameter in parameters]
        for parameter, values in zip(parameters, total.split(sizes), strict=True):
            parameter.grad = values.view_as(parameter)


_ALONE = Processes()
_current = ContextVar("processes", default=_ALONE)


def get_processes() -> Processes:
    """Return the processes that share the work now."""
    return _current.get()


@contextmanager
def share_work(device: str | None) -> Iterator[Processes]:
    """Join the other processes that the launcher started. `device` is the one that the user asked for."""
    if os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]) != os.environ["WORLD_SIZE"]:
        raise InputError("A repair is shared between the devices of one machine, and this launch has several machines.")
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"Each process takes its own device, so leave out --device {device}.")

    state = PartialState(cpu=device == "cpu" or not torch.cuda.is_available())
    own_device = "cpu" if state.device.type == "cpu" else str(state.device)
    with _use(Processes(state.process_index, state.num_processes, own_device)):
        yield get_processes()
    state.destroy_process_group()


def work_alone() -> AbstractContextManager[None]:
    """Stop sharing, for work that only the main process does."""
    return _use(_ALONE)


@contextmanager
def _use(processes: Processes) -> Iterator[None]:
    token = _current.set(processes)
    try:
        yield
    finally:
        _current.reset(token)


def broadcast_from_main(compute: Callable[[], Result], *, is_main: bool) -> Result:
    """Call `compute` in the main process, and return its result or raise its `InputError` in every process."""
    outcome: Any = None
    if is_main:
        try:
            outcome = compute()
        except InputError as error:
            outcome = error  # The other processes wait for the broadcast, so it cannot be raised yet.
    (outcome,) = broadcast_object_list([outcome])
    if isinstance(outcome, InputError):
        raise outcome
    return outcome
