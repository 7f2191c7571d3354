"""Infers a ResNet's architecture from the names and shapes of its PyTorch tensors."""

import itertools

import numpy as np

from resnets.config.schema import Settings
from resnets.models import depths
from resnets.models.spec import scale_width

_LAYOUTS = {3: ("cifar", 16), 7: ("imagenet", 64)}  # By the stem's kernel size, with its channels.
_UNITS = {len(sizes): unit for unit, sizes in depths.KERNEL_SIZES.items()}


def infer_architecture(tensors: dict[str, np.ndarray]) -> Settings:
    """Returns the `model` settings that the tensors determine, or none for another network."""
    kernels = {name: tensor.shape for name, tensor in tensors.items() if tensor.ndim == 4}

    def count_kernels(template: str, start: int) -> int:
        return next(n for n in itertools.count() if template.format(start + n) not in kernels)

    stem, stage_count = kernels.get("conv1.weight"), count_kernels("layer{}.0.conv1.weight", 1)
    conv_count = count_kernels("layer1.0.conv{}.weight", 1)
    if not stem or stem[-1] not in _LAYOUTS or conv_count not in _UNITS:
        return {}
    (layout, base_channels), unit = _LAYOUTS[stem[-1]], _UNITS[conv_count]
    stages = [f"layer{number + 1}" for number in range(stage_count)]
    counts = tuple(count_kernels(stage + ".{}.conv1.weight", 0) for stage in stages)
    channels = tuple(kernels[f"{stage}.0.conv1.weight"][0] for stage in stages)

    depth = conv_count * sum(counts) + 2
    has_standard_depth = counts == (counts[0],) * depths.STAGES
    if layout == "imagenet":
        has_standard_depth = depths.IMAGENET_DEPTHS.get(depth) == (unit, counts)
    standard_channels = [base_channels << index for index in range(stage_count)]
    width = channels[-1] / standard_channels[-1]
    has_standard_width = channels == tuple(scale_width(n, width) for n in standard_channels)
    projection_count = sum(name.endswith(".downsample.0.weight") for name in kernels)
    widening = "project_all" if projection_count > stage_count else "project"
    return {
        "model.layout": layout,
        "model.unit": unit,
        "model.depth": depth if has_standard_depth else None,
        "model.stages": None if has_standard_depth else counts,
        "model.width": width if has_standard_width else 1.0,
        "model.channels": None if has_standard_width else channels,
        "model.stem_channels": None if stem[0] == channels[0] else stem[0],
        "model.widening": widening if projection_count else "pad",
        "model.conv_bias": "conv1.bias" in tensors,
    }
