"""Converts resolved settings to the specification of their network."""

from typing import Any

from flax import linen as nn
from ml_collections import ConfigDict

from resnets.config.parts import MissingPart, format_part
from resnets.config.settings import SETTINGS
from resnets.config.settings.data import get_in_memory_shape
from resnets.config.settings.model import make_layout
from resnets.data.catalog import CATALOG
from resnets.data.resize_crop import ResizeAndCrop, get_default_shorter_side
from resnets.errors import ConfigError
from resnets.models import activations, all_cnn, norms, shortcuts
from resnets.models.depths import IMAGENET_DEPTHS
from resnets.models.signatures import check_module
from resnets.models.spec import Act, Conventions, Dropout, NetworkSpec, Shape, Stage

# The title's phrase for each setting that changes the network and is not at its default.
_TITLE_PHRASES = {
    "stages": "stages {}",
    "channels": "channels {}",
    "stem_channels": "stem {}",
    "branch": "branch {}",
    "norm": "norm {}",
    "zero_init": "zero init",
    "stride_on": "stride on the 3×3",
    "stem_pool": "padded pool",
    "zero_channels": "centered zero channels",
    "shortcut": "shortcut {}",
    "shortcut_scale": "shortcut ×{}",
    "branch_scale": "branch ×{}",
    "gate_bias": "gate bias {}",
    "shortcut_dropout": "rate {}",
    "inverted_dropout": "inverted",
    "conv_bias": "convolution biases",
    "bn_before_activation": "no BN before activations",
    "dropout": "no dropout",
    "activation": "{}",
    "pelu_form": "{}",
    "width": "width ×{}",
}


def make_resize_and_crop(config: ConfigDict) -> ResizeAndCrop:
    size, test_size = config.data.size, config.eval.size or config.data.size
    shorter_side = config.eval.shorter_side or get_default_shorter_side(size, test_size)
    resampling = config.data.interpolation, config.eval.crop_rounding
    return ResizeAndCrop(config.data.crop, size, test_size, shorter_side, *resampling)


def get_class_count(config: ConfigDict) -> int:
    return config.data.classes or len(CATALOG[config.data.name].class_names)


def get_test_image_shape(config: ConfigDict) -> Shape:
    """Returns the shape of one uint8 image that a trained model takes."""
    if shape := get_in_memory_shape(config):
        return shape
    side = make_resize_and_crop(config).test_size
    return side, side, 3


def make_network_spec(config: ConfigDict) -> NetworkSpec:
    """Returns the specification of the network that the resolved `config` describes."""
    height, width, channels = get_test_image_shape(config)
    if side := config.data.canvas or config.data.resize or config.data.size:
        height = width = side
    shape, class_count = (height, width, channels), get_class_count(config)
    make_spec = _make_resnet_spec if config.model.family == "resnet" else _make_all_cnn_spec
    network = make_spec(config.model, shape, class_count)
    for _, shapes, _ in network.shapes():
        if empty := [name for name, output in shapes.items() if min(output) < 1]:
            min_side = {"large_all_cnn": 126, "imagenet_all_cnn": 224}.get(config.model.family, 32)
            setting = "size" if config.data.size else "canvas" if min_side == 126 else "resize"
            raise ConfigError(
                f"{height}×{width} images are too small for {network.title}: the output of "
                f"{empty[0]} is empty. Set data.{setting}={min_side}."
            )
    return network


def _make_resnet_spec(model: ConfigDict, shape: Shape, class_count: int) -> NetworkSpec:
    layout = make_layout(model, class_count)
    stages, widening = layout.stages(), model.widening or "no"
    _check_stages(model, layout.stem_channels, stages)
    traits = [_format_value(model.ordering), f"{model.unit} units", f"{widening} widening"]
    if model.layout == "cifar" and model.depth in IMAGENET_DEPTHS:
        traits.append("CIFAR layout")
    if model.layout == "imagenet" and model.stages:
        traits.append("ImageNet layout")
    return NetworkSpec(
        _format_title(f"ResNet-{model.depth}" if model.depth else "ResNet", traits, model),
        shape,
        layout.stem(),
        stages,
        layout.head(),
        _make_activation(model),
        _make_shortcut(model),
        model.bn_groups or 1,
        Conventions(_get_init(model), model.conv_bias, model.bn_average or "torch"),
        model.branch and _get_module(model, "branch"),
        norms.make_norm(model.norm) if isinstance(model.norm, str) else _get_module(model, "norm"),
        layout.has_norm,
        bool(model.zero_init),
    )


def _check_stages(model: ConfigDict, stem_channels: int, stages: tuple[Stage, ...]) -> None:
    channels = [stem_channels, *(stage.first.features for stage in stages)]
    if model.widening == "pad" and channels != sorted(channels):
        raise ConfigError(
            f"model.widening=pad cannot remove channels, but the stem and the stages have "
            f"{', '.join(map(str, channels))}. Set model.widening=project."
        )
    if model.zero_init and isinstance(stages[0].first.branch[-1], Act):
        raise ConfigError(
            f"model.zero_init cannot apply to model.ordering={_format_value(model.ordering)}: a "
            "ReLU at the end of a zero branch would pass it no gradient."
        )


def _make_all_cnn_spec(model: ConfigDict, shape: Shape, class_count: int) -> NetworkSpec:
    if model.family == "large_all_cnn":
        name = "Large All-CNN"
        body, head = all_cnn.make_large_layers(class_count, model.width)
    elif model.family == "imagenet_all_cnn":
        name = "ImageNet All-CNN"
        body, head = all_cnn.make_imagenet_layers(class_count, model.width)
    else:
        prefix = {"base": "Model ", "strided": "Strided-CNN-", "conv_pool": "ConvPool-CNN-"}
        name = prefix.get(model.variant, "All-CNN-") + model.base
        body, head = all_cnn.make_small_layers(model.base, model.variant, class_count, model.width)
    if not model.dropout:
        body = tuple(layer for layer in body if not isinstance(layer, Dropout))
    title, conventions = (
        _format_title(name, [], model),
        Conventions(_get_init(model), conv_bias=True),
    )
    activation = _make_activation(model)
    return NetworkSpec(title, shape, body, (), head, activation, conventions=conventions)


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, tuple):
        return "-".join(map(str, value))
    return str(value) if isinstance(value, str | int) else format_part(value)


def _format_title(name: str, traits: list[str], model: ConfigDict) -> str:
    traits = traits + [
        phrase.format(_format_value(model[key]))
        for key, phrase in _TITLE_PHRASES.items()
        if model[key] not in (None, SETTINGS[f"model.{key}"].default)
    ]
    return f"{name} ({', '.join(traits)})" if traits else name


def _make_shortcut(model: ConfigDict) -> nn.Module:
    match model.shortcut:
        case "identity" | "conv1x1":
            return shortcuts.Identity(parent=None)
        case "none":
            return shortcuts.NoShortcut(parent=None)
        case "scaled":
            return shortcuts.Scaled(model.shortcut_scale, model.branch_scale, parent=None)
        case "exclusive_gate" | "shortcut_gate":
            return shortcuts.Gate(model.shortcut == "exclusive_gate", model.gate_bias, parent=None)
        case "dropout":
            rate, inverted = model.shortcut_dropout, model.inverted_dropout
            return shortcuts.DropoutShortcut(rate, inverted, parent=None)
    return _get_module(model, "shortcut")


def _make_activation(model: ConfigDict) -> nn.Module:
    if model.activation == "pelu":
        return activations.PELU(model.pelu_form, parent=None)
    if isinstance(model.activation, str):
        return activations.WITHOUT_ARGUMENTS[model.activation](parent=None)
    if isinstance(model.activation, nn.Module | type):
        return _get_module(model, "activation")
    return activations.Function(model.activation, parent=None)


def _get_init(model: ConfigDict) -> Any:
    return None if isinstance(model.init, MissingPart) else model.init


def _get_module(model: ConfigDict, key: str) -> nn.Module:
    check_module(f"model.{key}", model[key])
    return model[key]
