"""Finds and reads prepared TFDS directories without TensorFlow."""

import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from resnets.data.catalog import DatasetInfo
from resnets.data.examples import Examples, Splits
from resnets.data.file_access import translate_read_errors
from resnets.data.readers.shards import ShardedImages, open_shard
from resnets.data.streamed import Collection, Source
from resnets.errors import DataError

# The prefix separates the cache from TFDS's stock sets. Up to release 0.5.0, it had their format.
CACHE_PREFIX = "resnets_"
_INFO_FILE = "dataset_info.json"


def find_directory(path: Path, name: str) -> Path | None:
    """Returns the newest version of `name` in a TFDS root, data set or version directory."""
    if (path / _INFO_FILE).is_file():
        return path
    directory = path / name if (path / name).is_dir() else path
    configs = (
        list(filter(_list_versions, sorted(directory.glob("*/")))) if directory.name == name else []
    )
    # As in TFDS, a bare name means the default config. The cache's configs are equivalent copies.
    if len(configs) > 1 and not name.startswith(CACHE_PREFIX):
        metadata_file = directory / ".config" / "metadata.json"
        metadata = json.loads(metadata_file.read_bytes()) if metadata_file.exists() else {}
        choices = " or ".join(f"{name}/{config.name}" for config in configs)
        configs = [
            config for config in configs if config.name == metadata.get("default_config_name")
        ]
        if not configs:
            raise DataError(f"{directory} has several configurations. Set data.name={choices}.")
    versions = [version for parent in (directory, *configs) for version in _list_versions(parent)]
    return max(versions, key=lambda version: [*map(int, version.name.split("."))], default=None)


def _list_versions(directory: Path) -> list[Path]:
    candidates = (file.parent for file in sorted(directory.glob(f"[0-9]*.*.*/{_INFO_FILE}")))
    return [version for version in candidates if re.fullmatch(r"\d+\.\d+\.\d+", version.name)]


def read_splits(directory: Path, info: DatasetInfo) -> Splits:
    """Reads a stock or cached copy of a small data set into memory."""
    tfds_info = _read_info(directory, info.name, CACHE_PREFIX + info.name)
    with translate_read_errors(directory):
        return {name: _read_examples(tfds_info, name) for name in info.sizes}


def _read_examples(tfds_info: Any, split: str) -> Examples:
    rows = []
    for path in map(Path, tfds_info.splits[split].filepaths):
        with translate_read_errors(path):
            for row in map(tfds_info.features.deserialize_example_np, open_shard(path).read_all()):
                rows.append((row.get("id", b""), row["image"], row["label"]))
    # Sorting by id undoes TFDS's shuffle. The cache has no ids, and keeps its order.
    _, images, labels = zip(*sorted(rows, key=lambda row: row[0]), strict=True)
    return Examples(np.stack(images), np.array(labels, np.int32))


def read_collection(directory: Path, name: str, verify: bool = True) -> Collection:
    """Opens a classification set. `verify` reads each shard's last record to detect truncation."""
    import tensorflow_datasets as tfds

    info = _read_info(directory, name)
    image_key, label_key, *_ = info.supervised_keys or ("image", "label")
    features = dict(info.features.items())
    feature_types = type(features.get(image_key)), type(features.get(label_key))
    if feature_types != (tfds.features.Image, tfds.features.ClassLabel):
        raise DataError(f"{name} is not an image classification set: it has {', '.join(features)}.")
    if "train" not in info.splits:
        raise DataError(f"{name} has no train split: it has {', '.join(info.splits)}.")

    parse_record = functools.partial(_parse_record, image_key, label_key)

    def open_split(split: Any) -> ShardedImages:
        shards = [open_shard(Path(path)) for path in split.filepaths]
        return ShardedImages(shards, split.shard_lengths, parse_record)

    # A split whose labels are withheld has the label -1 in every record.
    candidates = [open_split(info.splits[s]) for s in ("test", "validation") if s in info.splits]
    sources = [open_split(info.splits["train"]), *(s for s in candidates if s[0][1] >= 0)]
    checksum = hashlib.sha256()
    for source in sources if verify else ():
        source.digests_and_labels  # noqa: B018  This also indexes the shards, with progress.
        last_examples = [source[int(stop) - 1] for stop in np.unique(source.offsets) if stop]
        summary = [(image.size, label) for image, label in last_examples]
        checksum.update(repr((info.name, str(info.version), len(source), summary)).encode())
    splits: dict[str, Source] = dict(zip(("train", "test", "validation"), sources, strict=False))
    return Collection(
        tuple(features[label_key].names), splits, checksum.hexdigest()[:16], directory
    )


def _read_info(directory: Path, *expected_names: str) -> Any:
    import tensorflow_datasets as tfds  # TFDS is slow to import.

    with translate_read_errors(directory):
        info = tfds.builder_from_directory(directory).info
    full_name = f"{info.name}/{info.config_name}" if info.config_name else info.name
    if info.name not in expected_names and full_name not in expected_names:
        raise DataError(f"{directory} contains {full_name}; expected {expected_names[0]}.")
    return info


def _parse_record(image_key: str, label_key: str, record: bytes) -> tuple[bytes, int]:
    """Parses a `tf.train.Example`. Unlike TFDS's decoder, it leaves the image encoded."""
    from tensorflow_datasets.proto import tf_example_pb2

    fields = tf_example_pb2.Example.FromString(record).features.feature
    return fields[image_key].bytes_list.value[0], fields[label_key].int64_list.value[0]
