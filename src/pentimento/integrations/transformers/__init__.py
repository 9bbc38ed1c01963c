"""Watch a Transformers `Trainer` forget, or keep it from doing so."""

from pentimento.integrations.transformers.protecting import protect
from pentimento.integrations.transformers.watching import ForgettingCallback

__all__ = ["ForgettingCallback", "protect"]
