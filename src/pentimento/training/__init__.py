"""Our own network, its trainer, and the strategies that restrict its learning."""

from pentimento.core import require

require("torch", "torch")
