"""Generates the files with which Caffe trains and runs a network."""

import math
from dataclasses import dataclass

import jax

from resnets import build
from resnets.config.schema import SETTINGS, Config, flatten
from resnets.data.catalog import CATALOG
from resnets.errors import ConfigError
from resnets.interchange.caffe_formats import Enum, Message, encode_layers, format_text, make_layer
from resnets.interchange.caffe_layers import CaffeNetBuilder
from resnets.training.assembly import get_milestone_steps
from resnets.training.trained_model import TrainedModel

TEXT_FILES = "train_test.prototxt", "deploy.prototxt", "solver.prototxt", "inputs.txt"
WEIGHT_FILES = "weights.caffemodel", "preprocessing.npz"
_TEST_BATCH_SIZE = 100
_UNSUPPORTED_SETTINGS = (
    *("data.cutout", "data.distort", "data.color_jitter", "data.lighting", "data.crop"),
    *("train.warmup_steps", "train.label_smoothing", "train.ema", "train.freeze"),
    *("data.augment", "train.loss", "model.zero_init"),
)
_STANDARDIZE = "Compute (x - mean) / std, with"
_NORMALIZATION_STEPS = {
    "channel": f"{_STANDARDIZE} each channel's mean and standard deviation over the training set.",
    "pixel_mean": f"{_STANDARDIZE} the training set's mean image, and one standard deviation.",
    "imagenet": f"{_STANDARDIZE} ImageNet's channel means and standard deviations.",
    "gcn_zca": "Flatten each image in height, width, channel order. Subtract its mean, and scale\n"
    "it to an L2 norm of 55. Then apply the training set's ZCA: (x - mean) @ whitening.",
}


@dataclass(frozen=True)
class Databases:
    train: str = "train_db"
    test: str = "test_db"
    mean: str = "mean.binaryproto"
    backend: str = "lmdb"


def make_caffe_files(
    config: Config, trained: TrainedModel | None, databases: Databases
) -> dict[str, bytes]:
    """Returns the contents of TEXT_FILES and, if `trained` is given, of WEIGHT_FILES."""
    network, train = build.make_network_spec(config), config.train
    variables = jax.device_get(trained.variables) if trained else {}
    bias_rate = 1.0 if train.bias_rate is None else train.bias_rate
    layers = CaffeNetBuilder(network, variables, bias_rate, train.decay_on or "all").layers
    test_layers = [layer for layer in layers if layer.get("include") != {"phase": "TRAIN"}]
    size, width, channels = network.input_shape
    if size != width:
        raise ConfigError(f"Caffe's data layer needs square images, not {size}×{width}. Use ONNX.")

    def format_net(*layers: Message) -> str:
        without_blobs: list[Message] = [layer | {"blobs": []} for layer in layers]
        return format_text({"name": network.title, "layer": without_blobs})

    def make_data_layer(phase: str, source: str, batch_size: int, mirror: bool) -> Message:
        backend = Enum(databases.backend.upper())
        return make_layer("data", "Data", [], ["data", "label"]) | {
            "include": {"phase": Enum(phase)},
            "transform_param": {"mirror": mirror, "crop_size": size, "mean_file": databases.mean},
            "data_param": {"source": source, "batch_size": batch_size, "backend": backend},
        }

    train_net = format_net(
        make_data_layer("TRAIN", databases.train, train.batch_size, config.data.flip),
        make_data_layer("TEST", databases.test, _TEST_BATCH_SIZE, False),
        *layers,
        make_layer("loss", "SoftmaxWithLoss", ["score", "label"], ["loss"]),
        make_layer("acc", "Accuracy", ["score", "label"], ["acc"]),
    )
    input_shape = {"dim": [1, channels, size, size]}
    deploy_net = format_net(
        make_layer("data", "Input", [], ["data"], input_param={"shape": input_shape}),
        *(layer | {"include": []} for layer in test_layers),
        make_layer("prob", "Softmax", ["score"], ["prob"]),
    )
    solver = format_text(_make_solver(config))
    texts = train_net, deploy_net, solver, _format_instructions(config, size, trained is not None)
    files = {name: text.encode() for name, text in zip(TEXT_FILES, texts, strict=True)}
    if trained:
        contents = encode_layers(test_layers), trained.normalizer.to_npz()
        files.update(zip(WEIGHT_FILES, contents, strict=True))
    return files


def _make_solver(config: Config) -> Message:
    train, info = config.train, CATALOG.get(config.data.name)
    learning_rate = train.learning_rate
    if learning_rate is None:  # The schedule is a function, which sets it.
        learning_rate = SETTINGS["train.learning_rate"].default
    schedule: Message = {"lr_policy": "poly", "power": 1}
    if train.schedule == "piecewise":
        milestones = get_milestone_steps(train)
        schedule = {"lr_policy": "multistep", "gamma": train.rate_drop, "stepvalue": milestones}
    return {
        "net": "train_test.prototxt",
        "type": "Nesterov" if train.nesterov else "SGD",
        "base_lr": learning_rate,
        **schedule,
        "max_iter": train.steps,
        "momentum": train.momentum or 0,
        "weight_decay": train.weight_decay,
        "test_iter": math.ceil((info.sizes["test"] if info else 50_000) / _TEST_BATCH_SIZE),
        "test_interval": 1000,
        "test_initialization": False,
        "display": train.log_every,
        "snapshot": 10_000,
        "snapshot_prefix": "snapshot",
    }


def _format_instructions(config: Config, size: int, has_weights: bool) -> str:
    data, settings, padded_size = config.data, flatten(config), size + 2 * config.data.pad
    lines = ["The input", "Start from RGB pixels on 0-255, in height, width, channel order."]
    lines.append(_NORMALIZATION_STEPS[data.normalize])
    if has_weights:
        lines.append("preprocessing.npz contains those arrays.")
    if data.resize:
        lines.append(f"Resize it bilinearly to {data.resize}x{data.resize}.")
    if data.canvas:
        lines.append(f"Centre it on {size}x{size} zeros.")
    lines += [
        'Move the channels first. That is the blob "data"; "score" has the logits.\n',
        "Training: caffe train --solver=solver.prototxt, in this directory",
        "Caffe's data layer crops but does not pad, so both databases must contain",
        f"{padded_size}x{padded_size} images as float_data: prepared as above, then padded by",
        f"{data.pad} zeros on every side. The mean file must have that size and be all zeros.",
    ]
    is_unsupported = {name: settings[name] for name in _UNSUPPORTED_SETTINGS} | {
        "train.schedule (it falls linearly instead)": config.train.schedule != "piecewise",
        "model.init": not isinstance(config.model.init, str),
        "train.optimizer (Caffe's momentum rule is used)": config.train.optimizer != "caffe_sgd",
        "model.bn_groups": (config.model.bn_groups or 1) > 1,
        "eval.bn_statistics (running statistics are used)": config.eval.bn_statistics == "batch",
    }
    if names := ", ".join(name for name, applies in is_unsupported.items() if applies):
        lines.append(f"Caffe does not reproduce these settings: {names}.")
    return "\n".join(lines) + "\n"
