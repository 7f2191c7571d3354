"""Reads the JSON files that timm and Transformers save beside a model's weights."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from resnets.config.schema import Settings
from resnets.data.preprocessing import IMAGENET_STATISTICS, Normalizer
from resnets.data.text_files import read_text
from resnets.errors import DataError

type Fields = dict[str, Any]
CONFIG_FILE, PREPROCESSOR_FILE = "config.json", "preprocessor_config.json"
# The settings of torchvision's ResNet that its tensors do not determine.
TORCH_NETWORK: Settings = {
    "model.stride_on": "3x3",
    "model.stem_pool": "padded",
    "model.ordering": "original",
    "model.activation": "relu",
    "model.shortcut": "identity",
    "model.norm": "batch",
}
# Older names include the source of the weights, as in tv_resnet50 or gluon_resnet50_v1b.
_PLAIN_RESNET = re.compile(r"((tv|ssl|swsl|gluon)_)?resnet\d+(_v1b)?(\..*)?")
_IGNORED_ARGUMENTS = {"num_classes", "in_chans", "layers", "channels"}  # The tensors give them.
_TRAINING_ONLY_ARGUMENTS = {"drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"}
_TIMM_VALUES = {
    "global_pool": ["avg"],
    "crop_mode": ["center"],
    "interpolation": ["bicubic", "bilinear"],
}
_TRANSFORMERS_VALUES = {
    "model_type": ["resnet"],
    "hidden_act": ["relu"],
    "downsample_in_first_stage": [False],
    "num_channels": [3],
}
_PREPROCESSOR_VALUES = {
    "feature_extractor_type": ["ConvNextFeatureExtractor"],
    "image_processor_type": [
        "ConvNextFeatureExtractor",
        *(f"ConvNextImageProcessor{backend}" for backend in ("", "Fast", "Pil")),
    ],
    "resample": [int(Image.Resampling.BICUBIC), int(Image.Resampling.BILINEAR)],
    "do_resize": [True],
    "do_center_crop": [False],
}
_NUMERIC_KEYS = (
    *("input_size", "test_input_size", "size", "crop_pct", "test_crop_pct"),
    *("mean", "std", "image_mean", "image_std", "rescale_factor"),
)
_MIN_WARPED_SIZE = 384  # From this size on, ConvNextImageProcessor warps images without a crop.


class ModelConfig(NamedTuple):
    settings: Settings
    normalizer: Normalizer = IMAGENET_STATISTICS
    class_names: tuple[str, ...] = ()


def read_model_config(directory: Path, assigned: Settings) -> ModelConfig:
    """Has no settings if config.json is absent or another library's. `assigned` may set a size."""
    if not (path := directory / CONFIG_FILE).is_file():
        return ModelConfig({})
    try:
        fields = _read_fields(path)
        if "model_type" in fields and "architecture" not in fields:
            config = _parse_transformers_config(fields, path)
            if (path := directory / PREPROCESSOR_FILE).is_file():
                settings, normalizer = _parse_preprocessor(_read_fields(path), path, assigned)
                return ModelConfig(config.settings | settings, normalizer, config.class_names)
            return config
        if fields.keys() & {"architecture", "input_size", "mean", "std"}:
            return _parse_timm_config(fields, path, assigned)
        return ModelConfig({})
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise DataError(f"Cannot read {path} as a model's configuration: {error}.") from None


def _read_fields(path: Path) -> Fields:
    """Flattens timm's nested form into its older one."""
    content = json.loads(read_text(path))
    fields = content | (content.get("pretrained_cfg") or {})
    for key in _NUMERIC_KEYS:
        if (value := fields.get(key)) is not None and not _is_numeric(value):
            raise ValueError(f"{key} is {value!r}; expected finite numbers, without quotes")
    return {key: value for key, value in fields.items() if value is not None}


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    if isinstance(value, dict):
        return all(item is None or _is_numeric(item) for item in value.values())
    return isinstance(value, int | float) and math.isfinite(value)


def _check_values(fields: Fields, supported: dict[str, Any], path: Path) -> None:
    for key, values in supported.items():
        if key in fields and fields[key] not in values:
            expected = " or ".join(map(str, values))
            raise DataError(f"{path} has {key}={fields[key]!r}; only {expected} can be imported.")


def _parse_class_names(fields: Fields) -> tuple[str, ...]:
    names = fields.get("label_names") or fields.get("labels") or fields.get("id2label") or ()
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if missing := [index for index, name in enumerate(names) if name in (None, "")]:
        raise ValueError(f"its labels have no name for output {missing[0]}")
    is_placeholder = all(name == f"LABEL_{index}" for index, name in enumerate(names))
    return () if is_placeholder else tuple(map(str, names))


def _make_normalizer(mean: Any, std: Any, scale: float = 255) -> Normalizer:
    mean, std = (np.broadcast_to(scale * np.float32(values), 3).copy() for values in (mean, std))
    if not (np.isfinite([mean, std]).all() and (std > 0).all()):
        raise ValueError("the mean must be finite, and the standard deviation above 0")
    return Normalizer(mean, std)


def _parse_timm_config(fields: Fields, path: Path, assigned: Settings) -> ModelConfig:
    if not _PLAIN_RESNET.fullmatch(architecture := fields.get("architecture", "resnet0")):
        raise DataError(
            f"{path} has architecture={architecture!r}. Only timm's plain ResNets, such as "
            "resnet50, can be imported."
        )
    arguments = fields.get("model_args", {}).keys() - _IGNORED_ARGUMENTS
    if unsupported := sorted(arguments - _TRAINING_ONLY_ARGUMENTS):
        raise DataError(f"{path} sets model_args.{unsupported[0]}, which is not supported.")
    _check_values(fields, _TIMM_VALUES, path)
    defaults = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    normalizer = _make_normalizer(**{key: fields.get(key, defaults[key]) for key in defaults})
    settings = _get_timm_resize_settings(fields, assigned) | {"data.normalize": "imagenet"}
    network = TORCH_NETWORK if "architecture" in fields else {}
    return ModelConfig(network | settings, normalizer, _parse_class_names(fields))


def _get_timm_resize_settings(fields: Fields, assigned: Settings) -> Settings:
    """Uses timm's defaults for missing keys, and the test resolution of timm's validate.py."""
    fields = {"input_size": (3, 224, 224), "crop_pct": 0.875, **fields}
    fields.setdefault("test_input_size", fields["input_size"])
    fields.setdefault("test_crop_pct", fields["crop_pct"])
    *_, height, size = fields["input_size"]
    *_, test_height, test_size = fields["test_input_size"]
    if (height, test_height) != (size, test_size):
        raise ValueError("input_size and test_input_size must be square")
    crop_fraction, test_crop_fraction = fields["crop_pct"], fields["test_crop_pct"]
    if not (0 < crop_fraction <= 1 and 0 < test_crop_fraction <= 1):
        raise ValueError("crop_pct and test_crop_pct must be above 0 and at most 1")
    eval_size = assigned.get("eval.size") or assigned.get("data.size") or test_size
    fraction = crop_fraction if eval_size == size != test_size else test_crop_fraction
    return {
        "data.size": size,
        "eval.size": None if eval_size == assigned.get("data.size", size) else eval_size,
        "eval.shorter_side": math.floor(eval_size / fraction),
        "data.interpolation": fields.get("interpolation", "bicubic"),
    }


def _parse_transformers_config(fields: Fields, path: Path) -> ModelConfig:
    _check_values(fields, _TRANSFORMERS_VALUES, path)
    stride_on = "1x1" if fields.get("downsample_in_bottleneck") else "3x3"
    settings = TORCH_NETWORK | {"model.stride_on": stride_on}
    return ModelConfig(settings, class_names=_parse_class_names(fields))


def _parse_preprocessor(
    fields: Fields, path: Path, assigned: Settings
) -> tuple[Settings, Normalizer]:
    """Follows ConvNextImageProcessor, which Transformers uses for ResNets, and its defaults."""
    _check_values(fields, _PREPROCESSOR_VALUES, path)
    size = fields.get("size", _MIN_WARPED_SIZE)
    if isinstance(size, dict) and not (size := size.get("shortest_edge")):
        raise ValueError(f"size is {fields['size']}; expected a shortest_edge")
    if size >= _MIN_WARPED_SIZE:
        raise DataError(
            f"{path} has size={size}, at which images are warped to a square. Only a centre crop, "
            f"which sizes below {_MIN_WARPED_SIZE} select, can be imported."
        )
    eval_size = assigned.get("eval.size") or assigned.get("data.size") or size
    settings = {
        "data.size": size,
        "data.interpolation": Image.Resampling(fields.get("resample", 3)).name.lower(),
        "data.normalize": "imagenet",
        "eval.shorter_side": int(eval_size / fields.get("crop_pct", 0.875)),
        "eval.crop_rounding": "floor",
    }
    mean, std = fields.get("image_mean", 0.5), fields.get("image_std", 0.5)
    if not fields.get("do_normalize", True):
        mean, std = 0, 1
    factor = fields.get("rescale_factor", 1 / 255) if fields.get("do_rescale", True) else 1
    return settings, _make_normalizer(mean, std, 1 / factor)
