"""Reads and writes safetensors files, with the settings that their weights require."""

import base64
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy

from resnets.config import identity, validation
from resnets.config.schema import SETTINGS, Settings
from resnets.data.preprocessing import IMAGENET_STATISTICS, Normalizer
from resnets.errors import DataError
from resnets.interchange import model_configs
from resnets.interchange.architecture import infer_architecture
from resnets.interchange.torch_names import convert_tensor_names, make_torch_views
from resnets.models.variables import compute_digest
from resnets.runs.run_directory import RunDirectory
from resnets.training.trained_model import TrainedModel

type Tensors = dict[str, np.ndarray]
FILE_NAME = "model.safetensors"
_TORCH_CONVENTIONS: Settings = {
    "model.stride_on": "3x3",
    "model.stem_pool": "padded",
    "model.zero_channels": "centered",
}
# An export has a marker tensor for each of these that differs, so that a strict load fails.
_UNMARKED_VALUES = _TORCH_CONVENTIONS | model_configs.TORCH_NETWORK
_UNMARKED_VALUES |= {
    f"model.{name}": None
    for name in (
        *("branch", "pelu_form", "shortcut_scale", "branch_scale"),
        *("shortcut_dropout", "inverted_dropout"),
    )
}
_MARKER_PREFIX, _CUSTOM_PART = "resnets_requires.", "custom"
_CHECKSUM_KEY, _FINGERPRINT_KEY = "resnets.checksum", "resnets.data_fingerprint"
_EXPORTED_NAMES = re.compile(
    r"model\.|eval\.|data\.(normalize|size|shape|resize|canvas|interpolation)"
)
_LEGACY_PART_SETTINGS = "model.activation", "model.ordering", "model.shortcut"
_FLOAT_DTYPES = "F16", "BF16", "F32", "F64"  # Importing JAX registers bfloat16 with NumPy.


class WeightFile(NamedTuple):
    """In `settings`, a user-defined part is its record, or an empty dict if the file has none.

    `assumed` names the settings that are only PyTorch's conventions, and is None for our exports.
    """

    tensors: Tensors
    settings: Settings
    assumed: set[str] | None
    normalizer: Normalizer = IMAGENET_STATISTICS
    class_names: tuple[str, ...] = ()
    data_fingerprint: str | None = None


def get_exported_settings(trained: TrainedModel) -> Settings:
    serialized = identity.serialize_settings(trained.config)
    return {name: value for name, value in serialized.items() if _EXPORTED_NAMES.match(name)}


def encode_safetensors(trained: TrainedModel) -> bytes:
    """Stores the preprocessing as metadata, because PyTorch would reject it as extra tensors."""
    trained.check_parts_unchanged()
    settings = get_exported_settings(trained)
    metadata = {
        "format": "pt",
        "resnets.settings": json.dumps(settings),
        "resnets.class_names": json.dumps(trained.class_names),
        "resnets.preprocessing": base64.b64encode(trained.normalizer.to_npz()).decode(),
    }
    if trained.workdir:
        record = RunDirectory(trained.workdir).read_record()
        if fingerprint := record.data_fingerprint or (record.parent or {}).get("data_fingerprint"):
            metadata[_FINGERPRINT_KEY] = fingerprint
    views = make_torch_views(trained.model.description, jax.device_get(trained.variables))
    tensors = {name: np.ascontiguousarray(view) for name, view in views.items()}
    if not trained.class_names:  # It was imported without a classifier.
        del tensors["fc.weight"], tensors["fc.bias"]
    metadata[_CHECKSUM_KEY] = _compute_checksum(tensors, metadata)
    for name, torch_value in _UNMARKED_VALUES.items():
        if (value := settings[name]) not in (None, torch_value):
            text = _CUSTOM_PART if isinstance(value, dict) else value
            tensors[f"{_MARKER_PREFIX}{name}={text}"] = np.ones(1, np.float32)
    return safetensors.numpy.save(tensors, metadata)


def _compute_checksum(tensors: Tensors, metadata: dict[str, str]) -> str:
    texts = [metadata[f"resnets.{name}"] for name in ("settings", "class_names", "preprocessing")]
    return f"{compute_digest(tensors)}-{zlib.crc32(json.dumps(texts).encode()):08x}"


def has_valid_checksum(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _CHECKSUM_KEY in (file.metadata() or ()) and bool(read_weight_file(path))
    except (OSError, DataError, safetensors.SafetensorError):
        return False


def read_weight_file(
    source: str | os.PathLike[str], assigned: Settings | None = None
) -> WeightFile:
    """Reads a file, a directory or a Hugging Face model. `assigned` has the user's settings."""
    path = Path(source).expanduser()
    if not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.safetensors)", str(source)):
        # An unsupported architecture is rejected before its weights are downloaded.
        json_files = model_configs.CONFIG_FILE, model_configs.PREPROCESSOR_FILE
        model_configs.read_model_config(_download_files(str(source), *json_files), {})
        path = _download_files(str(source), FILE_NAME)
    if not path.exists():
        raise DataError(
            f"{source} does not exist. Expected a safetensors file, a model's directory, or a "
            "Hugging Face name such as timm/resnet18.a1_in1k."
        )
    if path.is_dir():
        path /= FILE_NAME
    try:
        with safetensors.safe_open(path, "numpy") as file:
            is_export = any(name.startswith("resnets.") for name in file.metadata() or ())
            if not is_export:  # This names an unsupported architecture, so it comes first.
                config = model_configs.read_model_config(path.parent, assigned or {})
            tensors, marked = _read_tensors(file, path)
            if is_export:
                return _parse_export(path, tensors, file.metadata())
    except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise DataError(
            f"Cannot read {path} as safetensors ({error}). To convert a PyTorch checkpoint, use "
            "safetensors.torch.save_file."
        ) from None
    known = infer_architecture(tensors) | config.settings | marked
    settings = _TORCH_CONVENTIONS | {"data.normalize": "imagenet"} | known
    return WeightFile(tensors, settings, settings.keys() - known, *config[1:])


def _read_tensors(file: Any, path: Path) -> tuple[Tensors, Settings]:
    """Returns the network's tensors under torchvision's names, and the settings of its markers."""
    tensors, settings = {}, {}
    for stored_name, name in convert_tensor_names(file.keys(), path).items():
        if name.startswith(_MARKER_PREFIX):
            name, _, text = name.removeprefix(_MARKER_PREFIX).partition("=")
            settings[name] = {} if text == _CUSTOM_PART else validation.parse_value(name, text)
        elif not name.endswith("num_batches_tracked"):
            if (dtype := file.get_slice(stored_name).get_dtype()) not in _FLOAT_DTYPES:
                raise DataError(
                    f"{stored_name} in {path} has dtype {dtype}; expected one of "
                    f"{', '.join(_FLOAT_DTYPES)}. Dequantize the weights first."
                )
            tensors[name] = file.get_tensor(stored_name)
    return tensors, settings


def _parse_export(path: Path, tensors: Tensors, metadata: dict[str, str]) -> WeightFile:
    if metadata.get(_CHECKSUM_KEY) not in (None, _compute_checksum(tensors, metadata)):
        raise DataError(
            f"{path} has changed since it was exported. Export it again or, if you changed "
            f"it, save it without {_CHECKSUM_KEY} in its metadata."
        )
    # 0.4.0 omitted exactly the settings whose value was a user-defined part.
    stored = {name: {} for name in _LEGACY_PART_SETTINGS} | json.loads(metadata["resnets.settings"])
    settings = {name: value for name, value in stored.items() if name in SETTINGS}
    normalizer = Normalizer.from_npz(base64.b64decode(metadata["resnets.preprocessing"]))
    class_names = tuple(json.loads(metadata["resnets.class_names"]))
    fingerprint = metadata.get(_FINGERPRINT_KEY)
    return WeightFile(tensors, settings, None, normalizer, class_names, fingerprint)


def _download_files(name: str, *file_names: str) -> Path:
    from huggingface_hub import snapshot_download  # It is slow to import.

    try:
        return Path(snapshot_download(name, allow_patterns=list(file_names)))
    except Exception as error:  # Its errors have no common type.
        cause = str(error).strip().splitlines()[0]
        raise DataError(f"{name} is neither a file nor a Hugging Face model ({cause}).") from None
