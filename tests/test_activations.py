import jax
import numpy as np
import pytest

import resnets
from resnets.models import variables
from resnets.models.activations import PELU
from resnets.runs.metric_writer import read_rows
from tests import reference
from tests.run_fixtures import draw_run_figures
from tests.support import load_last_checkpoint, make_random_variables, make_tiny_config

FORMS = ["div_mul", "div_div", "mul_div", "mul_mul"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("a", "b"), [(1.3, 0.7), (0.11, 0.11), (1.99, 1.99)])
def test_pelu_and_its_gradients_are_right_far_into_both_tails(form, a, b):
    x = np.array([-100, -40, -1, 0.5, 100], np.float32)
    params = {"a": np.float32(a), "b": np.float32(b)}
    function = jax.value_and_grad(lambda p, x: PELU(form).apply({"params": p}, x), (0, 1))
    y, (by_param, by_x) = jax.vmap(function, (None, 0))(params, x)

    on_input, on_output = (1 if word == "mul" else -1 for word in form.split("_"))
    x = x.astype(float)
    expected = reference.activation(x, {"a": a, "b": b}, "pelu", form)
    slope = a**on_output * b**on_input * np.exp(np.minimum(x, 0) * b**on_input)
    for actual, exact in [
        (y, expected),
        (by_x, slope),
        (by_param["a"], on_output * expected / a),
        (by_param["b"], on_input * x * slope / b),
    ]:
        np.testing.assert_allclose(actual, exact, rtol=1e-4, atol=1e-35)


def test_the_constraint_resets_every_site_and_does_not_clip():
    model = resnets.build_model(make_tiny_config(model__depth=38, model__activation="pelu"))
    params = make_random_variables(model)["params"]
    values = np.array([-3, 0.1, 0.105, 1.995, 2], np.float32)
    params["stage2"]["rest"]["act1"] = {"a": values, "b": values}
    params["head"]["act"]["a"] = np.float32(7)
    allowed = variables.apply_constraints(model.description, params)
    site = allowed["stage2"]["rest"]["act1"]
    np.testing.assert_allclose(site["a"], [0.11, 0.11, 0.105, 1.995, 1.99], rtol=1e-6)
    np.testing.assert_allclose(site["b"], [0.11, 0.11, 0.105, 1.995, 2], rtol=1e-6)
    assert allowed["head"]["act"]["a"] == np.float32(1.99)


@draw_run_figures()
def test_a_run_constrains_logs_and_draws_its_scalars(tmp_path):
    """A decay this strong would take every scalar to zero."""
    network = {"model.depth": None, "model.stages": (1, 2), "model.pelu_form": "mul_mul"}
    config = make_tiny_config(**network, model__activation="pelu", train__weight_decay=1)
    resnets.train(config, tmp_path)
    rows = read_rows(tmp_path)
    assert all(0.1 < x < 2 for row in rows for xs in row["activations"].values() for x in xs)
    logged, params = rows[-1]["activations"], load_last_checkpoint(tmp_path)["params"]
    assert len(logged["a"]) == len(logged["b"]) == 7
    assert logged["a"][0] == pytest.approx(params["stem"]["act"]["a"], abs=1e-5)
    assert logged["b"][-2] == pytest.approx(params["stage2"]["rest"]["act1"]["b"][0], abs=1e-5)
    assert (tmp_path / "activations.png").read_bytes().startswith(b"\x89PNG")
