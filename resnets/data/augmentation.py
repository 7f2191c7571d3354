"""Augments batches on the device. After normalisation, zero padding is the mean colour."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates

_GREY_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# The principal components of ImageNet's colours, one per column, and their eigenvalues.
_COMPONENTS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]], np.float32
)
_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045], np.float32)


@dataclass(frozen=True)
class Augmentation:
    """A random transform for training, and a deterministic one for testing."""

    flip: bool = False
    pad: int = 0
    cutout: int = 0
    resize: int | None = None
    canvas: int | None = None
    distort: bool = False
    color_jitter: float = 0.0
    lighting: float = 0.0
    augment: Callable[[Array, Array, Array], tuple[Array, Array]] | None = None  # The user's.

    def jitter_colours(self, key: Array, pixels: Array) -> Array:
        """Applies fb.resnet.torch's colour augmentation to 0-255 pixels, without clamping."""
        jitter_key, lighting_key = jax.random.split(key)
        if self.color_jitter:
            pixels = blend_colours(jitter_key, pixels, self.color_jitter)
        return add_lighting_noise(lighting_key, pixels, self.lighting) if self.lighting else pixels

    def transform_for_training(self, key: Array, images: Array) -> Array:
        flip_key, crop_key, cutout_key, distort_key = jax.random.split(key, 4)
        if self.flip:
            is_flipped = jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1))
            images = jnp.where(is_flipped, images[:, :, ::-1], images)
        if self.pad:
            images = _pad_and_crop(crop_key, images, self.pad)
        if self.cutout:
            images = _apply_cutout(cutout_key, images, self.cutout)
        if not self.distort:
            return self.transform_for_testing(images)
        images = self._resize_images(images)
        keys = jax.random.split(distort_key, len(images))
        canvas = self.canvas or images.shape[1]
        # No distortion reaches further than a side from the centre, so the rest stays zero.
        window = min(canvas, 2 * images.shape[1] + 4 + canvas % 2)
        return self._pad_to_canvas(jax.vmap(_distort_image, (0, 0, None))(keys, images, window))

    def transform_for_testing(self, images: Array) -> Array:
        return self._pad_to_canvas(self._resize_images(images))

    def _pad_to_canvas(self, images: Array) -> Array:
        if not self.canvas:
            return images
        margin = self.canvas - images.shape[1]
        border = (margin // 2, margin - margin // 2)
        return jnp.pad(images, ((0, 0), border, border, (0, 0)))

    def _resize_images(self, images: Array) -> Array:
        if not self.resize:
            return images
        shape = (len(images), self.resize, self.resize, images.shape[-1])
        return jax.image.resize(images, shape, "bilinear")


def blend_colours(key: Array, pixels: Array, strength: float) -> Array:
    """Blends with black, the mean grey and each pixel's grey. The three blends commute."""
    shape = (3, len(pixels), 1, 1, 1)
    brightness, contrast, saturation = 1 + strength * jax.random.uniform(key, shape, minval=-1)
    grey = (pixels * _GREY_WEIGHTS).sum(-1, keepdims=True)
    pixels = saturation * pixels + (1 - saturation) * grey
    return brightness * (contrast * pixels + (1 - contrast) * grey.mean((1, 2), keepdims=True))


def add_lighting_noise(key: Array, pixels: Array, std: float) -> Array:
    """Adds noise along the principal components (Krizhevsky et al. 2012, §4.1)."""
    weights = std * jax.random.normal(key, (len(pixels), 1, 1, 1, 3)) * _EIGENVALUES
    return pixels + 255 * jnp.sum(_COMPONENTS * weights, -1)


def _pad_and_crop(key: Array, images: Array, pad: int) -> Array:
    padded = jnp.pad(images, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * pad + 1)

    def crop_image(image: Array, corner: Array) -> Array:
        return jax.lax.dynamic_slice(image, (corner[0], corner[1], 0), images.shape[1:])

    return jax.vmap(crop_image)(padded, corners)


def _apply_cutout(key: Array, images: Array, size: int) -> Array:
    """Zeroes a square centred on any pixel, so it may cross the edge (DeVries and Taylor 2017)."""
    count, height, width, _ = images.shape
    sides, positions = np.int32([[[height]], [[width]]]), jnp.arange(max(height, width))
    starts = jax.random.randint(key, (2, count, 1), 0, sides) - size // 2
    rows, columns = (positions >= starts) & (positions < starts + size)
    return jnp.where(rows[:, :height, None, None] & columns[:, None, :width, None], 0, images)


def _distort_image(key: Array, image: Array, canvas: int) -> Array:
    """Scales, rotates, shifts and tints one image onto a blank canvas."""
    geometry_key, colour_key = jax.random.split(key)
    side, _, channels = image.shape
    draws = jax.random.uniform(geometry_key, (5,), minval=-1, maxval=1)
    scales, angle, shift = 1.3 ** draws[:2], jnp.deg2rad(20) * draws[2], side / 8 * draws[3:]
    gain, offset = 0.1 * jax.random.normal(colour_key, (2, channels))

    rows, columns = jnp.mgrid[:canvas, :canvas] - (canvas - 1) / 2 - shift[:, None, None]
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    source = [
        (cos * rows - sin * columns) / scales[0] + (side - 1) / 2,
        (sin * rows + cos * columns) / scales[1] + (side - 1) / 2,
    ]
    tinted = image * (1 + gain) + offset
    return jax.vmap(lambda plane: map_coordinates(plane, source, order=1), 2, 2)(tinted)
