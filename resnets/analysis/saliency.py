"""Gradient, deconvnet and guided backpropagation (Springenberg et al. 2015, §4)."""

import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from resnets import build, plotting
from resnets.console import escape_unprintable
from resnets.errors import ConfigError
from resnets.models.context import Context
from resnets.models.instrumentation import Probe
from resnets.models.layer_outputs import compute_layer_outputs
from resnets.models.variables import Tree
from resnets.ops.reference import get_run_once_options
from resnets.plotting import Figure
from resnets.runs.figure_formats import FIGURE_FORMATS
from resnets.runs.file_io import write_outputs
from resnets.training import devices
from resnets.training.evaluate_run import load_evaluation_data
from resnets.training.train_step import use_matmul_precision
from resnets.training.trained_model import ConfigSource, TrainedModel, load

# Whether each rule multiplies the signal R at an activation f(x) by [R > 0], and by f′(x).
_RULES = {"gradient": (False, True), "deconvnet": (True, False), "guided": (True, True)}


@dataclass(frozen=True)
class _Rule(Probe):
    """The flags are traced, so that one compiled program serves all three rules."""

    rectifies: Array
    uses_slope: Array

    def activation(self, function: Callable[[Array], Array], x: Array) -> Array:
        y = function(x)
        y = jnp.where(self.uses_slope, y, lax.stop_gradient(y) + (x - lax.stop_gradient(x)))
        return jnp.where(self.rectifies, _rectify_gradient(y), y)


@jax.custom_gradient
def _rectify_gradient(x: Array) -> tuple[Array, Callable[[Array], Array]]:
    return x, jax.nn.relu


@dataclass(frozen=True, repr=False)
class Saliency:
    image: np.ndarray
    maps: dict[str, np.ndarray]
    target: str
    model: str

    @plotting.apply_style
    def figure(self) -> Figure:
        """Returns a Matplotlib figure of the image and its three maps."""
        figure = Figure(plotting.WIDTH, 1.75, f"{self.model}\n{escape_unprintable(self.target)}")
        panels = {"image": self.image / 255}
        for name, values in self.maps.items():
            # Scaling by the maximum would let a few outliers turn all other pixels grey.
            scale = np.quantile(np.abs(values[values != 0]), 0.99) if values.any() else 1
            title = "guided backprop." if name == "guided" else name
            panels[title if values.any() else f"{title} (all zero)"] = 0.5 + 0.5 * values / scale
        for axes, (title, pixels) in zip(figure.subplots(1, 4), panels.items(), strict=True):
            axes.imshow(pixels.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axes.set_title(title)
            axes.set_axis_off()
        figure.supxlabel("Grey is zero. Each map is scaled separately.", fontsize="small")
        return figure

    def _repr_png_(self) -> Any:
        return self.figure()._repr_png_()

    def __repr__(self) -> str:
        return f"<saliency in {self.model} of {self.target}>"


def saliency(
    run: TrainedModel | str | os.PathLike[str],
    image: np.ndarray | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    label: int | str | None = None,
    layer: str | None = None,
    channel: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    config: ConfigSource = None,
    step: int | None = None,
) -> Saliency:
    """Backpropagates a logit, or the maximum of a channel, to the pixels of an image.

    Args:
        run: A run directory or a loaded model.
        image: An image file, a uint8 array (H, W, C), or "test:N" for the run's test image N.
        out: The .png, .pdf or .svg file to write the figure to.
        label: A class name or index. It defaults to the predicted class.
        layer: A layer to start from instead of a logit, such as "stage2/unit3/conv1".
        channel: A channel of `layer`. It defaults to the one with the largest value.
        overrides: Evaluation settings for "test:N", such as "data.dir".
        config, step: As for `resnets.load`.

    Returns:
        A result whose `maps` has "gradient", "deconvnet" and "guided", each of shape (H, W, C).

    Example:
        >>> image = np.zeros((32, 32, 3), np.uint8)
        >>> resnets.saliency("resnet20", image, label="dog").maps["guided"].shape
        (32, 32, 3)
    """
    if layer is not None and label is not None:
        raise ConfigError("label (--class) and layer are mutually exclusive.")
    if layer is None and channel is not None:
        raise ConfigError(f"channel={channel} requires a layer.")
    format = Path(out or "").suffix.lower().removeprefix(".")
    if out is not None and format not in FIGURE_FORMATS:
        raise ConfigError(f"out is {out}; expected the suffix .{' or .'.join(FIGURE_FORMATS)}.")
    are_files = all(isinstance(p, str | os.PathLike) and os.path.exists(p) for p in (image, out))
    if are_files and os.path.samefile(str(image), str(out)):
        raise ConfigError(f"{out} is the input image. Choose another name for the figure.")
    devices.use_compilation_cache()
    trained = run if isinstance(run, TrainedModel) else load(run, config, step)
    trained.check_parts_unchanged()
    if label is not None:
        channel = _find_class_index(label, trained.class_names)
    pixels = _read_pixels(trained, image, overrides or {})
    (values, flat_index), maps = _compute_maps(trained, layer or "head", channel, pixels)
    *position, channel = map(int, np.unravel_index(flat_index, values.shape))
    target = f"{layer}, channel {channel}"
    if layer is None:
        probability = float(jax.nn.softmax(values)[channel])
        target = f"{trained.class_names[channel]} (probability {probability:.2f})"
    elif position:
        target += f" at row {position[0]}, column {position[1]}"
    result = Saliency(pixels, maps, target, trained.model.description.title)
    if out is not None:
        write_outputs(Path(out).parent, {Path(out).name: result.figure().render(format)})
    return result


def _compute_maps(
    trained: TrainedModel, layer: str, channel: int | None, pixels: np.ndarray
) -> tuple[tuple[np.ndarray, int], dict[str, np.ndarray]]:
    """Returns the output with the flat index of `channel`'s maximum, and that maximum's maps."""
    context = Context(trained.model.description, trained.model.execution, False, False)

    def compute_max(x: Array, flags: Any, variables: Tree, normalizer: Any, index: Array) -> Any:
        inputs = replace(trained, normalizer=normalizer).preprocess(x[None])
        probed = replace(context, probe=_Rule(*flags))
        outputs = compute_layer_outputs(variables, inputs, [layer], probed)
        channel_count = (values := outputs[layer][0]).shape[-1]
        if channel is not None and not 0 <= channel < channel_count:
            raise ConfigError(f"{layer} has channels 0 to {channel_count - 1}, not {channel}.")
        mask = (index < 0) | (jnp.arange(channel_count) == index)
        flat_index = jnp.where(mask, values, -jnp.inf).argmax()
        return values.ravel()[flat_index], (values, flat_index)

    backpropagate = jax.jit(
        jax.grad(compute_max, has_aux=True), compiler_options=get_run_once_options()
    )
    index = -1 if channel is None else channel  # An argument, so that channels share a program.
    arguments = trained.variables, trained.normalizer, index
    with use_matmul_precision(trained.model):
        results = [
            backpropagate(pixels.astype(np.float32), flags, *arguments) for flags in _RULES.values()
        ]
    maps, maxima = zip(*jax.device_get(results), strict=True)
    return maxima[0], dict(zip(_RULES, maps, strict=True))


def _read_pixels(trained: TrainedModel, image: Any, overrides: Mapping[str, Any]) -> np.ndarray:
    if isinstance(image, str) and image.startswith("test:"):
        test, index = load_evaluation_data(trained, overrides)[1].test, image.removeprefix("test:")
        if not (index.isdecimal() and int(index) < len(test)):
            raise ConfigError(f"Unknown image {image}; expected test:0 to test:{len(test) - 1}.")
        return test[np.array([int(index)])].images[0]
    if overrides:
        raise ConfigError(f"{next(iter(overrides))} would have no effect unless image is test:N.")
    if isinstance(image, str | os.PathLike):
        return trained.read_image(image)
    if np.shape(image) != (shape := build.get_test_image_shape(trained.config)):
        raise ConfigError(f"Expected one image of shape {shape}, got {np.shape(image)}.")
    return np.asarray(image)


def _find_class_index(label: int | str, class_names: tuple[str, ...]) -> int:
    short_names = [name.partition(",")[0] for name in class_names]  # ImageNet's list synonyms.
    for index, name in enumerate(class_names):
        if label in (name, short_names[index]):
            return index
    if str(label).isdecimal() and int(label) < len(class_names):
        return int(label)
    similar = [name for name in short_names if str(label).lower() in name.lower()][:3]
    similar = similar or difflib.get_close_matches(str(label), short_names) or short_names[:1]
    raise ConfigError(
        f"Unknown class {label!r}; expected an index below {len(class_names)}, or a name such as "
        f"{' or '.join(similar)}."
    )
