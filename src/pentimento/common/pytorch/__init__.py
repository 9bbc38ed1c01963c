"""Choose a device, and look at a PyTorch model without changing it."""

from pentimento.common import require

require("torch", "torch")
