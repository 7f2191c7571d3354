"""The Caffe prototxt generator's pre-activation ResNet-164, with cifar_caffe's recipe.

python -m resnets.main --config=configs/cifar_caffe_preact.py

It trains for 80,000 steps.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "cifar_caffe_preact"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.load_config("cifar_caffe")
    config.model.depth = 164
    config.model.unit = "bottleneck"
    config.model.ordering = "full_preact"
    return config
