"""Converts a NetworkSpec and its variables to Caffe layers."""

import math
from typing import Any, NoReturn

import numpy as np

from resnets.errors import ConfigError
from resnets.interchange.caffe_formats import Enum, Message, make_layer
from resnets.models import activations, shortcuts, spec
from resnets.models.segments import split_segments
from resnets.models.variables import Tree, get_subtree

_FROZEN = {"lr_mult": 0, "decay_mult": 0}
_KERNEL_MULTIPLIERS = {"lr_mult": 1, "decay_mult": 1}
_BN_DECAY = {"torch": 0.9, "caffe": 0.999}
_CONV_FILLERS: dict[str, Message] = {
    "torch": {"type": "msra", "variance_norm": Enum("FAN_OUT")},
    "msra": {"type": "msra"},
    "xavier": {"type": "xavier"},
}


class CaffeNetBuilder:
    """Builds `layers`, from the blob "data" to "score". Each `_add_*` returns its top blob."""

    def __init__(
        self, network: spec.NetworkSpec, variables: Tree, bias_rate: float, decay_on: str
    ) -> None:
        self.layers: list[Message] = []
        self._network = network
        init = network.conventions.init  # inputs.txt says that a function is not reproduced.
        self._init = init if isinstance(init, str) else "torch"
        self._bias_multipliers = {"lr_mult": bias_rate, "decay_mult": int(decay_on == "all")}
        self._scale_multipliers = {"lr_mult": 1, "decay_mult": int(decay_on != "kernels")}
        self._channels = {"data": network.input_shape[2]}
        x = "data"
        for segment in split_segments(network):
            block = segment.block
            for offset in range(segment.length):
                self._variables = segment.unit(segment.select_variables(variables), offset)
                self._prefix = f"{block.path[0]}_" if network.stages else ""
                if isinstance(block.body, spec.Unit):
                    self._prefix += f"unit{block.unit_numbers[offset]}_"
                    x = self._add_unit(block.body, x)
                else:
                    x = self._add_sequence(block.body, x)
        self.layers[-1] |= {"name": "score", "top": ["score"]}

    def _add(
        self, name: str, kind: str, *bottom: str, top: str = "", blobs: Any = (), **fields: Any
    ) -> str:
        name = self._prefix + name
        top = top or name
        self.layers.append(make_layer(name, kind, list(bottom), [top], blobs=blobs, **fields))
        self._channels[top] = self._channels[bottom[0]]
        return top

    def _get_tensor(self, *path: str, collection: str = "params") -> np.ndarray:
        """Returns a variable of the current unit, or a placeholder if there are no variables."""
        if not self._variables:
            return np.ones((1, 1, 1, 1))
        return np.asarray(get_subtree(self._variables, (collection, *path)))

    def _raise_unsupported(self, name: str, feature: str) -> NoReturn:
        raise ConfigError(f"Cannot export the layer {self._prefix}{name}: Caffe has no {feature}.")

    def _add_unit(self, unit: spec.Unit, x: str) -> str:
        x = self._add_sequence(unit.shared, x)
        y = self._add_sequence(unit.branch, x)
        if type(self._network.shortcut) is not shortcuts.NoShortcut:
            y = self._add_shortcut(self._add_sequence(unit.skip, x), y, x, unit.stride)
        return self._add_sequence(unit.after, y, in_place=True)

    def _add_shortcut(self, skip: str, branch: str, x: str, stride: int) -> str:
        shortcut, factors = self._network.shortcut, []
        if type(shortcut) is shortcuts.Scaled:
            factors = [shortcut.shortcut_scale, shortcut.branch_scale]
        elif type(shortcut) is shortcuts.DropoutShortcut:  # Caffe's dropout is inverted.
            skip = self._add_layer(spec.Dropout("dropout", shortcut.rate), skip, "")
            factors = [1 if shortcut.inverted else 1 - shortcut.rate, 1]
        elif type(shortcut) is shortcuts.Gate:
            conv = spec.Conv("gate", self._channels[branch], 1, stride)
            logits = self._add_conv(conv, x, shortcut.initial_bias, ("shortcut", "gate"))
            gate = self._add("gate_open", "Sigmoid", logits)
            carry = self._add("gate_shut", "Power", gate, power_param={"scale": -1, "shift": 1})
            product = {"operation": Enum("PROD")}
            skip = self._add("gated_skip", "Eltwise", carry, skip, eltwise_param=product)
            if shortcut.exclusive:
                branch = self._add("gated", "Eltwise", gate, branch, eltwise_param=product)
        elif type(shortcut) is not shortcuts.Identity:
            self._raise_unsupported("sum", f"{type(shortcut).__name__} shortcut")
        addition = {"operation": Enum("SUM"), "coeff": factors}
        return self._add("sum", "Eltwise", skip, branch, eltwise_param=addition)

    def _add_sequence(self, layers: spec.Layers, x: str, in_place: bool = False) -> str:
        """Unless `in_place`, the first layer preserves `x`, which another path may read."""
        for layer in layers:
            # An in-place activation computes its gradient from its output, which must survive.
            in_place = in_place and self.layers[-1]["type"] not in ("ReLU", "ELU", "PReLU")
            x, in_place = self._add_layer(layer, x, x if in_place else ""), True
        return x

    def _add_layer(self, layer: spec.Layer, x: str, top: str) -> str:
        match layer:
            case spec.Conv(name):
                bias = layer.initial_bias if self._network.conventions.conv_bias else None
                return self._add_conv(layer, x, bias, (name,))
            case spec.CustomBranch(name):
                self._raise_unsupported(name, f"{type(self._network.branch).__name__} branch")
            case spec.Norm(name):
                if self._network.norm is not None:
                    self._raise_unsupported(name, type(self._network.norm).__name__)
                return self._add_norm(name, x, top)
            case spec.Act(name):
                return self._add_activation(name, x, top)
            case spec.Dropout(name, rate):
                return self._add(name, "Dropout", x, top=top, dropout_param={"dropout_ratio": rate})
            case spec.MaxPool(name, size, stride, padding):
                if padding:
                    self._raise_unsupported(name, "model.stem_pool=padded. Export as ONNX")
                pooling = {"pool": Enum("MAX"), "kernel_size": size, "stride": stride}
                return self._add(name, "Pooling", x, pooling_param=pooling)
            case spec.GlobalPool(name):
                pooling = {"pool": Enum("AVE"), "global_pooling": True}
                return self._add(name, "Pooling", x, pooling_param=pooling)
            case spec.ZeroPad():
                return self._add_zero_pad(layer, x)
            case spec.Dense(name, features):
                bound = 1 / math.sqrt(self._channels[x])
                filler = {
                    "torch": {"type": "uniform", "min": -bound, "max": bound},
                    "msra": {"type": "gaussian", "std": 0.01},
                    "xavier": {"type": "xavier"},
                }[self._init]
                fields: Message = {
                    "blobs": [self._get_tensor(name, "kernel").T, self._get_tensor(name, "bias")],
                    "param": [_KERNEL_MULTIPLIERS, self._bias_multipliers],
                    "inner_product_param": {"num_output": features, "weight_filler": filler},
                }
                return self._add(name, "InnerProduct", x, **fields)

    def _add_conv(self, conv: spec.Conv, x: str, bias: float | None, path: tuple[str, ...]) -> str:
        filler = _CONV_FILLERS[self._init]
        kernel = self._get_tensor(*path, "kernel").transpose(3, 2, 0, 1)
        fields = _make_conv(conv, kernel, _KERNEL_MULTIPLIERS, weight_filler=filler)
        if bias is not None:
            bias_filler = {"type": "constant", "value": bias}
            fields["convolution_param"] |= {"bias_term": True, "bias_filler": bias_filler}
            fields["param"].append(self._bias_multipliers)
            fields["blobs"].append(self._get_tensor(*path, "bias"))
        top = self._add(conv.name, "Convolution", x, **fields)
        self._channels[top] = conv.features
        return top

    def _add_zero_pad(self, pad: spec.ZeroPad, x: str) -> str:
        """Builds option A from frozen 1×1 convolutions: one subsamples, the others give zeros."""
        channels, parts = self._channels[x], []
        before = (pad.features - channels) // 2 if pad.centered else 0
        after = pad.features - channels - before
        for name, features in ("zeros_before", before), ("picked", channels), ("zeros", after):
            if features:
                value, groups = (1, channels) if name == "picked" else (0, 1)
                conv = spec.Conv(name, features, 1, pad.stride)
                kernel = np.full((features, channels // groups, 1, 1), value)
                filler = {"type": "constant", "value": value}
                fields = _make_conv(conv, kernel, _FROZEN, group=groups, weight_filler=filler)
                parts.append(self._add(name, "Convolution", x, **fields))
        top = self._add(pad.name, "Concat", *parts)
        self._channels[top] = pad.features
        return top

    def _add_norm(self, name: str, x: str, top: str) -> str:
        """Adds one BatchNorm per phase, both under one name, and a Scale for γ and β."""
        mean, var = (self._get_tensor(name, s, collection="batch_stats") for s in ("mean", "var"))
        # Caffe stores decayed sums and their decayed count, and divides them at test time.
        decay = _BN_DECAY[self._network.conventions.bn_average]
        count = np.array([1 / (1 - decay)])  # At this limit, Caffe's rule equals Torch's.
        if self._network.conventions.bn_average == "caffe":
            count = np.maximum(self._get_tensor(name, "weight", collection="batch_stats"), 1)
        fields: Message = {"blobs": [mean * count, var * count, count], "param": 3 * [_FROZEN]}
        for phase in "TRAIN", "TEST":
            fields["include"] = {"phase": Enum(phase)}
            averaging = {"use_global_stats": phase == "TEST", "moving_average_fraction": decay}
            y = self._add(name, "BatchNorm", x, top=top, **fields, batch_norm_param=averaging)
        blobs = [self._get_tensor(name, "scale"), self._get_tensor(name, "bias")]
        fields = {"param": 2 * [self._scale_multipliers], "scale_param": {"bias_term": True}}
        return self._add(name.replace("norm", "scale"), "Scale", y, top=y, blobs=blobs, **fields)

    def _add_activation(self, name: str, x: str, top: str) -> str:
        kind = type(self._network.activation)
        if kind is activations.PReLU:
            fields = {"param": [self._scale_multipliers], "prelu_param": {"channel_shared": True}}
            slope = self._get_tensor(name, "slope")
            return self._add(name, "PReLU", x, top=top, blobs=[slope], **fields)
        if kind is activations.LeakyReLU:
            return self._add(name, "ReLU", x, top=top, relu_param={"negative_slope": 1 / 3})
        if kind not in (activations.ReLU, activations.ELU):
            self._raise_unsupported(name, f"{kind.__name__} activation")
        return self._add(name, kind.__name__, x, top=top)


def _make_conv(conv: spec.Conv, kernel: np.ndarray, param: Message, **extra: Any) -> Message:
    window = {"kernel_size": conv.size, "stride": conv.stride, "pad": conv.padding}
    convolution = {"num_output": conv.features, **window, "bias_term": False, **extra}
    return {"blobs": [kernel], "param": [param], "convolution_param": convolution}
