"""Watch a Transformers `Trainer` forget, or keep it from doing so."""

from pentimento.integrations.transformers.callback import ForgettingCallback
from pentimento.integrations.transformers.protection import protect

__all__ = ["ForgettingCallback", "protect"]
