"""The parameters that a repair replaced, so that they can be put back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from pentimento.common import InputError
from pentimento.continual.pytorch.writing.writable import refresh, saved


@dataclass
class Overwritten:
    """By a parameter's name, its values as `trained` and as `written`."""

    trained: dict[str, torch.Tensor] = field(default_factory=dict)
    written: dict[str, torch.Tensor] = field(default_factory=dict)

    @contextmanager
    def noting(self, root: nn.Module, head: nn.Module) -> Iterator[None]:
        """Keep what the block changes in `head`, under the names that its parameters have in `root`."""
        names, copies = {id(each): name for name, each in root.named_parameters()}, saved(head)
        if not all(id(parameter) in names for parameter, _ in copies):
            raise InputError("The head must be a part of the model, for repair to put its weights back by name.")
        yield
        for parameter, copy in copies:
            if not torch.equal(parameter, copy):
                self.trained.setdefault(names[id(parameter)], copy.cpu())
                self.written[names[id(parameter)]] = parameter.detach().cpu().clone()

    def is_in(self, root: nn.Module) -> bool:
        """Tell whether any parameter still holds what was written."""
        return any(True for _ in self._still_written(root))

    def put_back(self, root: nn.Module) -> None:
        """Restore each parameter that still holds what was written, even if it has grown or been copied since."""
        for name, values in self._still_written(root):
            values.copy_(self.trained[name])
        refresh(root)

    def _still_written(self, root: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in root.named_parameters():
            written = self.written.get(name)
            if written is not None and written.ndim == parameter.ndim:
                values = parameter.data[tuple(map(slice, written.shape))]
                if torch.equal(values.cpu(), written.to(parameter.dtype)):
                    yield name, values

    def tensors(self) -> dict[str, torch.Tensor]:
        """All of it under flat names, for a file."""
        return {f"{kind}/{name}": each.contiguous() for kind, part in vars(self).items() for name, each in part.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor]) -> "Overwritten":
        """The inverse of `tensors`."""
        return cls(below(tensors, "trained"), below(tensors, "written"))


def below(tensors: Mapping[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    """The tensors whose names begin with `prefix/`, under the rest of their names."""
    return {key.removeprefix(f"{prefix}/"): each for key, each in tensors.items() if key.startswith(f"{prefix}/")}
