"""Encodes Caffe's protobuf messages as text (prototxt) and as binary (caffemodel)."""

from typing import Any

import numpy as np
from google.protobuf import text_encoding

type Message = dict[str, Any]  # A list is a repeated field, so an empty list omits the field.


class Enum(str):
    """An enum value, which is written without quotes."""


def make_layer(name: str, kind: str, bottom: list[str], top: list[str], **fields: Any) -> Message:
    return {"name": name, "type": kind, "bottom": bottom, "top": top, **fields}


def format_text(message: Message, indent: str = "") -> str:
    text = ""
    for name, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                text += f"{indent}{name} {{\n{format_text(value, indent + '  ')}{indent}}}\n"
            else:
                text += f"{indent}{name}: {_format_scalar(value)}\n"
    return text


def _format_scalar(value: Any) -> str:
    if isinstance(value, str) and not isinstance(value, Enum):
        return f'"{text_encoding.CEscape(value.encode(errors="surrogateescape"), False)}"'
    return str(value).lower() if isinstance(value, bool) else str(value)


def encode_layers(layers: list[Message]) -> bytes:
    """Encodes the layers that have blobs as a NetParameter, with caffe.proto's field numbers."""
    return b"".join(_encode_field(100, _encode_layer(layer)) for layer in layers if layer["blobs"])


def _encode_layer(layer: Message) -> bytes:
    header = _encode_field(1, layer["name"].encode()) + _encode_field(2, layer["type"].encode())
    return header + b"".join(_encode_field(7, _encode_blob(blob)) for blob in layer["blobs"])


def _encode_blob(array: np.ndarray) -> bytes:
    shape = _encode_field(7, _encode_field(1, b"".join(map(_encode_varint, array.shape))))
    if not array.ndim:
        # Caffe rejects a scalar of shape (1,), and OpenCV one of shape (). Both accept the legacy
        # fields num, channels, height and width.
        shape = b"".join(_encode_varint(number << 3) + _encode_varint(1) for number in range(1, 5))
    return _encode_field(5, array.astype("<f4").tobytes()) + shape


def _encode_field(number: int, content: bytes) -> bytes:
    return _encode_varint(number << 3 | 2) + _encode_varint(len(content)) + content


def _encode_varint(n: int) -> bytes:
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + _encode_varint(n >> 7)
