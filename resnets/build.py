"""From settings to a model and its data."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from resnets.config.loader import ConfigOrName, as_config
from resnets.config.network_spec import get_class_count as get_class_count
from resnets.config.network_spec import get_test_image_shape as get_test_image_shape
from resnets.config.network_spec import make_network_spec as make_network_spec
from resnets.config.network_spec import make_resize_and_crop as make_resize_and_crop
from resnets.config.resolver import resolve
from resnets.config.settings.data import get_in_memory_shape
from resnets.data.augmentation import Augmentation
from resnets.data.preprocessing import IMAGENET_STATISTICS, Normalizer, fit_normalizer
from resnets.errors import ConfigError
from resnets.models.costs import count_costs
from resnets.models.network import Network

if TYPE_CHECKING:
    from resnets.data.dataset import Dataset

_SAMPLED_PIXELS = 25_000_000  # 500 images at 224×224.


def build_model(config: ConfigOrName) -> Network:
    """Returns a config's network as a plain Linen module, which works under any JAX transformation.

    Args:
        config: A config, the path of a config file, or a shipped config's name.

    Example:
        >>> model = resnets.build_model("quickstart")
        >>> variables = model.initial_variables(jax.random.key(0))
        >>> model.apply(variables, jnp.zeros((4, 8, 8, 1))).shape
        (4, 10)
    """
    return Network(make_network_spec(resolve(as_config(config), count_steps=False)))


def summary(config: ConfigOrName) -> dict[str, Any]:
    """Returns "layers", "parameters" and "multiply_adds" for one image, in total and in "blocks".

    Example:
        >>> resnets.summary("cifar_preact")["layers"]
        110
    """
    return count_costs(build_model(config))


def load_data(config: ConfigOrName) -> Dataset:
    """Returns a config's data set, which is downloaded and prepared if necessary.

    Indexing its `train`, `test` or `validation` split gives uint8 NHWC `images`, and `labels`.

    Example:
        >>> resnets.load_data("quickstart").train[:4].images.shape
        (4, 8, 8, 1)
    """
    return open_dataset(resolve(as_config(config)))


def open_dataset(config: ConfigDict, for_evaluation: bool = False) -> Dataset:
    """This is `load_data` for a resolved config. Data `for_evaluation` may have any classes."""
    from resnets.data import dataset as datasets  # Pillow is slow to import.

    data, transform = config.data, get_in_memory_shape(config) or make_resize_and_crop(config)
    dataset = datasets.open_dataset(data.name, data.dir, data.validation, transform, for_evaluation)
    if not for_evaluation and len(dataset.class_names) != get_class_count(config):
        raise ConfigError(
            f"data.classes is {data.classes}, but {data.dir or data.name} has "
            f"{len(dataset.class_names)} classes."
        )
    return dataset


def compute_normalizer(config: ConfigDict, dataset: Dataset) -> Normalizer:
    """Fits all of an in-memory training set, or an even sample of a streamed one."""
    if config.data.normalize == "imagenet":
        return IMAGENET_STATISTICS
    train = dataset.train
    if not get_in_memory_shape(config):
        train = train[:: math.ceil(len(train) * config.data.size**2 / _SAMPLED_PIXELS)]
    return fit_normalizer(config.data.normalize, train[:].images)


def make_augmentation(config: ConfigDict) -> Augmentation:
    return Augmentation(
        **{field.name: config.data[field.name] for field in dataclasses.fields(Augmentation)}
    )
