"""Crops of the photographs that ship with scikit-image, labelled by their source."""

from collections.abc import Iterator

import numpy as np
import skimage

NAMES = (
    "astronaut",
    "brick",
    "camera",
    "chelsea",
    "coffee",
    "coins",
    "grass",
    "gravel",
    "hubble_deep_field",
    "immunohistochemistry",
    "moon",
    "rocket",
)
LARGEST_CROP = 300


def crops(batch: int, side: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields batches of uint8 RGB squares, with the index in `NAMES` of each one's photograph."""
    photos = [getattr(skimage.data, name)() for name in NAMES]
    photos = [photo if photo.ndim == 3 else skimage.color.gray2rgb(photo) for photo in photos]
    random = np.random.default_rng(seed)

    def crop(photo: np.ndarray) -> np.ndarray:
        top, left = random.integers(np.subtract(photo.shape[:2], side), endpoint=True)
        return photo[top : top + side, left : left + side]

    while True:
        labels = random.integers(len(photos), size=batch, dtype=np.int32)
        yield np.stack([crop(photos[label]) for label in labels]), labels
