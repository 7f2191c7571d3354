"""Random access to encoded images in TFRecord, array_record and tar files."""

import contextlib
import functools
import io
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from array_record.python.array_record_module import ArrayRecordReader
from PIL import Image

from resnets.data.examples import compute_image_digest
from resnets.data.file_access import read_range, translate_read_errors
from resnets.data.image_io import open_image
from resnets.data.index_cache import load_index
from resnets.data.passes import track_progress
from resnets.errors import DataError


@dataclass(frozen=True)
class TFRecordShard:
    """Each record is a length (8 bytes), its checksum (4), the data and its checksum (4)."""

    path: Path

    def __getitem__(self, index: int) -> bytes:
        start, stop = self._offsets[index : index + 2].tolist()
        return _verify_checksum(read_range(self.path, start + 12, stop - start - 12))

    def read_all(self) -> list[bytes]:
        return [self[index] for index in range(len(self._offsets) - 1)]

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return load_index([self.path], self._scan_offsets)

    def _scan_offsets(self) -> np.ndarray:
        offsets, file_size = [0], self.path.stat().st_size
        while offsets[-1] < file_size:
            (length,) = struct.unpack(
                "<Q", _verify_checksum(read_range(self.path, offsets[-1], 12))
            )
            offsets.append(offsets[-1] + 16 + length)
        if offsets[-1] > file_size:
            raise EOFError("it ends inside a record")
        return np.array(offsets)


@dataclass(frozen=True)
class ArrayRecordShard:
    """The file is opened for each read, as 1,000 open shards would exhaust the descriptors."""

    path: Path

    def __getitem__(self, index: int) -> bytes:
        options = "readahead_buffer_size:0,max_parallelism:0"
        with contextlib.closing(ArrayRecordReader(str(self.path), options)) as reader:
            return reader.read([index])[0]

    def read_all(self) -> list[bytes]:
        with contextlib.closing(ArrayRecordReader(str(self.path))) as reader:
            return reader.read_all()


@dataclass(frozen=True)
class TarShard:
    path: Path
    members: np.ndarray  # Each row has an image's offset, size and label.

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        offset, size, label = self.members[index].tolist()
        return read_range(self.path, offset, size), label

    def read_all(self) -> Iterable[tuple[bytes, int]]:
        return (self[index] for index in range(len(self.members)))


def open_shard(path: Path) -> TFRecordShard | ArrayRecordShard:
    if ".array_record" in path.name:
        return ArrayRecordShard(path)
    if ".tfrecord" in path.name:
        return TFRecordShard(path)
    raise DataError(f"{path} is neither TFRecord nor array_record. Prepare the set as one of them.")


class ShardedImages:
    """A `Source` over shards. `parse_record` maps a record to an encoded image and its label."""

    def __init__(
        self,
        shards: Sequence[TFRecordShard | ArrayRecordShard | TarShard],
        shard_lengths: Sequence[int],
        parse_record: Callable[[Any], tuple[bytes, int]] = lambda record: record,
    ) -> None:
        self.shards, self._parse_record = shards, parse_record
        self.offsets = np.cumsum([0, *shard_lengths])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        shard, record_index = self._locate_record(index)
        with translate_read_errors(shard.path):
            encoded, label = self._parse_record(shard[record_index])
        name = self.describe_image(index)
        return open_image(
            io.BytesIO(encoded), name=name, apply_exif=False, check_range=False
        ), label

    def describe_image(self, index: int) -> str:
        shard, record_index = self._locate_record(index)
        return f"{record_index} of {shard.path}"

    @functools.cached_property
    def digests_and_labels(self) -> np.ndarray:
        return load_index([shard.path for shard in self.shards], self._hash_records, "hashes-")

    def _hash_records(self) -> np.ndarray:
        def hash_records() -> Iterator[tuple[int, int]]:
            for shard in self.shards:
                with translate_read_errors(shard.path):
                    for encoded, label in map(self._parse_record, shard.read_all()):
                        yield compute_image_digest(encoded), label

        rows = list(track_progress(hash_records(), len(self), "Hashing", "images"))
        return np.array(rows, np.int64).reshape(-1, 2)

    def _locate_record(self, index: int) -> tuple[Any, int]:
        shard_index = int(np.searchsorted(self.offsets, index, "right")) - 1
        return self.shards[shard_index], index - int(self.offsets[shard_index])


def _verify_checksum(field: bytes) -> bytes:
    """Returns `field` without its last four bytes, which are TensorFlow's masked CRC-32C."""
    crc = google_crc32c.value(content := field[:-4])
    if field[-4:] != struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32):
        raise ValueError("a record's checksum does not match")
    return content
