"""The `data` and `eval` sections, and the values that follow from the data set."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from resnets.config.settings.definitions import (
    BATCH_SIZE,
    BELOW_ONE,
    BOOL,
    NON_NEGATIVE,
    Condition,
    Setting,
    Settings,
    UnhashedSetting,
    ValueType,
    integer_between,
    one_of,
    when,
)
from resnets.config.settings.model import HAS_BN
from resnets.data.catalog import (
    CATALOG,
    IMAGENET,
    IMAGENET_CLASSES,
    IMAGENET_SIZES,
    MAX_SIDE,
    USER_DATA_NAMES,
    Shape,
    count_training_images,
)
from resnets.errors import ConfigError, DataError

MAX_WHITENED_SIDE = 48
MAX_SMALL_SIDE, MAX_IN_MEMORY_BYTES = 128, 4 * 2**30
_SIDE, _PIXELS = integer_between(1, MAX_SIDE), integer_between(0, MAX_SIDE)
_CROP_COUNT = ValueType(int, "1 or 10", (1, 10).__contains__)
# A config that has one of these selects the streamed pipeline, which alone applies them.
CROP_SETTINGS = (
    *("data.crop", "data.interpolation"),
    *("eval.size", "eval.shorter_side", "eval.crop_rounding", "eval.crops"),
)


def _convert_name(name: Any) -> str:
    if not isinstance(name, str) or not (match := re.fullmatch(r"([\w-]+)(/[\w.-]+)?", name)):
        raise ValueError
    lowercase = match[1].lower().replace("-", "_")
    compact = IMAGENET if lowercase == "imagenet" else lowercase.replace("_", "")
    return (compact if compact in (*CATALOG, IMAGENET) else lowercase) + (match[2] or "")


def _convert_directory(value: Any) -> str:
    """Replaces arrays by the path of a cached copy, from which any process can load the run's."""
    if isinstance(value, Mapping | ConfigDict | tuple | list):
        from resnets.data.readers.arrays import store_arrays

        value = store_arrays(value)
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, np.ndarray):
        raise ConfigError("data.dir got one array. Pass a dict with x_train and y_train.")
    if not isinstance(path, str) or not path or "://" in path:
        raise ValueError
    return path


def _convert_shape(value: Any) -> tuple[int, ...]:
    height, width, channels = value if isinstance(value, tuple | list) else ()
    if not all(side in range(1, MAX_SIDE + 1) for side in (height, width)) or channels not in (
        1,
        3,
    ):
        raise ValueError
    return int(height), int(width), int(channels)


def get_in_memory_shape(values: Settings | ConfigDict) -> Shape | None:
    """Returns the shape of the images if they are loaded into memory, and None if they stream."""
    info = CATALOG.get(values["data.name"])
    return info.image_shape if info else values["data.shape"]


_DATA_NAME = ValueType(
    str,
    f"{', '.join(CATALOG)}, imagenet2012, folder, arrays, or a TFDS name",
    convert=_convert_name,
)
_DIRECTORY = ValueType(str, "a local or mounted path", convert=_convert_directory)
_SHAPE = ValueType(
    tuple,
    f"(height, width, channels), up to {MAX_SIDE:,} and with 1 or 3 channels",
    convert=_convert_shape,
)
_NOT_BUILT_IN = Condition(
    f"data.name is none of {', '.join(CATALOG)}", lambda values: values["data.name"] not in CATALOG
)
_IN_MEMORY = Condition("the images are in memory", lambda values: bool(get_in_memory_shape(values)))
_STREAMED = Condition("the images are streamed", lambda values: not get_in_memory_shape(values))
_NOT_DIGITS = Condition("data.name is not digits", lambda values: values["data.name"] != "digits")

DATA_SETTINGS = {
    "data.name": Setting("digits", _DATA_NAME, "The [data set](data.md)."),
    "data.dir": UnhashedSetting(
        None,
        _DIRECTORY,
        "Path of the [data](data.md) or, in Python, a dict of arrays.",
        _NOT_DIGITS,
    ),
    "data.shape": Setting(
        None,
        _SHAPE,
        "Loads the images into memory at this shape. If unset, [small images](data.md#in-memory-or-"
        "streamed) are loaded at their own shape, and others are streamed.",
        _NOT_BUILT_IN,
    ),
    "data.classes": Setting(
        None,
        integer_between(2, 100_000),
        "Class count, for use without the data. It must match the data.",
    ),
    "data.validation": Setting(False, BOOL, "Reserves 10% of the training set for validation."),
    "data.normalize": Setting(
        "channel",
        one_of("channel", "pixel_mean", "gcn_zca", "imagenet"),
        "`channel` uses each channel's mean and standard deviation, `pixel_mean` He et al.'s mean "
        "image, `gcn_zca` GCN and ZCA whitening, and `imagenet` fb.resnet.torch's constants.",
    ),
    "data.size": Setting(224, _SIDE, "Side length of a training crop.", _STREAMED),
    "data.crop": Setting(
        "scale_aspect",
        one_of("scale_aspect", "scale", "center"),
        "The training crop. `scale_aspect` takes 8% to 100% of the area at an aspect ratio of 3/4 "
        "to 4/3. `scale` resizes the shorter side to between 256 and 480, for a crop of 224.",
        _STREAMED,
    ),
    "data.interpolation": Setting(
        "bicubic", one_of("bicubic", "bilinear"), "The filter that resizes images.", _STREAMED
    ),
    "data.color_jitter": Setting(
        0.0, BELOW_ONE, "Brightness, contrast and saturation range, such as 0.4.", _NOT_DIGITS
    ),
    "data.lighting": Setting(
        0.0, NON_NEGATIVE, "Scale of PCA lighting noise. AlexNet's is 0.1.", _NOT_DIGITS
    ),
    "data.flip": Setting(False, BOOL, "Mirrors each training image with probability 0.5."),
    "data.pad": Setting(
        0, _PIXELS, "Mean-colour padding before a random crop. It must be below the image's side."
    ),
    "data.cutout": Setting(0, _PIXELS, "Side of one blanked square, at most the image's side."),
    "data.resize": Setting(None, _SIDE, "Enlarges images to this side length.", _IN_MEMORY),
    "data.canvas": Setting(None, _SIDE, "Centres images on a square of this side.", _IN_MEMORY),
    "data.distort": Setting(False, BOOL, "Applies a random scale, rotation, shift and tint."),
}
EVAL_SETTINGS = {
    "eval.bn_statistics": Setting(
        "running", one_of("running", "batch"), "The statistics that normalise a test batch.", HAS_BN
    ),
    "eval.batch_size": Setting(
        100, BATCH_SIZE, "Examples per test batch.", when("eval.bn_statistics", "batch")
    ),
    "eval.size": Setting(None, _SIDE, "Side length of a test crop, data.size if unset.", _STREAMED),
    "eval.shorter_side": Setting(
        None,
        integer_between(1, 2048),
        "A test image's shorter side before cropping. If unset, it is 256/224 of data.size, or "
        "eval.size if that is larger.",
        _STREAMED,
    ),
    "eval.crop_rounding": Setting(
        "nearest",
        one_of("nearest", "floor"),
        "Rounds the centre crop's offset as torchvision and timm do, or down as Transformers does.",
        _STREAMED,
    ),
    "eval.crops": Setting(
        1, _CROP_COUNT, "Ten crops are the centre, the corners and their mirror images.", _STREAMED
    ),
    "eval.average": Setting(
        "softmax",
        one_of("softmax", "logits"),
        "The output that is averaged over crops. He et al. use softmax, fb.resnet.torch logits.",
        when("eval.crops", 10),
    ),
}


def derive_image_settings(given: Settings) -> Settings:
    """Returns the changes to unresolved settings that make small images keep their own size."""
    name, directory, size = (given.get(f"data.{key}") for key in ("name", "dir", "size"))
    has_imagenet_stem = "imagenet" in f"{given.get('model.layout')} {given.get('model.family')}"
    is_decided = any(given.get(setting) for setting in ("data.shape", *CROP_SETTINGS))
    if name not in USER_DATA_NAMES or has_imagenet_stem or is_decided:
        return {}
    if not directory:  # Weights may be imported without data, to be evaluated later.
        is_small = size and size <= MAX_SMALL_SIDE
        return {"data.shape": (size, size, 3), "data.size": None} if is_small else {}
    from resnets.data import sources

    try:
        shape, image_count = sources.measure_images(
            name, str(Path(directory).expanduser().absolute())
        )
    except DataError:  # It is raised again if the data is needed.
        return {}
    max_side = MAX_SIDE if name == "arrays" else MAX_SMALL_SIDE
    if not shape or max(shape[:2]) > max_side or (size and shape[:2] != (size, size)):
        return {}
    if name == "folder" and image_count * math.prod(shape) > MAX_IN_MEMORY_BYTES:
        return {"data.size": min(shape[:2]), "eval.shorter_side": min(shape[:2])}
    return {"data.shape": shape, "data.size": None}


def count_classes_and_images(values: Settings) -> tuple[int, int]:
    """Returns the number of classes and the number of training images."""
    name, validation = values["data.name"], values["data.validation"]
    if info := CATALOG.get(name):
        return len(info.class_names), count_training_images(info.sizes["train"], validation)
    if name == IMAGENET and not values["data.dir"]:
        return IMAGENET_CLASSES, count_training_images(IMAGENET_SIZES["train"], validation, True)
    from resnets.data import sources

    return sources.count_classes_and_images(
        name, values["data.dir"], validation, values["data.classes"]
    )


def check_images(values: Settings) -> None:
    name, normalize = values["data.name"], values["data.normalize"]
    if info := CATALOG.get(name):
        count = count_training_images(info.sizes["train"], values["data.validation"])
        if (batch_size := values["train.batch_size"]) > count:
            raise ConfigError(f"train.batch_size={batch_size} exceeds {count:,} training images.")
    if shape := get_in_memory_shape(values):
        _check_in_memory_images(values, *shape)
        return
    size, test_size = values["data.size"], values["eval.size"] or values["data.size"]
    if (shorter := values["eval.shorter_side"] or test_size) < test_size:
        raise ConfigError(f"eval.shorter_side={shorter} is smaller than the crop, {test_size}.")
    if normalize in ("pixel_mean", "gcn_zca") and test_size != size:
        raise ConfigError(f"data.normalize={normalize} fits one size, so eval.size must be {size}.")
    if normalize == "gcn_zca" and size > MAX_WHITENED_SIDE:
        raise ConfigError(f"data.normalize=gcn_zca needs data.size={MAX_WHITENED_SIDE} or less.")


def _check_in_memory_images(values: Settings, height: int, width: int, channels: int) -> None:
    normalize, side = values["data.normalize"], values["data.resize"] or height
    for name in "data.canvas", "data.distort":
        if values[name] and height != width and not values["data.resize"]:
            raise ConfigError(f"{name} needs square images, not {height}×{width}. Set data.resize.")
    if (canvas := values["data.canvas"] or side) < side:
        raise ConfigError(f"data.canvas={canvas} is smaller than the image, {side}.")
    for name in "data.normalize", "data.color_jitter", "data.lighting":
        needs_rgb = normalize == "imagenet" if name == "data.normalize" else values[name]
        if needs_rgb and channels != 3:
            raise ConfigError(
                f"{name}={values[name]} needs RGB, but {values['data.name']} is greyscale."
            )
    if normalize == "gcn_zca" and height * width > MAX_WHITENED_SIDE**2:
        raise ConfigError(
            f"data.normalize=gcn_zca needs images of {MAX_WHITENED_SIDE}×{MAX_WHITENED_SIDE} or "
            f"less, not {height}×{width}. Set a smaller data.shape."
        )
