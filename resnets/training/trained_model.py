"""Loads a run's model, which can be called, inspected, edited and saved."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from flax.core import FrozenDict
from jax import Array
from PIL import Image

from resnets import build
from resnets.config import identity
from resnets.config.schema import Config, Settings
from resnets.config.settings.data import get_in_memory_shape
from resnets.config.shipped import locate_run
from resnets.data.image_io import convert_image, fit_image, open_image
from resnets.data.preprocessing import Normalizer
from resnets.errors import ConfigError, RunError
from resnets.models import layer_outputs
from resnets.models.context import Context
from resnets.models.network import Network
from resnets.models.segments import list_unit_stages
from resnets.models.variables import Tree, compute_digest, find_shape_mismatch, overlay
from resnets.runs.checkpoints import Checkpoints
from resnets.runs.metric_writer import read_rows
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.runs.stored_weights import create_weights_run, read_initial_variables
from resnets.training import checkpoint_state, devices, memory
from resnets.training.jit_cache import jit_for_settings
from resnets.training.stored_parts import ConfigSource as ConfigSource
from resnets.training.stored_parts import match_stored_parts
from resnets.training.train_step import use_matmul_precision
from resnets.training.trainer import make_seed_keys
from resnets.training.training_images import copy_training_digests

_CLASSIFIER, _SHORTCUT = r"^\w+/\w+/(dense|conv_classes)/", "/(first|rest)/shortcut/"


@dataclass(frozen=True, repr=False)
class TrainedModel:
    """`model.apply(variables, preprocess(images))` gives logits, and so does calling this."""

    config: Config
    model: Network
    variables: Tree
    normalizer: Normalizer
    step: int
    class_names: tuple[str, ...]
    workdir: Path | None = None  # None for a model that was never trained.
    model_settings: Settings | None = None  # Recorded at load time, before any edit of a part.
    ema_variables: Tree | None = None  # The average of the weights, under train.ema.
    is_edited: bool = False  # True if `variables` are not those that `history` scores.

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl up to this step."""
        rows = read_rows(self.workdir) if self.workdir else []
        return [row for row in rows if row["step"] <= self.step]

    @property
    def precision(self) -> str:
        stored = RunDirectory(self.workdir).read_record().precision if self.workdir else "float32"
        return self.config.train.precision or stored

    @property
    def evaluation_precision(self) -> str:
        """Emulated bfloat16 is slow, so a device without it uses it only if the config asks."""
        if devices.get_native_precision() == "bfloat16":
            return self.precision
        return self.config.train.precision or "float32"

    @property
    def layer_variables(self) -> Mapping[str, Any]:
        """Each layer's parameters and statistics, unstacked and read-only, by the layer's name.

        Example:
            >>> resnets.load("resnet20").layer_variables["stage2/unit3/conv1"]["kernel"].shape
            (3, 3, 32, 32)
        """
        layers = layer_outputs.split_layer_variables(self.model.description, self.variables)
        return FrozenDict(layers)

    def replace(
        self, variables: Tree | None = None, layer_variables: Mapping[str, Any] | None = None
    ) -> "TrainedModel":
        """Returns a model with other weights, and leaves this one unchanged.

        Args:
            variables: A tree with the structure and shapes of `self.variables`.
            layer_variables: Any part of `self.layer_variables`, which is applied afterwards.

        Example:
            >>> trained = resnets.load("resnet20")
            >>> edited = trained.replace(layer_variables={"head/dense": {"bias": numpy.zeros(10)}})
        """
        variables = self.variables if variables is None else variables
        _check_variables(variables, self.variables)
        variables = layer_outputs.replace_layer_variables(
            self.model.description, variables, layer_variables or {}
        )
        return replace(self, variables=variables, ema_variables=None, is_edited=True)

    def save(self, workdir: str | os.PathLike[str]) -> Path:
        """Writes the current weights as a new run, which loads, evaluates and fine-tunes.

        Args:
            workdir: The run directory to create. Its one checkpoint is step 0.

        Returns:
            The path of that directory.

        Example:
            >>> resnets.load("resnet20").save("runs/copy").name
            'copy'
        """
        self.check_parts_unchanged()
        _check_variables(self.variables, self.model.compute_variable_shapes())
        variables = jax.tree.map(lambda array: np.asarray(array, np.float32), self.variables)
        tensors = traverse_util.flatten_dict(variables, sep="/")
        if name := next((n for n, array in tensors.items() if not np.isfinite(array).all()), None):
            raise RunError(f"Cannot save the model: {name} has values that are not finite.")
        parent: Settings = {"source": "Python", "digest": compute_digest(tensors)}
        if self.workdir:
            fingerprint = RunDirectory(self.workdir).read_record().trained_on
            source = str(self.workdir.absolute())
            parent |= {"source": source, "step": self.step, "data_fingerprint": fingerprint}
        settings = identity.serialize_settings(self.config)
        settings |= {"train.init_from": None, "train.resume_from": None}
        run = RunDirectory(workdir)
        if run.has_record() and run.read_record().parent != parent:
            raise RunError(f"{run.path} holds another run. Choose another directory.")
        record = RunRecord(settings, None, self.precision, self.class_names, parent)
        create_weights_run(run, record, self.normalizer, variables, "saved")
        if self.workdir:
            copy_training_digests(self.workdir, run.path)
        return run.path

    def read_image(self, image: str | os.PathLike[str] | Image.Image, crops: int = 1) -> np.ndarray:
        """Returns a file's or PIL image's uint8 pixels, resized and cropped like a test image."""
        shape = build.get_test_image_shape(self.config)
        if isinstance(image, Image.Image):
            decoded = convert_image(image, shape[2])
        else:
            decoded = open_image(os.path.expanduser(image), shape[2])
        if get_in_memory_shape(self.config):
            return fit_image(decoded, shape)
        return build.make_resize_and_crop(self.config).transform_for_testing(decoded, crops)

    def preprocess(self, images: Array | np.ndarray) -> Array:
        """Maps NHWC pixels on 0-255 to the model's input."""
        shape = build.get_test_image_shape(self.config)
        if images.shape[1:] != shape:
            raise ValueError(f"Expected images of shape (N, {str(shape)[1:]}, got {images.shape}.")
        if not isinstance(images, jax.core.Tracer):
            check_pixel_range(images)
        return build.make_augmentation(self.config).transform_for_testing(self.normalizer(images))

    def __call__(self, images: Array | np.ndarray) -> Array:
        self.check_classifier()
        return self._apply(self.variables, self.preprocess(images), None)

    def check_classifier(self) -> None:
        if not self.class_names:
            raise RunError(
                f"{self.workdir} was imported without a classifier. Fine-tune it: "
                f"--config=finetune --config.train.init_from={self.workdir}"
            )

    def features(self, images: Array | np.ndarray, layers: str | Sequence[str]) -> Any:
        """Computes the outputs of units or layers. It works under any JAX transformation.

        Args:
            images: Pixels of shape (N, H, W, C) on 0-255.
            layers: A name such as "stem", "stage2/unit3" or "stage2/unit3/conv1", or several.

        Returns:
            For one name, its output, of shape (N, H, W, C), or (N, C) after the pooling. For
            several, a dictionary of those by name.

        Example:
            >>> images = numpy.zeros((1, 32, 32, 3), "uint8")
            >>> resnets.load("resnet20").features(images, ["stage2/unit1"])["stage2/unit1"].shape
            (1, 16, 16, 32)
        """
        names = (layers,) if isinstance(layers, str) else tuple(layers)
        outputs = self._apply(self.variables, self.preprocess(images), names)
        return outputs[0] if isinstance(layers, str) else dict(zip(names, outputs, strict=True))

    def check_parts_unchanged(self) -> None:
        """Call before tracing the model, as a user-defined part then reads its globals again."""
        current = identity.serialize_settings(self.config, "model.")
        loaded = {n: v for n, v in (self.model_settings or {}).items() if isinstance(v, dict)}
        if changes := identity.list_differences(current | loaded, current):
            raise RunError(f"A part has changed since the run was loaded. {changes[0]}.")

    @functools.cached_property
    def _apply(self) -> Callable[[Tree, Array, tuple[str, ...] | None], Any]:
        settings = self.model_settings or identity.serialize_settings(self.config, "model.")
        # The cache outlives this instance, and must not keep its weights.
        unweighted = replace(self, variables={}, ema_variables=None, model_settings=settings)
        model = self.model

        def apply(variables: Tree, inputs: Array, layers: tuple[str, ...] | None) -> Any:
            unweighted.check_parts_unchanged()  # This runs for each new input shape.
            with use_matmul_precision(model):
                if layers is None:
                    return model.apply(variables, inputs)
                context = Context(model.description, model.execution, False, False)
                outputs = layer_outputs.compute_layer_outputs(variables, inputs, layers, context)
                return [outputs[name] for name in layers]

        # `settings` identifies the modules, which may be unhashable.
        cache_key = model.description.without_parts(), model.execution
        return jit_for_settings(apply, settings, cache_key, static_argnums=2)

    def figures(self) -> dict[str, Any]:
        """Returns the Matplotlib figures "curves", "activations" and "gradients", where logged."""
        from resnets.runs.figures import plot_run_figures  # Matplotlib is slow to import.

        network = self.model.description
        return plot_run_figures(self.history, network.title, list_unit_stages(network))

    def __repr__(self) -> str:
        rows = [row for row in self.history if row["step"] == self.step and "test_error" in row]
        error = f": test error {rows[0]['test_error']:.2f}%" if rows and not self.is_edited else ""
        progress = f", step {self.step:,} of {self.config.train.steps:,}" if self.step else ""
        return f"<{self.model.description.title} on {self.config.data.name}{progress}{error}>"

    def _repr_png_(self) -> Any:
        from resnets.runs import figures  # Matplotlib is slow to import.

        rows = self.history
        return figures.plot_curves({"": [rows]}, repr(self)[1:-1])._repr_png_() if rows else None


def _check_variables(variables: Tree, expected: Tree) -> None:
    tensors = (traverse_util.flatten_dict(tree, sep="/") for tree in (variables, expected))
    if mismatch := find_shape_mismatch(*tensors):
        raise RunError(f"The variables do not fit the model: {mismatch}.")


def check_pixel_range(images: Array | np.ndarray) -> None:
    """A dark image passes if its values are whole numbers, as those of any decoded file are."""
    if images.dtype == np.uint8 or not images.size:
        return
    low, high = float(images.min()), float(images.max())
    # The bounds leave room for interpolation overshoot, noise and adversarial perturbations.
    is_rescaled = 0 < high <= 1.5 or (low < 0 and max(-low, high) <= 5)
    if (is_rescaled and (images % 1).any()) or high > 1024:
        raise ValueError(
            f"Expected pixel values from 0 to 255, got values from {low:.3g} to {high:.3g}. Pass "
            "images without scaling or normalisation: the model normalises them."
        )


def load(
    run: str | os.PathLike[str],
    config: ConfigSource = None,
    step: int | None = None,
    ema: bool = False,
) -> TrainedModel:
    """Loads a run's model.

    Args:
        run: A run directory, or a shipped run's name.
        config: The config or study that defines the user-defined parts of the run's network, if it
            has any. A run directory holds no code.
        step: The checkpoint to load, or 0 for the initial weights. By default it is the latest
            valid one.
        ema: Whether to load the average of the weights that train.ema kept.

    Returns:
        A `TrainedModel`, which maps pixels of shape (N, H, W, C) on 0-255 to logits (N, classes).

    Example:
        >>> resnets.load("resnet20")(numpy.zeros((1, 32, 32, 3), "uint8")).shape
        (1, 10)
    """
    run_directory = RunDirectory(locate_run(run))
    record = run_directory.read_record()
    stored, model_settings = match_stored_parts(record.settings, config, run_directory)
    model = Network(build.make_network_spec(stored))
    checkpoints = Checkpoints(run_directory.checkpoints)
    if step == 0 and record.data_fingerprint:
        saved = read_initial_variables(run_directory)
        saved = saved or _recompute_initial_variables(run_directory, stored, model, config)
    else:
        saved = checkpoints.restore(step := checkpoints.require_valid_step(step))
    shapes = model.compute_variable_shapes()
    checkpoint_state.check_shapes(saved["params"], shapes["params"], "parameters")
    variables, averaged = (_select_variables(tree) for tree in (saved, saved.get("ema")))
    if ema and not averaged:
        raise RunError(f"{run_directory.path} has no average (train.ema) at step {step:,}.")
    return TrainedModel(
        stored,
        model,
        averaged if ema else variables,
        run_directory.read_normalizer(),
        step,
        record.class_names,
        run_directory.path,
        model_settings,
        ema_variables=None if ema else averaged,
        is_edited=ema,
    )


def as_trained_model(
    run: TrainedModel | str | os.PathLike[str], config: ConfigSource, step: int | None, ema: bool
) -> TrainedModel:
    """Loads `run`, unless it is loaded already."""
    if not isinstance(run, TrainedModel):
        return load(run, config, step, ema)
    if ema or step not in (None, run.step):
        raise ConfigError("step and ema apply to a run directory. Pass them to resnets.load.")
    run.check_parts_unchanged()
    return run


def _select_variables(saved: Tree | None) -> Any:
    names = "params", "batch_stats"
    return saved and jax.tree.map(jnp.asarray, {name: saved.get(name, {}) for name in names})


def _recompute_initial_variables(
    run: RunDirectory, config: Config, model: Network, source: ConfigSource
) -> Tree:
    """Derives step 0 from the seed and the parent, for a run that has no initial_weights.npz."""
    record, prefix = run.read_record(), f"{run.path} has no readable {run.initial_weights.name}"
    if record.resumed_step:
        raise RunError(f"{prefix}. Load step 0 of the run that it continues.")
    memory.require_memory_for_state(model.compute_variable_shapes())
    with jax.enable_x64(False):  # As in training.
        variables = model.initial_variables(make_seed_keys(config.seed)[0])
    if not record.parent:
        return variables
    try:
        parent = load(record.parent["source"], source, record.parent["step"])
    except RunError as error:
        raise RunError(f"{prefix}, and its parent cannot be loaded: {error}") from None
    tensors = traverse_util.flatten_dict(jax.device_get(parent.variables), sep="/")
    # The digest covers the tensors that were copied, which lack a new classifier or shortcut.
    for omitted in "$^", _CLASSIFIER, _SHORTCUT, f"{_CLASSIFIER}|{_SHORTCUT}":
        copied = {name: array for name, array in tensors.items() if not re.search(omitted, name)}
        if compute_digest(copied) == record.parent["digest"]:
            return overlay(variables, traverse_util.unflatten_dict(copied, sep="/"))
    raise RunError(f"{prefix}, and the weights of its parent {parent.workdir} have changed.")
