"""Outputs and gradients of the tuned path against the float64 reference."""

import itertools
import random

import jax
import numpy as np
import optax
import pytest

import resnets
from resnets.config.resolver import resolve
from resnets.config.schema import SETTINGS
from resnets.models.context import Execution
from resnets.models.depths import KERNEL_SIZES
from resnets.models.orderings import ORDERINGS
from tests import reference
from tests.support import make_random_images, make_random_variables

SHORTCUTS = ["identity", "none", "scaled", "exclusive_gate", "shortcut_gate", "conv1x1", "dropout"]
LABELS = np.arange(8)


def combinations():
    """Every ordering with every unit; the other choices are dealt out in seeded rounds."""
    rng = random.Random(0)

    def rounds(*choices):
        while True:
            yield from rng.sample(choices, len(choices))

    shortcuts, widenings = rounds(*SHORTCUTS), rounds("pad", "project", "project_all")
    activations = rounds("relu", "relu", "elu", "prelu", "pelu", "pelu", "leaky_relu")
    forms, inversions = rounds("div_mul", "div_div", "mul_div", "mul_mul"), rounds(False, True)
    for ordering, unit in itertools.product(ORDERINGS, KERNEL_SIZES):
        m = {"ordering": ordering, "unit": unit, "stages": (1, 2)}
        m |= {"shortcut": next(shortcuts), "activation": next(activations)}
        m["conv_bias"] = rng.random() < 0.3
        if ordering == "no_post_activation":
            m["bn_before_activation"] = unit == "single"
        if m["shortcut"] not in ("none", "conv1x1"):
            m["widening"] = next(widenings)
        if m["shortcut"] == "scaled":
            m |= {"shortcut_scale": 0.7, "branch_scale": 0.4}
        if m["shortcut"] == "dropout":
            m |= {"shortcut_dropout": 0.3, "inverted_dropout": next(inversions)}
        if m["activation"] == "pelu":
            m["pelu_form"] = next(forms)
        remat = rng.choice(["none", "activations", "units"])
        yield pytest.param(m, remat, id=f"{ordering}-{unit}-{m['shortcut']}-{m['activation']}")


def configured(model_settings):
    overrides = {f"model.{name}": value for name, value in model_settings.items()}
    return resolve(resnets.load_config("quickstart", {"model.width": 0.25, **overrides}))


@pytest.mark.parametrize(("settings", "remat"), list(combinations()))
def test_outputs_and_gradients(settings, remat):
    # Dropout is compared as at test time, when BN sees the batch as one group.
    train = settings["shortcut"] != "dropout"
    groups = 2 if train else 1
    config = configured(settings | {"bn_groups": groups})
    model = resnets.build_model(config).clone(execution=Execution(fast=True, remat=remat))
    variables, images = make_random_variables(model), make_random_images()

    def loss(params, images):
        logits = model.apply({**variables, "params": params}, images, train, True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean(), logits

    gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    grads, logits = gradient(variables["params"], images)

    def expected_logits(point):
        return reference.resnet(config.model, *point, groups)

    point = reference.to_float64((variables["params"], images))
    np.testing.assert_allclose(logits, expected_logits(point), rtol=1e-3, atol=1e-4)
    rng = np.random.default_rng(2)
    for _ in range(3):
        direction = jax.tree.map(lambda a: rng.normal(size=a.shape), point)
        expected = reference.slope_along(
            lambda p: reference.cross_entropy(expected_logits(p), LABELS), point, direction
        )
        size = reference.dot(grads, grads) ** 0.5
        assert reference.dot(grads, direction) == pytest.approx(expected, abs=1e-3 * size)


@pytest.mark.parametrize("shortcut", SHORTCUTS)
def test_every_shortcut_with_every_ordering(shortcut):
    """Forward only and op by op, which needs no compilation for each pair."""
    assert SETTINGS["model.shortcut"].kind.accepts(shortcut)
    for ordering in ORDERINGS:
        config = configured({"shortcut": shortcut, "ordering": ordering, "stages": (1, 1)})
        model = resnets.build_model(config)
        variables, images = make_random_variables(model), make_random_images()
        point = reference.to_float64((variables["params"], images))
        np.testing.assert_allclose(
            model.apply(variables, images, batch_statistics=True),
            reference.resnet(config.model, *point, 1),
            rtol=1e-3,
            atol=1e-4,
        )


def test_the_public_model_gives_exact_second_derivatives():
    config = configured({"stages": (3, 1), "unit": "single", "activation": "elu", "bn_groups": 2})
    model = resnets.build_model(config)
    variables = make_random_variables(model)
    params, images = reference.to_float64((variables["params"], make_random_images()))
    direction = reference.to_float64(make_random_variables(model, seed=5)["params"])

    def loss(params):
        logits = model.apply({**variables, "params": params}, images, train=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()

    def derivatives(params):
        (_, gradient), (slope, hvp) = jax.jvp(jax.value_and_grad(loss), (params,), (direction,))
        return gradient, slope, hvp

    def expected_loss(params):
        return reference.cross_entropy(reference.resnet(config.model, params, images, 2), LABELS)

    with jax.enable_x64():
        compiled = jax.jit(derivatives)
        _, slope, hvp = compiled(params)
        probe = reference.to_float64(make_random_variables(model, seed=6)["params"])
        curvature = reference.slope_along(
            lambda p: reference.dot(compiled(p)[0], probe), params, direction
        )
    assert float(slope) == pytest.approx(reference.slope_along(expected_loss, params, direction))
    assert reference.dot(hvp, probe) == pytest.approx(curvature, rel=1e-5)
