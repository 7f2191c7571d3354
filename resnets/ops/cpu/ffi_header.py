"""Reads the layout of XLA's foreign function interface from the C header that jaxlib ships."""

import ctypes
import functools
import re
from pathlib import Path
from typing import Any

import jax

# The (major, minor) versions whose calling convention `handler` follows.
KNOWN_VERSIONS = {(0, 4), (0, 5), (0, 6)}
_SCALAR_TYPES = {"size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64, "int": ctypes.c_int}


@functools.cache
def read_header() -> str:
    """Returns the header without its comments, or "" if jaxlib has none."""
    path = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    return re.sub(r"//.*", "", path.read_text()) if path.exists() else ""


def get_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", read_header())))


@functools.cache
def parse_struct(name: str) -> Any:
    """Returns `struct XLA_FFI_<name>` as a ctypes structure."""
    (body,) = re.findall(rf"struct XLA_FFI_{name} \{{(.*?)\}}", read_header(), re.DOTALL)
    body = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", r"void* \1", body)
    fields = [(field, _parse_type(c_type)) for c_type, field in re.findall(r"(\S+) (\w+);", body)]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def _parse_type(c_type: str) -> Any:
    if c_type.endswith("*"):
        return ctypes.c_void_p
    if f"struct {c_type} {{" in read_header():
        return parse_struct(c_type.removeprefix("XLA_FFI_"))
    # What remains are enumerations, and the 32 bits of XLA_FFI_Handler_Traits.
    return _SCALAR_TYPES.get(c_type, ctypes.c_int)


def get_offset(path: str) -> int:
    """Returns a field's byte offset, given a path such as "CallFrame.args.size"."""
    name, *fields = path.split(".")
    struct, offset = parse_struct(name), 0
    for field in fields:
        offset += getattr(struct, field).offset
        struct = dict(struct._fields_)[field]
    return offset
