"""Maps a network's variables to PyTorch's tensor names and layouts, and other names to those."""

import collections
import itertools
import re
from collections.abc import Collection
from typing import Any

import numpy as np
from flax import traverse_util

from resnets.errors import ConfigError, DataError
from resnets.models.spec import NetworkSpec, Unit
from resnets.models.variables import Tree, get_subtree

_TENSOR_NAMES = {
    "params": {"kernel": "weight", "scale": "weight", "slope": "weight"},
    "batch_stats": {"mean": "running_mean", "var": "running_var", "weight": "running_count"},
}
_SKIP_LAYER_NAMES = {"conv_skip": "downsample.0", "norm_skip": "downsample.1"}
_OUTER_LAYER_NAMES = {
    "stem": {"conv": "conv1", "norm": "bn1", "act": "act1"},
    "head": {"norm": "bn_final", "act": "act_final", "dense": "fc"},
}
_KERNEL_AXES = {4: (3, 2, 0, 1), 2: (1, 0)}  # HWIO becomes OIHW, and a dense kernel is transposed.
_TRANSFORMERS_LAYERS = {"convolution": "conv", "normalization": "bn"}
# Each is a pattern and its replacement, applied in order.
_RENAMINGS: list[tuple[str, Any]] = [
    (r"\b(module|_orig_mod)\.", ""),  # From DataParallel and torch.compile, at any level.
    # Transformers' ResNet.
    (r"\b(resnet\.)?embedder\.embedder\.", "layer.0."),
    (r"\b(resnet\.)?encoder\.stages\.(\d+)\.layers\.", lambda m: f"layer{int(m[2]) + 1}."),
    (r"\bshortcut\.convolution\.", "downsample.0."),
    (r"\bshortcut\.normalization\.", "downsample.1."),
    (
        r"\blayer\.(\d)\.(convolution|normalization)\.",
        lambda m: f"{_TRANSFORMERS_LAYERS[m[2]]}{int(m[1]) + 1}.",
    ),
    (r"\.shortcut\.(\d)\.", r".downsample.\1."),  # From popular CIFAR ResNets.
]
_CLASSIFIER = re.compile(r"^(linear|classifier\.1)\.")


def make_torch_views(network: NetworkSpec, variables: Tree) -> dict[str, np.ndarray]:
    """Returns views of the NumPy arrays in `variables`, so that writing a view sets a variable."""
    views = {}
    for collection, block in itertools.product(variables, network.blocks()):
        tensor_names = _TENSOR_NAMES.get(collection, _TENSOR_NAMES["batch_stats"])
        arrays = traverse_util.flatten_dict(get_subtree(variables[collection], block.path))
        for (*layers, leaf), array in arrays.items():
            for offset, number in enumerate(block.unit_numbers):
                if isinstance(block.body, Unit):  # A user's branch may have a leaf with no layer.
                    prefix = [block.path[0].replace("stage", "layer"), str(number - 1)]
                    prefix += [
                        _SKIP_LAYER_NAMES.get(n, n.replace("norm", "bn")) for n in layers[:1]
                    ]
                else:
                    prefix = [_OUTER_LAYER_NAMES[block.path[0]].get(layers[0], layers[0])]
                view = array[offset, ...] if block.stacked else array
                if leaf == "kernel" and view.ndim in _KERNEL_AXES:
                    view = view.transpose(_KERNEL_AXES[view.ndim])
                name = ".".join([*prefix, *layers[1:], tensor_names.get(leaf, leaf)])
                if name in views:
                    raise ConfigError(f"Two variables have the PyTorch name {name}. Rename one.")
                views[name] = np.atleast_1d(view)  # PyTorch's PReLU slope has shape (1,).
    return views


def convert_tensor_names(stored_names: Collection[str], source: object) -> dict[str, str]:
    """Maps each stored name to torchvision's, without the prefix of a wrapping module."""
    names = {}
    for stored_name in stored_names:
        names[stored_name] = stored_name
        for pattern, replacement in _RENAMINGS:
            names[stored_name] = re.sub(pattern, replacement, names[stored_name])
    matches = [re.match(r"(.*)\blayer1\.0\.", name) for name in names.values()]
    prefixes = sorted({match[1] for match in matches if match}) or [""]
    if len(prefixes) > 1:
        raise DataError(
            f"{source} has {len(prefixes)} networks, with the prefixes {prefixes[0]!r} and "
            f"{prefixes[1]!r}. Save the tensors of one."
        )
    for stored_name, name in names.items():
        names[stored_name] = _CLASSIFIER.sub("fc.", name.removeprefix(prefixes[0]))
    for name, count in collections.Counter(names.values()).items():
        if count > 1:
            raise DataError(f"{source} has {count} tensors for {name}. Save only one.")
    return names
