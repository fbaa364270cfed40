"""Turns a photo into the input that timm's ImageNet weights expect. It needs Pillow."""

from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def normalize(pixels: Any) -> Any:
    """Scales RGB values from 0 to 255 by ImageNet's mean and standard deviation."""
    return (pixels.astype(np.float32) / 255 - MEAN) / STD


def prepare(photo: Image.Image, side: int = 224, crop_share: float = 0.95) -> np.ndarray:
    """Returns the upright photo's central square, as a normalized `(side, side, 3)` array.

    The square spans `crop_share` of the short side. Transparent pixels become white.

    Raises:
        ValueError: The pixels or their orientation cannot be read, or white has no known value.
    """
    try:
        photo.load()
        orientation = photo.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception as error:  # Pillow's parsers raise whatever a damaged file leads them to.
        raise ValueError(f"the photo's pixels or metadata are damaged: {error}") from error
    white = Image.new("RGBA", photo.size, "white")
    photo = Image.alpha_composite(white, _with_8_bits(photo).convert("RGBA")).convert("RGB")
    # Only now, without the other metadata: Pillow would rewrite those, and fail on a damaged one.
    photo.getexif()[ExifTags.Base.Orientation] = orientation
    photo = ImageOps.exif_transpose(photo)
    # timm resizes and then crops. Resizing only the crop keeps a long, thin photo cheap.
    size = np.array(photo.size)
    resized = int(side / crop_share) * size // size.min()
    corner = np.round((resized - side) / 2)
    box = (np.stack([corner, corner + side]) * size / resized).ravel().tolist()
    return normalize(np.asarray(photo.resize((side, side), Image.Resampling.BICUBIC, box)))


def _with_8_bits(photo: Image.Image) -> Image.Image:
    """Scales deep greyscale, which Pillow's own conversion would clip to the range 0 to 255."""
    if photo.mode.startswith("I;16") or (photo.mode, photo.format) == ("I", "PPM"):
        return Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    if photo.mode not in ("I", "F"):
        return photo
    pixels = np.asarray(photo)
    if photo.mode == "F" and pixels.min() >= 0 and pixels.max() <= 1:
        return Image.fromarray(np.round(255 * pixels).astype(np.uint8))
    raise ValueError(
        f"the photo's {pixels.dtype} pixels, from {pixels.min()} to {pixels.max()}, do not tell "
        "which value is white; save it with 8 or 16 unsigned bits, or as floats from 0 to 1"
    )
