import itertools

import jax
import numpy as np
import optax
import pytest

import resnets
from resnets.models.context import Execution
from resnets.models.spec import Dropout
from tests import reference
from tests.support import make_random_images, make_random_variables


@pytest.mark.parametrize(
    ("base", "variant"), [*itertools.product("ABC", ["base", "strided", "conv_pool", "all_cnn"])]
)
def test_outputs_and_gradients(base, variant):
    overrides = {"model.base": base, "model.variant": variant, "model.width": 0.05}
    model = resnets.build_model(resnets.load_config("cifar_all_cnn", overrides))
    model = model.clone(execution=Execution(fast=True))
    params, images = make_random_variables(model)["params"], make_random_images(2, (32, 32, 3))
    labels = np.arange(2)

    def loss(params):
        logits = model.apply({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    def expected_logits(params):
        return reference.all_cnn(base, variant, params, images.astype(float))

    grads, logits = jax.jit(jax.grad(loss, has_aux=True))(params)
    point, direction = reference.to_float64((params, make_random_variables(model, 3)["params"]))
    np.testing.assert_allclose(logits, expected_logits(point), atol=1e-5)
    slope = reference.slope_along(
        lambda p: reference.cross_entropy(expected_logits(p), labels), point, direction
    )
    assert reference.dot(grads, direction) == pytest.approx(slope, rel=1e-3, abs=1e-6)


def layout(name):
    network = resnets.build_model(resnets.load_config(name)).description
    rates = [layer.rate for layer in network.stem if isinstance(layer, Dropout)]
    return rates, next(network.shapes())[1]


def test_all_cnn_c_averages_over_six_by_six():
    rates, shapes = layout("cifar_all_cnn")
    assert rates == [0.2, 0.5, 0.5]
    assert shapes["conv3_2"] == (6, 6, 192)


def test_large_all_cnn_comes_down_to_one_pixel():
    rates, shapes = layout("cifar_large_all_cnn")
    assert rates == [0.1, 0.1, 0.2, 0.2, 0.3, 0.3, 0.4, 0.4, 0.5, 0.5]
    assert [shapes[f"conv{n}_3"][0] for n in range(1, 6)] == [62, 30, 14, 6, 2]
    assert shapes["conv6_2"] == (1, 1, 1920)
