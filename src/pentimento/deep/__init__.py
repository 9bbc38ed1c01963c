"""Everything that touches PyTorch."""

from pentimento.core.errors import require

require("torch", "torch")
