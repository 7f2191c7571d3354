"""The layout of a checkpoint, which no device count or speed setting changes."""

from typing import Any

import jax
import numpy as np
from clu.metrics import Average

from resnets.errors import RunError
from resnets.models.variables import Tree
from resnets.training.metrics import Metrics, TrainMetrics
from resnets.training.train_step import TrainState

_NAMED_SUMS = ("extra", "sown")


def pack_checkpoint(state: TrainState, metrics: TrainMetrics) -> Tree:
    """Returns only dictionaries of arrays, so that no library's class names are stored."""
    opt_state = {f"{n:06}": leaf for n, leaf in enumerate(jax.tree.leaves(state.opt_state))}
    packed = {"step": state.step, **state.variables, "optimizer": opt_state}
    if state.ema:
        packed["ema"] = state.ema
    for name, sums in metrics._asdict().items():
        packed[name] = {
            "loss": sums.loss.total,
            "mistakes": sums.mistakes.total,
            "examples": sums.loss.count,
        }
        for group in _NAMED_SUMS:
            if averages := getattr(sums, group):
                packed[name][group] = {key: vars(average) for key, average in averages.items()}
    return jax.tree.map(np.asarray, jax.device_get(packed))


def unpack_checkpoint(
    saved: Tree, shapes: tuple[TrainState, TrainMetrics]
) -> tuple[TrainState, TrainMetrics]:
    """An average or a metric that `saved` lacks starts here, as in a branch that enables it."""
    state, metrics = shapes
    leaves = [leaf for _, leaf in sorted(saved["optimizer"].items())]
    check_shapes(leaves, jax.tree.leaves(state.opt_state), "optimiser arrays")
    check_shapes(saved["params"], state.params, "parameters")
    opt_state = jax.tree.unflatten(jax.tree.structure(state.opt_state), leaves)
    restored = TrainState(saved["step"], saved["params"], saved["batch_stats"], opt_state)
    if state.ema:
        restored = restored._replace(ema=saved.get("ema", restored.variables))
    empty = metrics.since_log.make_zeros()
    return restored, TrainMetrics(*(_unpack_metrics(saved[n], empty) for n in TrainMetrics._fields))


def _unpack_metrics(sums: Tree, empty: Metrics) -> Metrics:
    averages: Tree = {name: Average(sums[name], sums["examples"]) for name in ("loss", "mistakes")}
    for group in _NAMED_SUMS:
        stored = {name: Average(**fields) for name, fields in sums.get(group, {}).items()}
        averages[group] = {n: stored.get(n, zero) for n, zero in getattr(empty, group).items()}
    return empty._replace(**averages)


def check_shapes(saved: Any, expected: Any, description: str) -> None:
    if jax.tree.map(np.shape, saved) != jax.tree.map(lambda leaf: leaf.shape, expected):
        raise RunError(f"The checkpoint's {description} do not fit the settings in config.json.")
