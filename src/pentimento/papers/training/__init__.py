"""Our own network, its trainer, and the strategies that restrict its learning."""

from pentimento.common import require

require("torch", "torch")
