import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh, Mesh

import resnets
from benchmarks.product import make_noise_trainer
from resnets.config.resolver import resolve
from resnets.data.preprocessing import fit_normalizer
from resnets.errors import ConfigError
from resnets.models.context import Context, Execution
from resnets.models.network import ResidualUnit, Sequence
from resnets.models.variables import restack, spread_over_groups, unstack
from resnets.training import assembly, devices
from tests import reference
from tests.support import (
    IMAGES,
    ROOT,
    TIMEOUT_SECONDS,
    assert_trees_close,
    load_last_checkpoint,
    make_tiny_config,
)
from tests.test_own_training import execute_recipes


class DropBranch(resnets.Shortcut):
    def __call__(self, skip, branch, unit):
        if unit.training:
            self.sow("metrics", "mean_output", (skip + branch).mean())
            branch *= jax.random.bernoulli(unit.key, 0.5, (len(branch), 1, 1, 1))
        return skip + branch


def make_staged_config(*unit_counts, **overrides):
    """Compile time grows with the number of stages, so each test has only those that it needs."""
    stages = {"model.stages": unit_counts, "model.channels": (4, 8)[: len(unit_counts)]}
    return make_tiny_config(model__depth=None, model__width=1, **stages, **overrides)


def get_recipe_settings():
    """The guide's functions, under SGD: Adam would magnify the rounding of a zero gradient."""
    config = execute_recipes()["config"]
    names = "data.augment", "train.loss", "train.metrics", "train.ema"
    return {name: config[name] for name in names} | {"train.schedule": optax.constant_schedule(0.1)}


def make_trainer(config, precision="float32", mesh=None):
    examples = resnets.load_data(config).train
    normalizer = fit_normalizer("channel", examples.images)
    return assembly.make_trainer(
        resolve(config), examples, normalizer, precision, mesh or devices.make_mesh()
    )


def test_a_scanned_step_equals_a_plain_loop_over_separate_units():
    config = make_staged_config(3, 3, data__pad=0, data__flip=False, data__cutout=0)
    config.train.update(weight_decay=0.1, decay_on="kernels", label_smoothing=0.2)
    trainer = make_trainer(config)
    state, metrics = trainer.initialize()
    params, stats = (unstack(jax.tree.map(np.array, t)) for t in (state.params, state.batch_stats))
    indices = trainer.loader.load_batches(0, 1)[0]
    images, labels = (
        trainer.data.normalizer(trainer.data.in_memory[0][indices]),
        trainer.data.in_memory[1][indices],
    )
    network = trainer.model.description
    context = Context(network, Execution(), True, True)

    def looped(params):
        updated = jax.tree.map(lambda leaf: leaf, stats)

        def run(module, params, stats, *inputs):
            output, new = module.apply(
                {"params": params, "batch_stats": stats}, *inputs, mutable="batch_stats"
            )
            stats.update(new["batch_stats"])
            return output

        x = run(Sequence(network.stem, context), params["stem"], updated["stem"], images)
        for stage in network.stages:
            stage_params, stage_stats = params[stage.name], updated[stage.name]
            x, _ = run(
                ResidualUnit(stage.first, context),
                stage_params["first"],
                stage_stats["first"],
                x,
                0,
            )
            for unit in zip(stage_params["rest"], stage_stats["rest"], strict=True):
                x, _ = run(ResidualUnit(stage.rest, context), *unit, x, 0)
        logits = run(Sequence(network.head, context), params["head"], updated["head"], x)
        targets = 0.8 * jax.nn.one_hot(labels, 10) + 0.02
        return -(targets * jax.nn.log_softmax(logits)).sum(1).mean(), (updated, logits)

    grads, (updated, logits) = jax.jit(jax.grad(looped, has_aux=True))(params)
    expected = jax.tree.map(lambda w, g: w - 0.1 * (g + 0.1 * w * (w.ndim > 1)), params, grads)

    state, metrics = trainer.advance(state, metrics, 1)
    assert_trees_close(state.params, restack(expected), 1e-5)
    assert_trees_close(state.batch_stats, restack(updated), 1e-5)
    unsmoothed = reference.cross_entropy(np.array(logits), labels)
    assert metrics.since_log.report("train")["train_loss"] == pytest.approx(unsmoothed, rel=1e-5)


def make_sharded_config(speed):
    settings = {"train.steps": 2, "model.shortcut": "dropout", "train.freeze": "stage1/unit3"}
    return make_staged_config(3, 1, **settings, **get_recipe_settings(), **speed)


def run_on_four_devices(directory):
    """Writes a run, and the compiled programs of a model with one BN group for each device."""
    config = make_sharded_config({"speed.remat": "units", "speed.unroll": 1})
    config.train.callbacks = lambda trained, row: {"logit": trained(IMAGES)[0, 0]}
    resnets.train(config, directory / "run")

    trainer = make_trainer(
        make_staged_config(2, 1), mesh=Mesh(jax.devices()[:2], devices.BATCH_AXIS)
    )

    def forward(state, images):
        stats = spread_over_groups(state.batch_stats, 2, trainer.model.description)
        weights = {"params": state.params, "batch_stats": stats}
        return trainer.model.apply(weights, images, train=True, mutable="batch_stats")

    shapes = trainer.get_shapes()
    images = jax.ShapeDtypeStruct((64, 8, 8, 1), "float32", sharding=trainer.batch_sharding)
    (directory / "forward").write_text(
        jax.jit(forward).lower(shapes[0], images).compile().as_text()
    )
    (directory / "step").write_text(trainer.compile(shapes).as_text())


@pytest.fixture(scope="module")
def four_devices(tmp_path_factory):
    directory = tmp_path_factory.mktemp("four_devices")
    command, environment = [sys.executable, "-m", __name__, directory], {"JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, check=True, timeout=TIMEOUT_SECONDS
    )
    return directory


def test_devices_and_speed_settings_change_a_step_only_by_rounding(four_devices, tmp_path, cli):
    four, config = four_devices / "run", make_sharded_config({"speed.remat": "none"})
    one = resnets.train(config, tmp_path)
    assert json.loads((four / "config.json").read_text())["device"] == "4 × cpu"
    assert_trees_close(load_last_checkpoint(four), load_last_checkpoint(tmp_path), 1e-4)
    on_four = json.loads((four / "result.json").read_text())
    on_one = json.loads(cli("evaluate", four, "--json")[1])  # Without the code of its functions.
    for scores in on_four, on_one:
        for name in "test_loss", "ema_test_loss":
            assert scores[name] == pytest.approx(one[name], rel=1e-4)
        assert scores["test_examples"] == 360
    assert on_four["test_brier"] == pytest.approx(one["test_brier"], rel=1e-4)
    assert on_four["logit"] == pytest.approx(float(resnets.load(four)(IMAGES)[0, 0]), rel=1e-5)


def test_bn_groups_that_fit_a_device_normalise_without_communication(four_devices):
    forward, step = ((four_devices / name).read_text() for name in ("forward", "step"))
    assert "f32[32,8,8,4]" in forward
    assert not re.search(r"all-reduce|all-gather|collective-permute|all-to-all", forward)
    # Gradients and scores are summed, and no activation travels.
    assert "all-reduce" in step
    assert not re.search(r"all-gather|collective-permute|all-to-all", step)


@pytest.mark.parametrize("groups", [4, None], ids=["bn", "no_bn"])
@pytest.mark.parametrize("shortcut", ["dropout", DropBranch()], ids=["dropout", "user_defined"])
def test_accumulating_over_whole_bn_groups_changes_a_step_only_by_rounding(groups, shortcut):
    settings = {
        "model__shortcut": shortcut,
        "model__bn_groups": groups,
        "model__bn_before_activation": bool(groups),
    }
    if groups and shortcut != "dropout":
        settings |= get_recipe_settings() | {"train.freeze": "stem"}
    states = []
    for parts in 1, 2:
        trainer = make_trainer(make_staged_config(2, **settings, speed__micro_batches=parts))
        states.append(trainer.advance(*trainer.initialize(), 1))
    assert_trees_close(*states, 1e-5)


def test_micro_batches_change_no_mask_of_a_dropout_layer():
    states = []
    for count in 1, 4:
        overrides = {"model.width": 0.05, "train.batch_size": 8, "speed.micro_batches": count}
        trainer = make_noise_trainer(resnets.load_config("cifar_all_cnn", overrides), "float32")
        states.append(trainer.advance(*trainer.initialize(), 1))
    assert_trees_close(*states, 1e-5)


def test_one_program_for_each_step_equals_the_loop_on_the_device():
    looped, stepped = (make_trainer(make_staged_config(1)) for _ in range(2))
    stepped.loops_on_device = False
    results = []
    for trainer in looped, stepped:
        carry = trainer.advance(*trainer.initialize(), 1)
        trainer.seconds_per_step = 1e-3  # So that one call takes the remaining steps.
        results.append(trainer.advance(*carry, 4))
    assert results[1][0].step == 4
    assert_trees_close(*results, 1e-4)


def test_a_batch_must_divide_over_the_devices():
    with pytest.raises(ConfigError, match="=62 does not divide over 4 devices. Use 60 or 64"):
        devices.check_batch_size(62, 1, AbstractMesh((4,), (devices.BATCH_AXIS,)))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_for_accelerators_in_mixed_precision(platform):
    trainer = make_trainer(make_tiny_config(model__depth=20, model__unit="bottleneck"), "bfloat16")
    traced = trainer.run_step.trace(
        trainer.get_shapes(), trainer.data, trainer.loader.get_shapes(), 0
    )
    lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
    convolutions = [line for line in lines if "stablehlo.convolution" in line]
    assert convolutions
    assert all(line.endswith("bf16>") for line in convolutions)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(traced.out_info[0].params)} == {"float32"}


def test_mixed_precision_learns_and_is_kept_on_resume(tmp_path, monkeypatch):
    config = make_staged_config(2, train__steps=60, train__checkpoint_every=50)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "get_native_precision", lambda: "bfloat16")
        result = resnets.train(config, tmp_path)
    in_float32 = resnets.train(config, tmp_path / "float32")["train_loss"]
    assert result["train_loss"] != in_float32
    assert result["train_loss"] == pytest.approx(in_float32, rel=0.05)
    (tmp_path / "checkpoints" / "60").rename(tmp_path / "updated")
    (tmp_path / "result.json").unlink()
    assert resnets.train(config, tmp_path) == result
    assert json.loads((tmp_path / "config.json").read_text())["precision"] == "bfloat16"
    # A CPU emulates bfloat16, so it evaluates in float32 unless the config asks otherwise.
    loss = resnets.evaluate(tmp_path)["test_loss"]
    assert loss != result["test_loss"]
    assert loss == pytest.approx(result["test_loss"], rel=0.02)
    requested = resnets.evaluate(tmp_path, {"train.precision": "bfloat16"})
    assert requested["test_loss"] == result["test_loss"]


@pytest.mark.parametrize(
    ("environment", "reason"),
    [
        ({"JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS"),
        ({"JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES"),
        ({"JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": "0"}, "CUDA plugin"),
    ],
)
def test_an_unused_gpu_is_explained(environment, reason, tmp_path, monkeypatch):
    jax.devices()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices.explain_unused_gpu() is None
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert reason in devices.explain_unused_gpu()


if __name__ == "__main__":
    run_on_four_devices(Path(sys.argv[1]))
