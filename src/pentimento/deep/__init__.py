"""Reading and writing other people's PyTorch models."""

from pentimento.core.errors import require

require("torch", "torch")
