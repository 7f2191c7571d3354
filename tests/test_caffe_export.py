import ast
import itertools
import os
import re

import cv2
import numpy as np
import pytest

import resnets
from resnets.data.preprocessing import Normalizer
from resnets.errors import ConfigError, ResnetsError
from resnets.interchange.caffe_layers import CaffeNetBuilder
from resnets.runs.file_io import OUTPUT_RECORD
from tests.support import IMAGES, make_random_model, make_tiny_config, to_dotted_names

SMALL = {"data.name": "digits", "model.width": 0.25, "train.steps": 40, "train.batch_size": 32}
NON_SQUARE_IMAGES = {"data.name": "folder", "data.shape": (8, 12, 3), "data.classes": 2}


def assert_opencv_agrees(trained, directory):
    resnets.export(trained, "caffe", directory)
    normalizer = Normalizer.from_npz((directory / "preprocessing.npz").read_bytes())
    np.testing.assert_array_equal(normalizer(IMAGES), trained.normalizer(IMAGES))
    net = cv2.dnn.readNetFromCaffe(
        str(directory / "deploy.prototxt"), str(directory / "weights.caffemodel")
    )
    net.setInput(np.array(trained.preprocess(IMAGES)).transpose(0, 3, 1, 2))
    logits = np.array(trained(IMAGES))
    assert logits.std(0).max() > 1e-3
    np.testing.assert_allclose(
        net.forward("score").reshape(logits.shape), logits, atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "unit", "stages"),
    [
        ("cifar_caffe", "basic", (2, 1)),
        ("cifar_caffe_preact", "bottleneck", (1, 1)),
        ("cifar_preact", "basic", (1, 1)),
    ],
)
def test_opencv_reproduces_the_logits_of_a_trained_network(name, unit, stages, tmp_path):
    settings = SMALL | {"model.unit": unit, "model.stages": stages}
    resnets.train(resnets.load_config(name, settings), tmp_path / "run")
    assert_opencv_agrees(resnets.load(tmp_path / "run"), tmp_path / "out")


@pytest.mark.parametrize(
    "settings",
    [
        "shortcut=exclusive_gate activation=elu ordering=bn_after_add",
        "shortcut=shortcut_gate activation=prelu zero_channels=centered",
        "shortcut=dropout ordering=relu_preact activation=leaky_relu",
        "shortcut=scaled ordering=relu_before_add widening=project_all",
        "shortcut=none unit=single activation=elu",
        "shortcut=conv1x1",
    ],
)
def test_opencv_agrees_on_other_units(settings, tmp_path):
    overrides = dict(f"model.{setting}".split("=") for setting in settings.split())
    # These stages have a first unit of each kind, and a stacked one.
    config = make_tiny_config(model__depth=None, model__stages=(2, 1), **overrides)
    assert_opencv_agrees(make_random_model(config), tmp_path)


def test_a_shared_prelu_slope_is_stored_as_a_legacy_scalar_blob(tmp_path):
    """Caffe 1.0 aborts on a shape of (1,). The pattern sets num, channels, height, width to 1."""
    resnets.export(
        make_random_model(make_tiny_config(model__activation="prelu")), "caffe", tmp_path
    )
    blob = rb"PReLU:\x0e\x2a\x04....\x08\x01\x10\x01\x18\x01\x20\x01"
    assert len(re.findall(blob, (tmp_path / "weights.caffemodel").read_bytes(), re.DOTALL)) == 13


@pytest.mark.parametrize(("average", "decay"), [("torch", 0.9), ("caffe", 0.999)])
def test_caffe_update_of_running_statistics_matches_training(average, decay):
    trained = make_random_model(make_tiny_config(model__bn_average=average))
    statistics = trained.variables["batch_stats"]["stem"]["norm"]
    rate = 0.1
    if average == "caffe":
        statistics["weight"][:] = 40
        rate = 1 / (0.999 * 40 + 1)
    layer = CaffeNetBuilder(trained.model.description, trained.variables, 1, "all").layers[1]
    assert layer["batch_norm_param"]["moving_average_fraction"] == decay
    total, _, count = layer["blobs"]
    batch_mean = 3
    caffe_mean = (decay * total + batch_mean) / (decay * count + 1)
    expected = (1 - rate) * statistics["mean"] + rate * batch_mean
    np.testing.assert_allclose(caffe_mean, expected, atol=1e-6)


def test_no_layer_overwrites_the_output_of_an_activation():
    config = resnets.load_config("cifar_all_cnn", {"model.activation": "elu"})
    layers = CaffeNetBuilder(resnets.build_model(config).description, {}, 1, "all").layers
    assert ("ELU", "Dropout") in itertools.pairwise(layer["type"] for layer in layers)
    last_writers = {layer["top"][0]: layer for layer in layers}
    assert all(last_writers[layer["top"][0]] is layer for layer in layers if layer["type"] == "ELU")


@pytest.mark.parametrize("has_record", [True, False])  # 0.4.0 wrote none.
def test_an_export_overwrites_only_an_unmodified_export(has_record, tmp_path):
    trained, solver = make_random_model(make_tiny_config()), tmp_path / "solver.prototxt"

    def export_caffe(source):
        resnets.export(source, "caffe", tmp_path)
        if not has_record:
            (tmp_path / OUTPUT_RECORD).unlink()

    export_caffe(make_random_model(make_tiny_config(train__steps=77)))
    export_caffe(trained)
    assert "max_iter: 30" in solver.read_text()
    solver.write_text("edited")
    os.utime(solver, (solver.stat().st_mtime + 1,) * 2)
    with pytest.raises(ResnetsError, match="prototxt exists"):
        export_caffe(trained)
    assert solver.read_text() == "edited"


def test_opencv_agrees_on_an_all_cnn_with_pooling(tmp_path):
    settings = SMALL | {"data.resize": 16, "model.variant": "conv_pool"}
    assert_opencv_agrees(
        make_random_model(resnets.load_config("cifar_all_cnn", settings)), tmp_path
    )


@pytest.mark.parametrize(
    ("name", "counts"),
    [("cifar_caffe", [21, 42, 21, 19, 9]), ("cifar_caffe_preact", [166, 326, 163, 163, 54])],
)
def test_layer_counts_and_solver_match_the_caffe_generator(name, counts, tmp_path, cli):
    path = 'my "data"\\ é\n}'
    databases = f"--train-db={path}", "--test-db=t", "--mean-file=m", "--backend=leveldb"
    arguments = (
        f"--config={name}",
        "--config.data.classes=37",
        "--format=caffe",
        f"--out={tmp_path}",
    )
    assert cli("export", *arguments, *databases)[0] == 0
    net, solver = ((tmp_path / f"{n}.prototxt").read_text() for n in ("train_test", "solver"))
    kinds = "Convolution", "BatchNorm", "Scale", "ReLU", "Eltwise"
    assert [net.count(f'type: "{kind}"') for kind in kinds] == counts
    assert ast.literal_eval("b" + re.search(r"source: (.*)", net)[1]).decode() == path
    assert "backend: LEVELDB" in net
    assert "num_output: 37" in net
    assert "stepvalue: 48000\nstepvalue: 64000\nmax_iter: 80000\nmomentum: 0.9" in solver
    assert "40x40 images" in (tmp_path / "inputs.txt").read_text()


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("cifar_pelu", {}, "the layer stem_act: Caffe has no PELU"),
        ("imagenet_torch", {}, "the layer stem_pool"),
        ("quickstart", NON_SQUARE_IMAGES, "square images, not 8×12"),
        ("quickstart", {"model__norm": "group"}, "the layer stem_norm: Caffe has no GroupNorm"),
        ("quickstart", {"model__branch": resnets.Branch()}, "stage1_unit1_.*no Branch branch"),
        ("quickstart", {"model__shortcut": resnets.Shortcut()}, "the layer stage1_unit1_sum"),
    ],
)
def test_an_unsupported_layer_is_rejected_by_name(name, overrides, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        resnets.export(
            resnets.load_config(name, to_dotted_names(overrides)), "caffe", tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()
