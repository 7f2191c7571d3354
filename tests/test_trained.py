"""Calling, inspecting, editing and saving a trained model."""

import jax
import numpy as np
import pytest

import resnets
from tests.support import (
    IMAGES,
    ROOT,
    assert_trees_close,
    make_random_model,
    make_tiny_config,
    read_file_tree,
)


@pytest.fixture(scope="module")
def trained():
    return make_random_model(make_tiny_config(model__depth=11, model__unit="single"))


@pytest.mark.parametrize(
    "images",
    [IMAGES / 255, IMAGES / 127.5 - 1, (IMAGES - 128.0) / 64, IMAGES.astype(np.uint16) * 257],
    ids=["0 to 1", "-1 to 1", "standardised", "16 bits"],
)
def test_images_on_another_scale_are_refused(images, trained):
    with pytest.raises(ValueError, match="Expected pixel values from 0 to 255, got values from"):
        trained(images)


@pytest.mark.parametrize("images", [IMAGES, IMAGES // 128, IMAGES * 0])
def test_dark_images_and_floats_are_accepted(images, trained):
    np.testing.assert_array_equal(trained(images.astype(np.float32)), trained(images))


def test_it_works_under_jit_and_grad_near_black(trained):
    gradient = jax.jit(jax.grad(lambda images: trained(images).sum()))(IMAGES / 255)
    assert np.isfinite(gradient).all()
    assert gradient.any()


def test_every_product_has_the_highest_precision(trained):
    with jax.default_matmul_precision("bfloat16"):
        lines = jax.jit(lambda images: trained(images)).lower(IMAGES).as_text().splitlines()
    products = [x for x in lines if "stablehlo.convolution" in x or "stablehlo.dot_general" in x]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_features_follow_from_each_other_and_from_the_layer_variables(trained):
    unit, weights = "stage2/unit3", trained.layer_variables
    names = ["head", f"{unit}/conv1", "stage2/unit2", unit, f"{unit}/norm0", "head/pool"]
    features = trained.features(IMAGES, names)
    assert list(features) == names
    x, norm = features["stage2/unit2"], weights[f"{unit}/norm0"]
    normalized = (x - norm["mean"]) / np.sqrt(norm["var"] + 1e-5) * norm["scale"] + norm["bias"]
    assert_trees_close(features[f"{unit}/norm0"], normalized, 1e-5)
    assert_trees_close(features[unit], x + features[f"{unit}/conv1"], 1e-5)
    dense = weights["head/dense"]
    logits = features["head/pool"] @ dense["kernel"] + dense["bias"]
    for actual in features["head"], trained(IMAGES):
        assert_trees_close(actual, logits, 1e-5)


def test_features_have_the_models_gradient(trained):
    def compute_gradient(function):
        return jax.jit(jax.grad(lambda images: function(images).sum()))(IMAGES / 255)

    gradient = compute_gradient(lambda images: trained.features(images, "head"))
    assert_trees_close(gradient, compute_gradient(trained), 1e-4)


@pytest.mark.parametrize(
    ("name", "choices"),
    [("stage2/unit4", "stage2/unit1 to stage2/unit3"), ("stem/conv9", "one of stem/conv")],
)
def test_unknown_layer_lists_the_choices(name, choices, trained):
    with pytest.raises(resnets.ResnetsError, match=f"Unknown layer '{name}'.* {choices}"):
        trained.features(IMAGES, [name])


def test_layer_variables_hold_every_value_once_and_are_read_only(trained):
    layers = trained.layer_variables
    sizes = [sum(a.size for a in jax.tree.leaves(tree)) for tree in (layers, trained.variables)]
    assert sizes[0] == sizes[1]
    zeros = trained.replace(jax.tree.map(np.zeros_like, trained.variables))
    assert_trees_close(zeros.replace(layer_variables=layers).variables, trained.variables)
    with pytest.raises(ValueError, match="immutable"):
        layers["stem/conv"]["kernel"] = 0


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"layer_variables": {"stem/conv7": {"kernel": 0}}}, "expected one of stem/conv/kernel"),
        ({"layer_variables": {"stem/conv": {"weight": 0}}}, "Unknown variable stem/conv/weight"),
        ({"layer_variables": {"head/dense": {"bias": np.ones(3)}}}, r"expected \(10,\)"),
        ({"variables": {"params": {}}}, "is missing"),
    ],
)
def test_edit_that_does_not_fit_is_refused(edit, message, trained):
    with pytest.raises(resnets.ResnetsError, match=message):
        trained.replace(**edit)


def test_edited_model_is_saved_as_a_run(tmp_path):
    trained = resnets.load(ROOT / "tests" / "run_format_1")
    name = "stage2/unit2/conv2"
    kernel = trained.layer_variables[name]["kernel"]
    edited = trained.replace(layer_variables={name: {"kernel": 0 * kernel}})
    assert trained.layer_variables[name]["kernel"].any()
    assert "test error" not in repr(edited)
    saved = resnets.load(edited.save(tmp_path / "run"))
    assert_trees_close(saved.variables, edited.variables)
    assert not saved.layer_variables[name]["kernel"].any()
    assert saved.normalizer.to_npz() == trained.normalizer.to_npz()

    before = read_file_tree(tmp_path)
    with pytest.raises(resnets.ResnetsError, match="holds another run"):
        trained.save(saved.workdir)
    with pytest.raises(resnets.ResnetsError, match="not finite"):
        trained.replace(layer_variables={name: {"kernel": np.nan * kernel}}).save(tmp_path / "nan")
    assert read_file_tree(tmp_path) == before


def test_network_without_units_names_its_layers_directly():
    trained = make_random_model(resnets.load_config("cifar_all_cnn"))
    images, names = np.zeros((2, 32, 32, 3), np.uint8), ["conv2_1", "head"]
    features = jax.eval_shape(lambda images: trained.features(images, names), images)
    assert [features[name].shape for name in names] == [(2, 16, 16, 192), (2, 10)]
    assert trained.layer_variables["conv2_1"]["kernel"].shape == (3, 3, 96, 192)
