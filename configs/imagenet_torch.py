"""ResNet-50 as fb.resnet.torch trains it, to 24.01% top-1 error. PyTorch's ResNets have this form.

python -m resnets.main --config=configs/imagenet_torch.py --config.data.dir=DIR

It costs what imagenet_resnet does.
"""

from ml_collections import ConfigDict

import resnets

RECIPE_NAME = "imagenet_torch"  # Imported weights may replace a recipe's values.


def get_config() -> ConfigDict:
    config = resnets.load_config("imagenet_resnet")
    config.data.crop = "scale_aspect"
    config.data.color_jitter = 0.4
    config.model.stride_on = "3x3"
    config.model.stem_pool = "padded"
    config.model.bn_groups = 4  # Its GPU count for depths 18 to 50.
    config.train.nesterov = True
    return config
