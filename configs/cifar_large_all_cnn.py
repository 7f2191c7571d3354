"""Large All-CNN: each image is distorted onto a 126×126 canvas.

python -m resnets.main --config=configs/cifar_large_all_cnn.py

77 million parameters: it needs a GPU.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "cifar_large_all_cnn"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.load_config("cifar_all_cnn")
    config.data.normalize = "channel"
    config.data.flip = True
    config.data.canvas = 126
    config.data.distort = True

    config.model.family = "large_all_cnn"
    config.model.activation = "leaky_relu"

    config.train.learning_rate = 0.01
    return config
