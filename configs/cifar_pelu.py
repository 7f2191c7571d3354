"""PELU's ResNet-110, from its author's code, whose logs give 5.51% on CIFAR-10.

python -m resnets.main --config=configs/cifar_pelu.py

It trains for 200 epochs. docs/architectures.md has the other eight rows.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "cifar_pelu"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.load_config("cifar_torch")
    config.model.ordering = "no_post_activation"
    config.model.activation = "pelu"
    config.model.pelu_form = "div_mul"
    config.model.bn_before_activation = False
    config.model.bn_groups = 1

    config.train.epochs = 200
    config.train.milestones = (80 / 200, 121 / 200)
    config.train.batch_size = 256
    config.train.weight_decay = 1e-3
    return config
