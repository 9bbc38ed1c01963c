"""The images of a chat, on their way to the model.

A message that has any keeps them under `parts`, as data URLs, so that it is still plain JSON. A prompt is a list of
tokens, in which the first that stands for an image carries them all.
"""

import base64
import io
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any

from PIL import Image
from torch import Tensor

from pentimento.common import InputError
from pentimento.finetuning.data.images import decoded_image

_TOKENS, _TYPES = ("input_ids", "attention_mask"), ("token_type_ids", "mm_token_type_ids")


class ImageToken(int):
    """An image's token. `text` is the prompt as the `processor` takes it, with its `images`."""

    processor: Any
    text: str
    images: Sequence[str]


def as_part(content: bytes) -> dict[str, str]:
    kind = Image.open(io.BytesIO(content)).get_format_mimetype()
    return {"type": "image", "url": f"data:{kind};base64,{base64.b64encode(content).decode()}"}


def find_images(messages: Sequence[dict[str, Any]]) -> list[str]:
    return [part["url"] for each in messages for part in each.get("parts", ()) if part["type"] == "image"]


def to_standard_message(message: dict[str, Any]) -> dict[str, Any]:
    """As Transformers and TRL take it."""
    return {key: each for key, each in message.items() if key != "parts"} | {
        "content": message.get("parts") or message["content"]
    }


def expand_image_tokens(
    processor: Any, text: str, images: Sequence[str], ids: list[int], scored: list[bool]
) -> tuple[list[int], list[bool]]:
    """The tokens of `text` once the processor has put in those of the images, and which of them are `scored`."""
    own = _processed(processor, [text], [images])
    whole = own["input_ids"][0].tolist()
    known = [*getattr(processor, "image_token_ids", ()), getattr(processor, "image_token_id", -1)]
    mark = ImageToken(next((each for each in known if each in whole), -1))
    mark.processor, mark.text, mark.images = processor, text, images
    ours = _beside_tokens(own, own["input_ids"], mark)
    by_token = (key for key, each in own.items() if key not in _TOKENS and each.shape[:2] == own["input_ids"].shape)
    if mark not in whole or any(key not in _TYPES or not own[key].equal(ours[key]) for key in by_token):
        raise InputError("The model takes images in a way that is not known here.")
    flags = [False] * len(whole)
    for old, new, size in SequenceMatcher(None, ids, whole, autojunk=False).get_matching_blocks():
        flags[new : new + size] = scored[old : old + size]
    whole[whole.index(mark)] = mark
    return whole, [flag and token != mark for flag, token in zip(flags, whole, strict=True)]


def find_image_tokens(content: Any) -> Iterator[ImageToken]:
    """In lists of tokens, however they are nested."""
    for each in content:
        if isinstance(each, list | tuple):
            yield from find_image_tokens(each)
        elif isinstance(each, ImageToken):
            yield each


def image_inputs(marks: Sequence[ImageToken], ids: Tensor) -> dict[str, Tensor]:
    """What the model takes beside the `ids` of a batch, in which these are."""
    if not marks:
        return {}
    inputs = _processed(marks[0].processor, [each.text for each in marks], [each.images for each in marks])
    return _beside_tokens(inputs, ids, marks[0])


def _beside_tokens(inputs: dict[str, Tensor], ids: Tensor, token: int) -> dict[str, Tensor]:
    return {k: (ids == int(token)).to(e.dtype) if k in _TYPES else e for k, e in inputs.items() if k not in _TOKENS}


def _processed(processor: Any, texts: list[str], urls: list[Sequence[str]]) -> dict[str, Tensor]:
    images = [[decoded_image(base64.b64decode(url.partition(",")[2])) for url in each] for each in urls]
    options = {"add_special_tokens": False, "padding": True, "return_tensors": "pt"}
    try:
        return dict(processor(text=texts, images=images, **options))
    except (ValueError, IndexError, StopIteration) as error:
        raise InputError(f"The model's processor refuses a row with images: {error!s:.300}") from error
