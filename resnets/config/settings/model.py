"""The `model` and `speed` sections."""

from collections.abc import Mapping
from typing import Any

from resnets.config.settings.definitions import (
    BELOW_ONE,
    BOOL,
    COUNT,
    NUMBER,
    Condition,
    Setting,
    Settings,
    UnhashedSetting,
    ValueType,
    integer_between,
    one_of,
    tuple_of,
    when,
)
from resnets.errors import ConfigError
from resnets.models import depths
from resnets.models.orderings import ORDERINGS
from resnets.models.resnet import ResNetLayout
from resnets.models.spec import Norm, scale_width

# The model's settings whose values may be user-defined code.
MODEL_PARTS = "model.init", "model.activation", "model.norm", "model.branch", "model.shortcut"
_FIRST_CHANNELS = {"cifar": 16, "imagenet": 64}  # Each later stage doubles them.
_MAX_STAGES, _MAX_CHANNELS = 12, 2**16


def make_layout(model: Mapping[str, Any], class_count: int) -> ResNetLayout:
    """Returns the layout that `model`, the section of a resolved config, describes."""
    ordering, is_imagenet = model["ordering"], model["layout"] == "imagenet"
    counts = model["stages"] or depths.count_units(model["depth"], model["unit"], is_imagenet)
    channels = model["channels"] or tuple(
        scale_width(_FIRST_CHANNELS[model["layout"]] << n, model["width"])
        for n in range(len(counts))
    )
    if len(channels) != len(counts):
        raise ConfigError(
            f"model.channels has {len(channels)} values for {len(counts)} stages. Give "
            "model.stages and model.channels one value for each stage."
        )
    return ResNetLayout(
        counts,
        channels,
        model["stem_channels"] or channels[0],
        model["unit"],
        ORDERINGS[ordering] if isinstance(ordering, str) else ordering,
        "conv1x1" if model["shortcut"] == "conv1x1" else model["widening"] or "pad",
        class_count,
        model["bn_before_activation"],
        model["zero_channels"] == "centered",
        is_imagenet,
        model["stride_on"] == "3x3",
        model["stem_pool"] == "padded",
        model["norm"] != "none",
        model["branch"] is not None,
    )


def _has_bn(values: Settings) -> bool:
    if values["model.family"] != "resnet":
        return False
    if values["model.branch"] or callable(values["model.norm"]):
        return True  # Only a trace would tell.
    if values["model.norm"] != "batch":
        return False
    if values["model.unit"] is None or (_WIDENS.is_met(values) and not values["model.widening"]):
        return True  # Those two are derived only after overrides have been applied.
    # These only repeat units, and may be invalid before overrides.
    sizes = {"stages": (1, 1), "channels": None, "layout": "cifar"}
    model = {name.removeprefix("model."): value for name, value in values.items()}
    layout = make_layout(model | sizes, class_count=2)
    unit_layers = [layer for stage in layout.stages() for layer in stage.first.layers]
    return any(isinstance(layer, Norm) for layer in (*layout.stem(), *unit_layers, *layout.head()))


_WIDTH = ValueType(float, "a number above 0, at most 64", lambda x: 0 < x <= 64)
_ALL_CNNS = "all_cnn", "large_all_cnn", "imagenet_all_cnn"
_SHORTCUTS = ["identity", "none", "scaled", "exclusive_gate", "shortcut_gate", "conv1x1", "dropout"]
_RESNET = when("model.family", "resnet")
_ALL_CNN = when("model.family", "all_cnn")
_SCALED = when("model.shortcut", "scaled")
_GATED = when("model.shortcut", "exclusive_gate", "shortcut_gate")
_DROPOUT = when("model.shortcut", "dropout")
HAS_BN = Condition("the network has BN, or a user-defined branch or norm", _has_bn)
_HAS_BUILT_IN_BN = Condition(
    "the network has BN", lambda values: values["model.norm"] == "batch" and _has_bn(values)
)
_HAS_NORM = Condition(
    "model.family is resnet and model.norm is not none",
    lambda values: values["model.norm"] not in (None, "none"),
)
_HAS_DEPTH = Condition(
    "model.family is resnet and model.stages is unset",
    lambda values: _RESNET.is_met(values) and not values["model.stages"],
)
_BOTTLENECK = Condition(
    "model.unit is bottleneck and model.branch is unset",
    lambda values: values["model.unit"] == "bottleneck" and not values["model.branch"],
)
_HAS_SHORTCUT = Condition(
    "model.family is resnet and model.shortcut is not none",
    lambda values: values["model.shortcut"] not in (None, "none"),
)
_WIDENS = Condition(
    "model.family is resnet and model.shortcut is neither none nor conv1x1",
    lambda values: values["model.shortcut"] not in (None, "none", "conv1x1"),
)

MODEL_SETTINGS = {
    "model.family": Setting(
        "resnet", one_of("resnet", *_ALL_CNNS), "The [architecture](architectures.md)."
    ),
    "model.width": Setting(
        1.0, _WIDTH, "Multiplies the architecture's channel counts, including the stem's."
    ),
    "model.init": Setting(
        "torch",
        one_of(
            "torch", "msra", "xavier", part="a function (key, shape, dtype), such as he_normal()"
        ),
        "Initialises every kernel. `torch` is fan-out normal. Caffe's `msra` is fan-in normal and "
        "`xavier` fan-in uniform.",
    ),
    "model.activation": Setting(
        "relu",
        one_of("relu", "elu", "prelu", "pelu", "leaky_relu", part="an Activation"),
        "The activation function, which may be [user-defined](own-ideas.md).",
    ),
    "model.pelu_form": Setting(
        "div_mul",
        one_of("div_mul", "div_div", "mul_div", "mul_mul"),
        "The operations that PELU's parameters apply to its input and to its output.",
        when("model.activation", "pelu"),
    ),
    "model.layout": Setting(
        "cifar",
        one_of("cifar", "imagenet"),
        "`cifar` has three stages. `imagenet` has a 7×7 stem, a max pool and four stages.",
        _RESNET,
    ),
    "model.stages": Setting(
        None,
        tuple_of(integer_between(1, depths.MAX_DEPTH), keeps_order=True),
        f"Units in each of up to {_MAX_STAGES} stages, in place of model.depth.",
        _RESNET,
    ),
    "model.channels": Setting(
        None,
        tuple_of(integer_between(1, _MAX_CHANNELS), keeps_order=True),
        "Inner channels of each stage's units, in place of model.width.",
        _RESNET,
    ),
    "model.stem_channels": Setting(
        None,
        integer_between(1, _MAX_CHANNELS),
        "The stem's channels. If unset, they equal the first stage's inner channels.",
        _RESNET,
    ),
    "model.depth": Setting(
        110,
        ValueType(int, "an integer"),
        "Layer count, up to 20,000. The `imagenet` layout allows 18, 34, 50, 101, 152 and 200.",
        _HAS_DEPTH,
    ),
    "model.unit": Setting(
        None,
        one_of(*depths.KERNEL_SIZES),
        "`basic` gives 6n+2 layers, `bottleneck` 9n+2 and `single` 3n+2. If unset, it is "
        "`bottleneck` at depth 164 and where only 9n+2 fits, and otherwise `basic`.",
        _RESNET,
    ),
    "model.branch": Setting(
        None,
        ValueType(object, "a Branch", accepts_parts=True),
        "A [user-defined residual function](own-ideas.md#a-branch), in place of the unit's.",
        _RESNET,
    ),
    "model.norm": Setting(
        "batch",
        one_of("batch", "group", "layer", "none", part="a Flax module"),
        "The [normalisation](architectures.md#normalisation) wherever the network has one.",
        _RESNET,
    ),
    "model.stride_on": Setting(
        "1x1",
        one_of("1x1", "3x3"),
        "The convolution that has the stride. The papers use the first 1×1.",
        _BOTTLENECK,
    ),
    "model.stem_pool": Setting(
        "ceil",
        one_of("ceil", "padded"),
        "The stem's max pool rounds its output size up, as in Caffe, or pads, as in Torch.",
        when("model.layout", "imagenet"),
    ),
    "model.ordering": Setting(
        "full_preact", one_of(*ORDERINGS, part="an Ordering"), "Order of a unit's layers.", _RESNET
    ),
    "model.shortcut": Setting(
        "identity", one_of(*_SHORTCUTS, part="a Shortcut"), "Joins a unit's two paths.", _RESNET
    ),
    "model.shortcut_scale": Setting(None, NUMBER, "Shortcut's factor, 0.5 if unset.", _SCALED),
    "model.branch_scale": Setting(None, NUMBER, "Branch's factor, 0.5 if unset.", _SCALED),
    "model.gate_bias": Setting(-6.0, NUMBER, "Initial bias of each gate.", _GATED),
    "model.shortcut_dropout": Setting(0.5, BELOW_ONE, "Dropout rate of the shortcut.", _DROPOUT),
    "model.inverted_dropout": Setting(False, BOOL, "Divides by the keep probability.", _DROPOUT),
    "model.widening": Setting(
        None,
        one_of("pad", "project", "project_all"),
        "`pad` is He et al.'s option A, `project` B and `project_all` C. If unset, it is `pad` for "
        "the `cifar` layout's basic and single units, and otherwise `project`.",
        _WIDENS,
    ),
    "model.zero_channels": Setting(
        "after",
        one_of("after", "centered"),
        "Option A adds its zero channels after the input's channels, or around them.",
        when("model.widening", "pad"),
    ),
    "model.zero_init": Setting(
        False, BOOL, "[Starts each branch at zero](architectures.md#initialisation).", _HAS_SHORTCUT
    ),
    "model.conv_bias": Setting(False, BOOL, "Gives each convolution a bias.", _RESNET),
    "model.bn_before_activation": Setting(
        True, BOOL, "If false, removes each BN that directly precedes an activation.", _HAS_NORM
    ),
    "model.bn_groups": Setting(
        1,
        COUNT,
        "Equal, contiguous parts of a batch that BN normalises separately, like a paper's GPUs.",
        HAS_BN,
    ),
    "model.bn_average": Setting(
        "torch",
        one_of("torch", "caffe"),
        "For running statistics, `torch` uses momentum 0.9, and `caffe` a factor of 0.999 and "
        "division by the accumulated weight.",
        _HAS_BUILT_IN_BN,
    ),
    "model.base": Setting("C", one_of("A", "B", "C"), "All-CNN's base model.", _ALL_CNN),
    "model.variant": Setting(
        "all_cnn",
        one_of("base", "strided", "conv_pool", "all_cnn"),
        "How a block halves the feature map.",
        _ALL_CNN,
    ),
    "model.dropout": Setting(True, BOOL, "Enables dropout.", when("model.family", *_ALL_CNNS)),
}
SPEED_SETTINGS = {
    "speed.kernels": UnhashedSetting(
        "auto", one_of("auto", "xla"), "`auto` uses our fused kernels where they apply."
    ),
    "speed.micro_batches": UnhashedSetting(
        1,
        COUNT,
        "Accumulates the gradient over this many passes, each of whole BN groups. A step agrees "
        "to rounding, with the same dropout masks.",
    ),
    "speed.remat": UnhashedSetting(
        None,
        one_of("none", "activations", "units"),
        "What the backward pass recomputes. If unset, it is chosen from the available memory.",
        _RESNET,
    ),
    "speed.unroll": UnhashedSetting(
        None,
        COUNT,
        "Units per iteration of a stage's loop. If unset, it follows from the device and the run.",
        _RESNET,
    ),
}


def derive_model_value(name: str, value: Any, values: Settings) -> Any:
    if name == "model.stages" and value is not None and not 0 < len(value) <= _MAX_STAGES:
        raise ConfigError(f"model.stages must have 1 to {_MAX_STAGES} values, not {len(value)}.")
    if name == "model.channels" and value == ():
        raise ConfigError("model.channels must have one value for each stage, not ().")
    if name == "model.channels" and value and values["model.width"] != 1:
        raise ConfigError(
            f"model.width={values['model.width']} would have no effect: model.channels takes its "
            "place. Set model.width=1."
        )
    if name == "model.unit" and values["model.stages"]:
        return depths.check_stages(values["model.stages"], value or "basic")
    if name == "model.unit":
        is_imagenet = values["model.layout"] == "imagenet"
        choose = depths.get_imagenet_unit if is_imagenet else depths.choose_unit
        return choose(values["model.depth"], value)
    if name == "model.widening" and value is None:
        is_padded = values["model.unit"] != "bottleneck" and values["model.layout"] == "cifar"
        return "pad" if is_padded else "project"
    if name in ("model.shortcut_scale", "model.branch_scale") and value is None:
        # The only scaled row of He et al. 2016b, Table 1, that trains. It is not the default in
        # SETTINGS, because stored identities include both factors.
        return 0.5
    return value
