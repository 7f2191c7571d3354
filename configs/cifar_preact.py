"""Pre-activation ResNet-110 with the recipe of He et al. 2016b, who report 6.37% on CIFAR-10.

python -m resnets.main --config=configs/cifar_preact.py

It trains for 64,000 steps, which take five minutes on an H100, or about half a day on two
CPU cores.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "cifar_preact"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.default_config()
    config.data.name = "cifar10"
    config.data.normalize = "pixel_mean"
    config.data.pad = 4
    config.data.flip = True

    config.model.depth = 110
    config.model.ordering = "full_preact"
    config.model.shortcut = "identity"
    config.model.bn_groups = 2  # The paper's two GPUs each normalised 64 images.

    config.train.steps = 64_000
    config.train.batch_size = 128
    config.train.learning_rate = 0.1
    config.train.milestones = (0.5, 0.75)  # Steps 32,000 and 48,000.
    config.train.warmup_steps = 400  # At a rate of 0.01.
    config.train.momentum = 0.9
    config.train.weight_decay = 1e-4
    return config
