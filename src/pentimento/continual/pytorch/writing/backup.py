"""Keep the parameters that a repair replaced, so that they can be put back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from pentimento.common import InputError
from pentimento.continual.pytorch.writing.writable_head import copy_parameters, refresh_weight_norm


@dataclass
class ParameterBackup:
    """The parameters that a repair changed, by name: as they were `trained`, and as they were `written`."""

    trained: dict[str, torch.Tensor] = field(default_factory=dict)
    written: dict[str, torch.Tensor] = field(default_factory=dict)

    @contextmanager
    def track(self, root: nn.Module, head: nn.Module) -> Iterator[None]:
        """Keep what the block changes in `head`, under the names that its parameters have in `root`."""
        names = {id(parameter): name for name, parameter in root.named_parameters()}
        copies = copy_parameters(head)
        if not all(id(parameter) in names for parameter, _ in copies):
            raise InputError(
                "The head must be a submodule of the model, so that repair can restore its weights by name."
            )
        yield
        for parameter, copy in copies:
            if not torch.equal(parameter, copy):
                self.trained.setdefault(names[id(parameter)], copy.cpu())
                self.written[names[id(parameter)]] = parameter.detach().cpu().clone()

    def is_applied(self, root: nn.Module) -> bool:
        """Tell whether any parameter still holds what was written."""
        return any(True for _ in self._iter_still_written(root))

    def restore(self, root: nn.Module) -> None:
        """Restore each parameter that still holds what was written, even if it has grown or been copied since."""
        for name, values in self._iter_still_written(root):
            values.copy_(self.trained[name])
        refresh_weight_norm(root)

    def _iter_still_written(self, root: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in root.named_parameters():
            written = self.written.get(name)
            if written is not None and written.ndim == parameter.ndim:
                values = parameter.data[tuple(map(slice, written.shape))]
                if torch.equal(values.cpu(), written.to(parameter.dtype)):
                    yield name, values

    def to_tensors(self) -> dict[str, torch.Tensor]:
        """Return all tensors under flat names, for a file."""
        trained = {f"trained/{name}": tensor.contiguous() for name, tensor in self.trained.items()}
        written = {f"written/{name}": tensor.contiguous() for name, tensor in self.written.items()}
        return trained | written

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor]) -> "ParameterBackup":
        """Rebuild a backup from what `to_tensors` returned."""
        return cls(select_by_prefix(tensors, "trained"), select_by_prefix(tensors, "written"))


def select_by_prefix(tensors: Mapping[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    """Select the tensors whose names begin with `prefix/`, under the rest of their names."""
    return {key.removeprefix(f"{prefix}/"): tensor for key, tensor in tensors.items() if key.startswith(f"{prefix}/")}
