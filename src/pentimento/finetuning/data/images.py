"""Images in rows of data."""

import base64
import io
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from pentimento.common import InputError


def image_in(cell: Any, folder: Path, where: str) -> bytes:
    """A cell has its bytes, as Hugging Face's Parquet files do, a path from `folder`, a data URL, or the image."""
    source = (cell.get("bytes") or cell.get("path") or cell.get("url")) if isinstance(cell, dict) else cell
    if isinstance(source, Image.Image):
        ImageOps.exif_transpose(source).convert("RGB").save(saved := io.BytesIO(), "png")
        source = saved.getvalue()
    try:
        if isinstance(source, str) and source.startswith("data:"):
            source = base64.b64decode(source.partition(",")[2])
        content = source if isinstance(source, bytes) else (folder / str(source).strip()).read_bytes()
        decoded_image(content)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"The image at {where} cannot be read: {error!s:.300}") from error
    return content


def decoded_image(content: bytes) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
