"""Compiles a training step for a GPU that is not there: python -m benchmarks.gpu_plan SPEC

It needs jax[cuda]. SPEC describes the GPU, as the files in XLA's
xla/backends/gpu/target_config/specs do. Nothing runs, and cuDNN's workspaces are not counted.
"""

import argparse
import re
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import resnets
from benchmarks.product import make_noise_trainer
from resnets.config.resolver import resolve
from resnets.training.devices import BATCH_AXIS
from resnets.training.trainer import make_step

_FREE = {"parameter", "get-tuple-element", "bitcast", "tuple", "constant", "fusion-done"}


def count_launches(program: str) -> int:
    """Counts a step's instructions, with those of a loop counted at each iteration."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) \(.*?\{\n(.*?)^\}", program, re.M | re.S))

    def count_body(name: str) -> int:
        total = 0
        for operation, rest in re.findall(r" = .*? ([a-z-]+)\((.*)", bodies[name]):
            if operation == "while":
                trip_counts = re.findall(r'known_trip_count":\{"n":"(\d+)', rest) or [1]
                total += int(trip_counts[0]) * count_body(re.findall(r"body=%([\w.-]+)", rest)[0])
            elif operation not in _FREE:
                total += 1
        return total

    return count_body(re.findall(r"^ENTRY %([\w.-]+)", program, re.M)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path)
    parser.add_argument("--depth", type=int, default=110)
    parser.add_argument("--precision", default="bfloat16")
    parser.add_argument("--remat", default="activations")
    parser.add_argument("--unroll", type=int, default=17)
    arguments = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # Also registers the CUDA plugin.
    spec = arguments.spec.read_text()
    absent = topologies.get_topology_desc(platform="cuda", target_config=spec, topology="1x1x1")
    mesh = Mesh(np.array(absent.devices), (BATCH_AXIS,))
    settings = {"model.depth": arguments.depth, "speed.remat": arguments.remat}
    settings |= {"speed.unroll": arguments.unroll, "speed.kernels": "xla"}
    config = resolve(resnets.load_config("cifar_preact", settings))
    trainer = make_noise_trainer(config, arguments.precision)
    replicated = NamedSharding(mesh, PartitionSpec())
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=replicated),
        (trainer.get_shapes(), trainer.data, trainer.loader.get_shapes(), np.int32(0)),
    )
    step = make_step(trainer.plan, replicated, 50_000)
    lowered = jax.jit(step, donate_argnums=0).lower(*shapes)
    compiled = lowered.compile({"xla_gpu_autotune_level": 0})
    memory = compiled.memory_analysis()
    gigabytes = (memory.temp_size_in_bytes + memory.argument_size_in_bytes) / 1e9
    print(f"{count_launches(compiled.as_text()):,} launches a step, {gigabytes:.1f} GB")


if __name__ == "__main__":
    main()
