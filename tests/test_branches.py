"""User-defined branches and norms, and the recipes of docs/own-ideas.md."""

import json
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import resnets
from resnets import build
from resnets.errors import ConfigError, RunError
from resnets.models.context import Context, Execution, MicroBatch
from resnets.models.flax_layers import adapt_flax_layers
from resnets.runs.metric_writer import read_rows
from tests import reference
from tests.support import (
    IMAGES,
    ROOT,
    assert_same_run,
    assert_trees_close,
    copy_rewound_run,
    load_last_checkpoint,
    make_random_images,
    make_random_variables,
    start_command,
    wait_for_success,
)

GUIDE = (ROOT / "docs" / "own-ideas.md").read_text()
SECTIONS = dict(
    re.findall(r"^(?:###|## A) ([^\n]*)\n.*?```python\n(.*?)```", GUIDE, re.DOTALL | re.M)
)
HEADER = "import jax, jax.numpy as jnp, resnets\nfrom flax import linen as nn\n"
CLASHING = "unit.conv(x, unit.features, 1, unit.stride, name='norm0')"


class NotCompact(resnets.Branch):
    def __call__(self, x, unit):
        return unit.conv(x, unit.features, 1, unit.stride)


MIXED = f"""{HEADER}
class Mixed(resnets.Branch):
    @nn.compact
    def __call__(self, x, unit):
        x = unit.act(unit.norm(unit.conv(x, 4, 3, stride=unit.stride, groups=2)))
        x = nn.BatchNorm(not unit.training, name="norm2")(x)
        self.sow("metrics", "index", unit.index)
        x = nn.Dropout(0.25)(x, not unit.training)
        return nn.Conv(unit.features, (1, 1), use_bias=False)(x)

def get_config():
    config = resnets.load_config("quickstart")
    config.model.update(stages=(2,), channels=(4,), bn_groups=4, activation="pelu")
    config.model.update(branch=Mixed(), norm=nn.BatchNorm(), init=nn.initializers.he_normal())
    config.train.update(steps=3, keep_steps=2)
    return config
"""


def make_branch(body, arguments="x, unit"):
    namespace = {}
    method = f"    @nn.compact\n    def __call__(self, {arguments}):\n        return {body}"
    exec(f"{HEADER}class Part(resnets.Branch):\n{method}", namespace)
    return namespace["Part"]()


def make_config(**model):
    config = resnets.load_config("quickstart")
    config.model.update({"stages": (2, 1), "channels": (4, 8)} | model)
    return config


def load_recipe(name, directory):
    (directory / "idea.py").write_text(SECTIONS[name])
    return resnets.load_config(directory / "idea.py")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Returns a config file with every kind of part, and its finished run."""
    directory = tmp_path_factory.mktemp("mixed")
    (directory / "mixed.py").write_text(MIXED)
    resnets.train(directory / "mixed.py", directory / "run")
    return directory / "mixed.py", directory / "run"


def test_the_guides_branch_equals_the_built_in_one():
    namespace = {}
    exec(HEADER + SECTIONS["branch"], namespace)
    outputs = []
    for branch in None, namespace["config"].model.branch:
        model = resnets.build_model(make_config(branch=branch, bn_groups=2))

        def run(key, model=model):
            initial = model.initial_variables(key)
            return initial, model.apply(initial, make_random_images(), True, mutable="batch_stats")

        outputs.append(jax.jit(run)(jax.random.key(0)))
    assert_trees_close(*outputs, 1e-6)
    assert "branch TwoConvolutions" in model.description.title


def test_a_run_resumes_exactly_and_logs_its_branchs_scalars(mixed, tmp_path):
    file, run = mixed
    resnets.train(file, copy_rewound_run(run, tmp_path / "run", 2))
    assert_same_run(tmp_path / "run", run)
    # The stem's, a branch's, the second unit's pre-activation, its branch's, and the head's.
    logged, stage = read_rows(run)[-1]["activations"]["a"], load_last_checkpoint(run)["params"]
    sites = stage["stage1"]["first"]["act1"], *(stage["stage1"]["rest"][f"act{n}"] for n in (0, 1))
    assert len(logged) == 5
    assert any("index" in name for name in read_rows(run)[-1])
    np.testing.assert_allclose(logged[1:4], np.hstack([site["a"] for site in sites]), atol=1e-5)


def test_devices_micro_batches_and_remat_change_a_run_only_by_rounding(mixed, tmp_path):
    file, run = mixed
    flags = "--config.speed.micro_batches=2", "--config.speed.remat=units"
    devices = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count=2"
    command = start_command(f"--config={file}", *flags, f"--workdir={tmp_path}", XLA_FLAGS=devices)
    assert "2 × cpu" in wait_for_success(command)
    assert_trees_close(load_last_checkpoint(tmp_path), load_last_checkpoint(run), 1e-4, 1e-6)


def test_loading_needs_the_branch_and_the_norm_but_not_the_initialiser(mixed, tmp_path):
    file, run = mixed
    config = resnets.load_config(file, {"model.init": "torch"})
    trained = resnets.load(run, config)
    assert np.isfinite(trained(IMAGES)).all()
    with pytest.raises(RunError, match="model.init"):
        trained.model.initial_variables(jax.random.key(0))
    (tmp_path / "edited.py").write_text(MIXED.replace("0.25", "0.5"))
    with pytest.raises(RunError, match="another Mixed"):
        resnets.load(run, tmp_path / "edited.py")


def test_sown_metrics_reach_the_caller_with_one_value_for_each_unit():
    branch = make_branch("x * self.sow('metrics', 'index', unit.index)")
    norm = make_branch("x * self.sow('metrics', 'size', jnp.float32(len(x)))", "x")
    config = make_config(stages=3, channels=4, branch=branch, norm=norm, bn_groups=2)
    model = resnets.build_model(config)
    model, variables = model.clone(execution=Execution(remat="units")), make_random_variables(model)
    assert "metrics" not in variables
    images = make_random_images(8)
    sown = jax.jit(lambda: model.apply(variables, images, True, mutable="metrics")[1])()
    first, rest = (sown["metrics"]["stage1"][name] for name in ("first", "rest"))
    assert np.hstack([*first["index"], *rest["index"]]).tolist() == [0, 1, 2]
    assert rest["norm0"]["size"][0].tolist() == [4, 4]  # A norm sees one BN group at a time.


def test_flax_batch_norm_follows_the_bn_groups():
    branch = make_branch("nn.BatchNorm(not unit.training, name='norm1')(x)")
    settings = {"stages": 1, "channels": 4, "bn_groups": 2}
    model = resnets.build_model(make_config(branch=branch, norm=nn.BatchNorm(), **settings))
    variables, images = make_random_variables(model), make_random_images()
    params = variables["params"]
    logits, updated = jax.jit(lambda: model.apply(variables, images, True, mutable="batch_stats"))()

    def normalize(x, params):
        return reference.batch_norm(x, params, 2)

    x = normalize(reference.conv(images, params["stem"]["conv"]), params["stem"]["norm"]).clip(0)
    y = normalize(x + normalize(x, params["stage1"]["first"]["norm1"]), params["head"]["norm"])
    dense = params["head"]["dense"]
    expected = y.clip(0).mean((1, 2)) @ dense["kernel"] + dense["bias"]
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    before, after = (v["batch_stats"]["stage1"]["first"]["norm1"] for v in (variables, updated))
    variance = np.mean([group.var((0, 1, 2)) for group in np.split(x, 2)], 0)
    np.testing.assert_allclose(after["var"], 0.99 * before["var"] + 0.01 * variance, rtol=1e-5)


def test_a_micro_batch_draws_the_whole_batchs_values_from_the_units_key():
    noise = "jax.random.normal(unit.key, x.shape) if unit.training else 0"
    config = make_config(stages=2, channels=4, bn_groups=4)
    config.model.branch = make_branch(f"unit.norm(x + ({noise}))")
    model = resnets.build_model(config)
    variables, images = make_random_variables(model), make_random_images()
    second_pass = MicroBatch(jnp.int32(1), 2, 2)

    def apply(images, micro_batch=None):
        rngs = {"dropout": jax.random.key(0)}
        return model.apply(variables, images, True, micro_batch=micro_batch, rngs=rngs)

    whole, part = jax.jit(lambda: (apply(images), apply(second_pass.select(images), second_pass)))()
    np.testing.assert_allclose(part, second_pass.select(whole), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (3, 3), "strides": 2, "feature_group_count": 2},
        {"kernel_size": (1, 3), "kernel_dilation": 2, "padding": "VALID"},
        {"kernel_size": (3, 2), "padding": "CIRCULAR"},
    ],
)
def test_flax_convolutions_keep_their_values_and_gradients(options):
    conv, x = nn.Conv(4, **options), make_random_images(2, (8, 7, 4))
    shapes = jax.eval_shape(conv.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: make_random_images(1, leaf.shape)[0], shapes)

    def differentiate():
        return jax.value_and_grad(lambda *a: jnp.sin(conv.apply(*a)).sum(), (0, 1))(variables, x)

    with adapt_flax_layers(Context(None, Execution(fast=True), True, True)):
        traced = jax.jit(lambda: differentiate()).trace()
    assert "platform_index" in str(traced.jaxpr)  # The CPU's own gradient is in use.
    assert_trees_close(traced.lower().compile()(), jax.jit(differentiate)(), 1e-4)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("branch", make_branch("x"), r"Part returned shape \(64, 8, 8, 4\) where \(64, 4, 4, 8\)"),
        ("branch", make_branch("None"), r"maps \(x, unit\) .* Part returned NoneType"),
        ("branch", make_branch("x", "x"), r"maps \(x, unit\) .* Part takes \(x\)"),
        ("branch", lambda x, unit: x, "must be a resnets.Branch .* <lambda> is not one"),
        ("branch", resnets.Branch, r"an instance, Branch\(\)"),
        ("branch", "basic", "must be a Branch, not 'basic'"),
        ("branch", make_branch("unit.conv(x, 4, 3, groups=3)"), "line 6: .*groups=3 must divide"),
        ("branch", make_branch("unit.conv(x, 4, (3, 1))"), r"integers, .* size=\(3, 1\)"),
        ("branch", make_branch("x > 0"), "Part returned dtype bool"),
        ("branch", NotCompact(), r"test_branches.py, line \d+: .* needs @nn.compact"),
        ("branch", make_branch(CLASHING), 'Could not create submodule "norm0"'),
        ("norm", nn.Dense(3), r"maps \(x\) .* Dense returned shape \(64, 8, 8, 3\)"),
        ("norm", nn.GroupNorm(), r"Number of groups \(32\) does not divide"),
        ("norm", jax.nn.standardize, "must be a Flax module"),
        ("init", nn.initializers.he_normal, r"returned function.*\(key, shape, dtype\)"),
        ("activation", jnp.sum, r"sum returned shape \(\)"),
        ("shortcut", make_branch("x"), r"maps \(skip, branch, unit\) .* takes \(x, unit\)"),
    ],
)
def test_a_wrong_part_is_named_before_any_data_is_loaded(
    name, value, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(build, "open_dataset", None)
    with pytest.raises(ConfigError, match=f"^model.{name} .*{message}"):
        resnets.train(make_config(**{name: value}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_zero_init_finds_the_end_of_a_users_branch(tmp_path):
    branch = load_recipe("Squeeze-and-excitation", tmp_path).model.branch
    settings = {"stages": 1, "channels": 4, "zero_init": True, "init": nn.initializers.ones}
    model = resnets.build_model(make_config(branch=branch, **settings))
    params = model.initial_variables(jax.random.key(0))["params"]["stage1"]["first"]
    assert [name for name, p in params.items() if not np.any(p.get("kernel", 1))] == ["conv2"]
    config = make_config(branch=make_branch("unit.act(unit.conv(x, 4, 1))"), **settings)
    with pytest.raises(ConfigError, match="no activation after it"):
        resnets.summary(config)


def count_convnext_parameters():
    total, inputs = (27 + 1 + 2) * 64 + 2 * 256 + 257 * 10, 64
    for width in [64] * 3 + [128] * 3 + [256] * 3:
        total += (49 + 1 + 2) * inputs + (inputs + 1) * 4 * width + (4 * width + 2) * width
        total += (inputs + 1) * width if inputs != width else 0
        inputs = width
    return total


@pytest.mark.parametrize(
    ("name", "layers", "parameters"),
    [
        ("Wide ResNet", 26, 36_479_194),
        ("ResNeXt", 29, 34_426_698),
        (
            "Squeeze-and-excitation",
            110,
            1_727_962 + 18 * sum(2 * c * (c // 16) + c // 16 + c for c in (16, 32, 64)),
        ),
        ("ConvNeXt", 29, count_convnext_parameters()),
        ("GroupNorm", 110, 1_727_962),
        # BN has two parameters for each channel of a convolution, and a bias has one.
        ("SkipInit", 110, 1_727_962 - (16 + 36 * (16 + 32 + 64)) + 54),
    ],
)
def test_a_recipe_has_its_papers_size_and_a_gradient(name, layers, parameters, tmp_path, cli):
    config = load_recipe(name, tmp_path)
    counts = json.loads(cli("summary", f"--config={tmp_path / 'idea.py'}", "--json")[1])
    assert (counts["layers"], counts["parameters"]) == (layers, parameters)

    config.data.name = "digits"
    config.model.update(stages=1, channels=8, stem_channels=4, depth=None, width=1)
    model, key = resnets.build_model(config), jax.random.key(0)
    variables = make_random_variables(model)

    def compute_loss(params):
        inputs = variables | {"params": params}, make_random_images()
        return jnp.sin(model.apply(*inputs, True, rngs={"dropout": key})).sum()

    gradients = jax.jit(jax.grad(compute_loss))(variables["params"])
    assert np.abs(gradients["stage1"]["first"]["conv1"]["kernel"]).max() > 0
