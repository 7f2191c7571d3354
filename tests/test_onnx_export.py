import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import linen as nn

import resnets
from resnets import build
from resnets.config.validation import parse_value
from resnets.data.preprocessing import fit_normalizer
from resnets.errors import ConfigError
from resnets.interchange.onnx_graph import OPSET, build_graph
from tests.support import make_random_model, make_tiny_config


def assert_onnx_runtime_agrees(trained, directory):
    (file,) = resnets.export(trained, "onnx", directory)
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    shape = build.get_test_image_shape(trained.config)
    images = np.random.default_rng(0).integers(256, size=(3, *shape), dtype=np.uint8)
    expected = np.array(trained(images))
    assert expected.std(0).max() > 1e-3
    for count in 1, 3:
        (logits,) = session.run(["logits"], {"images": images[:count]})
        np.testing.assert_allclose(logits, expected[:count], atol=1e-5, rtol=1e-5)
    return session


def make_model(name, settings):
    overrides = {"data.name": "digits", "model.width": 0.25}
    for key, _, text in (setting.partition("=") for setting in settings.split()):
        overrides[key] = parse_value(key, text)
    return make_random_model(resnets.load_config(name, overrides))


@pytest.mark.parametrize(
    "settings",
    [
        "stages=3,1 unit=single shortcut=exclusive_gate activation=elu ordering=bn_after_add",
        "stages=1,1 shortcut=shortcut_gate norm=none activation=prelu zero_channels=centered",
        "stages=1,1 norm=group shortcut=dropout ordering=relu_preact activation=leaky_relu",
        "stages=1,1 norm=layer shortcut=scaled ordering=relu_before_add widening=project_all",
        "stages=1,1 shortcut=none ordering=no_post_activation activation=pelu conv_bias=true",
        "stages=1,1 unit=bottleneck shortcut=conv1x1 ordering=full_preact",
    ],
)
def test_onnx_runtime_agrees_on_each_unit(settings, tmp_path):
    settings = " ".join(f"model.{setting}" for setting in settings.split())
    assert_onnx_runtime_agrees(make_model("quickstart", settings), tmp_path)


def test_onnx_runtime_agrees_on_the_imagenet_layout(tmp_path):
    settings = (
        "data.name=imagenet2012 data.classes=10 data.size=35 model.stages=1,1 model.width=0.0625"
    )
    session = assert_onnx_runtime_agrees(make_model("imagenet_torch", settings), tmp_path)
    assert session.get_inputs()[0].shape == ["batch", 35, 35, 3]
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["resnets.class_names"]) == list("0123456789")


def test_onnx_runtime_agrees_on_an_all_cnn_with_zca_resizing_and_a_canvas(tmp_path):
    trained = make_model("cifar_all_cnn", "data.resize=14 data.canvas=16 model.variant=conv_pool")
    images = np.random.default_rng(1).integers(256, size=(99, 8, 8, 1), dtype=np.uint8)
    trained = dataclasses.replace(trained, normalizer=fit_normalizer("gcn_zca", images))
    assert_onnx_runtime_agrees(trained, tmp_path)


class Mixed(resnets.Shortcut):
    """Uses the layers and array operations that published units add."""

    @nn.compact
    def __call__(self, skip, branch, unit):
        channels = branch.shape[-1]
        gate = nn.softmax(nn.Dense(channels)(branch.reshape(len(branch), -1, channels).max(1)))
        y = nn.Conv(channels, (3, 2), kernel_dilation=(2, 1), feature_group_count=2)(branch)
        y = nn.avg_pool(nn.gelu(y, approximate=False), (2, 3), padding="SAME")
        first, second = jnp.split(jax.nn.mish(y) + nn.gelu(y) + nn.elu(y), 2, -1)
        y = jnp.stack([first, jnp.zeros_like(second)], -1).reshape(y.shape) + jnp.tile(second, 2)
        return skip + jnp.einsum("nhwc,nc->nhwc", y, gate) * (1 - unit.index / unit.count)


class Depthwise(resnets.Branch):
    @nn.compact
    def __call__(self, x, unit):
        x = unit.act(unit.norm(unit.conv(x, unit.features, 1, stride=unit.stride)))
        return nn.Dropout(0.5, deterministic=not unit.training)(
            unit.conv(x, unit.features, 3, groups=unit.features)
        )


def test_onnx_runtime_agrees_on_weighted_sum_of_unequal_shapes():
    def mix_images(_, images):
        large, small = images / 255, images[:, 1::2, 1::2, :2] / 99
        return resnets.weighted_sum(small, resnets.weighted_sum(large, small, 0.7, 0.4)[..., :1], 2)

    graph = build_graph(mix_images, {}, (4, 4, 3), "test")
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model_gen_version(graph, opset_imports=opsets)
    images = np.random.default_rng(0).integers(256, size=(2, 4, 4, 3), dtype=np.uint8)
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run([], {"images": images})
    np.testing.assert_allclose(actual, jax.jit(mix_images)({}, images), rtol=1e-5)


def test_onnx_runtime_agrees_on_user_defined_parts(tmp_path):
    parts = {"model.shortcut": Mixed(), "model.branch": Depthwise(), "model.norm": nn.RMSNorm()}
    config = resnets.load_config("quickstart", parts | {"model.stages": (3,)})
    assert_onnx_runtime_agrees(make_random_model(config), tmp_path)


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (jnp.sort, "stem.*act.*'sort' is not supported"),
        (lambda x: x - x.mean(0), "stem.*act.*'reduce_sum' combines the examples"),
    ],
)
def test_an_unsupported_operation_is_rejected_by_name(activation, message, tmp_path):
    trained = make_random_model(make_tiny_config(model__depth=8, model__activation=activation))
    with pytest.raises(ConfigError, match=message):
        resnets.export(trained, "onnx", tmp_path / "out")
    assert not (tmp_path / "out").exists()
