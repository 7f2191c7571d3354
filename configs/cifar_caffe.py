"""ResNet-20 as the Caffe prototxt generator builds and trains it, for 8.5% on CIFAR-10.

python -m resnets.main --config=configs/cifar_caffe.py

It trains for 80,000 steps.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "cifar_caffe"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.default_config()
    config.data.name = "cifar10"
    config.data.normalize = "gcn_zca"
    config.data.pad = 4
    config.data.flip = True

    config.model.depth = 20
    config.model.ordering = "original"
    config.model.widening = "project"
    config.model.conv_bias = True
    config.model.init = "msra"
    config.model.bn_average = "caffe"

    config.train.steps = 80_000
    config.train.milestones = (0.6, 0.8)  # Steps 48,000 and 64,000.
    config.train.optimizer = "caffe_sgd"
    config.train.bias_rate = 2.0
    config.train.decay_on = "all_but_biases"
    return config
