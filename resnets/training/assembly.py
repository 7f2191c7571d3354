"""Builds the parts of training and evaluation from a resolved config."""

import dataclasses
from collections.abc import Iterator

import optax
from jax import Array
from jax.sharding import Mesh
from ml_collections import ConfigDict

from resnets import build
from resnets.config import identity, parts
from resnets.config.schema import Settings
from resnets.data.dataset import Split
from resnets.data.preprocessing import Normalizer
from resnets.models.network import Network
from resnets.training import devices, evaluation, freezing
from resnets.training.evaluation import EvaluationOptions, Evaluator
from resnets.training.optimizer import Schedule, create_optimizer
from resnets.training.train_step import StepOptions
from resnets.training.trainer import Trainer, TrainingPlan


def build_fast_model(config: ConfigDict, precision: str, mesh: Mesh) -> Network:
    """Returns the network with the kernels and speed settings that suit the devices."""
    network = build.make_network_spec(config)
    sizes = config.train.batch_size, config.train.steps
    return Network(
        network, devices.choose_execution(network, config.speed, *sizes, precision, mesh)
    )


def make_schedule(train: ConfigDict) -> Schedule:
    return Schedule(**{field.name: train[field.name] for field in dataclasses.fields(Schedule)})


def make_optimizer(train: ConfigDict) -> optax.GradientTransformation:
    names = "weight_decay", "decay_on", "momentum", "nesterov", "bias_rate"
    options = {name: train[name] for name in names}
    optimizer = create_optimizer(train.optimizer, make_schedule(train), **options)
    return freezing.hide_frozen(train.freeze, optimizer)


def make_training_plan(config: ConfigDict, precision: str, mesh: Mesh) -> TrainingPlan:
    train = config.train
    options = StepOptions(
        loss=train.loss,
        metrics=train.metrics,
        label_smoothing=train.label_smoothing,
        frozen=train.freeze,
        ema_decay=train.ema,
        micro_batch_count=config.speed.micro_batches,
    )
    return TrainingPlan(
        build_fast_model(config, precision, mesh),
        make_optimizer(train),
        build.make_augmentation(config),
        options,
        class_count=build.get_class_count(config),
        batch_size=train.batch_size,
        steps=train.steps,
    )


def make_trainer(
    config: ConfigDict,
    examples: Split,
    normalizer: Normalizer,
    precision: str,
    mesh: Mesh,
    settings: Settings | None = None,
) -> Trainer:
    """`settings` is `serialize_settings(config)`, which takes seconds if there are parts."""
    plan = make_training_plan(config, precision, mesh)
    settings = settings or identity.serialize_settings(config)
    return Trainer(plan, examples, normalizer, config.seed, mesh, settings)


def _make_evaluation_options(config: ConfigDict) -> EvaluationOptions:
    return EvaluationOptions(
        image_shape=build.get_test_image_shape(config),
        images_per_pass=config.train.batch_size // config.speed.micro_batches,
        statistics_batch_size=config.eval.batch_size,
        crops=config.eval.crops or 1,
        average=config.eval.average,
        with_top5=build.get_class_count(config) > 10,
        metrics=config.train.metrics if parts.needs_tracing(config.train.metrics) else None,
    )


def make_evaluator(
    config: ConfigDict,
    model: Network,
    normalizer: Normalizer,
    mesh: Mesh,
    settings: Settings | None = None,
) -> Evaluator:
    """It omits a stored run's `train.metrics` if their code is absent."""
    options, settings = (
        _make_evaluation_options(config),
        settings or identity.serialize_settings(config),
    )
    return Evaluator(model, build.make_augmentation(config), normalizer, options, mesh, settings)


def iterate_masked_batches(
    config: ConfigDict, examples: Split, mesh: Mesh, crops: int | None = 1
) -> Iterator[tuple[Array, Array, Array]]:
    """Yields the batches that an evaluator scores, with `crops` crops of each image."""
    options = dataclasses.replace(_make_evaluation_options(config), crops=crops or 1)
    return evaluation.iterate_masked_batches(options, examples, mesh)


def get_milestone_steps(train: ConfigDict) -> list[int]:
    return make_schedule(train).milestone_steps
