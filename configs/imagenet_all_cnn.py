"""The ImageNet All-CNN, for which Springenberg et al. 2015 report 41.2% top-1 error.

python -m resnets.main --config=configs/imagenet_all_cnn.py --config.data.dir=DIR

450,000 steps: it needs a GPU.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "imagenet_all_cnn"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.default_config()
    config.data.name = "imagenet2012"
    config.data.normalize = "imagenet"
    config.data.crop = "scale"
    config.data.flip = True

    config.model.family = "imagenet_all_cnn"
    config.model.init = "msra"

    config.train.steps = 450_000
    config.train.milestones = (4 / 9, 8 / 9)  # Every 200,000 steps.
    config.train.batch_size = 64
    config.train.learning_rate = 0.01
    config.train.weight_decay = 5e-4
    return config
