"""Checks a training step on the default device against the CPU's: python -m benchmarks.agreement"""

import sys

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

import resnets
from benchmarks.product import make_noise_trainer
from resnets.training import devices

NETWORKS = {
    "pre-activation": ("cifar_preact", {"model.depth": 20}),
    "bottleneck": ("cifar_preact", {"model.depth": 11, "speed.remat": "units"}),
    "PELU with gates": ("cifar_pelu", {"model.depth": 14, "model.shortcut": "shortcut_gate"}),
    "All-CNN": ("cifar_all_cnn", {"model.width": 0.25, "train.warmup_steps": 0}),
}
# Of the loss, and of the update. Rounding flips ReLUs, so the nets are shallow: at 38 layers,
# bfloat16 moves the first update by half, in plain Flax too.
BOUNDS = {"float32": (1e-4, 0.02), "bfloat16": (0.01, 0.5)}


def run_first_step(name: str, precision: str, device: jax.Device) -> tuple[float, np.ndarray]:
    config = resnets.load_config(NETWORKS[name][0], NETWORKS[name][1] | {"train.batch_size": 32})
    trainer = make_noise_trainer(config, precision, Mesh(np.array([device]), (devices.BATCH_AXIS,)))
    state, metrics = trainer.initialize()
    before = np.array(ravel_pytree(state.params)[0])
    state, metrics = trainer.advance(state, metrics, 1)
    update = np.array(ravel_pytree(state.params)[0]) - before
    return metrics.since_log.report("train")["train_loss"], update


def main() -> None:
    agrees = True
    for name in NETWORKS:
        expected = run_first_step(name, "float32", jax.devices("cpu")[0])
        for precision, bounds in BOUNDS.items():
            actual = run_first_step(name, precision, jax.devices()[0])
            errors = [
                np.linalg.norm(value - reference) / np.linalg.norm(reference)
                for value, reference in zip(actual, expected, strict=True)
            ]
            agrees &= (within := all(np.less(errors, bounds)))
            verdict = "agrees" if within else "DIFFERS"
            print(f"{name:18}{precision:10}loss {errors[0]:.1e}, update {errors[1]:.1e}: {verdict}")
    sys.exit(not agrees)


if __name__ == "__main__":
    main()
