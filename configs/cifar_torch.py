"""The original ResNet-110 with fb.resnet.torch's recipe.

python -m resnets.main --config=configs/cifar_torch.py

It trains for 164 epochs.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "cifar_torch"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.load_config("cifar_resnet")
    config.data.normalize = "channel"

    config.train.epochs = 164
    config.train.milestones = (80 / 164, 121 / 164)
    config.train.warmup_steps = 0
    config.train.nesterov = True
    return config
