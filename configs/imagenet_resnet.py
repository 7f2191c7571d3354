"""The original ResNet-50, for which He et al. 2016a report 22.85% top-1 error on ten crops.

python -m resnets.main --config=configs/imagenet_resnet.py --config.data.dir=DIR

90 epochs of 1.28 million images: it needs GPUs. On a small one, add
--config.speed.micro_batches=8.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "imagenet_resnet"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.default_config()
    config.data.name = "imagenet2012"
    config.data.normalize = "imagenet"
    config.data.crop = "scale"
    config.data.flip = True
    config.data.lighting = 0.1

    config.model.layout = "imagenet"
    config.model.depth = 50
    config.model.ordering = "original"
    config.model.bn_groups = 8  # 32 images on each of the paper's GPUs.

    config.train.epochs = 90
    config.train.milestones = (1 / 3, 2 / 3)
    config.train.batch_size = 256
    return config
