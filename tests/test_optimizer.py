import jax
import numpy as np
import optax
import pytest

import resnets
from resnets.config.resolver import resolve
from resnets.training.assembly import make_optimizer, make_schedule
from resnets.training.optimizer import migrate_optimizer_state
from tests.support import (
    assert_trees_close,
    make_random_variables,
    make_tiny_config,
    to_dotted_names,
)


def rates(name, steps, **overrides):
    schedule = make_schedule(resolve(resnets.load_config(name, to_dotted_names(overrides))).train)
    return pytest.approx([float(schedule(step)) for step in steps], rel=1e-5, abs=1e-8)


def test_he_schedule():
    steps = [0, 399, 400, 31_999, 32_000, 47_999, 48_000, 63_999]
    assert rates("cifar_preact", steps) == [0.01, 0.01, 0.1, 0.1, 0.01, 0.01, 0.001, 0.001]


def test_milestones_scale_with_the_run_and_warm_up_is_only_capped():
    steps = [399, 400, 1999, 2000, 3000]
    assert rates("cifar_preact", steps, train__steps=4000) == [0.01, 0.1, 0.1, 0.01, 0.001]
    assert rates("cifar_preact", [99, 100], train__steps=400) == [0.01, 0.1]


@pytest.mark.parametrize(
    ("name", "drops", "first_rate"),
    [
        ("cifar_caffe", [48_000, 64_000], 0.1),
        ("cifar_pelu", [80 * 50_000 / 256, 121 * 50_000 / 256], 0.1),
        ("cifar_torch", [80 * 50_000 / 128, 121 * 50_000 / 128], 0.1),
        ("cifar_all_cnn", [epoch * 50_000 / 128 for epoch in (200, 250, 300)], 0.05),
    ],
)
def test_other_recipes_drop_within_a_step_of_their_sources(name, drops, first_rate):
    for n, drop in enumerate(drops):
        expected = [first_rate / 10**n, first_rate / 10 ** (n + 1)]
        assert rates(name, [round(drop) - 2, round(drop) + 1]) == expected


def test_linear_warm_up_then_cosine():
    settings = {"train__schedule": "cosine", "train__warmup_shape": "linear", "train__steps": 2400}
    assert rates("cifar_preact", [0, 200, 400, 1400, 2400], **settings) == [
        0.01,
        0.055,
        0.1,
        0.05,
        0,
    ]


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("rule", ["sgd", "caffe_sgd"])
def test_momentum_rules_across_a_drop_in_the_rate(rule, nesterov):
    config = make_tiny_config(train__optimizer=rule, train__nesterov=nesterov, train__steps=4)
    config.train.update(schedule="piecewise", weight_decay=0.1)
    optimizer = make_optimizer(resolve(config).train)
    params, w, v = {"w": np.float32(2)}, 2.0, 0.0
    state = optimizer.init(params)
    for rate, gradient in zip([0.1, 0.1, 0.01, 0.001], [1.0, -3.0, 0.5, 2.0], strict=True):
        updates, state = optimizer.update({"w": np.float32(gradient)}, state, params)
        params, g = optax.apply_updates(params, updates), gradient + 0.1 * w
        if rule == "sgd":
            v = 0.9 * v + g
            w -= rate * (g + 0.9 * v if nesterov else v)
        else:
            old, v = v, 0.9 * v + rate * g
            w -= 1.9 * v - 0.9 * old if nesterov else v
        assert params["w"] == pytest.approx(w, rel=1e-6)


def test_adamw_decays_once_and_apart_from_the_gradient():
    config = make_tiny_config(
        train__optimizer="adamw", train__schedule=lambda step: 0.1 / (1 + step)
    )
    config.train.update(weight_decay=0.5, decay_on="kernels")
    optimizer = make_optimizer(resolve(config).train)
    params = {"kernel": np.float32(2), "bias": np.float32(2)}
    state, w, m, v = optimizer.init(params), np.array([2.0, 2.0]), 0, 0
    for t, g in enumerate([1.0, -3.0, 0.5], start=1):  # Loshchilov and Hutter 2019, Algorithm 2
        updates, state = optimizer.update(dict.fromkeys(params, np.float32(g)), state, params)
        params = optax.apply_updates(params, updates)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w -= 0.1 / t * (m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.999**t)) + [0.5, 0] * w)
        assert [params["kernel"], params["bias"]] == pytest.approx(w, rel=1e-5)


def test_a_frozen_weight_adds_no_decay_to_a_global_norm():
    config = make_tiny_config(train__optimizer=lambda _: optax.clip_by_global_norm(1.0))
    config.train.update(weight_decay=1, freeze="stem")
    optimizer = make_optimizer(resolve(config).train)
    params = {"stem": {"kernel": np.float32([30])}, "head": {"kernel": np.float32([4])}}
    updates, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
    assert_trees_close(updates, {"stem": {"kernel": 0}, "head": {"kernel": 1}}, 1e-6)


def first_update(config, make_grads):
    params = make_random_variables(resnets.build_model(config))["params"]
    optimizer, grads = make_optimizer(resolve(config).train), jax.tree.map(make_grads, params)
    update = jax.jit(lambda: optimizer.update(grads, optimizer.init(params), params)[0])
    return params, grads, update()


@pytest.mark.parametrize(
    ("decay_on", "decayed"),
    [
        ("all", {"conv.kernel", "conv.bias", "norm.scale", "norm.bias"}),
        ("kernels", {"conv.kernel"}),
        ("all_but_biases", {"conv.kernel", "norm.scale", "norm.bias"}),
    ],
)
def test_decay_selects_by_name_in_stacked_units(decay_on, decayed):
    config = make_tiny_config(
        train__decay_on=decay_on, train__weight_decay=0.5, model__conv_bias=True
    )
    params, _, updates = first_update(config, np.zeros_like)
    for layer in "conv", "norm":
        for name, value in params["stage2"]["rest"][f"{layer}1"].items():
            expected = -0.05 * value * (f"{layer}.{name}" in decayed)
            np.testing.assert_allclose(updates["stage2"]["rest"][f"{layer}1"][name], expected, 1e-6)


def test_caffe_biases_learn_twice_as_fast_and_bn_does_not():
    config = resnets.load_config("cifar_caffe", {"train.weight_decay": 0})
    updates = first_update(config, np.ones_like)[2]
    assert_trees_close(updates["stage1"]["rest"]["conv1"]["bias"], -0.2, 1e-6)
    assert_trees_close(updates["head"]["dense"]["bias"], -0.2, 1e-6)
    assert_trees_close(updates["stage1"]["rest"]["norm1"]["bias"], -0.1, 1e-6)


def test_lars_sees_each_units_tensors_apart():
    config = make_tiny_config(model__depth=20, train__weight_decay=0, train__optimizer=optax.lars)
    rng = np.random.default_rng(0)
    params, grads, updates = first_update(config, lambda p: rng.lognormal(0, 3, p.shape))
    stacks = (tree["stage1"]["rest"]["conv1"]["kernel"] for tree in (params, grads, updates))
    for w, g, update in zip(*stacks, strict=True):  # You et al. 2017, Eq. 5
        expected = -0.1 * 0.001 * np.linalg.norm(w) / np.linalg.norm(g) * g
        np.testing.assert_allclose(update, expected, rtol=1e-4)


def test_a_global_norm_spans_all_units():
    config = make_tiny_config(
        model__depth=20, train__optimizer=lambda _: optax.clip_by_global_norm(1.0)
    )
    assert optax.tree.norm(first_update(config, np.ones_like)[2]) == pytest.approx(1, rel=1e-5)


def compute_decay_update(optimizer_function, weight_decay, saved=None):
    """The second update of a small tree, from `saved` optimiser arrays if they are given."""
    config = make_tiny_config(train__optimizer=optimizer_function, train__weight_decay=weight_decay)
    optimizer = make_optimizer(resolve(config).train)
    params = {"head": {"kernel": np.float32([[2, -1]]), "bias": np.float32([3])}}
    grads, state = jax.tree.map(lambda p: 0.01 * p[..., ::-1], params), optimizer.init(params)
    if saved:
        arrays = migrate_optimizer_state(saved(state), state, weight_decay)
        state = jax.tree.unflatten(jax.tree.structure(state), [arrays[k] for k in sorted(arrays)])
    return optimizer.update(grads, optimizer.update(grads, state, params)[1], params)[0]


@pytest.mark.parametrize(
    ("optimizer_function", "has_decay"),
    [
        (optax.adamw, True),
        (lambda _: optax.adamw(optax.linear_schedule(0, 1e-3, 1000)), True),
        (lambda s: optax.lion(s, mask={"head": {"kernel": True, "bias": False}}), True),
        (lambda s: optax.chain(optax.add_decayed_weights(1e-5), optax.sgd(s)), True),
        (lambda s: optax.adamw(s, weight_decay=0), False),
        (optax.adam, False),
        (optax.lars, False),
        (lambda s: optax.noisy_sgd(s, key=0), False),
        (lambda s: optax.contrib.schedule_free_sgd(0.1), False),
    ],
)
def test_weight_decay_is_added_only_to_an_optimizer_without_one(optimizer_function, has_decay):
    updates = [
        compute_decay_update(optimizer_function, decay)["head"]["kernel"] for decay in (0, 0.5)
    ]
    assert np.array_equal(*updates) == has_decay


def test_a_checkpoint_without_the_added_decay_resumes_with_both_decays():
    def pack_as_0_4_0(state):
        return {f"{n:06}": leaf for n, leaf in enumerate(jax.tree.leaves(state.inner))}

    expected = compute_decay_update(
        lambda s: optax.chain(optax.add_decayed_weights(0.5), optax.adamw(s)), 0
    )
    assert_trees_close(compute_decay_update(optax.adamw, 0.5, pack_as_0_4_0), expected, 1e-6)
