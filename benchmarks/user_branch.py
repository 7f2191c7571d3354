"""Times a training step of user-defined branches against the built-in one, on CIFAR's shapes.

python -m benchmarks.user_branch [--depth=20] [--steps=20] [NAME ...]
"""

import argparse
import time
from typing import Any

from flax import linen as nn
from jax import Array

import resnets
from benchmarks.product import make_noise_trainer, make_runner
from resnets.training import devices


class TwoConvolutions(resnets.Branch):
    """The built-in basic branch. `groups` of 0 makes its second convolution depthwise."""

    groups: int = 1

    @nn.compact
    def __call__(self, x: Array, unit: Any) -> Array:
        x = unit.act(unit.norm(unit.conv(x, unit.features, 3, stride=unit.stride)))
        return unit.conv(x, unit.features, 3, groups=self.groups or unit.features)


class FlaxLayers(resnets.Branch):
    @nn.compact
    def __call__(self, x: Array, unit: Any) -> Array:
        x = nn.Conv(unit.features, (3, 3), unit.stride, use_bias=False)(x)
        x = nn.relu(nn.BatchNorm(not unit.training)(x))
        return nn.Conv(unit.features, (3, 3), use_bias=False)(x)


BRANCHES = {
    "built-in": None,
    "unit.conv": TwoConvolutions(),
    "grouped": TwoConvolutions(groups=4),
    "depthwise": TwoConvolutions(groups=0),
    "nn.Conv": FlaxLayers(),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=BRANCHES)
    parser.add_argument("--depth", type=int, default=20)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    for name in options.names or BRANCHES:
        settings = {"model.depth": options.depth, "model.branch": BRANCHES[name]}
        config = resnets.load_config("cifar_preact", settings)
        runner = make_runner(make_noise_trainer(config, devices.get_native_precision()))
        runner.run(2)
        wall, cpu = time.perf_counter(), time.process_time()
        runner.run(options.steps)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        milliseconds = [1000 * seconds / options.steps for seconds in (wall, cpu)]
        print("{:10} {:8.1f} ms a step, {:8.1f} ms of CPU time".format(name, *milliseconds))


if __name__ == "__main__":
    main()
