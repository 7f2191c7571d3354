import json

import jax
import numpy as np
import pytest
from flax.errors import ScopeParamShapeError

import resnets
from resnets.models.context import Context, Execution
from resnets.models.network import ResidualStage
from tests import reference
from tests.support import (
    assert_trees_close,
    make_random_images,
    make_random_variables,
    make_tiny_config,
)


def initial_params(config):
    init = jax.jit(resnets.build_model(config).initial_variables)
    return jax.device_get(init(jax.random.key(0))["params"])


@pytest.mark.parametrize("depth", [26, 29], ids=["basic", "bottleneck"])
def test_units_with_zeroed_branches_pass_on_their_input(depth):
    model = resnets.build_model(make_tiny_config(model__depth=depth))
    variables = {name: tree["stage2"] for name, tree in make_random_variables(model).items()}
    last_conv = max(name for name in variables["params"]["rest"] if name.startswith("conv"))
    variables["params"]["rest"][last_conv]["kernel"][:] = 0
    stage, context = (
        model.description.stages[1],
        Context(model.description, Execution(), True, True),
    )
    x = make_random_images(shape=(8, 8, variables["params"]["first"]["conv1"]["kernel"].shape[2]))

    output, captured = ResidualStage(stage, context, 0).apply(
        variables, x, capture_intermediates=lambda module, _: module.name == "first"
    )
    np.testing.assert_array_equal(output, captured["intermediates"]["first"]["__call__"][0][0])


def test_torch_initialisation_is_an_untruncated_fan_out_normal_for_each_unit():
    params = initial_params(resnets.load_config("cifar_preact", {"model.depth": 47}))
    stacked = params["stage3"]["rest"]["conv3"]["kernel"]  # 4 units of 1×1, 64 → 256
    std = np.sqrt(2 / 256)
    np.testing.assert_allclose(stacked.std((1, 2, 3, 4)), std, rtol=0.03)
    assert np.abs(stacked).max() > 3.5 * std
    assert abs(np.corrcoef(stacked[0].ravel(), stacked[1].ravel())[0, 1]) < 0.05
    assert np.abs(params["head"]["dense"]["kernel"]).max() == pytest.approx(1 / 16, rel=0.01)


def test_caffe_initialisation_is_fan_in():
    params = initial_params(resnets.load_config("cifar_caffe", {"model.depth": 8}))
    conv = params["stage3"]["first"]["conv1"]  # 3×3, 32 → 64
    assert conv["kernel"].std() == pytest.approx(np.sqrt(2 / (9 * 32)), rel=0.03)
    assert not conv["bias"].any()
    assert params["head"]["dense"]["kernel"].std() == pytest.approx(0.01, rel=0.1)


def test_variants_start_from_the_same_weights_where_they_share_layers():
    one = initial_params(make_staged_config(stages=(1, 2)))
    other = initial_params(
        make_staged_config(stages=(1, 2), ordering="original", shortcut="exclusive_gate")
    )
    for part in "first", "rest":
        for conv in "conv1", "conv2":
            assert_trees_close(other["stage2"][part][conv], one["stage2"][part][conv])
    assert_trees_close(other["head"]["dense"], one["head"]["dense"])
    assert (other["stage2"]["rest"]["shortcut"]["gate"]["bias"] == -6).all()


@pytest.mark.parametrize("average", ["torch", "caffe"])
def test_running_statistics(average):
    model = resnets.build_model(make_tiny_config(model__depth=8, model__bn_average=average))
    variables = make_random_variables(model)
    mean, var = (variables["batch_stats"]["stem"]["norm"][name] for name in ("mean", "var"))
    if average == "caffe":
        variables["batch_stats"]["stem"]["norm"]["weight"][:] = 0
    moments = []
    for seed in 1, 2:
        images = make_random_images(4, seed=seed)
        variables |= model.apply(variables, images, train=True, mutable=["batch_stats"])[1]
        groups = np.split(reference.conv(images, variables["params"]["stem"]["conv"]), 2)
        moments.append(np.mean([[g.mean((0, 1, 2)), g.var((0, 1, 2), ddof=1)] for g in groups], 0))
    if average == "torch":
        expected = 0.81 * np.array([mean, var]) + 0.09 * moments[0] + 0.1 * moments[1]
    else:
        expected = (0.999 * moments[0] + moments[1]) / 1.999
    stats = variables["batch_stats"]["stem"]["norm"]
    np.testing.assert_allclose([stats["mean"], stats["var"]], expected, rtol=1e-4, atol=1e-6)


def test_variables_of_another_width_are_rejected():
    wide, narrow = (resnets.build_model(make_staged_config(channels=(4, n))) for n in (16, 8))
    with pytest.raises(ScopeParamShapeError):
        jax.eval_shape(narrow.apply, make_random_variables(wide), make_random_images())


def test_per_example_gradients_under_vmap_sum_to_the_batchs():
    model = resnets.build_model(make_staged_config(stages=(1, 2)))
    variables, images = make_random_variables(model), make_random_images(3)
    gradient = jax.grad(lambda p, x: model.apply({**variables, "params": p}, x)[:, 0].sum())
    each = jax.jit(jax.vmap(gradient, (None, 0)))(variables["params"], images[:, None])
    whole = jax.jit(gradient)(variables["params"], images)
    assert_trees_close(jax.tree.map(lambda g: g.sum(0), each), whole, 1e-5)


def test_initial_variables_are_those_of_init_inside_and_outside_jit():
    model, key = resnets.build_model(make_tiny_config(model__depth=8)), jax.random.key(3)
    expected = jax.jit(lambda: model.init(key, np.zeros((1, 8, 8, 1), np.float32)))()
    assert_trees_close(model.initial_variables(key), expected, 1e-6)
    assert_trees_close(jax.jit(lambda: model.initial_variables(key))(), expected, 1e-6)


def make_staged_config(**model):
    config = resnets.load_config("quickstart")
    config.model.update({"stages": (2, 2), "channels": (4, 8)} | model)
    return config


def test_stages_and_channels_keep_their_order(cli):
    flags = "stages=3,1,2,1", "channels=8,24,16,4", "stem_channels=6", "widening=project"
    output = cli(
        "summary", "--config=quickstart", *(f"--config.model.{f}" for f in flags), "--json"
    )
    counts = json.loads(output[1])
    assert [(block["units"], block["output"]) for block in counts["blocks"][:-1]] == [
        *[(0, [8, 8, 6]), (1, [8, 8, 8]), (2, [8, 8, 8]), (1, [4, 4, 24])],
        *[(1, [2, 2, 16]), (1, [2, 2, 16]), (1, [1, 1, 4])],
    ]
    assert "basic units" in counts["model"]
    assert "stages 3-1-2-1, channels 8-24-16-4, stem 6" in counts["model"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"stages": ()}, "1 to 12 values"),
        ({"stages": (2, 0)}, "model.stages must be"),
        ({"stages": (9000, 9000)}, "past the limit"),
        ({"stages": (2, 2, 2)}, "2 values for 3 stages"),
        ({"channels": (8, 4)}, "Set model.widening=project"),
        ({"depth": 20}, "model.depth=20 would have no effect"),
        ({"width": 2}, "model.width=2.0 would have no effect"),
        ({"norm": "group", "bn_groups": 2}, "model.bn_groups=2 would have no effect"),
        ({"zero_init": True, "ordering": "relu_before_add"}, "no gradient"),
        ({"zero_init": True, "shortcut": "none"}, "would have no effect"),
    ],
)
def test_an_impossible_layout_is_refused(model, message):
    with pytest.raises(resnets.ResnetsError, match=message):
        resnets.build_model(make_staged_config(**model))


@pytest.mark.parametrize("norm", ["group", "layer", "none"])
def test_each_norm_equals_its_definition(norm):
    model = resnets.build_model(make_staged_config(stages=1, channels=6, unit="single", norm=norm))
    variables, images = make_random_variables(model), make_random_images(2)
    params = variables["params"]
    assert variables.keys() == {"params"}

    def activate(x, block):
        if norm != "none":
            parts = x.reshape(2, 64, 3, 2) if norm == "group" else x.reshape(-1, 1, 1, 6)
            mean, variance = parts.mean((1, 3), keepdims=True), parts.var((1, 3), keepdims=True)
            x = ((parts - mean) / np.sqrt(variance + 1e-5)).reshape(x.shape)
            x = x * params[block]["norm"]["scale"] + params[block]["norm"]["bias"]
        return x.clip(0)

    x = activate(reference.conv(images, params["stem"]["conv"]), "stem")
    x = activate(x + reference.conv(x, params["stage1"]["first"]["conv1"]), "head")
    expected = x.mean((1, 2)) @ params["head"]["dense"]["kernel"] + params["head"]["dense"]["bias"]
    np.testing.assert_allclose(jax.jit(model.apply)(variables, images), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("ordering", "layer", "name"),
    [("original", "norm2", "scale"), ("full_preact", "conv2", "kernel")],
)
def test_zero_init_leaves_every_channel_a_gradient(ordering, layer, name):
    def initialize(key, shape, dtype):  # Much cheaper to compile than random numbers.
        return np.random.default_rng(shape).normal(size=shape).astype(dtype)

    config = make_staged_config(stages=(1, 2), ordering=ordering, init=initialize)
    expected = initial_params(config)
    np.testing.assert_array_equal(expected["head"]["dense"]["kernel"], initialize(0, (8, 10), "f"))
    expected = jax.tree.map(np.array, expected)
    expected["stage1"]["first"][layer][name][...] = 0
    expected["stage2"]["first"][layer][name][..., :4] = 0  # The other four are padding.
    expected["stage2"]["rest"][layer][name][...] = 0
    config.model.zero_init = True
    model = resnets.build_model(config)

    def compute_loss(variables):
        return jax.numpy.sin(model.apply(variables, make_random_images(), True)).sum()

    variables = jax.jit(model.initial_variables)(jax.random.key(0))
    assert_trees_close(variables["params"], expected)
    for unit in jax.jit(jax.grad(compute_loss))(variables)["params"]["stage2"].values():
        assert np.abs(unit[layer][name]).reshape(-1, 8).max(0).all()
