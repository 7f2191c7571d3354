"""Creates a run directory from weights that have PyTorch's tensor names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from resnets import build, console
from resnets.config import identity
from resnets.config.loader import ConfigOrName, as_config, restore_config
from resnets.config.resolver import is_needed_for_inference
from resnets.config.schema import Config, Settings, flatten, get_assigned_settings
from resnets.config.settings.data import CROP_SETTINGS, MAX_SMALL_SIDE, derive_image_settings
from resnets.data.cache import find_source
from resnets.data.catalog import CATALOG, IMAGENET, IMAGENET_CLASSES
from resnets.errors import ConfigError
from resnets.interchange import weight_files
from resnets.interchange.architecture import infer_architecture
from resnets.interchange.model_configs import TORCH_NETWORK
from resnets.interchange.torch_names import make_torch_views
from resnets.interchange.weight_files import Tensors, WeightFile
from resnets.models.network import Network
from resnets.models.variables import Tree, compute_digest, count_values, find_shape_mismatch
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.runs.stored_weights import create_weights_run

_SIZE_SETTINGS = "data.size", "eval.size"
_LOGGED_SETTINGS = "eval.shorter_side", "data.interpolation", "data.shape", "data.name"
# If the user assigns a setting of one group, none of that group is taken from the weights.
_ALTERNATIVES = (
    {"model.depth", "model.stages"},
    {"model.width", "model.channels"},
    {"data.shape", "data.size"},
)
_PLACEHOLDER_CLASS_COUNT = 2  # For the zero classifier of weights that have none.


def import_weights(
    weights: str | os.PathLike[str],
    config: ConfigOrName | None = None,
    workdir: str | os.PathLike[str] | None = None,
    class_names: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Creates a run from the weights of a ResNet from torchvision, timm, Transformers or `export`.

    Args:
        weights: A safetensors file, a model's directory, or a Hugging Face model name.
        config: Supplies what the model's files do not state, and is "imagenet_torch" by default.
            A value that the user assigned in it also takes precedence over those files.
        workdir: The run directory to create. By default it is runs/<name of the weights>.
        class_names: One name per output. By default they come from the weights or the data set.

    Returns:
        The "model" title, the count of "parameters", and "workdir".

    Example:
        >>> (file,) = resnets.export("resnet20", "safetensors", "exported")
        >>> run = resnets.import_weights(file)["workdir"]
        Read the network's settings and preprocessing from the file's metadata.
    """
    config = as_config("imagenet_torch" if config is None else config)
    assigned_names = get_assigned_settings(config)
    assigned = {n: v for n, v in flatten(config).items() if n in assigned_names and v is not None}
    file = weight_files.read_weight_file(weights, assigned)
    has_classifier = _count_classes(file) is not None
    config = _resolve_with_conventions(config, file, assigned)
    settings = identity.serialize_settings(config)
    _check_parts(weights, file.settings, settings)
    model = Network(build.make_network_spec(config))
    variables = _convert_tensors(weights, file.tensors, model, has_classifier)

    normalizer = file.normalizer
    if config.data.normalize != file.settings["data.normalize"]:
        normalizer = build.compute_normalizer(config, build.open_dataset(config))
    parent = {"source": os.fspath(weights), "digest": compute_digest(file.tensors)}
    if file.data_fingerprint:
        parent["data_fingerprint"] = file.data_fingerprint
    given_names = file.class_names if class_names is None else tuple(class_names)
    if class_names is not None and not (given_names and has_classifier):
        raise ConfigError("Class names were given, but they are empty or there is no classifier.")
    names = _choose_class_names(config, given_names) if has_classifier else ()
    run = RunDirectory(workdir or _make_default_workdir(weights))
    record = RunRecord(settings, None, "float32", names, parent)
    create_weights_run(run, record, normalizer, variables, "imported")
    _log_settings(file, config, settings, assigned)
    if not has_classifier:
        console.log_info("These weights have no classifier. Fine-tune them before you predict.")
    elif not given_names:
        console.log_info(f"Assumed the class order {', '.join(map(repr, names[:3]))}, ...")
    count = count_values(variables["params"])
    return {"model": model.description.title, "parameters": count, "workdir": str(run.path)}


def _make_default_workdir(weights: str | os.PathLike[str]) -> Path:
    path = Path(os.path.abspath(weights))
    path = path.parent if path.name == weight_files.FILE_NAME else path
    return Path("runs", path.name.removesuffix(".safetensors"))


def _count_classes(file: WeightFile) -> int | None:
    """Returns None if the weights have no classifier."""
    names = (f"{layer}.{leaf}" for layer in ("fc", "conv_classes") for leaf in ("weight", "bias"))
    return next((len(np.atleast_1d(file.tensors[n])) for n in names if n in file.tensors), None)


def _resolve_with_conventions(config: ConfigDict, file: WeightFile, assigned: Settings) -> Config:
    conventions = {n: v for n, v in file.settings.items() if not isinstance(v, dict)}
    is_resized = any(assigned.get(n) not in (None, conventions.get(n)) for n in _SIZE_SETTINGS)
    if file.assumed is None and is_resized:
        conventions |= {"eval.size": None, "eval.shorter_side": None}  # They suit the stored size.
    conventions |= _choose_data_settings(config, file, assigned)
    excluded = set(assigned).union(*(group for group in _ALTERNATIVES if group & assigned.keys()))
    conventions = {name: value for name, value in conventions.items() if name not in excluded}
    is_streamed = not assigned.keys().isdisjoint(CROP_SETTINGS)
    if _has_small_images(file) and not (is_streamed or "data.shape" in assigned):
        conventions |= _choose_image_shape(config, file, conventions.get("data.name"))
    conventions |= {"train.epochs": None, "train.steps": 1}  # Epochs would require the data set.
    return restore_config(conventions, config)


def _choose_data_settings(config: ConfigDict, file: WeightFile, assigned: Settings) -> Settings:
    """Replaces a recipe's ImageNet by a data set that suits the weights."""
    name, count = config.data.name, _count_classes(file)
    directory = config.data.dir and os.path.expanduser(config.data.dir)
    settings: Settings = {}
    if name == IMAGENET and "data.name" not in assigned:
        name = IMAGENET if count == IMAGENET_CLASSES else "folder"
        for info in CATALOG.values():
            is_match = (len(info.class_names), info.image_shape[2]) == (
                count,
                _count_channels(file),
            )
            if _has_small_images(file) and is_match and find_source(info, directory):
                name = info.name
    if name not in CATALOG or count not in (None, len(CATALOG[name].class_names)):
        settings["data.classes"] = count or _PLACEHOLDER_CLASS_COUNT
    return settings | {"data.name": name}


def _has_small_images(file: WeightFile) -> bool:
    """Returns whether the weights state no image size, and are for a data set such as CIFAR."""
    has_size = file.settings.get("data.size") or file.settings.get("data.shape")
    return not has_size and (file.assumed is None or file.settings.get("model.layout") == "cifar")


def _count_channels(file: WeightFile) -> int:
    return next(iter(np.shape(file.tensors.get("conv1.weight", ()))[1:]), 3)


def _choose_image_shape(config: ConfigDict, file: WeightFile, data_name: str | None) -> Settings:
    """Replaces an ImageNet recipe's test crop by whole images: small ones as they are, or 32×32."""
    given = {"data.name": data_name or config.data.name, "data.dir": config.data.dir}
    if given["data.name"] in CATALOG or (side := config.data.size or 32) > MAX_SMALL_SIDE:
        return {}
    has_side = config.data.size or file.assumed is None
    measured = None if has_side else derive_image_settings(given).get("data.shape")
    height, width = measured[:2] if measured else (side, side)
    return {"data.shape": (height, width, _count_channels(file)), "data.size": None}


def _check_parts(source: object, stored: Settings, requested: Settings) -> None:
    """A weight file contains no code, so the config must supply each user-defined part."""
    for name, record in stored.items():
        if not (isinstance(record, dict) and is_needed_for_inference(name)):
            continue
        part = identity.format_setting_value(record) if record else "a custom part"
        prefix = f"{source} was trained with {name}={part}, but the config has"
        actual = identity.format_setting_value(requested[name])
        if not isinstance(requested[name], dict):
            raise ConfigError(f"{prefix} {actual}. Pass the config file that defines that part.")
        if record and not identity.is_same_value(record, requested[name]):
            raise ConfigError(f"{prefix} {actual}, which is a different part or version.")


def _convert_tensors(
    source: object, tensors: Tensors, model: Network, has_classifier: bool
) -> Tree:
    shapes = model.compute_variable_shapes()
    variables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes)
    views = make_torch_views(model.description, variables)
    if not has_classifier:
        views = {name: view for name, view in views.items() if not name.startswith("fc.")}
    if mismatch := find_shape_mismatch(tensors, views):
        if tensors.keys().isdisjoint(views):
            mismatch = f"none of its tensors, such as {min(tensors, default='')!r}, is a ResNet's"
        elif depth := infer_architecture(tensors).get("model.depth"):
            mismatch += f". It has {depth} layers"
        raise ConfigError(f"{source} does not fit {model.description.title}: {mismatch}.")
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise ConfigError(f"{source} has values that are not finite, in {name}.")
        views[name][...] = tensor
    return variables


def _log_settings(file: WeightFile, config: Config, actual: Settings, assigned: Settings) -> None:
    for name, value in file.settings.items():
        is_known = file.assumed is None or (name in TORCH_NETWORK and name not in file.assumed)
        is_replaced = name in assigned and not isinstance(value, dict | None)
        if is_known and is_replaced and value != actual[name]:
            text = identity.format_setting_value(actual[name])
            console.log_warning(f"{name}: the weights have {value}, but the config sets {text}.")
    if file.assumed is None:
        console.log_info("Read the network's settings and preprocessing from the file's metadata.")
        return
    if config.data.size:
        resize = build.make_resize_and_crop(config)
        actual = actual | {"eval.size": resize.test_size, "eval.shorter_side": resize.shorter_side}
    known = file.settings.keys() - file.assumed
    known |= {"eval.size"} if "data.size" in known else set()
    names = *file.settings, *TORCH_NETWORK, *_SIZE_SETTINGS, *_LOGGED_SETTINGS
    texts = {
        name: f"{name}={actual[name]}"
        for name in names
        if name not in assigned and not isinstance(actual[name], dict | None)
    }
    for prefix, is_known in ("Read from the model's files:", True), ("Assumed", False):
        if selected := [text for name, text in texts.items() if (name in known) == is_known]:
            console.log_info(f"{prefix} {', '.join(selected)}")
    if config.data.normalize == file.settings["data.normalize"]:
        mean, std = (np.round(a.astype(float) / 255, 4).tolist() for a in file.normalizer[:2])
        console.log_info(f"Pixels on 0-1 are normalised with mean {mean} and std {std}")


def _choose_class_names(config: Config, given: tuple[str, ...]) -> tuple[str, ...]:
    """Falls back to the output indices, which match no directory with a non-numeric name."""
    from resnets.data.readers import class_directories, imagenet_archives  # TFDS is slow to import.

    count, data = build.get_class_count(config), config.data
    if given and len(given) != count:
        raise ConfigError(
            f"Expected {count:,} class names, got {len(given):,}, from {given[0][:40]!r} to "
            f"{given[-1][:40]!r}. A file of names has one per line, and no header."
        )
    names: tuple[str, ...] = ()
    if count == IMAGENET_CLASSES and (data.name == IMAGENET or config.model.layout == "imagenet"):
        names = imagenet_archives.get_class_names()
    if given:
        # Transformers has "crane" for both "crane (bird)" and "crane (machine)". Only our spelling
        # of ImageNet's names also matches directories that are named by synset.
        is_imagenet = given == tuple(re.sub(r"^crane .*\)$", "crane", name) for name in names)
        return names if is_imagenet else given
    if data.name in CATALOG and not names:
        names = CATALOG[data.name].class_names
    elif data.name == "folder" and data.dir and Path(data.dir).is_dir() and not names:
        names = class_directories.list_class_names(Path(data.dir))
        if list(names) != sorted(names, key=_make_natural_sort_key):  # The order is ambiguous.
            names = ()
    return names if len(names) == count else tuple(map(str, range(count)))


def _make_natural_sort_key(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name.casefold())
