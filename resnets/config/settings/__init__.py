"""The table of settings: each one's default, allowed values, help text and condition.

An experiment's identity omits settings that are at their default. So a default never changes,
and a new setting's default must give the behaviour from before it existed.
"""

from resnets.config.settings.data import DATA_SETTINGS, EVAL_SETTINGS
from resnets.config.settings.definitions import TEXT, Setting, UnhashedSetting, integer_between
from resnets.config.settings.definitions import Settings as Settings
from resnets.config.settings.model import MODEL_SETTINGS, SPEED_SETTINGS
from resnets.config.settings.train import AUGMENT_SETTINGS, TRAIN_SETTINGS

# A condition reads only the settings above it.
SETTINGS = {
    "name": UnhashedSetting(
        "run",
        TEXT,
        "Prefix of the default run directory, with `_` for each path separator. A config file's "
        "default is its file name.",
    ),
    "seed": Setting(
        0, integer_between(0), "Seeds the weights, example order, augmentation and dropout."
    ),
    **DATA_SETTINGS,
    **AUGMENT_SETTINGS,
    **MODEL_SETTINGS,
    **TRAIN_SETTINGS,
    **EVAL_SETTINGS,
    **SPEED_SETTINGS,
}
