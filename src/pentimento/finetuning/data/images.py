"""Read the images in a user's data, and carry those of a conversation to the model.

A message with images keeps them under `parts`, as data URLs, so that it is still plain JSON. A prompt with images is
still a list of token ids: the first of its image tokens is an `ImageToken`, which carries all the images.
"""

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from torch import Tensor

from pentimento.common import InputError


def read_image_bytes(cell: Any, folder: Path, location: str) -> bytes:
    """Read the image in a cell, and check that it can be decoded.

    Args:
        cell: The image's bytes, its path, a data URL or a PIL image. It may also be a dictionary that holds one of
            those under "bytes", "path" or "url", as in Hugging Face's Parquet files.
        folder: The folder to which a path is relative.
        location: The location of the cell's row, for the error message.

    Returns:
        The bytes of an image file, which take much less memory than its pixels.
    """
    image = cell
    if isinstance(cell, dict):
        image = cell.get("bytes") or cell.get("path") or cell.get("url")
    if isinstance(image, Image.Image):
        image = _encode_png(image)

    try:
        if isinstance(image, bytes):
            content = image
        elif isinstance(image, str) and image.startswith("data:"):
            content = decode_data_url(image)
        else:
            content = (folder / str(image).strip()).read_bytes()
        decode_image(content)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"The image at {location} cannot be read: {error!s:.300}") from error
    return content


def decode_image(content: bytes) -> Image.Image:
    """Decode the bytes of an image file to an upright RGB image."""
    return _to_upright_rgb(Image.open(io.BytesIO(content)))


def encode_data_url(content: bytes) -> str:
    """Encode the bytes of an image file as a data URL."""
    mime_type = Image.open(io.BytesIO(content)).get_format_mimetype()
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"


def decode_data_url(url: str) -> bytes:
    """Return the bytes that a data URL holds."""
    _, _, payload = url.partition(",")
    return base64.b64decode(payload)


def _encode_png(image: Image.Image) -> bytes:
    """Encode an image as the bytes of a PNG file, which loses nothing."""
    buffer = io.BytesIO()
    _to_upright_rgb(image).save(buffer, "png")
    return buffer.getvalue()


def _to_upright_rgb(image: Image.Image) -> Image.Image:
    """Rotate an image as its EXIF data says, and convert it to RGB, as Transformers' `load_image` does."""
    return ImageOps.exif_transpose(image).convert("RGB")


# The outputs of a processor that a batch has of its own, with its own padding.
_TEXT_INPUTS = ("input_ids", "attention_mask")

# The outputs of a processor that are 1 at image tokens and 0 elsewhere, and so can be rebuilt for any batch.
_TOKEN_TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")


class ImageToken(int):
    """The id of a model's image token, together with all that is needed to compute the pixel values of a prompt.

    Attributes:
        processor: The model's processor.
        text: The prompt as the processor takes it, with one placeholder for each image.
        images: The prompt's images, as data URLs.
    """

    processor: Any
    text: str
    images: Sequence[str]


def find_images(messages: Sequence[dict[str, Any]]) -> list[str]:
    """Return the data URLs of all the images in `messages`, in order."""
    urls = []
    for message in messages:
        urls += [part["url"] for part in message.get("parts", ()) if part["type"] == "image"]
    return urls


def to_standard_message(message: dict[str, Any]) -> dict[str, Any]:
    """Convert a message to the format of Transformers and TRL, in which any images are part of `content`."""
    standard_message = dict(message)
    parts = standard_message.pop("parts", None)
    standard_message["content"] = parts or message["content"]
    return standard_message


def find_image_tokens(token_ids: Iterable[Any]) -> Iterator[ImageToken]:
    """Yield every `ImageToken` in a list of token ids, or in lists of them that are nested to any depth."""
    for item in token_ids:
        if isinstance(item, list | tuple):
            yield from find_image_tokens(item)
        elif isinstance(item, ImageToken):
            yield item


def expand_image_tokens(
    processor: Any, text: str, images: Sequence[str], input_ids: list[int], loss_mask: list[bool]
) -> tuple[list[int], list[bool]]:
    """Replace the placeholder of each image with the tokens that the processor gives that image.

    Args:
        processor: The model's processor.
        text: A conversation, rendered with the chat template.
        images: Its images, as data URLs.
        input_ids: The tokens of `text` according to the tokenizer alone.
        loss_mask: For each of `input_ids`, whether it is scored.

    Returns:
        The expanded token ids, which hold one `ImageToken`, and their loss mask. No image token is scored.
    """
    processed = _run_processor(processor, [text], [images])
    expanded_ids = processed["input_ids"][0].tolist()
    image_token_id = _find_image_token_id(processor, expanded_ids)
    if image_token_id is None or not _can_rebuild_token_inputs(processed, image_token_id):
        raise InputError("The model takes images in a way that is not supported.")

    # Processors also insert tokens of their own around an image, so align the two sequences to carry the mask over.
    expanded_mask = [False] * len(expanded_ids)
    matcher = SequenceMatcher(None, input_ids, expanded_ids, autojunk=False)
    for start, expanded_start, length in matcher.get_matching_blocks():
        expanded_mask[expanded_start : expanded_start + length] = loss_mask[start : start + length]
    for position, token_id in enumerate(expanded_ids):
        if token_id == image_token_id:
            expanded_mask[position] = False

    image_token = ImageToken(image_token_id)
    image_token.processor = processor
    image_token.text = text
    image_token.images = images
    expanded_ids[expanded_ids.index(image_token_id)] = image_token
    return expanded_ids, expanded_mask


def compute_image_inputs(image_tokens: Sequence[ImageToken], input_ids: Tensor) -> dict[str, Tensor]:
    """Compute the inputs that a model needs for the images of a batch, such as `pixel_values`.

    Args:
        image_tokens: The `ImageToken` of each sequence that has images, in the order of the batch.
        input_ids: The padded batch, of shape (batch_size, sequence_length).
    """
    if not image_tokens:
        return {}
    texts = [token.text for token in image_tokens]
    images = [token.images for token in image_tokens]
    processed = _run_processor(image_tokens[0].processor, texts, images)

    inputs = {}
    for name, tensor in processed.items():
        if name in _TOKEN_TYPE_INPUTS:
            # The processor saw neither the batch's padding nor its sequences without images.
            inputs[name] = (input_ids == int(image_tokens[0])).to(tensor.dtype)
        elif name not in _TEXT_INPUTS:
            inputs[name] = tensor
    return inputs


def _find_image_token_id(processor: Any, input_ids: list[int]) -> int | None:
    """Return the first of the processor's image tokens that occurs in `input_ids`."""
    candidates = [*getattr(processor, "image_token_ids", ()), getattr(processor, "image_token_id", None)]
    return next((token_id for token_id in candidates if token_id in input_ids), None)


def _can_rebuild_token_inputs(processed: dict[str, Tensor], image_token_id: int) -> bool:
    """Return whether `compute_image_inputs` reproduces every output of the processor that has one value per token."""
    input_ids = processed["input_ids"]  # (1, sequence_length)
    for name, tensor in processed.items():
        if name in _TEXT_INPUTS or tensor.shape[:2] != input_ids.shape:
            continue
        is_image_token = (input_ids == image_token_id).to(tensor.dtype)
        if name not in _TOKEN_TYPE_INPUTS or not tensor.equal(is_image_token):
            return False
    return True


def _run_processor(processor: Any, texts: list[str], image_urls: list[Sequence[str]]) -> dict[str, Tensor]:
    """Run the processor on rendered conversations. `image_urls` has the data URLs of each conversation."""
    images = []
    for urls in image_urls:
        images.append([decode_image(decode_data_url(url)) for url in urls])
    try:
        # The chat template has added the special tokens.
        return dict(processor(text=texts, images=images, add_special_tokens=False, padding=True, return_tensors="pt"))
    except (ValueError, IndexError, StopIteration) as error:
        raise InputError(f"The model's processor refuses a row with images: {error!s:.300}") from error
