"""Classifies images with a run."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from resnets.data.image_io import list_images
from resnets.errors import ConfigError, DataError
from resnets.training import devices
from resnets.training.evaluate_run import apply_evaluation_overrides
from resnets.training.evaluation import average_crops
from resnets.training.trained_model import (
    ConfigSource,
    TrainedModel,
    as_trained_model,
    check_pixel_range,
)

type File = str | os.PathLike[str]
type Images = File | Image.Image | np.ndarray | jax.Array
_PIXELS_PER_BATCH = 16 * 224**2


def predict(
    run: TrainedModel | File,
    images: Images | Iterable[Images],
    top: int = 5,
    overrides: Mapping[str, Any] | None = None,
    config: ConfigSource = None,
    step: int | None = None,
    *,
    ema: bool = False,
) -> list[dict[str, Any]]:
    """Classifies images. BN uses its running statistics.

    Args:
        run: A loaded model, a run directory, or a shipped run's name.
        images: An image file, a directory of them, a PIL image, an array on 0-255 of shape (H, W),
            (H, W, C) or (N, H, W, C), or a list of those.
        top: The number of classes to list for each image.
        overrides: Evaluation settings by dotted name, such as `{"eval.crops": 10}`.
        config, step, ema: As for `load`.

    Returns:
        For each image, its "file" (None if it has none) and its "classes", each with "index",
        "name" and "probability".

    Example:
        >>> resnets.predict("resnet20", "photo.jpg")[0]["classes"][0]["name"]
    """
    if top < 1:
        raise ConfigError(f"The number of classes to list must be 1 or more, not {top}.")
    devices.use_compilation_cache()
    trained = as_trained_model(run, config, step, ema)
    trained = apply_evaluation_overrides(trained, overrides or {})
    if trained.config.eval.bn_statistics == "batch":
        raise ConfigError(
            "predict does not support eval.bn_statistics=batch, under which a file's result "
            "depends on the other files. Pass --config.eval.bn_statistics=running."
        )
    files = list(_iterate_images(images, trained.model.description.input_shape[2]))
    crops, side = trained.config.eval.crops or 1, trained.model.description.input_shape[0]
    batch_size = max(1, min(len(files), 256, _PIXELS_PER_BATCH // (crops * side**2)))

    rows = []
    for start in range(0, len(files), batch_size):
        batch_files = files[start : start + batch_size]
        pixels = np.stack([trained.read_image(file, crops) for file in batch_files])
        pixels = np.resize(pixels, (batch_size, *pixels.shape[1:]))  # Padded, to compile only once.
        logits = trained(pixels.reshape(-1, *pixels.shape[-3:]))
        probabilities = np.array(
            jax.nn.softmax(average_crops(logits, batch_size, trained.config.eval.average))
        )
        for file, row in zip(batch_files, probabilities, strict=False):
            classes = [
                {"index": n, "name": trained.class_names[n], "probability": float(row[n])}
                for n in np.argsort(-row, kind="stable")[:top].tolist()
            ]
            rows.append({"file": file if isinstance(file, str) else None, "classes": classes})
    return rows


def _iterate_images(images: Any, channel_count: int) -> Iterator[str | Image.Image]:
    if isinstance(images, Image.Image):
        yield images
    elif isinstance(images, str | os.PathLike):
        if not os.path.isdir(path := os.path.expanduser(images)):
            yield os.fspath(images)
        elif files := list_images(Path(path)):
            yield from files
        else:
            raise DataError(f"The directory {images} holds no image files.")
    elif hasattr(images, "__array__") and np.asarray(images).dtype.kind in "uif":
        yield from map(Image.fromarray, _to_pixel_batch(np.asarray(images), channel_count))
    elif isinstance(images, Iterable):
        for item in images:
            yield from _iterate_images(item, channel_count)
    else:
        raise DataError(f"Expected a path, a PIL image or an array, got {type(images).__name__}.")


def _to_pixel_batch(array: np.ndarray, channel_count: int) -> np.ndarray:
    """Returns uint8 pixels of shape (N, H, W) if they are grey, and else (N, H, W, C)."""
    has_channels = array.ndim > 2 and array.shape[-1] in (1, 3, 4)
    # For a colour model, (N, H, W) is more likely one image with its channels first.
    allowed_ranks = (3, 4) if has_channels else (2, 3) if channel_count == 1 else (2,)
    if array.ndim not in allowed_ranks or not array.size:
        raise DataError(
            f"Expected an array of (H, W), (H, W, C) or (N, H, W, C), got {array.shape}."
        )
    if not np.isfinite(array).all():
        raise DataError("The array of images has values that are not finite.")
    try:
        check_pixel_range(array)
    except ValueError as error:
        raise DataError(str(error)) from None
    pixels = array if array.dtype == np.uint8 else np.rint(array).clip(0, 255).astype(np.uint8)
    pixels = pixels.reshape(-1, *array.shape[-3 if has_channels else -2 :])
    return pixels[..., 0] if has_channels and array.shape[-1] == 1 else pixels
