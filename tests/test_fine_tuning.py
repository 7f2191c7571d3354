import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import softmax

import resnets
from resnets.config.resolver import resolve
from resnets.errors import ConfigError, RunError
from resnets.training.linear_probe import fit_logistic_regression
from resnets.training.warm_start import read_parent
from tests.support import assert_trees_close, make_random_model, write_classes


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    write_classes(directory / "train", dict.fromkeys("abc", 7))
    write_classes(directory / "test", dict.fromkeys("abc", 4), seed=1)
    return directory


def load_finetune(parent, images, **overrides):
    settings = {"train.init_from": parent and str(parent), "data.dir": str(images)}
    return resnets.load_config("finetune", settings | overrides)


@pytest.mark.parametrize("overrides", [{}, {"data.size": 32}])
def test_finetune_takes_the_network_and_image_size_of_resnet20(overrides, images):
    config, parent = (
        resolve(load_finetune("resnet20", images, **overrides)),
        resnets.load("resnet20"),
    )
    network = resnets.build_model(config).description
    assert network.stages == parent.model.description.stages
    assert network.input_shape == (32, 32, 3)
    assert (config.train.freeze, config.train.init_classifier) == (("bn_statistics",), "probe")
    assert read_parent(config, tuple("abc")).can_probe


def test_an_assigned_setting_is_kept(images):
    overrides = {"model.activation": "elu", "train.freeze": ()}
    config = resolve(load_finetune("resnet20", images, **overrides))
    assert config.train.freeze == ()
    with pytest.raises(ConfigError, match="model.activation: stored relu, requested elu"):
        read_parent(config, tuple("abc"))


def test_finetune_freezes_nothing_without_a_parent(images):
    assert resolve(load_finetune(None, images)).train.freeze == ()


def test_weights_without_a_classifier_are_fine_tuned_from_a_linear_probe(images, tmp_path):
    settings = {"model.stages": (1,), "model.channels": (8,), "data.classes": 10}
    trained = make_random_model(resnets.load_config("cifar_resnet", settings))
    (file,) = resnets.export(trained, "safetensors", tmp_path)
    tensors = {name: t for name, t in load_file(file).items() if not name.startswith("fc.")}
    save_file({f"backbone.{name}": tensor for name, tensor in tensors.items()}, file)
    parent = resnets.import_weights(file, workdir=tmp_path / "parent")["workdir"]
    with pytest.raises(RunError, match="without a classifier"):
        resnets.predict(parent, images / "test/a/0.png")
    with pytest.raises(RunError, match="without a classifier"):
        resnets.export(parent, "onnx", tmp_path / "onnx")
    (exported,) = resnets.export(parent, "safetensors", tmp_path / "exported")
    assert_trees_close(load_file(exported), tensors)

    numbered = resnets.import_weights(
        resnets.export(trained, "safetensors", tmp_path / "whole")[0],
        workdir=tmp_path / "numbered",
        class_names=(names := tuple("0123456789")),
    )["workdir"]
    config = resolve(load_finetune(numbered, images, **{"data.classes": 10}))
    assert read_parent(config, names).can_probe  # Equal numbers need not be equal classes.

    config = load_finetune(parent, images, **{"train.batch_size": 8, "train.steps": 4})
    assert resnets.train(config, tmp_path / "run")["test_error"] == 0
    initial, final = resnets.load(tmp_path / "run", step=0), resnets.load(tmp_path / "run")
    test = resnets.load_data(config).test[:]
    np.testing.assert_array_equal(initial(test.images).argmax(1), test.labels)
    assert_trees_close(final.variables["batch_stats"], trained.variables["batch_stats"])
    kernels = [
        model.variables["params"]["stem"]["conv"]["kernel"] for model in (trained, initial, final)
    ]
    assert (kernels[0] == kernels[1]).all()
    assert (kernels[1] != kernels[2]).any()


def test_the_probe_minimizes_its_loss_at_any_feature_scale():
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, 3], 200)  # Class 2 has no example.
    features = (rng.normal(size=(200, 5)) + np.eye(5)[labels]).astype(np.float32)
    features = (features - features.mean(0)) / np.sqrt(features.var(0).mean())
    kernel, bias = fit_logistic_regression(features, labels, 4)
    residuals = softmax(features @ kernel + bias, 1) - np.eye(4)[labels]
    np.testing.assert_allclose(features.T @ residuals, -10 * kernel, atol=0.05)
    np.testing.assert_allclose(residuals.sum(0), -10 * bias, atol=0.05)
    scaled_kernel, scaled_bias = fit_logistic_regression(100 * features + 7, labels, 4)
    logits = (100 * features + 7) @ scaled_kernel + scaled_bias
    np.testing.assert_allclose(logits, features @ kernel + bias, atol=0.01)
