"""Compiles a Triton kernel, and launches it from a JAX program."""

import functools
import re
import zlib
from typing import Any, NamedTuple

import jax
import triton
from jax import Array, ShapeDtypeStruct
from jaxlib import gpu_triton
from triton.backends.compiler import GPUTarget

COMPUTE_CAPABILITY, MAX_SHARED_BYTES = 90, 232_448
_POINTER_TYPES = {"float32": "*fp32", "bfloat16": "*bf16", "int32": "*i32"}
_ALIGNMENT = 16
# XLA assembles the PTX, and its ptxas may be older than Triton's. CUDA 12.3 reads this version.
_PTX_VERSION = 83


class Launch(NamedTuple):
    """`inputs` and `outputs` follow the kernel's pointer parameters. An absent one is None."""

    kernel: Any
    inputs: dict[str, Any]
    outputs: dict[str, ShapeDtypeStruct | None]
    program_count: int
    warps: int
    constants: dict[str, Any]


@functools.cache
def _compile(kernel: Any, pointer_types: tuple, constants: tuple, warps: int) -> Any:
    signature = {name: dict(pointer_types).get(name, "constexpr") for name in kernel.arg_names}
    attributes = {
        (kernel.arg_names.index(name),): [["tt.divisibility", _ALIGNMENT]]
        for name, _ in pointer_types
    }
    source = triton.compiler.ASTSource(kernel, signature, dict(constants), attributes)
    target = GPUTarget("cuda", COMPUTE_CAPABILITY, 32)
    options = {"num_warps": warps, "num_stages": 1, "ptx_version": _PTX_VERSION}
    return triton.compile(source, target, options | {"enable_fp_fusion": True})


def compile_kernel(launch: Launch) -> Any:
    """Returns Triton's compiled kernel, which Triton also caches on disk. It needs no GPU."""
    pointers = launch.inputs | launch.outputs
    types = [(name, _POINTER_TYPES[a.dtype.name]) for name, a in pointers.items() if a is not None]
    constants = launch.constants | {name: None for name, a in pointers.items() if a is None}
    compiled = _compile(launch.kernel, tuple(types), tuple(constants.items()), launch.warps)
    if compiled.metadata.shared > MAX_SHARED_BYTES and launch.constants.get("STAGES", 1) > 1:
        # A pipeline's buffers grow with the operands, and differ between Triton's releases.
        return compile_kernel(launch._replace(constants=launch.constants | {"STAGES": 1}))
    return compiled


def launch_kernel(launch: Launch) -> dict[str, Array]:
    """Returns the kernel's outputs by the names of their parameters."""
    compiled = compile_kernel(launch)
    inputs = [array for array in launch.inputs.values() if array is not None]
    outputs = {name: output for name, output in launch.outputs.items() if output is not None}
    # Source locations would put file paths into the key of JAX's compilation cache.
    ptx = compiled.asm["ptx"].partition("\t.section\t.debug")[0]
    ptx = re.sub(r"^\s*(\.loc\b|\.file\b|//).*\n|//.*", "", ptx, flags=re.MULTILINE)
    # A profile tells the variants of one kernel apart by name.
    name = f"{compiled.name}_{compiled.hash[:12]}"
    ptx = ptx.replace(compiled.name, name)
    kernel = gpu_triton.TritonKernel(
        name, launch.warps, 1, compiled.metadata.shared, ptx, "", COMPUTE_CAPABILITY
    )
    parameters = [gpu_triton.create_array_parameter(0, _ALIGNMENT) for _ in (*inputs, *outputs)]
    kernel_call = gpu_triton.TritonKernelCall(kernel, launch.program_count, 1, 1, parameters)
    call = jax.ffi.ffi_call("triton_kernel_call_ffi", list(outputs.values()))
    results = call(*inputs, opaque=zlib.compress(kernel_call.to_proto(name, b"")))
    return dict(zip(outputs, results, strict=True))
