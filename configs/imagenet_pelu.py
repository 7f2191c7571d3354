"""The ImageNet form of PELU's network, with imagenet_torch's recipe.

python -m resnets.main --config=configs/imagenet_pelu.py --config.data.dir=DIR

Its author's code defines this network, but none of their scripts trains it.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "imagenet_pelu"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.load_config("imagenet_torch")
    config.model.ordering = "no_post_activation"
    config.model.activation = "pelu"
    config.model.bn_before_activation = False
    return config
