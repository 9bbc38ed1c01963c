"""The tokenizers or image processors of two checkpoints, checked to agree. One that has none takes the other's."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from pentimento.common import InputError
from pentimento.finetuning.models.folders import VOCABULARIES, Checkpoint, read_json
from pentimento.finetuning.models.loading import as_input_error, silence_libraries

TOKENIZERS = ("tokenizer.json", "vocab.json", "vocab.txt", *VOCABULARIES)


def tokenizers(before: Checkpoint, after: Checkpoint) -> tuple[Any, Any]:
    """Tokens may have been added, but none may have moved. One that has no chat template borrows the other's."""
    first, second = _both(transformers.AutoTokenizer, before, after, TOKENIZERS, "tokenizer")
    now, special = second.get_vocab(), first.get_added_vocab()
    moved = (token for token, at in first.get_vocab().items() if now.get(token) != at and token not in special)
    if (token := next(moved, None)) is not None:
        raise InputError(
            f"The models do not match: their tokenizers differ, for example on {token!r}. "
            "Losses on different tokens cannot be compared."
        )
    templates = first.chat_template, second.chat_template, _processors_template(after), _processors_template(before)
    for each in (first, second):
        each.chat_template = each.chat_template or next(filter(None, templates), None)
    return first, second


def image_processors(before: Checkpoint, after: Checkpoint) -> tuple[Any, Any]:
    """They must give the same pixels."""
    both = _both(transformers.AutoImageProcessor, before, after, ("preprocessor_config.json",), "image processor")
    image = Image.radial_gradient("L").resize((96, 64)).convert("RGB")
    one, other = (each(image, return_tensors="pt")["pixel_values"] for each in both)
    if one.shape != other.shape or not torch.allclose(one, other, atol=1e-3):
        raise InputError("The models do not match: their image processors give different pixels.")
    return both


def for_media(auto: Any, own: Checkpoint, other: Checkpoint) -> Callable[[], Any]:
    """It is loaded only if some data needs it."""
    return cache(lambda: _both(auto, own, other, ("*processor_config.json",), "processor")[0])


def _processors_template(checkpoint: Checkpoint) -> str | None:
    """A model that also sees images may keep its template in a file that only its processor reads."""
    folder = checkpoint.holding("chat_template.json")
    return read_json(folder / "chat_template.json").get("chat_template") if folder else None


def _both(auto: Any, before: Checkpoint, after: Checkpoint, files: tuple[str, ...], what: str) -> tuple[Any, Any]:
    first, second = before.holding(*files), after.holding(*files)
    if (either := first or second) is None:
        raise InputError(f"Neither {before.name} nor {after.name} has a {what}. Save it beside one.")
    loaded = _load(auto, either, what)
    return loaded, loaded if second is None or second == either else _load(auto, second, what)


def _load(auto: Any, folder: Path, what: str) -> Any:
    with silence_libraries(), as_input_error(f"The {what} in {folder}"):
        return auto.from_pretrained(folder, trust_remote_code=False)
