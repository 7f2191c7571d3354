"""Fits a new classifier to a pretrained network's features, before fine-tuning.

A random classifier's first gradients would distort those features (Kumar et al. 2022).
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from scipy import optimize, special

from resnets import build, console
from resnets.config.schema import Config
from resnets.data.dataset import Dataset
from resnets.data.preprocessing import Normalizer
from resnets.models.network import Network
from resnets.models.variables import Tree
from resnets.training.train_step import use_matmul_precision

_MAX_IMAGE_COUNT = 5000
_L2_PENALTY = 10.0  # On the summed loss, for features of unit mean variance.
_MAX_ITERATIONS = 200


def fit_classifier(config: Config, weights: Tree, normalizer: Normalizer, dataset: Dataset) -> Tree:
    """Returns the dense layer's parameters, fitted on training images under the test transform."""
    network, augmentation = build.make_network_spec(config), build.make_augmentation(config)
    backbone = Network(replace(network, head=network.head[:-1]))

    @jax.jit
    def compute_features(weights: Tree, images: np.ndarray) -> Any:
        with use_matmul_precision(backbone):
            return backbone.apply(weights, augmentation.transform_for_testing(normalizer(images)))

    indices = np.random.default_rng(config.seed).permutation(len(dataset.train))[:_MAX_IMAGE_COUNT]
    console.log_info(f"Fitting the classifier as a linear probe, on {len(indices):,} images")
    batch_size = min(len(indices), config.train.batch_size // config.speed.micro_batches)
    weights, features, labels = jax.device_put(weights), [], []
    # The last batch wraps around, so that all have one shape.
    for batch in np.resize(indices, (-(-len(indices) // batch_size), batch_size)):
        examples = dataset.train[batch]
        features.append(np.asarray(compute_features(weights, examples.images)))
        labels.append(examples.labels)
    inputs, targets = (np.concatenate(batches)[: len(indices)] for batches in (features, labels))
    kernel, bias = fit_logistic_regression(inputs, targets, len(dataset.class_names))
    return {"kernel": kernel, "bias": bias}


def fit_logistic_regression(
    features: np.ndarray, labels: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel and bias, also for classes that `labels` lacks."""
    mean, scale = features.mean(0), np.sqrt(features.var(0).mean()) or 1
    inputs = np.pad((features - mean) / scale, ((0, 0), (0, 1)), constant_values=1)
    targets = labels[:, None] == np.arange(class_count)

    def compute_loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        matrix = flat.reshape(-1, class_count).astype(np.float32)
        log_probabilities = special.log_softmax(inputs @ matrix, axis=1)
        loss = _L2_PENALTY / 2 * flat @ flat - log_probabilities[targets].sum(dtype=float)
        gradient = inputs.T @ (np.exp(log_probabilities) - targets)
        return loss, gradient.ravel() + _L2_PENALTY * flat

    start, options = np.zeros(inputs.shape[1] * class_count), {"maxiter": _MAX_ITERATIONS}
    result = optimize.minimize(
        compute_loss_and_gradient, start, method="L-BFGS-B", jac=True, options=options
    )
    matrix = result.x.reshape(-1, class_count).astype(np.float32)
    kernel = matrix[:-1] / scale
    return kernel, matrix[-1] - mean @ kernel
