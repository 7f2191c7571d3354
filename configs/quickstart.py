"""A pre-activation ResNet-14 on scikit-learn's handwritten digits. No download, and no GPU needed.

python -m resnets.main --config=configs/quickstart.py
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "quickstart"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.default_config()
    config.data.name = "digits"
    config.data.pad = 1

    config.model.depth = 14
    config.model.ordering = "full_preact"

    config.train.steps = 800
    config.train.batch_size = 64
    config.train.schedule = "cosine"
    config.train.weight_decay = 5e-4
    config.train.log_every = 25
    return config
