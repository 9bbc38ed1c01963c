"""Reading the image that a cell of data holds or points to."""

import base64
import io
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from pentimento.common import InputError


def image_in(cell: Any, folder: Path, location: str) -> bytes:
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
        decoded_image(content)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"The image at {location} cannot be read: {error!s:.300}") from error
    return content


def decoded_image(content: bytes) -> Image.Image:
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
