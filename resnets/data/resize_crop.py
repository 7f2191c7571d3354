"""Crops fixed-size squares from images of any size, with antialiased resampling."""

import math
import random
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

Box = tuple[float, float, float, float]  # left, top, right, bottom
_TEST_MARGIN = 256 / 224
_MAX_ASPECT = 20


@dataclass(frozen=True)
class ResizeAndCrop:
    """The test transform resizes the shorter side to `shorter_side`, then crops `test_size`."""

    crop: str
    size: int
    test_size: int
    shorter_side: int
    interpolation: str = "bicubic"
    crop_rounding: str = "nearest"

    @property
    def _resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def sample_training_box(self, rng: random.Random, width: int, height: int) -> Box:
        min_side = min(width, height)
        if self.crop == "scale":  # He et al. 2016a, §3.4: a shorter side from 256 to 480.
            side = min_side * 224 / rng.uniform(256, 480)
            return _sample_box(rng, side, side, (width, height))
        if self.crop == "center":
            return _get_centre_box(min_side / _TEST_MARGIN, width, height)
        for _ in range(10):  # Szegedy et al. 2015, as fb.resnet.torch draws it.
            area, ratio = rng.uniform(0.08, 1) * width * height, rng.uniform(3 / 4, 4 / 3)
            box_width, box_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if rng.random() < 0.5:
                box_width, box_height = box_height, box_width
            if 0 < box_width <= width and 0 < box_height <= height:
                return _sample_box(rng, box_width, box_height, (width, height))
        return _get_centre_box(min_side, width, height)

    def transform_for_training(self, rng: random.Random, image: Image.Image) -> np.ndarray:
        box = self.sample_training_box(rng, *image.size)
        return np.asarray(image.resize((self.size, self.size), self._resampling, box))

    def transform_for_testing(self, image: Image.Image, crops: int = 1) -> np.ndarray:
        """Returns the centre crop or, stacked, the centre and corner crops and their mirrors."""
        if max(image.size) > _MAX_ASPECT * min(image.size):  # Cropping first bounds the memory.
            longest = _MAX_ASPECT * min(image.size)
            image = ImageOps.fit(image, (min(image.width, longest), min(image.height, longest)))
        # The rounding is torchvision's, so that imported weights get the pixels that they expect.
        width, height = (side * self.shorter_side // min(image.size) for side in image.size)
        resized = np.asarray(image.resize((width, height), self._resampling))
        right, bottom = width - self.test_size, height - self.test_size

        def crop_at(left: int, top: int) -> np.ndarray:
            return resized[top : top + self.test_size, left : left + self.test_size]

        to_integer = math.floor if self.crop_rounding == "floor" else round
        centre = crop_at(to_integer(right / 2), to_integer(bottom / 2))
        if crops == 1:
            return centre
        views = np.stack([centre, *(crop_at(x, y) for y in (0, bottom) for x in (0, right))])
        return np.concatenate([views, views[:, :, ::-1]])


def get_default_shorter_side(size: int, test_size: int) -> int:
    """Returns 256 for a crop of 224, and 320 for one of 320 (He et al. 2016b, Table 5)."""
    return max(round(size * _TEST_MARGIN), test_size)


def _sample_box(rng: random.Random, width: float, height: float, bounds: tuple[int, int]) -> Box:
    left, top = rng.randint(0, int(bounds[0] - width)), rng.randint(0, int(bounds[1] - height))
    return left, top, left + width, top + height


def _get_centre_box(side: float, width: int, height: int) -> Box:
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
