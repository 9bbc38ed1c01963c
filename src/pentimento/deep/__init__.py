"""Reading and writing other people's PyTorch models."""

from pentimento.core import require

require("torch", "torch")
