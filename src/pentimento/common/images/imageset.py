"""A labelled image set held in memory."""

import hashlib
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from pentimento.common import InputError, PathLike

IMAGE_SIZE = 32
"""The height and width of the images that the network takes, as in CIFAR."""


@dataclass(frozen=True)
class ImageSet:
    """Images of shape (n, height, width, channels) as uint8, and their integer labels of shape (n,)."""

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray

    def __post_init__(self) -> None:
        for split in ("train", "test"):
            images = getattr(self, f"{split}_images")
            labels = getattr(self, f"{split}_labels")
            if len(images) != len(labels) or not len(images):
                raise InputError(f"The {split} split has {len(images)} images and {len(labels)} labels.")
        unseen = np.setdiff1d(self.test_labels, self.train_labels)
        if unseen.size:
            raise InputError(f"The test split has label {unseen[0]}, which no training image has.")

    def fingerprint(self) -> str:
        """Compute a digest of every pixel and label, so that stored results are tied to their data."""
        digest = hashlib.sha256()
        for array in (self.train_images, self.train_labels, self.test_images, self.test_labels):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]


def to_network_input(image: Image.Image) -> np.ndarray:
    """Convert an image to (32, 32, 3) uint8."""
    return np.asarray(image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR))


def decode_image(file: PathLike | IO[bytes], name: str) -> np.ndarray:
    """Read an image file, upright, as (32, 32, 3) uint8."""
    try:
        with Image.open(file) as image:
            return to_network_input(_scale_to_bytes(ImageOps.exif_transpose(image), name))
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} is not a readable image: {error}") from error


def _scale_to_bytes(image: Image.Image, name: str) -> Image.Image:
    """Scale 16-bit and floating-point pixels to bytes, since Pillow would clip them at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    pixels = np.asarray(image, float)
    white = 1 if image.mode == "F" else 65_535
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise InputError(
            f"{name} has pixels from {pixels.min():g} to {pixels.max():g}, so it is not clear what is black and what "
            "is white. Save it with 8 or 16 bits, or as fractions from 0 to 1."
        )
    return Image.fromarray((pixels * (255 / white)).round().astype(np.uint8))
