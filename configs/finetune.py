"""Fine-tunes any run's network on images in one directory per class.

python -m resnets.main --config=configs/finetune.py --config.data.dir=DIR \\
    --config.train.init_from=RUN

The network and the image size are RUN's. Without RUN, this trains a ResNet-18 from scratch.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "finetune"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.load_config("imagenet_torch")
    config.data.name = "folder"
    config.data.crop = "center"  # Random scales cost accuracy in so short a run.
    config.data.flip = False  # A mirror image may belong to another class.
    config.data.color_jitter = 0.0
    config.data.lighting = 0.0

    config.model.depth = 18
    config.model.bn_groups = 1

    config.train.finetune = True  # Starts from a linear probe, and freezes BN's statistics.
    config.train.epochs = 10
    config.train.batch_size = 32
    # Adam suits weights of any scale. With SGD, timm's barely move at the usual rates.
    config.train.optimizer = "adamw"
    config.train.learning_rate = 1e-4  # At 3e-4, a ResNet-50 does worse than its probe.
    config.train.schedule = "cosine"
    config.train.log_every = 10
    return config
