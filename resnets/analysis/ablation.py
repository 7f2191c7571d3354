"""Computes the test error with each unit removed in turn (Veit et al. 2016)."""

import collections

import jax
from jax import Array

from resnets import console
from resnets.data.examples import Examples
from resnets.data.streamed import StreamedExamples
from resnets.models.context import Context
from resnets.models.segments import split_segments
from resnets.models.variables import Tree
from resnets.training import devices
from resnets.training.assembly import build_fast_model, iterate_masked_batches
from resnets.training.metrics import Metrics
from resnets.training.train_step import use_matmul_precision
from resnets.training.trained_model import TrainedModel


def compute_ablation_errors(
    trained: TrainedModel, examples: Examples | StreamedExamples
) -> dict[int | None, float]:
    """Maps the index of each unit that preserves shape to the error without that unit.

    The key None has the complete network's error. Each unit's input is computed only once.
    """
    config, mesh = trained.config, devices.make_mesh()
    model = build_fast_model(config, trained.evaluation_precision, mesh)
    segments = split_segments(model.description)
    use_batch_statistics = config.eval.bn_statistics == "batch"
    context = Context(model.description, model.execution, False, use_batch_statistics)
    variables = [segment.select_variables(trained.variables) for segment in segments]
    preprocess, add_batch = jax.jit(trained.preprocess), jax.jit(Metrics.add)

    @jax.jit(static_argnums=0)
    def run_units(index: int, variables: Tree, x: Array, start: int, stop: int) -> Array:
        return segments[index].run(variables, x, context, jax.random.key(0), start, stop)

    def run_remaining_units(x: Array, first_segment: int, start: int) -> Array:
        for index in range(first_segment, len(segments)):
            if start < segments[index].length:
                x = run_units(index, variables[index], x, start, segments[index].length)
            start = 0
        return jax.block_until_ready(x)

    metrics: dict[int | None, Metrics] = collections.defaultdict(Metrics.empty)
    progress_bar = console.make_progress_bar(total=len(examples), unit=" images")
    with use_matmul_precision(model), progress_bar:
        for images, labels, mask in iterate_masked_batches(config, examples, mesh):
            x = preprocess(images)
            for index, segment in enumerate(segments):
                for offset in range(segment.length):
                    y = run_units(index, variables[index], x, offset, offset + 1)
                    if segment.stage and y.shape == x.shape:
                        logits = run_remaining_units(x, index, offset + 1)
                        unit = segment.first_index + offset
                        metrics[unit] = add_batch(metrics[unit], logits, labels, mask)
                    x = y
            metrics[None] = add_batch(metrics[None], x, labels, mask)
            progress_bar.update(int(mask.sum()))
    return {unit: total.report("test")["test_error"] for unit, total in metrics.items()}
