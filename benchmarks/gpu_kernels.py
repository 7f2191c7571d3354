"""Times every tiling of each layer on the GPU: python -m benchmarks.gpu_kernels

It prints the fastest as the rows of resnets/ops/gpu/tilings.py. Kernels are launched through
PyTorch, in a CUDA graph, with their operands in the L2 cache where they fit.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from resnets.ops.fused_conv import ConvShape, Operands, Results, Weights
from resnets.ops.gpu import backend
from resnets.ops.gpu.launch import MAX_SHARED_BYTES, Launch, compile_kernel
from resnets.ops.gpu.tilings import TILINGS, Tiling

BATCH, GROUPS = 128, 2


class Candidate(NamedTuple):
    layer: tuple[int, ...]
    is_backward: bool
    tiling: Tiling


def list_tilings(layer: tuple[int, ...], is_backward: bool) -> Iterator[Tiling]:
    side, in_channels, out_channels, size, stride = layer
    channels = max(in_channels, out_channels)
    pixels = side**2 if is_backward else (side // stride) ** 2
    for warps, values in itertools.product((4, 8, 16), (4, 8, 16) if is_backward else (8, 16, 32)):
        if not 16 <= (block := warps * 32 * values // channels) <= pixels:
            continue
        if stride > 1 and warps != 8:  # These layers run once a stage.
            continue
        if size == 1:
            yield from (Tiling(warps, block, stages=stages) for stages in (1, 3)[stride - 1 :])
            continue
        splits = max(1, min(warps * 16 // channels, block // 16))
        for taps in 1, 2, 4, 8:
            if taps * values <= 128 and 32 <= taps * channels <= 256:
                yield Tiling(warps, block, taps, 1, splits if is_backward and channels < 64 else 1)


def plan_launch(candidate: Candidate) -> Launch:
    """Returns the launch with the layer's operands in a pre-activation unit."""
    side, in_channels, out_channels, size, stride = candidate.layer
    shape = ConvShape(BATCH, side, side, *candidate.layer[1:], size // 2, GROUPS)
    ends_unit = stride == 1 and out_channels >= in_channels
    launches = []

    def record_launches() -> None:
        x = jnp.zeros((BATCH, side, side, in_channels), backend.DTYPE if ends_unit else "float32")
        y = jnp.zeros(shape.output_shape, "float32" if ends_unit else backend.DTYPE)
        x_moments, y_moments = (jnp.zeros((GROUPS, 64, 2, a.shape[-1])) for a in (x, y))
        weights = Weights(jnp.zeros((size, size, in_channels, out_channels)), *x_moments[0, 0])
        operands = Operands(x, x_moments, weights, y if ends_unit else None)
        cotangents = Results(y, y_moments, None, None if ends_unit else x)
        launches.append(backend.plan_forward(shape, operands, candidate.tiling))
        saved = y, x_moments[:, 0]
        launches.append(
            backend.plan_backward(shape, operands, *saved, cotangents, candidate.tiling)
        )

    jax.eval_shape(record_launches)
    return launches[candidate.is_backward]


def try_compiling(candidate: Candidate) -> bool:
    try:
        compiled = compile_kernel(plan_launch(candidate))
        return compiled.metadata.shared <= MAX_SHARED_BYTES
    except Exception as error:
        print(candidate, str(error)[-200:], file=sys.stderr)
        return False


def time_candidate(candidate: Candidate) -> float:
    """Returns microseconds a launch."""
    import torch
    from triton.testing import do_bench_cudagraph

    def make_tensor(array: Any) -> Any:
        # The cast makes an index zero.
        return torch.rand(array.shape, device="cuda").to(getattr(torch, array.dtype.name))

    launch = plan_launch(candidate)
    values = jax.tree.map(make_tensor, launch.inputs | launch.outputs) | launch.constants
    arguments = [values[name] for name in launch.kernel.arg_names]
    run = compile_kernel(launch)[launch.program_count, 1, 1]
    return 1000 * do_bench_cudagraph(lambda: run(*arguments), rep=1, return_mode="median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile-only", action="store_true", help="only fill Triton's cache")
    arguments = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")

    candidates = [
        Candidate(layer, is_backward, tiling)
        for layer, is_backward in itertools.product(TILINGS, (False, True))
        for tiling in {*list_tilings(layer, is_backward), TILINGS[layer][is_backward]}
    ]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        candidates = list(itertools.compress(candidates, pool.map(try_compiling, candidates)))
    if arguments.compile_only:
        return
    fastest: dict[tuple[int, ...], list[str]] = {}
    for (layer, is_backward), group in itertools.groupby(candidates, lambda c: c[:2]):
        timings = sorted((time_candidate(candidate), candidate) for candidate in group)
        fastest.setdefault(layer, []).append(f"Tiling{tuple(timings[0][1].tiling)}")
        ranking = "; ".join(f"{time:.1f} µs {tuple(c.tiling)}" for time, c in timings[:5])
        print(layer, "backward" if is_backward else "forward", ranking, file=sys.stderr)
    for layer, (forward, backward) in fastest.items():
        print(f"    {layer}: ({forward}, {backward}),")


if __name__ == "__main__":
    main()
