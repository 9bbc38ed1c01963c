"""Record the features and heads of a user's PyTorch model, and write repaired heads into it."""

from pentimento.common import require

require("torch", "torch")
