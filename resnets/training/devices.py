"""The available devices, and the speed settings that suit them."""

import importlib.metadata
import math
import os
import shutil
import subprocess
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh
from ml_collections import ConfigDict

from resnets import console
from resnets.errors import ConfigError
from resnets.models.context import Execution
from resnets.models.fusion import FusedConv, fuse_layers
from resnets.models.sequential import uses_bn_and_relu
from resnets.models.shortcuts import Identity
from resnets.models.spec import Conv, CustomBranch, NetworkSpec, Unit
from resnets.ops.cpu.backend import CpuBackend
from resnets.ops.cpu.compiler import find_host_target, get_cache_root
from resnets.ops.fused_conv import Backend
from resnets.training import memory

BATCH_AXIS = "batch"
_MAX_UNROLLED_UNITS, _MAX_UNROLLED_FUSED_UNITS = 17, 128  # In one stage.
_MIN_STEPS_TO_UNROLL, _MIN_BYTES_COPIED_PER_UNIT = 10_000, 10**9
_TRITON_RELEASES = "3.6.", "3.7.", "3.8.", "3.9."  # The range of setup.cfg's cuda extra.
_OUTPUTS_PER_CUSTOM_BRANCH = 4  # An estimate: a basic branch has 2, and ConvNeXt's has 6.


def list_devices() -> list[Any]:
    """Returns every device or, inside `jax.default_device(device)`, that one."""
    device = jax.default_device.value
    return [device] if isinstance(device, jax.Device) else jax.devices()


def make_mesh(batch_size: int | None = None) -> Mesh:
    """On one host, the mesh has the most devices over which `batch_size` divides."""
    available = list_devices()
    count = len(available)
    if batch_size and jax.process_count() == 1:
        count = max(n for n in range(1, count + 1) if batch_size % n == 0)
    if count < len(available):
        console.log_warning(
            f"train.batch_size={batch_size} does not divide over {len(available)} devices, so the "
            f"run uses {count}."
        )
    # `jax.make_mesh` gives explicit axes, under which a sharded batch's gradient fails.
    return Mesh(np.array(available[:count]), (BATCH_AXIS,))


def check_batch_size(batch_size: int, micro_batches: int, mesh: Mesh) -> None:
    if batch_size % mesh.size == 0 and batch_size % (mesh.size * micro_batches):
        raise ConfigError(
            f"speed.micro_batches={micro_batches} leaves {batch_size // micro_batches} images a "
            f"pass, which do not divide over {mesh.size} devices."
        )
    if batch_size % mesh.size:
        below = batch_size - batch_size % mesh.size
        nearest = " or ".join(str(size) for size in (below, below + mesh.size) if size)
        raise ConfigError(
            f"train.batch_size={batch_size} does not divide over {mesh.size} devices. "
            f"Use {nearest}, or fewer devices."
        )


def describe_devices(mesh: Mesh | None = None) -> str:
    used = list(mesh.devices.flat) if mesh else list_devices()
    kind, count = used[0].device_kind, len(used)
    return kind if count == 1 else f"{count} × {kind}"


def explain_unused_gpu() -> str | None:
    """Returns None unless this machine has an NVIDIA GPU and JAX runs on the CPU."""
    if jax.default_backend() != "cpu" or not shutil.which("nvidia-smi"):
        return None
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if "GPU " not in listing.stdout:
        return None
    installed = (package.name or "" for package in importlib.metadata.distributions())
    platforms = os.environ.get("JAX_PLATFORMS", "")
    if platforms and "cuda" not in platforms:
        return f"JAX_PLATFORMS is {platforms!r}"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides it"
    if not any(name.replace("_", "-").startswith("jax-cuda") for name in installed):
        return 'JAX has no CUDA plugin: pip install "jax[cuda]"'
    return (
        "JAX's CUDA plugin did not start; `python -c \"import jax; jax.devices('cuda')\"` says why"
    )


def get_native_precision() -> str:
    """Returns bfloat16 on TPUs and on NVIDIA GPUs from Ampere on. On a CPU it is no faster."""
    device = jax.devices()[0]
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    has_bfloat16 = device.platform == "gpu" and capability.isdigit() and int(capability) >= 8
    return "bfloat16" if has_bfloat16 or device.platform == "tpu" else "float32"


def use_compilation_cache() -> None:
    """Turns JAX's persistent cache on, unless the user has set its directory."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        # Only process 0 writes the cache. On a hit there and a miss on a host with another home,
        # XLA's sharded autotuning would never finish.
        return
    directory = get_cache_root() / "jax"
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # A read-only home costs compile time and nothing else.
    compilation_cache.set_cache_dir(str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    compilation_cache.reset_cache()  # JAX looks for the directory only at its first compilation.


def choose_execution(
    network: NetworkSpec, speed: ConfigDict, batch_size: int, steps: int, precision: str, mesh: Mesh
) -> Execution:
    """Derives the `speed` section's automatic values from shapes and memory, never timings."""
    device = mesh.local_devices[0]
    is_cpu = device.platform == "cpu"
    image_count = batch_size // (mesh.size * speed.micro_batches)
    backend = find_backend(precision, mesh) if speed.kernels == "auto" else None
    if backend and not is_cpu and not covers_repeated_units(backend, network, image_count):
        backend = None  # The GPU's kernels cover few shapes, and the choices below assume them.
    is_built_in = type(network.shortcut) is Identity and not network.branch
    is_fused = bool(backend) and is_built_in and uses_bn_and_relu(network)
    saved_bytes = 4 * image_count * _count_saved_values(network, is_fused)

    if saved_bytes > memory.get_capacity(device) / (4 if is_cpu and not backend else 2):
        remat = "units"
    else:
        # The fused convolution stores no activation. Elsewhere, recomputing one moves fewer bytes.
        remat = "none" if is_fused else "activations"
    remat = speed.remat or remat

    # A rolled loop copies each saved array into a stack and out again, and on an accelerator spends
    # launches on slices. Unrolling costs compile time, which only a long enough run regains.
    repeats = max((stage.repeats for stage in network.stages), default=1)
    if remat == "units":
        unroll = 1  # XLA would merge unrolled units' recomputation with their forward pass.
    elif backend:
        is_long = steps * saved_bytes > _MIN_BYTES_COPIED_PER_UNIT * network.unit_count
        unroll = repeats if is_long and repeats <= _MAX_UNROLLED_FUSED_UNITS else 1
    elif not is_cpu and steps >= _MIN_STEPS_TO_UNROLL:
        unroll = min(repeats, _MAX_UNROLLED_UNITS)
    else:
        unroll = 1
    unroll = speed.unroll or max(unroll, 2 if repeats <= 2 and remat != "units" else 1)
    return Execution(True, jnp.dtype(precision), remat, unroll, backend)


def find_backend(precision: str, mesh: Mesh) -> Backend | None:
    """Returns the kernels that suit the device, if any do. They have no rule for sharding."""
    device = mesh.local_devices[0]
    if mesh.size > 1:
        return None
    if device.platform == "cpu" and precision == "float32":
        return CpuBackend(target) if (target := find_host_target()) else None
    is_hopper = getattr(device, "compute_capability", None) == "9.0"
    if is_hopper and precision == "bfloat16" and _has_supported_triton():
        from resnets.ops.gpu import backend

        return backend
    return None


def _has_supported_triton() -> bool:
    """PyTorch installs a Triton of its own choice, and each release changes the language."""
    installed = next(iter(importlib.metadata.distributions(name="triton")), None)
    return installed is not None and installed.version.startswith(_TRITON_RELEASES)


def covers_repeated_units(backend: Backend, network: NetworkSpec, image_count: int) -> bool:
    """Says whether the network repeats convolutions, and `backend` supports all of those."""
    steps = [
        step
        for block, _, shape in network.shapes()
        if block.stacked and isinstance(block.body, Unit)
        for step in fuse_layers(block.body.branch, shape, image_count, 1, backend, is_relu=False)
    ]
    return {type(step) for step in steps} & {Conv, FusedConv} == {FusedConv}


def _count_saved_values(network: NetworkSpec, is_fused: bool) -> int:
    """Counts the outputs of the convolutions and of the units, for one image."""
    values = 0
    for block, shapes, output in network.shapes():
        saved = [shapes[layer.name] for layer in block.layers if isinstance(layer, Conv)]
        if any(isinstance(layer, CustomBranch) for layer in block.layers):
            saved += [output] * _OUTPUTS_PER_CUSTOM_BRANCH
        if not (is_fused and isinstance(block.layers[-1], Conv)):  # Else that gives the output.
            saved.append(output)
        values += (block.stacked or 1) * sum(map(math.prod, saved))
    return values
