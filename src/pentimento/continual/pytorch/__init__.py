"""Reading and writing other people's PyTorch models."""

from pentimento.common import require

require("torch", "torch")
