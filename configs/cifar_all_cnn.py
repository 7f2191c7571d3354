"""All-CNN-C without augmentation. Springenberg et al. 2015 report 9.08% on CIFAR-10.

python -m resnets.main --config=configs/cifar_all_cnn.py

It trains for 350 epochs.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "cifar_all_cnn"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.default_config()
    config.data.name = "cifar10"
    config.data.normalize = "gcn_zca"

    config.model.family = "all_cnn"
    config.model.base = "C"
    config.model.variant = "all_cnn"
    config.model.init = "msra"

    config.train.epochs = 350
    config.train.milestones = (200 / 350, 250 / 350, 300 / 350)
    config.train.learning_rate = 0.05
    config.train.weight_decay = 1e-3
    # The paper has no warm-up, but without it the error can stay at chance level.
    config.train.warmup_steps = 400
    config.train.warmup_shape = "linear"
    config.train.warmup_factor = 0.0
    return config
