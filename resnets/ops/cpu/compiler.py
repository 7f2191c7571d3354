"""Compiles a kernel for a CPU, caches its object code on disk, and registers it with XLA."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm

from resnets.ops.cpu import ffi_header
from resnets.ops.cpu.handler import Kernel, emit_module

_engines: dict[str, Any] = {}  # By FFI target name. An engine owns its code's memory.


class Target(NamedTuple):
    """A processor. `accumulators` is how many vector registers a matrix product may fill."""

    triple: str
    cpu: str
    features: str
    lanes: int
    accumulators: int


@functools.cache
def find_host_target() -> Target | None:
    """Returns None for a platform, processor, FFI or LLVM that the kernels do not support."""
    if sys.platform != "linux" or ffi_header.get_version() not in ffi_header.KNOWN_VERSIONS:
        return None
    if llvm.llvm_version_info < (20,):  # Colab's llvmlite 0.44 lacks opaque pointers.
        return None
    features = llvm.get_host_cpu_features()
    host = llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten()
    if features.get("avx512f"):
        return Target(*host, lanes=16, accumulators=24)
    if features.get("avx2") and features.get("fma"):
        return Target(*host, lanes=8, accumulators=12)
    return Target(*host, lanes=4, accumulators=24) if platform.machine() == "aarch64" else None


def _create_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture = llvm.Target.from_triple(target.triple)
    return architecture.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def compile_object(kernel: Kernel, target: Target) -> bytes:
    module, machine = emit_module(kernel, target.lanes), _create_machine(target)
    module.triple = target.triple
    parsed = llvm.parse_assembly(str(module))
    # The code is vectorised and unrolled already.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


@functools.cache
def _hash_sources() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    versions = ffi_header.read_header(), llvm.llvm_version_info
    return hashlib.sha256(repr((sources, versions)).encode()).hexdigest()


def get_cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "resnets"


def _load_or_compile(name: str, kernel: Kernel, target: Target) -> bytes:
    """A cached file starts with its checksum, as damaged code would crash the process."""
    path = get_cache_root() / "kernels" / name
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:32] == hashlib.sha256(content[32:]).digest():
            return content[32:]
    code = compile_object(kernel, target)
    with contextlib.suppress(OSError):  # A read-only home costs compile time and nothing else.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


def register_kernel(kernel: Kernel, target: Target, key: object) -> str:
    """Returns the name of the kernel's FFI target. `repr(key)` must determine the kernel's code."""
    identity = key, kernel.inputs, kernel.outputs, target, _hash_sources()
    name = f"resnets_{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
    if name not in _engines:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_machine(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(_load_or_compile(name, kernel, target)))
        engine.finalize_object()
        if _engines.setdefault(name, engine) is engine:
            handler_type = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
            handler = handler_type(engine.get_function_address("handler"))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name
