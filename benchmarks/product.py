"""The product's own trainer, driven as `resnets.train` drives it between logs."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

import resnets
from benchmarks.case import (
    Case,
    Runner,
    get_jax_peak_bytes,
    get_scratch_directory,
    make_random_images,
    write_photographs,
)
from resnets import build
from resnets.config.resolver import resolve
from resnets.data.examples import Examples
from resnets.data.preprocessing import IMAGENET_STATISTICS
from resnets.data.readers.class_directories import Files
from resnets.data.streamed import StreamedExamples
from resnets.models import variables
from resnets.training import devices
from resnets.training.assembly import make_trainer
from resnets.training.trainer import Trainer


def _load_config(name: str, case: Case, **more: Any) -> ConfigDict:
    settings = {"model.depth": case.depth, "model.bn_groups": 1, "train.batch_size": case.batch}
    return resolve(resnets.load_config(name, settings | case.settings | more))


def make_noise_trainer(config: ConfigDict, precision: str, mesh: Mesh | None = None) -> Trainer:
    config, examples = resolve(config), Examples(*make_random_images())
    return make_trainer(
        config, examples, IMAGENET_STATISTICS, precision, mesh or devices.make_mesh()
    )


def make_runner(trainer: Trainer) -> Runner:
    state, metrics = jax.block_until_ready(trainer.initialize())

    def run(step_count: int) -> float:
        nonlocal state, metrics
        before, stop = jax.device_get(metrics.since_log.loss), int(state.step) + step_count
        before = jax.tree.map(float, before)
        while int(state.step) < stop:
            state, metrics = trainer.advance(state, metrics, stop)
        after = jax.tree.map(float, jax.device_get(metrics.since_log.loss))
        return (after.total - before.total) / (after.count - before.count)

    return Runner(run, variables.count_values(state.params), get_jax_peak_bytes)


def start(case: Case) -> Runner:
    return make_runner(make_noise_trainer(_load_config("cifar_preact", case), case.precision))


def start_imagenet(case: Case) -> Runner:
    """With its input: JPEGs decoded, cropped, flipped and normalised."""
    plain = {"data.color_jitter": 0, "data.lighting": 0, "train.learning_rate": 0.01}
    config, paths = (
        _load_config("imagenet_torch", case, **plain),
        write_photographs(get_scratch_directory(), 256),
    )
    indices = np.arange(len(paths))
    examples = StreamedExamples(Files(paths, indices, indices), build.make_resize_and_crop(config))
    mesh = devices.make_mesh()
    return make_runner(make_trainer(config, examples, IMAGENET_STATISTICS, case.precision, mesh))
