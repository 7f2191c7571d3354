"""Pre-activation ResNet-200, for which He et al. 2016b report 20.7% top-1 error at 320×320.

python -m resnets.main --config=configs/imagenet_preact.py --config.data.dir=DIR

imagenet_resnet's recipe, at four times the cost.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "imagenet_preact"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.load_config("imagenet_resnet")
    config.model.depth = 200
    config.model.ordering = "full_preact"
    config.eval.size = 320
    return config
