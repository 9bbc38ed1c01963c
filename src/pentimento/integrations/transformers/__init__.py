"""Watch a Transformers `Trainer` forget, or keep it from doing so."""

from pentimento.integrations.transformers.callback import ForgettingCallback
from pentimento.integrations.transformers.protecting import protect

__all__ = ["ForgettingCallback", "protect"]
