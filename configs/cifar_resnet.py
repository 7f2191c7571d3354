"""The original ResNet-110 of He et al. 2016a, who report 6.61% on CIFAR-10.

python -m resnets.main --config=configs/cifar_resnet.py

The recipe and its cost are cifar_preact's. Table 1 of He et al. 2016b varies its shortcut.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "cifar_resnet"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.load_config("cifar_preact")
    config.model.ordering = "original"
    return config
