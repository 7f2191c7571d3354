"""Starts a run from another run's weights."""

import re
from dataclasses import dataclass

import jax
from flax import traverse_util

from resnets import build
from resnets.config import identity
from resnets.config.schema import Config, Settings
from resnets.data.dataset import Dataset
from resnets.data.preprocessing import Normalizer
from resnets.errors import ConfigError
from resnets.models import variables
from resnets.models.network import Network
from resnets.models.variables import Tree
from resnets.training.linear_probe import fit_classifier
from resnets.training.trained_model import load

# Under other values of these, the same tensors would compute something else.
_STRUCTURE = "family layout depth unit width base variant ordering activation pelu_form norm"
_CONVENTIONS = "stride_on stem_pool zero_channels"
_MUST_MATCH = [*(f"model.{n}" for n in f"{_STRUCTURE} {_CONVENTIONS}".split()), "data.normalize"]
_PARTS = {"classifier": r"^\w+/\w+/(dense|conv_classes)/", "shortcut": "/(first|rest)/shortcut/"}


@dataclass(frozen=True)
class Parent:
    """`weights` lacks the new parts, which `message` names. `record` goes into config.json."""

    weights: Tree
    normalizer: Normalizer
    record: Settings
    message: str
    can_probe: bool  # Whether a probe is requested, and a dense classifier is the only new part.

    def make_initial_weights(self, config: Config, dataset: Dataset) -> Tree:
        if not self.can_probe:
            return self.weights
        dense = fit_classifier(config, self.weights, self.normalizer, dataset)
        return variables.overlay(self.weights, {"params": {"head": {"dense": dense}}})


def read_parent(config: Config, class_names: tuple[str, ...]) -> Parent:
    path = config.train.init_from
    parent = load(path, config)
    # A setting that is None does not apply to that network.
    names = [name for name in _MUST_MATCH if None not in (parent.config[name], config[name])]
    names += ["model.branch"]  # Except this one, whose None is the built-in branch.
    stored, requested = (
        {name: identity.serialize_value(settings[name], name) for name in names}
        for settings in (parent.config, config)
    )
    shapes = build.get_test_image_shape(parent.config), build.get_test_image_shape(config)
    normalizes_by_pixel = parent.config.data.normalize in ("pixel_mean", "gcn_zca")
    if differences := identity.list_differences(stored, requested):
        raise ConfigError(f"train.init_from={path} is another network: {'; '.join(differences)}.")
    if shapes[0][2] != shapes[1][2] or (normalizes_by_pixel and shapes[0] != shapes[1]):
        raise ConfigError(f"train.init_from={path} takes images of {shapes[0]}, not {shapes[1]}.")

    weights = traverse_util.flatten_dict(jax.device_get(parent.variables), sep="/")
    shapes_tree = Network(build.make_network_spec(config)).compute_variable_shapes()
    expected = traverse_util.flatten_dict(shapes_tree, sep="/")

    def select_part(tensors: Tree, part: str) -> Tree:
        return {name: tensor for name, tensor in tensors.items() if re.search(_PARTS[part], name)}

    is_probed = config.train.init_classifier == "probe" and config.model.family == "resnet"
    # Two data sets, such as MNIST and Fashion-MNIST, may give other classes the same numbers.
    has_only_numbers = all(name.isdecimal() for name in class_names)
    differs = {
        "classifier": parent.class_names != class_names or (is_probed and has_only_numbers),
        "shortcut": variables.find_shape_mismatch(
            select_part(weights, "shortcut"), select_part(expected, "shortcut")
        ),
    }
    for part in (new_parts := [part for part in _PARTS if differs[part]]):
        for tensors in weights, expected:
            for name in select_part(tensors, part):
                del tensors[name]
    if mismatch := variables.find_shape_mismatch(weights, expected):
        raise ConfigError(f"train.init_from={path} is another network: {mismatch}.")
    record = {"source": path, "step": parent.step, "digest": variables.compute_digest(weights)}
    message = f"Starting from {path}"
    if new_parts:
        message += f", with a new {' and '.join(new_parts)}"
    can_probe = new_parts == ["classifier"] and is_probed
    tree = traverse_util.unflatten_dict(weights, sep="/")
    return Parent(tree, parent.normalizer, record, message, can_probe)
